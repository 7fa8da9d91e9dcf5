// One channel's filter and the arithmetic that every kernel does with it. Taps are numbered by lag: 0 is the token
// itself, and the weight tensor's last column.
#pragma once

#include <cstdint>

#include "cuda/causal_conv1d/params.hpp"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/math.cuh"

namespace sf::cuda::conv {

template <int kTaps>
struct Filter {
  float weight[kTaps];
  float bias;
};

// Which lags count for one token.
template <int kTaps>
struct Taps {
  bool on[kTaps];

  __device__ __forceinline__ static Taps of_width(int width) {
    constexpr int kLeastWidth = kTaps == kFewTaps ? 2 : kFewTaps + 1;
    Taps taps;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps.on[lag] = lag < kLeastWidth || lag < width;
    return taps;
  }

  // Those of tokens with the same id as the one at `id`, and none if that is negative.
  __device__ __forceinline__ Taps within_sequence(const int32_t* id) const {
    Taps taps;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps.on[lag] = on[lag] & (id[0] >= 0) & (id[-lag] == id[0]);
    return taps;
  }
};

// One predicated instruction. A factor of zero in place of `on` would let NaN through.
__device__ __forceinline__ void add_product(float& sum, float a, float b, bool on) {
  if (on) sum = fmaf(a, b, sum);
}

// The filters of kChannels adjacent channels. All loads are issued before any value is converted.
template <int kTaps, int kChannels>
__device__ __forceinline__ void load_filters(const FilterParams& p, uint32_t channel,
                                             Filter<kTaps> (&filters)[kChannels]) {
  const auto load = [](const Coefficients& from, int64_t offset) {
    const char* address = from.data + offset;
    return from.format == Coefficients::kFloat32 ? *reinterpret_cast<const uint32_t*>(address)
                                                 : uint32_t{*reinterpret_cast<const uint16_t*>(address)};
  };
  const auto convert = [](const Coefficients& from, uint32_t bits) {
    const float wide = __uint_as_float(bits << (from.format == Coefficients::kBFloat16 ? 16 : 0));
    return from.format == Coefficients::kFloat16 ? ptx::to_float(Float16{static_cast<uint16_t>(bits)}) : wide;
  };
  uint32_t bits[kChannels][kTaps + 1];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const int64_t row = (channel + c) * p.weight.channel_bytes;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag)
      bits[c][lag] = load(p.weight, row + max(p.width - 1 - lag, 0) * p.weight.tap_bytes);
    bits[c][kTaps] = p.bias.data != nullptr ? load(p.bias, (channel + c) * p.bias.channel_bytes) : 0;
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) filters[c].weight[lag] = convert(p.weight, bits[c][lag]);
    filters[c].bias = convert(p.bias, bits[c][kTaps]);
  }
}

template <int kTaps>
__device__ __forceinline__ Filter<kTaps> load_filter(const FilterParams& p, uint32_t channel) {
  Filter<kTaps> filters[1];
  load_filters(p, channel, filters);
  return filters[0];
}

// Here and below, `x` points at the token in an array of registers that holds the ones before it too.
template <int kTaps>
__device__ __forceinline__ float preactivation(const Filter<kTaps>& filter, const float* x, const Taps<kTaps>& taps) {
  float z = fmaf(filter.weight[0], x[0], filter.bias);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) add_product(z, filter.weight[lag], x[-lag], taps.on[lag]);
  return z;
}

__device__ __forceinline__ float sigmoid(float z) { return ptx::reciprocal(1.0F + ptx::exp2(z * -kLog2E)); }

template <int kTaps>
__device__ __forceinline__ float output(const Filter<kTaps>& filter, const float* x, const Taps<kTaps>& taps,
                                        bool silu) {
  const float z = preactivation(filter, x, taps);
  const float activated = z * sigmoid(z);
  return !taps.on[0] ? 0.0F : silu ? activated : z;
}

// The gradient of the preactivation.
template <int kTaps>
__device__ __forceinline__ float slope(const Filter<kTaps>& filter, const float* x, const Taps<kTaps>& taps, bool silu,
                                       float dout) {
  const float z = preactivation(filter, x, taps);
  const float s = sigmoid(z);
  const float through_silu = dout * s * fmaf(z, 1.0F - s, 1.0F);
  return silu ? through_silu : dout;
}

// Adds one token's share to the filter's gradient.
template <int kTaps>
__device__ __forceinline__ void accumulate(Filter<kTaps>& sums, const float* x, const Taps<kTaps>& taps, float dz) {
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) add_product(sums.weight[lag], dz, x[-lag], taps.on[lag]);
  if (taps.on[0]) sums.bias += dz;
}

// Where a share of the gradient goes in Params::sums. Lag -1 stands for the bias.
__device__ __forceinline__ float* sum_address(const Params& p, uint32_t row, int lag, uint32_t channel) {
  const int width = p.filter.width;
  return p.sums + (int64_t{row} * (width + 1) + (width - 1 - lag)) * p.filter.channels + channel;
}

}  // namespace sf::cuda::conv

// Expands KERNELS(element type, dtype's name, taps) for every variant.
#define SF_CONV_VARIANTS(KERNELS)      \
  KERNELS(float, f32, 4)               \
  KERNELS(float, f32, 8)               \
  KERNELS(sf::cuda::Float16, f16, 4)   \
  KERNELS(sf::cuda::Float16, f16, 8)   \
  KERNELS(sf::cuda::BFloat16, bf16, 4) \
  KERNELS(sf::cuda::BFloat16, bf16, 8)
