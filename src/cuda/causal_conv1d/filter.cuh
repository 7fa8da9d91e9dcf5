// One channel's filter and the arithmetic that every kernel does with it. Taps are numbered by lag: 0 is the token
// itself, and the weight tensor's last column.
#pragma once

#include <cstdint>

#include "cuda/causal_conv1d/params.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/math.cuh"

namespace sf::cuda::conv {

template <class T>
__device__ __forceinline__ T* at(const Activations& tensor, uint32_t row, uint32_t channel, int token = 0) {
  return static_cast<T*>(tensor.data) +
         (row * tensor.strides[0] + channel * tensor.strides[1] + token * tensor.strides[2]);
}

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

  // Those of tokens with the same id, and none if that is negative. id_at(lag) is the id of the token at that lag.
  template <class IdAt>
  __device__ __forceinline__ Taps within_sequence(const IdAt& id_at) const {
    Taps taps;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps.on[lag] = on[lag] && id_at(0) >= 0 && id_at(lag) == id_at(0);
    return taps;
  }
};

// One predicated instruction. A factor of zero in place of `on` would let NaN through.
__device__ __forceinline__ void add_product(float& sum, float a, float b, bool on) {
  if (on) sum = fmaf(a, b, sum);
}

// The filters of kChannels adjacent channels. All loads are in flight together.
template <int kTaps, int kChannels>
__device__ __forceinline__ void load_filters(const FilterParams& p, uint32_t channel,
                                             Filter<kTaps> (&filters)[kChannels]) {
  AnyChunk<1> biases[kChannels];
  if (p.bias.data != nullptr) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) biases[c].load(p.bias, (channel + c) * p.bias.strides[0]);
  }
  const auto load_weights = [&]<class T>(T) {
    const auto taps = Taps<kTaps>::of_width(p.width);
    const T* newest =
        static_cast<const T*>(p.weight.data) + (channel * p.weight.strides[0] + (p.width - 1) * p.weight.strides[1]);
#pragma unroll
    for (int c = 0; c < kChannels; ++c, newest += p.weight.strides[0]) {
      const T* weight = newest;
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag, weight -= p.weight.strides[1]) {
        filters[c].weight[lag] = ptx::to_float(taps.on[lag] ? *weight : T{});
      }
    }
  };
  if (p.weight.type == FloatType::kFloat32) {
    load_weights(float{});
  } else if (p.weight.type == FloatType::kBFloat16) {
    load_weights(BFloat16{});
  } else {
    load_weights(Float16{});
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) filters[c].bias = biases[c].floats(p.bias)[0];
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

// Defines sf_causal_conv1d_<name>, a call of the function given last, with registers for `blocks` on a multiprocessor.
#define SF_CONV_KERNEL(name, Arguments, blocks, ...)                 \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks)     \
      sf_causal_conv1d_##name(const __grid_constant__ Arguments p) { \
    __VA_ARGS__(p);                                                  \
  }

// Expands KERNELS(element type, dtype's name, taps) for every variant.
#define SF_CONV_VARIANTS(KERNELS)      \
  KERNELS(float, f32, 4)               \
  KERNELS(float, f32, 8)               \
  KERNELS(sf::cuda::Float16, f16, 4)   \
  KERNELS(sf::cuda::Float16, f16, 8)   \
  KERNELS(sf::cuda::BFloat16, bf16, 4) \
  KERNELS(sf::cuda::BFloat16, bf16, 8)
