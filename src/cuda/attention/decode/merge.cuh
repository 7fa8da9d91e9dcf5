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

// Four columns of one row, over some keys.
struct alignas(16) Partial {
  float4 sums{};
  Totals totals{-kInfinity, 0};

  __device__ __forceinline__ void add(const Partial& other) {
    const float maximum = fmaxf(totals.maximum, other.totals.maximum);
    const float ours = weight_of(totals.maximum, maximum);
    const float theirs = weight_of(other.totals.maximum, maximum);
    const auto join = [&](float a, float b) { return fmaf(a, ours, b * theirs); };
    totals = {maximum, join(totals.sum, other.totals.sum)};
    sums = {join(sums.x, other.sums.x), join(sums.y, other.sums.y), join(sums.z, other.sums.z),
            join(sums.w, other.sums.w)};
  }

  __device__ __forceinline__ void add_sink(const Params& params, int head) {
    if (params.sinks.data == nullptr) return;
    add({.totals = {static_cast<const float*>(params.sinks.data)[head * params.sinks.strides[0]], 1}});
  }

  // `query` is a row of q.
  __device__ __forceinline__ void finish(const Params& params, int batch, int query, int head, int column) const {
    const float factor = totals.sum == 0 ? 0 : 1 / totals.sum;
    const Floats<4> values{sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    uint16_t* out = params.out.at<uint16_t>(batch, query, head);
    if (params.type == FloatType::kBFloat16) {
      Chunk<BFloat16, 4>::store(values, out, column);
    } else {
      Chunk<Float16, 4>::store(values, out, column);
    }
    if (column == 0 && params.lse.data != nullptr) {
      *params.lse.at<float>(batch, query, head) = totals.maximum + logf(totals.sum);
    }
  }
};

}  // namespace sf::cuda::attention::decode
