// Where sequences and chunks lie, and what a token's gates are.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/chunk.cuh"
#include "cuda/matrix_scan/params.hpp"

namespace sf::cuda::matrix_scan {

// The offset of the element or row that the leading indices name.
template <int kRank, class... Index>
__device__ __forceinline__ int64_t offset_of(const Operand<kRank>& tensor, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += static_cast<int64_t>(index) * tensor.strides[axis++]), ...);
  return offset;
}

template <class T, int kRank, class... Index>
__device__ __forceinline__ T* address_of(const Operand<kRank>& tensor, Index... index) {
  return static_cast<T*>(tensor.data) + offset_of(tensor, index...);
}

// One element of any float dtype, or `absent`.
template <int kRank, class... Index>
__device__ __forceinline__ float read(const Operand<kRank>& tensor, float absent, Index... index) {
  if (tensor.data == nullptr) return absent;
  AnyChunk<1> element;
  element.load(tensor, offset_of(tensor, index...));
  return element.floats(tensor)[0];
}

template <int kRank, class... Index>
__device__ __forceinline__ void write(const Operand<kRank>& tensor, float value, Index... index) {
  if (tensor.data != nullptr) AnyChunk<1>::store({value}, tensor, offset_of(tensor, index...));
}

__device__ __forceinline__ int64_t read_index(const void* data, int64_t offset, bool is_64_bit) {
  return is_64_bit ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
}

// Clamped, so that wrong bounds reach nothing outside the tensors.
__device__ __forceinline__ int64_t bound(const Sequences& all, int64_t index) {
  return min(max(read_index(all.bounds, index * all.bounds_stride, all.bounds_are_64_bit), int64_t{0}), all.length);
}

// The tokens of one chunk.
struct Place {
  int64_t slot;
  int64_t batch;
  int64_t first;
  int tokens;  // 0 or less for a slot that is not in use
  bool opens;  // its sequence
};

struct Sequence {
  int64_t batch;
  int64_t begin;
  int64_t length;
  int64_t first_slot;

  __device__ __forceinline__ Sequence(const Sequences& all, int64_t index) {
    const bool packed = all.bounds != nullptr;
    batch = packed ? 0 : index;
    begin = packed ? bound(all, index) : 0;
    length = packed ? max(bound(all, index + 1) - begin, int64_t{0}) : all.length;
    first_slot = packed ? begin / kChunk + index : index * ceil_div(all.length, kChunk);
  }

  __device__ __forceinline__ int chunks() const { return static_cast<int>(ceil_div(length, kChunk)); }

  __device__ __forceinline__ Place chunk(int64_t index) const {
    const int64_t left = index < 0 ? 0 : length - index * kChunk;
    return {first_slot + index, batch, begin + index * kChunk, static_cast<int>(min(left, int64_t{kChunk})),
            index == 0};
  }
};

__device__ __forceinline__ Place place_of_slot(const Sequences& all, uint32_t slot) {
  uint32_t low = 0;
  if (all.bounds == nullptr) {
    low = slot / static_cast<uint32_t>(ceil_div(all.length, kChunk));
  } else {
    for (auto high = static_cast<uint32_t>(all.count); high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      (bound(all, middle) / kChunk + middle <= slot ? low : high) = middle;
    }
  }
  const Sequence sequence(all, low);
  return sequence.chunk(slot - sequence.first_slot);
}

struct Gate {
  float rate, step, beta;
  float step_slope;  // d step / d g
  float beta_slope;  // d beta / d its input

  __device__ __forceinline__ Gate(const Gates& gates, int64_t batch, int64_t token, int head) {
    const float raw = read(gates.g, 0, batch, token, head) + read(gates.bias, 0, head);
    const float raw_beta = read(gates.beta, 1, batch, token, head);
    rate = read(gates.rate, 1, head);
    if (gates.rate_is_log) rate = -ptx::exp2(rate * kLog2E);
    const float free = gates.softplus ? softplus(raw) : raw;
    step = free < gates.least ? gates.least : free > gates.most ? gates.most : free;
    step_slope = step != free ? 0 : gates.softplus ? sigmoid(raw) : 1;
    const bool squashed = gates.sigmoid_gain != 0;
    beta = gates.beta_is_step ? step : squashed ? gates.sigmoid_gain * sigmoid(raw_beta) : raw_beta;
    beta_slope = squashed ? beta * sigmoid(-raw_beta) : 1;
  }

  __device__ __forceinline__ float log2_decay() const { return rate * step * kLog2E; }
};

// combine() over the lanes up to this one.
template <class Value, class Combine>
__device__ __forceinline__ Value scan_lanes(Value value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace sf::cuda::matrix_scan
