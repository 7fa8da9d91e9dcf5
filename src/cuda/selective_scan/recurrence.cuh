// The arithmetic of the scan, on real or complex values.
#pragma once

#include <array>
#include <concepts>

#include "cuda/common/activation.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shuffle.cuh"
#include "cuda/selective_scan/params.hpp"

namespace sf::cuda::scan {

struct Complex {
  float re, im;
};

template <class Value>
inline constexpr int kPartsOf = sizeof(Value) / sizeof(float);

__device__ __forceinline__ Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
__device__ __forceinline__ Complex operator*(float a, Complex b) { return {a * b.re, a * b.im}; }
__device__ __forceinline__ Complex operator*(Complex a, Complex b) {
  return {fmaf(a.re, b.re, -a.im * b.im), fmaf(a.re, b.im, a.im * b.re)};
}

__device__ __forceinline__ float conjugate(float a) { return a; }
__device__ __forceinline__ Complex conjugate(Complex a) { return {a.re, -a.im}; }

// a b + c.
__device__ __forceinline__ float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ Complex multiply_add(float a, Complex b, Complex c) {
  return {fmaf(a, b.re, c.re), fmaf(a, b.im, c.im)};
}
__device__ __forceinline__ Complex multiply_add(Complex a, Complex b, Complex c) {
  return {fmaf(a.re, b.re, fmaf(-a.im, b.im, c.re)), fmaf(a.re, b.im, fmaf(a.im, b.re, c.im))};
}

// Re(a b) + c.
__device__ __forceinline__ float add_real_part(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ float add_real_part(Complex a, Complex b, float c) {
  return fmaf(a.re, b.re, fmaf(-a.im, b.im, c));
}

__device__ __forceinline__ float part(float value, int) { return value; }
__device__ __forceinline__ float part(Complex value, int index) { return index == 0 ? value.re : value.im; }

// The value whose parts lie `stride` floats apart.
template <class Value>
__device__ __forceinline__ Value read_value(const float* parts, int stride = 1) {
  if constexpr (std::same_as<Value, Complex>) {
    return {parts[0], parts[stride]};
  } else {
    return parts[0];
  }
}

template <class Value>
__device__ __forceinline__ void write_value(Value value, float* parts, int stride = 1) {
#pragma unroll
  for (int i = 0; i < kPartsOf<Value>; ++i) parts[i * stride] = part(value, i);
}

// exp(dt A).
__device__ __forceinline__ float decay(float dt, float A) { return ptx::exp2(dt * (A * kLog2E)); }

__device__ __forceinline__ Complex decay(float dt, Complex A) {
  // Errors of phase do not fade as those of size do, so what the angle loses to rounding is turned in afterwards.
  constexpr float kPi = 3.14159274F;
  constexpr float kPiTail = -8.74227766e-8F;
  const float half_turns = dt * A.im * (1 / kPi);
  const float lost = fmaf(-half_turns, kPiTail, fmaf(-half_turns, kPi, dt * A.im));
  float sine, cosine;
  sincospif(half_turns, &sine, &cosine);
  return decay(dt, A.re) * Complex{fmaf(-lost, sine, cosine), fmaf(lost, cosine, sine)};
}

// One state's decays over a segment.
template <class Value, size_t kRun>
struct Decays {
  Value A;
  Value each[kRun];
  Value product;

  // `span` is the sum of dt.
  __device__ __forceinline__ Decays(Value rate, const std::array<float, kRun>& dt, float span) : A(rate) {
#pragma unroll
    for (int t = 0; t < kRun; ++t) each[t] = decay(dt[t], A);
    if constexpr (std::same_as<Value, float>) {
      product = decay(span, A);
    } else {
      product = each[0];  // the rounding of span would cost too much phase
#pragma unroll
      for (int t = 1; t < kRun; ++t) product = product * each[t];
    }
  }
};

// Softplus as accurate as T needs. For the 16-bit types a shorter fit of log(1 + e) / e will do: within 7e-5 of its
// size.
template <class T>
__device__ __forceinline__ float softplus_for(float x) {
  if constexpr (HalfWidth<T>) {
    const float e = ptx::exp2(-kLog2E * fabsf(x));
    const float ratio =
        fmaf(fmaf(fmaf(fmaf(0.0431061983F, e, -0.161362916F), e, 0.309224665F), e, -0.497774482F), e, 1.0F);
    return fmaf(ratio, e, fmaxf(x, 0.0F));
  } else {
    return softplus(x);
  }
}

// A thread's place in its block. A warp's channels are the lanes' low bits: that lets pairs of lanes share each read
// of B and C, and is the axis that a tensor core sums over.
struct Lane {
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree
  int segment = threadIdx.x % 32 / kWarpChannels;
  int channel = threadIdx.x / 32 * kWarpChannels + threadIdx.x % kWarpChannels;
};

enum class Direction : uint8_t { kLater, kEarlier };

template <class Value>
__device__ __forceinline__ Value shuffle(Value value, const auto& move) {
  if constexpr (std::same_as<Value, Complex>) {
    return {move(value.re), move(value.im)};
  } else {
    return move(value);
  }
}

// The sum over a channel's segments, in every one of them.
__device__ __forceinline__ float sum_segments(float value) {
#pragma unroll
  for (int lanes = kWarpChannels; lanes < 32; lanes *= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

// Each segment maps what enters it to `factor` times that plus `local`; the first has already taken in the carry.
// Returns what enters each segment, except to the first, which gets what leaves the last.
template <Direction kTowards, class Value>
__device__ __forceinline__ Value scan_segments(Value factor, Value local) {
  constexpr bool kLater = kTowards == Direction::kLater;
#pragma unroll
  for (int lanes = kWarpChannels; lanes < 32; lanes *= 2) {
    const auto add = [lanes](float sum, float times, float value) {
      return kLater ? ptx::add_from_below(sum, times, value, lanes) : ptx::add_from_above(sum, times, value, lanes);
    };
    if constexpr (std::same_as<Value, Complex>) {
      local = {add(add(local.re, -factor.im, local.im), factor.re, local.re),
               add(add(local.im, factor.im, local.re), factor.re, local.im)};
    } else {
      local = add(local, factor, local);
    }
    if (2 * lanes < 32) {
      factor = factor * shuffle(factor, [lanes](float value) {
                 return kLater ? __shfl_up_sync(kWholeWarp, value, lanes) : __shfl_down_sync(kWholeWarp, value, lanes);
               });
    }
  }
  const int source = threadIdx.x + (kLater ? 32 - kWarpChannels : kWarpChannels);
  return shuffle(local, [source](float value) { return __shfl_sync(kWholeWarp, value, source); });
}

}  // namespace sf::cuda::scan
