// The arithmetic of the scan, on real or complex values.
#pragma once

#include <array>
#include <concepts>

#include "cuda/common/activation.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shuffle.cuh"
#include "cuda/ptx/warpgroup.cuh"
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

// The product of a segment's decays. `span` is the sum of its dt.
template <class Value, size_t kRun>
__device__ __forceinline__ Value whole_decay(Value A, const std::array<Value, kRun>& decays, float span) {
  if constexpr (std::same_as<Value, float>) {
    return decay(span, A);
  } else {
    Value product = decays[0];  // the rounding of span would cost too much phase
#pragma unroll
    for (int t = 1; t < kRun; ++t) product = product * decays[t];
    return product;
  }
}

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
// It is worked out where it is used: see ptx::fresh_thread_index.
struct Lane {
  unsigned thread = ptx::fresh_thread_index();
  int warp = thread / 32;
  int segment = thread % 32 / kWarpChannels;
  int channel = thread / 32 * kWarpChannels + thread % kWarpChannels;
};

// Keeps a value in a register, where the compiler would work it out again from the thread's index at each use.
__device__ __forceinline__ int held(int value) { return __shfl_sync(kWholeWarp, value, threadIdx.x); }

template <class T>
__device__ __forceinline__ T* held(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(held(__cvta_generic_to_shared(shared)))));
}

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
template <class Value>
__device__ __forceinline__ Value scan_segments(Value factor, Value local) {
#pragma unroll
  for (int lanes = kWarpChannels; lanes < 32; lanes *= 2) {
    const auto add = [lanes](float sum, float times, float value) {
      return ptx::add_from_below(sum, times, value, lanes);
    };
    if constexpr (std::same_as<Value, Complex>) {
      local = {add(add(local.re, -factor.im, local.im), factor.re, local.re),
               add(add(local.im, factor.im, local.re), factor.re, local.im)};
    } else {
      local = add(local, factor, local);
    }
    if (2 * lanes < 32) {
      factor = factor * shuffle(factor, [lanes](float value) { return __shfl_up_sync(kWholeWarp, value, lanes); });
    }
  }
  const int source = threadIdx.x + 32 - kWarpChannels;
  return shuffle(local, [source](float value) { return __shfl_sync(kWholeWarp, value, source); });
}

// The backward pass scans both ways at once. Level k joins runs of 2^k segments in pairs, across a seam: the state
// crosses it towards the later run, and its gradient towards the earlier one.
inline constexpr int kLevels = 3;
static_assert(kSegments == 1 << kLevels);

// What lies between a segment and its seam at each level, given what each segment spans: a time or a decay.
template <class Value>
__device__ __forceinline__ std::array<Value, kLevels> to_seams(Value span, Value nothing, const auto& join) {
  std::array<Value, kLevels> between{nothing};
  Value before = nothing, after = nothing;
#pragma unroll
  for (int level = 1; level < kLevels; ++level) {
    const int lanes = kWarpChannels << (level - 1);
    const Value other = shuffle(span, [lanes](float value) { return __shfl_xor_sync(kWholeWarp, value, lanes); });
    if ((threadIdx.x & lanes) != 0) {
      before = join(before, other);
    } else {
      after = join(after, other);
    }
    span = join(span, other);
    between[level] = (threadIdx.x & 2 * lanes) != 0 ? before : after;
  }
  return between;
}

// A state and its gradient, at opposite ends of a segment.
template <class Value>
struct Ends {
  Value state, gradient;
};

class Seams {
 public:
  __device__ __forceinline__ Seams() : segment_(held(Lane().segment)) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const int lanes = kWarpChannels << level, within = lanes - kWarpChannels;
      const int across = threadIdx.x ^ lanes;
      neighbours_[level] = held(is_later(level) ? across | within : across & ~within);
    }
  }

  __device__ __forceinline__ int segment() const { return segment_; }

  // Returns what enters each segment. `carried` enters the chunk, and is zero but in the first and last segment.
  // `added` is what leaves a segment if nothing enters. At each level one shuffle serves both directions, since the
  // two lanes that touch a seam each offer what the other side needs.
  template <class Value>
  __device__ __forceinline__ Ends<Value> scan(Ends<Value> carried, const Ends<Value>& added, Value whole,
                                              const std::array<Value, kLevels>& to_seam) const {
    auto& [h, g] = carried;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Value offered =
          is_later(level) ? multiply_add(conjugate(whole), g, added.gradient) : multiply_add(whole, h, added.state);
      const Value crossed = shuffle(offered, [&](float value) {
        return level == 0 ? __shfl_xor_sync(kWholeWarp, value, kWarpChannels)
                          : __shfl_sync(kWholeWarp, value, neighbours_[level]);
      });
      if (is_later(level)) {
        h = level == 0 ? h + crossed : multiply_add(to_seam[level], crossed, h);
      } else {
        g = level == 0 ? g + crossed : multiply_add(conjugate(to_seam[level]), crossed, g);
      }
    }
    return carried;
  }

 private:
  __device__ __forceinline__ bool is_later(int level) const { return (segment_ >> level & 1) != 0; }

  int segment_;
  int neighbours_[kLevels];  // the lanes just across the seams
};

}  // namespace sf::cuda::scan
