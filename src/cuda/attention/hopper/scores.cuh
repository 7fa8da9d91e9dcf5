// What happens to a tile of scores between two products: the mask, and the softmax.
#pragma once

#include "cuda/attention/hopper/block.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/register_tile.cuh"

namespace sf::cuda::attention::hopper {

// This thread's upper row and first column, worked out on the spot: few steps have a mask, and all lack registers.
__device__ __forceinline__ int2 own_corner(int first_row, int first_column) {
  const int thread = ptx::fresh_thread_index() % kWarpgroupThreads;
  return {first_row + thread / 32 * 16 + thread % 32 / 4, first_column + thread % 4 * 2};
}

// Sets hidden scores to -inf, in a tile whose rows are queries. Most tiles have none, and pay one branch.
template <int kKeys>
__device__ __forceinline__ void mask(Accumulator<kKeys>& scores, const Extent& extent, int first_query, int first_key) {
  const bool early = first_key < extent.clear_begin;
  const bool late = first_key + kKeys > extent.clear_end;
  if (!(early || late)) return;
  const auto [query, key] = own_corner(first_query, first_key);
  if (early) {
    const int low = extent.work->low + query - key;
    scores.for_each([&](float& score, int half, int column) { score = column - 8 * half >= low ? score : -kInfinity; });
  }
  if (late) {
    const int end[2] = {extent.work->key_end(query) - key, extent.work->key_end(query + 8) - key};
    scores.for_each([&](float& score, int half, int column) { score = column < end[half] ? score : -kInfinity; });
  }
}

// The same for a tile whose rows are keys.
template <int kQueries>
__device__ __forceinline__ void mask_transposed(Accumulator<kQueries>& scores, const Extent& extent, int first_query,
                                                int first_key) {
  const bool early = first_query < extent.clear_begin;
  const bool late = first_query + kQueries > extent.clear_end;
  if (!(early || late)) return;
  const auto [key, query] = own_corner(first_key, first_query);
  if (early) {
    const int begin[2] = {extent.work->query_begin(key) - query, extent.work->query_begin(key + 8) - query};
    scores.for_each([&](float& score, int half, int column) { score = column >= begin[half] ? score : -kInfinity; });
  }
  if (late) {
    const int top = key - query - extent.work->low;
    scores.for_each([&](float& score, int half, int column) { score = column - 8 * half <= top ? score : -kInfinity; });
  }
}

// The running softmax of a thread's two rows, in base 2.
//
// Weights are taken relative to a reference that follows the row's maximum lazily: it moves only when a score passes
// it by more than kSlack. So weights stay under 2^kSlack, and after the first block the quad seldom has to agree on
// a maximum or rescale its output. A row's result does not depend on the other rows of its warp.
class OnlineSoftmax {
 public:
  // Turns a row's first scores into weights.
  template <int kKeys>
  __device__ __forceinline__ void start(Accumulator<kKeys>& scores, float log2_scale) {
    const Pair highest = own_maxima(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reference_[half] = fmaxf(scaled(quad_max(highest.of[half]), log2_scale), kLowestReference);
      sum_[half] = 0;
    }
    exponentiate(scores, log2_scale);
  }

  // Turns further scores into weights. If it returns true, for the whole warp, what was summed with the earlier
  // weights has to go through rescale().
  template <int kKeys>
  __device__ __forceinline__ bool update(Accumulator<kKeys>& scores, float log2_scale) {
    const Pair highest = own_maxima(scores);
    const auto passes = [&](float score, int half) { return fmaf(score, log2_scale, -reference_[half]) > kSlack; };
    const bool moved = __any_sync(kWholeWarp, passes(highest.of[0], 0) | passes(highest.of[1], 1));
    if (moved) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float maximum = quad_max(highest.of[half]);
        const float reference = passes(maximum, half) ? scaled(maximum, log2_scale) : reference_[half];
        correction_[half] = ptx::exp2(reference_[half] - reference);
        reference_[half] = reference;
        sum_[half] *= correction_[half];
      }
    }
    exponentiate(scores, log2_scale);
    return moved;
  }

  template <int kColumns>
  __device__ __forceinline__ void rescale(Accumulator<kColumns>& output) const {
    output.for_each([&](float& value, int half, int) { value *= correction_[half]; });
  }

  struct Total {
    float inverse;  // of the sum of the weights; 0 for a row without keys
    float lse;

    // With one more score, which has no value.
    __device__ __forceinline__ Total with_sink(float sink) const {
      if (sink == -kInfinity) return *this;
      const float lesser = ptx::exp2(-fabsf(lse - sink) * kLog2E);
      return {inverse * (lse < sink ? lesser : 1) * ptx::reciprocal(1 + lesser),
              fmaxf(lse, sink) + ptx::log2(1 + lesser) * kLn2};
    }
  };

  __device__ __forceinline__ Total total(int half) const {
    const float sum = quad_sum(sum_[half]);
    return {sum == 0 && reference_[half] == kLowestReference ? 0 : ptx::reciprocal(sum),
            (reference_[half] + ptx::log2(sum)) * kLn2};
  }

 private:
  static constexpr float kSlack = 8;
  static constexpr float kLowestReference = -1e38F;  // finite, so that a row of -inf gives weights of 0 and no NaN

  struct Pair {
    float of[2];
  };

  // Rounded up, so that the weight of the maximum cannot overflow, however large the scores of a faint block are.
  static __device__ __forceinline__ float scaled(float maximum, float log2_scale) {
    return __fmul_ru(maximum, log2_scale);
  }

  // Two chains a row, to halve the latency.
  template <int kKeys>
  static __device__ __forceinline__ Pair own_maxima(const Accumulator<kKeys>& scores) {
    float highest[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};
#pragma unroll
    for (int i = 4; i < scores.kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores.values[i]);
    return {{fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3])}};
  }

  template <int kKeys>
  __device__ __forceinline__ void exponentiate(Accumulator<kKeys>& scores, float log2_scale) {
    scores.for_each([&](float& score, int half, int) {
      score = ptx::exp2(fmaf(score, log2_scale, -reference_[half]));
      sum_[half] += score;
    });
  }

  float reference_[2];
  float sum_[2];  // this thread's columns only
  float correction_[2];
};

}  // namespace sf::cuda::attention::hopper
