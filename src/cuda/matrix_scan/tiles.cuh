// The chunk kernels' square tiles, and the per-token factors that scale their rows and columns.
#pragma once

#include "cuda/matrix_scan/stored_tile.cuh"
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/product.cuh"
#include "cuda/tile/store.cuh"

// For a large lambda. Left to itself the compiler may call it, and then keeps what it captures in memory.
#define SF_INLINE __attribute__((always_inline))

namespace sf::cuda::matrix_scan {

template <HalfWidth T>
using Tile = SharedTile<T, kChunk, kChunk>;
using Sums = Accumulator<kChunk>;
template <HalfWidth T>
using Rounded = RegisterOperand<T, kChunk>;

// Calls visit(value, the source's element at its place, half, column), where the source is a tile's rows() or
// columns(). It reads 16 columns at a time, to spare registers.
template <HalfWidth T, class Visit>
__device__ __forceinline__ void for_each_with(Sums& sums, auto source, const Visit& visit) {
#pragma unroll
  for (int step = 0; step < kChunk / kMmaDepth; ++step) {
    uint32_t pairs[4];
    source.load_block(pairs, 16 * ptx::warp_in_group(), step);
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) {
      const float2 pair = ptx::unpack<T>(pairs[i / 2 % 4]);
      visit(sums.values[i], i % 2 == 0 ? pair.x : pair.y, Sums::half(i), Sums::column(i));
    }
  }
}

// One number for each of a thread's two rows.
struct RowPair {
  float of[2] = {};

  __device__ __forceinline__ static RowPair at(const float* rows) { return {{rows[own_row(0)], rows[own_row(1)]}}; }

  // Adds this thread's share of rowsum(a * b), where both are a tile's rows() or columns(). mma.sync would need a fifth
  // of the instructions, but each would queue behind a wgmma.
  template <HalfWidth T>
  __device__ __forceinline__ void add_tile_dots(auto a, auto b) {
#pragma unroll
    for (int step = 0; step < kChunk / kMmaDepth; ++step) {
      uint32_t left[4];
      uint32_t right[4];
      a.load_block(left, 16 * ptx::warp_in_group(), step);
      b.load_block(right, 16 * ptx::warp_in_group(), step);
      add_dots<T>(left, right);
    }
  }

  template <HalfWidth T>
  __device__ __forceinline__ void add_squares(const Tile<T>& tile) {
    Rounded<T> rows;
    rows.load(tile.rows());
#pragma unroll
    for (const auto& pairs : rows.pairs) add_dots<T>(pairs, pairs);
  }

  template <HalfWidth T>
  __device__ __forceinline__ void add_dots(const uint32_t (&left)[4], const uint32_t (&right)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = ptx::unpack<T>(left[i]);
      const float2 y = ptx::unpack<T>(right[i]);
      of[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, of[i % 2]));
    }
  }

  // Sums over the quad, and writes.
  __device__ __forceinline__ void store_totals(float* rows) const {
    const int half = ptx::lane() % 2;
    float total = (half == 0 ? of[0] : of[1]) + __shfl_xor_sync(kWholeWarp, half == 0 ? of[1] : of[0], 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);
    if (ptx::lane() % 4 < 2) rows[own_row(half)] = total;
    __syncwarp();
  }
};

// One number for each of a thread's columns.
template <int kColumns = kChunk>
struct ColumnNumbers {
  float2 pairs[kColumns / 8];

  __device__ __forceinline__ explicit ColumnNumbers(const float* numbers) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) pairs[i] = *reinterpret_cast<const float2*>(numbers + own_column() + 8 * i);
  }

  __device__ __forceinline__ float operator[](int column) const {
    return column % 2 == 0 ? pairs[column / 8].x : pairs[column / 8].y;
  }

  __device__ __forceinline__ Accumulator<kColumns> times(Accumulator<kColumns> sums, float sign = 1) const {
    sums.for_each([&](float& value, int, int column) { value *= sign * (*this)[column]; });
    return sums;
  }
};

// gamma and e.
__device__ __forceinline__ float decay_from_start(const Scalars& scalars, int token) {
  return scalars.reset[token] < 0 ? ptx::exp2(scalars.log2_decay[token]) : 0;
}

__device__ __forceinline__ float decay_to_end(const Scalars& scalars, int token) {
  const float decay = ptx::exp2(scalars.log2_decay[kChunk - 1] - scalars.log2_decay[token]);
  return token >= scalars.reset[kChunk - 1] ? decay : 0;
}

// Where the diagonal crosses a thread's two rows, in the columns that Accumulator::for_each counts.
struct Diagonal {
  int upper;

  __device__ __forceinline__ explicit Diagonal(int first_column) {
    const int thread = static_cast<int>(ptx::fresh_thread_index() % kWarpgroupThreads);
    upper = thread / 32 * 16 + thread % 32 / 4 - thread % 4 * 2 - first_column;
  }

  __device__ __forceinline__ int operator[](int half) const { return upper + 8 * half; }
};

// Some columns of G: how much of token j's write is left at token i.
template <int kColumns>
__device__ __forceinline__ Accumulator<kColumns> decays_between(const Scalars& scalars, int first_column) {
  const RowPair here = RowPair::at(scalars.log2_decay);
  const ColumnNumbers<kColumns> there(scalars.log2_decay + first_column);
  const int origin = first_column + own_column();
  const int first[2] = {scalars.reset[own_row(0)] - origin, scalars.reset[own_row(1)] - origin};
  const Diagonal last(first_column);
  Accumulator<kColumns> result;
  result.for_each([&](float& value, int half, int column) {
    const float decay = ptx::exp2(here.of[half] - there[column]);
    value = column >= first[half] && column <= last[half] ? decay : 0;
  });
  return result;
}

}  // namespace sf::cuda::matrix_scan

// Defines sf_chunk_NAME_PATH, whose body is the trailing arguments, called with the parameters.
#define SF_CHUNK_KERNEL(NAME, PATH, THREADS, BLOCKS, ...)               \
  extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)         \
      sf_chunk_##NAME##_##PATH(const __grid_constant__ Params params) { \
    ptx::wait_for_prior_grid();                                         \
    ptx::allow_next_grid();                                             \
    __VA_ARGS__(params);                                                \
  }

// Expands KERNELS_OF(operator, solves, dtype name, element type, PATH) for each operator and dtype.
// clang-format off
#define SF_CHUNK_KERNELS(KERNELS_OF, PATH)      \
  KERNELS_OF(delta, true, bf16, BFloat16, PATH) \
  KERNELS_OF(delta, true, f16, Float16, PATH)   \
  KERNELS_OF(ssd, false, bf16, BFloat16, PATH)  \
  KERNELS_OF(ssd, false, f16, Float16, PATH)
// clang-format on
