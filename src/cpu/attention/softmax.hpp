// The softmax of rows of scores, a block of keys at a time. Lengths count as whole vectors.
//
// Scores stay in natural units until their row's maximum is taken off. A weight of one then comes out as exactly one
// in both passes, however large the scores are.
#pragma once

#include <cstdint>
#include <limits>

#include "cpu/matrix.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// The maximum of a row that has seen no key. It is finite, so that a masked score minus it is not NaN.
inline constexpr float kNoScore = std::numeric_limits<float>::lowest();

// Independent vectors that a loop keeps in flight, to hide the latency of each.
inline constexpr int kChains = 4;
inline constexpr int64_t kChainedLanes = int64_t{kChains} * kLanes;

HWY_INLINE float row_maximum(const float* scores, int64_t keys, float so_far) {
  Vec maxima[kChains];
  SF_UNROLL for (Vec& maximum : maxima) maximum = splat(so_far);
  int64_t key = 0;
  for (; key + kChainedLanes <= keys; key += kChainedLanes) {
    SF_UNROLL for (int64_t i = 0; i < kChains; ++i) maxima[i] = hn::Max(maxima[i], load(scores + key + i * kLanes));
  }
  for (; key < keys; key += kLanes) maxima[0] = hn::Max(maxima[0], load(scores + key));
  return max_of_lanes(hn::Max(hn::Max(maxima[0], maxima[1]), hn::Max(maxima[2], maxima[3])));
}

// Replaces scores by e^(score - maximum), and calls use(key, weight) for each vector of those in turn.
template <int kCount = kChains, class Use>
HWY_INLINE void weigh_row(float* scores, int64_t keys, Vec maximum, const Use& use, int64_t key = 0) {
  constexpr int64_t kStep = int64_t{kCount} * kLanes;
  for (; key + kStep - kLanes < keys; key += kStep) {
    Vec weights[kCount];
    SF_UNROLL for (int64_t i = 0; i < kCount; ++i) {
      weights[i] = (load(scores + key + i * kLanes) - maximum) * splat(kLog2E);
    }
    exp2_bounded(weights);
    SF_UNROLL for (int64_t i = 0; i < kCount; ++i) {
      store(weights[i], scores + key + i * kLanes);
      use(key + i * kLanes, weights[i]);
    }
  }
  if constexpr (kCount > 1) weigh_row<1>(scores, keys, maximum, use, key);
}

// The same, returning the sum of the weights.
HWY_INLINE float exponentiate_row(float* scores, int64_t keys, float maximum) {
  Vec sum = zeros();
  weigh_row(scores, keys, splat(maximum), [&](int64_t /*key*/, Vec weight) HWY_ATTR { sum += weight; });
  return sum_of_lanes(sum);
}

// What rows have gathered so far: out is the sum of e^(score - maximum) v, and `sums` that of the weights alone.
struct RunningSoftmax {
  Matrix out;
  float* maxima;
  float* sums;

  RunningSoftmax from(int64_t row) const { return {out.from(row), maxima + row, sums + row}; }
};

// Turns a block of scores into weights and brings `state` to the new maxima. The caller then adds weights v to out.
template <int64_t kMaxRows>
void advance_softmax(Matrix scores, int64_t rows, int64_t keys, RunningSoftmax state, int64_t value_size) {
  // Each step runs over all rows, so that no row waits for its own reduction across lanes.
  float decays[round_up(kMaxRows, kLanes)] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const float maximum = row_maximum(scores[row], keys, state.maxima[row]);
    decays[row] = state.maxima[row] - maximum;
    state.maxima[row] = maximum;
  }
  exponentiate_row(decays, rows, 0);
  for (int64_t row = 0; row < rows; ++row) {
    if (decays[row] != 1) scale_row(state.out[row], value_size, decays[row]);
    state.sums[row] = state.sums[row] * decays[row] + exponentiate_row(scores[row], keys, state.maxima[row]);
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
