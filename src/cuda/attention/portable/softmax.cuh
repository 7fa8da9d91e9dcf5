// The running softmax of a warp's queries.
#pragma once

#include <cfloat>

#include "cuda/attention/portable/tiles.cuh"

namespace sf::cuda::attention::portable {

// log2 of a score's weight, relative to a reference.
//
// If kScaled, both are in natural units, and are subtracted first: a bias of -1e9, or the lowest float, then cancels
// exactly. If not, the score is a bare dot product and the reference is in base 2, which takes one instruction.
template <bool kScaled>
__device__ __forceinline__ float log2_weight(float score, float reference, float log2_scale) {
  return kScaled ? (score - reference) * kLog2E : fmaf(score, log2_scale, -reference);
}

// A row's reference follows its maximum lazily: it moves only when a weight would pass 2^kSlack. So after the first
// step the lanes seldom have to agree on a maximum or to rescale the output, and a step has a single branch.
template <int kRows, bool kScaled>
class RunningSoftmax {
 public:
  __device__ __forceinline__ explicit RunningSoftmax(float log2_scale) : log2_scale_(log2_scale) {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) reference_[own] = -FLT_MAX, sum_[own] = 0;
  }

  // Turns scores into weights, and keeps `output` in step with them.
  template <int kKeys, int kWidth>
  __device__ __forceinline__ void weigh(WarpTile<kRows, kKeys>& scores, WarpTile<kRows, kWidth>& output) {
    float highest[kOwnRows] = {};
    scores.for_each([&](float score, int own, int at) { highest[own] = at == 0 ? score : fmaxf(highest[own], score); });
    float excess = exponent(highest[0], 0);
#pragma unroll
    for (int own = 1; own < kOwnRows; ++own) excess = fmaxf(excess, exponent(highest[own], own));

    if (__any_sync(kWholeWarp, excess > kSlack)) {
      float correction[kOwnRows];
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) correction[own] = follow(quad_max(highest[own]), own);
      output.for_each([&](float& value, int own, int) { value *= correction[own]; });
    }
    scores.for_each([&](float& score, int own, int) {
      score = ptx::exp2(exponent(score, own));
      sum_[own] += score;
    });
  }

  struct Total {
    float factor;  // for the output; 0 for a row without keys
    float lse;
  };

  // `sink` is -inf for none.
  __device__ __forceinline__ Total total(int own, float sink) const {
    const float sum = quad_sum(sum_[own]);
    const float lse = fmaf(ptx::log2(sum), kLn2, kScaled ? reference_[own] : reference_[own] * kLn2);
    const float factor = sum == 0 ? 0 : ptx::reciprocal(sum);
    if (sink == -kInfinity) return {factor, lse};
    const float top = fmaxf(lse, sink);
    const float of_keys = ptx::exp2((lse - top) * kLog2E);
    const float of_both = of_keys + ptx::exp2((sink - top) * kLog2E);
    return {factor * of_keys * ptx::reciprocal(of_both), fmaf(ptx::log2(of_both), kLn2, top)};
  }

 private:
  static constexpr int kOwnRows = kRows / 8;
  static constexpr float kSlack = 8;

  __device__ __forceinline__ float exponent(float score, int own) const {
    return log2_weight<kScaled>(score, reference_[own], log2_scale_);
  }

  // Returns what the row's earlier weights have to be multiplied by. Rounding up keeps the largest weight finite.
  __device__ __forceinline__ float follow(float maximum, int own) {
    const float before = reference_[own];
    if (exponent(maximum, own) > kSlack) reference_[own] = kScaled ? maximum : __fmul_ru(maximum, log2_scale_);
    const float correction = ptx::exp2((before - reference_[own]) * (kScaled ? kLog2E : 1));
    sum_[own] *= correction;
    return correction;
  }

  float log2_scale_;
  float reference_[kOwnRows];  // finite, so that a row of -inf gives weights of 0 and no NaN
  float sum_[kOwnRows];        // over this lane's columns only
};

}  // namespace sf::cuda::attention::portable
