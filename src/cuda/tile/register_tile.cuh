// Tiles of 64 rows that are spread over a warpgroup's registers, as wgmma wants them.
//
// Warp w holds rows 16 w to 16 w + 15. Of each group of 8 columns, lane l holds columns 2 (l % 4) and the next, in
// rows l / 4 (its upper row) and l / 4 + 8 (its lower row). The four lanes that share rows are a quad.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/tile/layout.hpp"

namespace sf::cuda {

// This thread's upper (half 0) or lower (half 1) row, and its first column.
__device__ __forceinline__ int own_row(int half) { return 16 * ptx::warp_in_group() + ptx::lane() / 4 + 8 * half; }
__device__ __forceinline__ int own_column() { return 2 * (ptx::lane() % 4); }

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;

  float values[kCount];

  // Value i is in row own_row(half(i)) and column own_column() + column(i).
  static __device__ __forceinline__ constexpr int half(int i) { return i / 2 % 2; }
  static __device__ __forceinline__ constexpr int column(int i) { return i / 4 * 8 + i % 2; }

  // Calls visit(value, half, column) for each of this thread's values.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(values[i], half(i), column(i));
  }

  // Calls visit(value, other's value, half, column).
  template <class Visit>
  __device__ __forceinline__ void for_each(const Accumulator& other, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(values[i], other.values[i], half(i), column(i));
  }

  __device__ __forceinline__ void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  // Keeps the compiler from moving reads and writes of the values across this point.
  __device__ __forceinline__ void pin() {
    for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

// An accumulator rounded to 16 bits: the left operand of a product that sums over its columns.
template <HalfWidth T, int kColumns>
struct RegisterOperand {
  static constexpr int kSteps = kColumns / kMmaDepth;

  uint32_t pairs[kSteps][4];  // of 16 columns: upper left, lower left, upper right, lower right

  __device__ __forceinline__ void pack(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      pairs[i / 4][i % 4] = ptx::pack<T>(source.values[2 * i], source.values[2 * i + 1]);
    }
  }

  // From 64 rows or columns of a SharedTile.
  template <class Source>
  __device__ __forceinline__ void load(Source source) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) source.load_block(pairs[step], 16 * ptx::warp_in_group(), step);
  }

  __device__ __forceinline__ void unpack(Accumulator<kColumns>& target) const {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const float2 pair = ptx::unpack<T>(pairs[i / 4][i % 4]);
      target.values[2 * i] = pair.x;
      target.values[2 * i + 1] = pair.y;
    }
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory");
  }
};

}  // namespace sf::cuda
