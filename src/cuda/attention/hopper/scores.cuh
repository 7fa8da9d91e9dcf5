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
// Weights are taken relative to a reference, which starts as the maximum of the row's first block. Later blocks look
// for no maximum: they form their weights, and only if those add up to more than kLargestSum does the reference move
// and the block start again. A row's result does not depend on the other rows of its warp.
class OnlineSoftmax {
 public:
  // The weights of a row's first scores.
  template <HalfWidth T, int kKeys>
  __device__ __forceinline__ void start(RegisterOperand<T, kKeys>& weights, const Accumulator<kKeys>& scores,
                                        float log2_scale) {
    const Pair highest = scaled_maxima(scores, log2_scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) reference_[half] = fmaxf(highest.of[half], kLowestReference);
    const Pair sums = exponentiate(weights, scores, log2_scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) sum_[half] = sums.of[half];
  }

  // The weights of further scores. `output` has been summed with all the earlier ones, and follows the reference.
  template <HalfWidth T, int kKeys, int kColumns>
  __device__ __forceinline__ void update(RegisterOperand<T, kKeys>& weights, const Accumulator<kKeys>& scores,
                                         float log2_scale, Accumulator<kColumns>& output) {
    Pair sums = exponentiate(weights, scores, log2_scale);
    if (__any_sync(kWholeWarp, fmaxf(sums.of[0], sums.of[1]) > kLargestSum)) [[unlikely]] {
      const Pair highest = scaled_maxima(scores, log2_scale);
      float correction[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float reference = quad_max(sums.of[half]) > kLargestSum ? highest.of[half] : reference_[half];
        correction[half] = ptx::exp2(reference_[half] - reference);
        reference_[half] = reference;
        sum_[half] *= correction[half];
      }
      output.for_each([&](float& value, int half, int) { value *= correction[half]; });
      sums = exponentiate(weights, scores, log2_scale);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) sum_[half] += sums.of[half];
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
  static constexpr float kLargestSum = 4096;         // of one thread's weights in a block; each then fits float16
  static constexpr float kLowestReference = -1e38F;  // finite, so that a row of -inf gives weights of 0 and no NaN

  struct Pair {
    float of[2];
  };

  // Rounded up, so that the weight of the maximum cannot overflow, however large the scores of a faint block are.
  template <int kKeys>
  static __device__ __forceinline__ Pair scaled_maxima(const Accumulator<kKeys>& scores, float log2_scale) {
    float highest[4] = {scores.values[0], scores.values[1], scores.values[2], scores.values[3]};  // two chains a row
#pragma unroll
    for (int i = 4; i < scores.kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores.values[i]);
    return {{__fmul_ru(quad_max(fmaxf(highest[0], highest[1])), log2_scale),
             __fmul_ru(quad_max(fmaxf(highest[2], highest[3])), log2_scale)}};
  }

  // Returns the sums of this thread's weights.
  template <HalfWidth T, int kKeys>
  __device__ __forceinline__ Pair exponentiate(RegisterOperand<T, kKeys>& weights, const Accumulator<kKeys>& scores,
                                               float log2_scale) const {
    Pair sums;
#pragma unroll
    for (int pair = 0; pair < scores.kCount / 2; ++pair) {
      const int half = pair % 2;
      const float left = ptx::exp2(fmaf(scores.values[2 * pair], log2_scale, -reference_[half]));
      const float right = ptx::exp2(fmaf(scores.values[2 * pair + 1], log2_scale, -reference_[half]));
      weights.pairs[pair / 4][pair % 4] = ptx::pack<T>(left, right);
      sums.of[half] = pair < 2 ? left + right : sums.of[half] + (left + right);
    }
    return sums;
  }

  float reference_[2];
  float sum_[2];  // this thread's columns only
};

}  // namespace sf::cuda::attention::hopper
