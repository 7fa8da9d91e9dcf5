// The keys that a query's position lets it see: causal masks, windows and chunks. For host and device code alike; Int
// is int on a GPU, where lengths stay under 2^29, and int64_t on the CPU.
#pragma once

#include <algorithm>

#include "core/integer.hpp"

namespace sf {

// The rule, for all sequences of a call. An unbounded side holds the longest length, which no distance reaches.
template <class Int>
struct Reach {
  Int left;
  Int right;
  Int chunk;     // 0: none
  Int top_left;  // nonzero: the first query stands at the first key, and not the last at the last
};

// The rule, for one sequence. All four bounds rise with their argument, so a tile's first and last rows give the
// bounds of the tile. They stay within the sequence, and an empty range may end before it begins.
template <class Int>
struct Band {
  Reach<Int> reach;
  Int queries;
  Int keys;

  SF_HOST_DEVICE Int position(Int query) const { return reach.top_left ? query : query + keys - queries; }

  SF_HOST_DEVICE Int key_begin(Int query) const {
    const Int p = position(query);
    return within(reach.chunk ? std::max(p - reach.left, chunk_start(p)) : p - reach.left, keys);
  }

  SF_HOST_DEVICE Int key_end(Int query) const {
    const Int p = position(query);
    const Int end = p + reach.right + 1;
    return within(reach.chunk ? std::min(end, chunk_start(p) + reach.chunk) : end, keys);
  }

  SF_HOST_DEVICE Int query_begin(Int key) const {
    const Int p = reach.chunk ? std::max(key - reach.right, chunk_start(key)) : key - reach.right;
    return within(p - position(0), queries);
  }

  SF_HOST_DEVICE Int query_end(Int key) const {
    const Int end = key + reach.left + 1;
    return within((reach.chunk ? std::min(end, chunk_start(key) + reach.chunk) : end) - position(0), queries);
  }

 private:
  static SF_HOST_DEVICE Int within(Int value, Int length) { return value < 0 ? 0 : std::min(value, length); }

  // Any chunk below zero does for a position there: it holds no key.
  SF_HOST_DEVICE Int chunk_start(Int p) const { return p < 0 ? -reach.chunk : p - p % reach.chunk; }
};

}  // namespace sf
