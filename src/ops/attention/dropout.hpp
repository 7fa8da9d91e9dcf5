// Which probabilities dropout keeps: a hash of the seed and the score's place, so that every kernel of either pass, on
// any device and with any tiling, draws the same mask.
//
// Each query and each key of a head has a scrambled word, and a score's word is the scrambled XOR of the two. A kernel
// can therefore work out either side once and pay one scramble for each score.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf {

struct Dropout {
  const int64_t* seed;  // null: no dropout
  uint32_t threshold;   // a score whose word is under this is dropped
  float gain;           // 1 / (1 - the dropped share)
};

// A bijection in which each bit moves every other: the "lowbias32" constants that C. Wellons found.
SF_HOST_DEVICE constexpr uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352dU;
  x = (x ^ x >> 15) * 0x846ca68bU;
  return x ^ x >> 16;
}

// One head of one sequence. Queries and keys count from the sequence's first used row.
class DropoutDraw {
 public:
  // `head` is sequence * heads + the query head. Its two words are that step of SplitMix64.
  SF_HOST_DEVICE DropoutDraw(const Dropout& dropout, int64_t head) : threshold_(dropout.threshold) {
    uint64_t x = static_cast<uint64_t>(*dropout.seed) + static_cast<uint64_t>(head + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    x ^= x >> 31;
    query_base_ = static_cast<uint32_t>(x);
    key_base_ = static_cast<uint32_t>(x >> 32);
  }

  SF_HOST_DEVICE uint32_t query_word(uint32_t query) const { return scramble(query_base_ + query); }
  SF_HOST_DEVICE uint32_t key_word(uint32_t key) const { return scramble(key_base_ + key); }
  SF_HOST_DEVICE bool keeps(uint32_t of_query, uint32_t of_key) const {
    return scramble(of_query ^ of_key) >= threshold_;
  }

 private:
  uint32_t query_base_;
  uint32_t key_base_;
  uint32_t threshold_;
};

}  // namespace sf
