// Joins softmaxes over separate keys, and finishes a row.
#pragma once

#include "cuda/attention/decode/params.hpp"
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/math.cuh"

namespace sf::cuda::attention::decode {

// exp(score - maximum), which is 0 for a hidden score even if all are hidden. Scores stay in natural units, since a
// bias of the lowest float would overflow in others.
__device__ __forceinline__ float weight_of(float score, float maximum) {
  return ptx::exp2(kLog2E * (score - (maximum == -kInfinity ? 0 : maximum)));
}

// Where four columns of one row go. `query` is a row of q.
struct Target {
  uint16_t* out;
  float* lse;  // null unless it is wanted, and these are the first four

  __device__ __forceinline__ Target(const Params& params, int batch, int query, int head, int column)
      : out(params.out.at<uint16_t>(batch, query, head) + column),
        lse(column == 0 && params.lse.data != nullptr ? params.lse.at<float>(batch, query, head) : nullptr) {}
};

// Four columns of one row, over some keys.
struct alignas(16) Partial {
  float4 sums{};
  Totals totals{-kInfinity, 0};

  __device__ __forceinline__ void rebase(float maximum) {
    const float weight = weight_of(totals.maximum, maximum);
    totals = {maximum, totals.sum * weight};
    sums = {sums.x * weight, sums.y * weight, sums.z * weight, sums.w * weight};
  }

  // With one maximum for all, their weights do not wait for each other.
  template <int kCount>
  __device__ __forceinline__ void add(const Partial (&others)[kCount]) {
    float maximum = totals.maximum;
#pragma unroll
    for (const Partial& other : others) maximum = fmaxf(maximum, other.totals.maximum);
    rebase(maximum);
#pragma unroll
    for (const Partial& other : others) {
      const float weight = weight_of(other.totals.maximum, maximum);
      totals.sum = fmaf(other.totals.sum, weight, totals.sum);
      sums = {fmaf(other.sums.x, weight, sums.x), fmaf(other.sums.y, weight, sums.y),
              fmaf(other.sums.z, weight, sums.z), fmaf(other.sums.w, weight, sums.w)};
    }
  }

  __device__ __forceinline__ void add_sink(const Params& params, int head) {
    if (params.sinks.data == nullptr) return;
    const float score = static_cast<const float*>(params.sinks.data)[head * params.sinks.strides[0]];
    const Partial sink[] = {{.totals = {score, 1}}};
    add(sink);
  }

  __device__ __forceinline__ void finish(const Params& params, const Target& target) const {
    const float factor = totals.sum == 0 ? 0 : 1 / totals.sum;
    const Floats<4> values{sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    if (params.type == FloatType::kBFloat16) {
      Chunk<BFloat16, 4>::store(values, target.out, 0);
    } else {
      Chunk<Float16, 4>::store(values, target.out, 0);
    }
    if (target.lse != nullptr) *target.lse = totals.maximum + logf(totals.sum);
  }
};

}  // namespace sf::cuda::attention::decode
