// The chunk kernels' square tiles, and their ways in and out of global memory.
#pragma once

#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/product.cuh"
#include "cuda/tile/store.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T>
using Tile = SharedTile<T, kChunk, kChunk>;
using Sums = Accumulator<kChunk>;
template <HalfWidth T>
using Rounded = RegisterOperand<T, kChunk>;

template <HalfWidth T>
__device__ __forceinline__ Rounded<T> rounded(const Sums& sums) {
  Rounded<T> result;
  result.pack(sums);
  return result;
}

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

  // Adds this thread's share of rowsum(a * b). Each is in registers, or a tile's rows() or columns().
  __device__ __forceinline__ void add_dots(Sums a, const Sums& b) {
    a.for_each(b, [&](float x, float y, int half, int) { of[half] = fmaf(x, y, of[half]); });
  }

  template <HalfWidth T>
  __device__ __forceinline__ void add_dots(Sums a, auto b, float sign = 1) {
    for_each_with<T>(a, b, [&](float x, float y, int half, int) { of[half] = fmaf(sign * x, y, of[half]); });
  }

  template <HalfWidth T>
  __device__ __forceinline__ void add_tile_dots(auto a, auto b) {
#pragma unroll
    for (int step = 0; step < kChunk / kMmaDepth; ++step) {
      uint32_t left[4];
      uint32_t right[4];
      a.load_block(left, 16 * ptx::warp_in_group(), step);
      b.load_block(right, 16 * ptx::warp_in_group(), step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = ptx::unpack<T>(left[i]);
        const float2 y = ptx::unpack<T>(right[i]);
        of[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, of[i % 2]));
      }
    }
  }

  // Sums over the quad, and writes.
  __device__ __forceinline__ void store_totals(float* rows) const {
    const float totals[2] = {quad_sum(of[0]), quad_sum(of[1])};
    const int half = ptx::lane() % 4;
    if (half < 2) rows[own_row(half)] = half == 0 ? totals[0] : totals[1];
    __syncwarp();
  }
};

// The number of a thread's column `column` in an array over the chunk. One 8-byte load serves four values.
__device__ __forceinline__ float of_column(const float* numbers, int column) {
  const float2 pair = reinterpret_cast<const float2*>(numbers + own_column())[column / 2];
  return column % 2 == 0 ? pair.x : pair.y;
}

// Where the diagonal crosses a thread's two rows, in the columns that Sums::for_each counts.
struct Diagonal {
  int upper;

  __device__ __forceinline__ Diagonal() {
    const int thread = static_cast<int>(ptx::fresh_thread_index() % kWarpgroupThreads);
    upper = thread / 32 * 16 + thread % 32 / 4 - thread % 4 * 2;
  }

  __device__ __forceinline__ int operator[](int half) const { return upper + 8 * half; }
};

// G[i][j] * key_norm[j] for j <= i: how much of token j's write is left at token i.
__device__ __forceinline__ Sums decays_between(const Scalars& scalars) {
  const RowPair here = RowPair::at(scalars.log2_decay);
  const int first[2] = {scalars.reset[own_row(0)] - own_column(), scalars.reset[own_row(1)] - own_column()};
  const Diagonal last;
  Sums result;
  result.for_each([&](float& value, int half, int column) {
    const float decay = ptx::exp2(here.of[half] - of_column(scalars.log2_decay, column));
    const float left = decay * of_column(scalars.key_norm, column);
    value = column >= first[half] && column <= last[half] ? left : 0;
  });
  return result;
}

// kThreads threads start copies together; `thread` counts among them.
template <int kThreads>
struct Copier {
  int thread;

  // A panel of a (batch, length, heads, size) tensor, with zeros past the chunk's tokens and past `size`.
  template <HalfWidth T>
  __device__ __forceinline__ void panel(Tile<T>& tile, const Operand<4>& tensor, const Place& place, int head,
                                        int index, int size) const {
    constexpr int kRows = kThreads / 8;
    const int column = thread % 8 * 8;
    const int row = thread / 8;
    const int rows = index * kChunk + column < size ? place.tokens - row : 0;
    const T* source = address_of<const T>(tensor, place.batch, place.first + row, head) + index * kChunk + column;
    char* target = &tile.template at<char>(row, column);
#pragma unroll
    for (int i = 0; i < kChunk; i += kRows) {
      ptx::copy_async<16>(target + i * kPanelRowBytes, source, i < rows);
      source += kRows * tensor.strides[1];
    }
  }

  template <HalfWidth T>
  __device__ __forceinline__ void stored(Tile<T>& tile, const StoredTile& source) const {
#pragma unroll
    for (int i = 0; i < kChunk / 8; i += kThreads / kChunk) {
      const int group = i + thread / kChunk;
      ptx::copy_async<16>(&tile.template at<char>(thread % kChunk, 8 * group), source.pairs[group][thread % kChunk],
                          true);
    }
  }

  template <class Struct>
    requires(sizeof(Struct) <= 16 * kThreads)
  __device__ __forceinline__ void whole(Struct& target, const Struct& source) const {
    if (thread >= sizeof(Struct) / 16) return;
    ptx::copy_async<16>(reinterpret_cast<uint4*>(&target) + thread, reinterpret_cast<const uint4*>(&source) + thread,
                        true);
  }
};

template <HalfWidth T>
__device__ __forceinline__ void store(StoredTile& target, const Rounded<T>& tile) {
#pragma unroll
  for (int i = 0; i < 16; ++i) target.pairs[i / 2][own_row(i % 2)][ptx::lane() % 4] = tile.pairs[i / 4][i % 4];
}

template <HalfWidth T>
__device__ __forceinline__ void store_transposed(StoredTile& target, const Rounded<T>& tile) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    target.pairs[2 * ptx::warp_in_group() + i % 2][8 * (i / 2) + ptx::lane() / 4][ptx::lane() % 4] =
        ptx::transpose(tile.pairs[i / 4][i % 4]);
  }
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
