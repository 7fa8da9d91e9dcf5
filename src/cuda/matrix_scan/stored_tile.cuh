// A StoredTile as the operand of a product, and its way out of the registers.
#pragma once

#include "cuda/matrix_scan/params.hpp"
#include "cuda/tile/register_tile.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda {
namespace matrix_scan {

// Stand in for a TileLayout.
struct StoredInShared;
struct StoredInGlobal;

}  // namespace matrix_scan

// Blocks of 8 x 8 elements lie whole, which is wgmma's layout without a swizzle.
template <HalfWidth T, int kOuter, int kDepth, bool kTransposed>
struct SharedOperand<T, matrix_scan::StoredInShared, kOuter, kDepth, kTransposed> {
  static constexpr bool kIsTransposed = kTransposed;
  static constexpr uint32_t kOuterBytes = kTransposed ? 1024 : 128;  // from a block to the next
  static constexpr uint32_t kDepthBytes = kTransposed ? 128 : 1024;

  uint32_t address;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    const uint32_t low = (address & 0x3ffffU) / 16 + (kDepthBytes / 16 << 16) + 2 * step * kDepthBytes / 16;
    return uint64_t{kOuterBytes / 16} << 32 | low;
  }

  template <bool kRight = false>
  __device__ __forceinline__ void load_block(uint32_t (&pairs)[4], int outer, int step) const {
    const uint32_t own = threadIdx.x / (kRight ? 16 : 8) % 2 * kOuterBytes +
                         threadIdx.x / (kRight ? 8 : 16) % 2 * kDepthBytes + threadIdx.x % 8 * 16;
    ptx::load_matrices<kTransposed>(pairs, address + own + outer / 8 * kOuterBytes + 2 * step * kDepthBytes);
  }
};

// mma.sync takes its operands from registers, so the portable path can leave a tile where it is.
template <HalfWidth T, int kOuter, int kDepth, bool kTransposed>
struct SharedOperand<T, matrix_scan::StoredInGlobal, kOuter, kDepth, kTransposed> {
  const matrix_scan::StoredTile* tile;

  template <bool kRight = false>
  __device__ __forceinline__ void load_block(uint32_t (&pairs)[4], int outer, int step) const {
    const uint32_t* own = tile->pairs[0][0] + ptx::lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int across = outer / 8 + (kRight ? i / 2 : i % 2);
      const int along = 2 * step + (kRight ? i % 2 : i / 2);
      pairs[i] = kTransposed ? ptx::transpose(own[256 * across + 32 * along]) : own[256 * along + 32 * across];
    }
  }
};

namespace matrix_scan {

// A StoredTile in shared memory. Its operands are those of a SharedTile.
template <HalfWidth T>
struct PlainTile : StoredTile {
  template <bool kTransposed, int kCount = kChunk>
  __device__ __forceinline__ SharedOperand<T, StoredInShared, kCount, kChunk, kTransposed> operand(
      int first = 0) const {
    return {ptx::shared_address(this) + first / 8 * (kTransposed ? 1024 : 128)};
  }

  __device__ __forceinline__ auto rows() const { return operand<false>(); }

  template <int kCount = kChunk>
  __device__ __forceinline__ auto columns(int first = 0) const {
    return operand<true, kCount>(first);
  }
};

// To shared or global memory.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ void store(StoredTile& target, const RegisterOperand<T, kColumns>& tile,
                                      int first_column = 0) {
  uint32_t* own = &target.pairs[first_column / 8][own_row(0)][ptx::lane() % 4];
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) own[256 * (i / 2) + 32 * (i % 2)] = tile.pairs[i / 4][i % 4];
}

}  // namespace matrix_scan
}  // namespace sf::cuda
