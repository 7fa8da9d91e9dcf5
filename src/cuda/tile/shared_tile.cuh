// A 16-bit tile in shared memory. Its copies, wgmma descriptors and element addresses all come from one TileLayout.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/layout.hpp"

namespace sf::cuda {

// A kOuter x kDepth operand of a product: some rows of a tile or, if kTransposed, some of its columns.
template <HalfWidth T, class Layout, int kOuter, int kDepth, bool kTransposed>
struct SharedOperand {
  static constexpr bool kIsTransposed = kTransposed;

  uint32_t address;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    const int depth = step * kMmaDepth;
    const uint32_t offset = kTransposed ? Layout::plain_offset(depth, 0) : Layout::plain_offset(0, depth);
    return uint64_t{Layout::kDescriptorHigh} << 32 | (Layout::descriptor_low(address) + offset / 16);
  }

  // The same operand, with descriptors that are worked out where they are used. The compiler would otherwise share
  // them between products, and hold a register for each.
  __device__ __forceinline__ SharedOperand afresh() const {
    SharedOperand copy = *this;
    asm volatile("" : "+r"(copy.address));
    return copy;
  }

  // A warp reads 16 x 16 elements, in the order of a RegisterOperand's step. With kRight its middle two trade
  // places: mma.sync wants the halves of a right operand's depth in neighbouring registers.
  template <bool kRight = false>
  __device__ __forceinline__ void load_block(uint32_t (&pairs)[4], int outer, int step) const {
    const uint32_t line = threadIdx.x % 8;
    const uint32_t across = outer + threadIdx.x / (kRight ? 16 : 8) % 2 * 8;
    const uint32_t along = step * kMmaDepth + threadIdx.x / (kRight ? 8 : 16) % 2 * 8;
    const uint32_t row = (kTransposed ? along : across) + line;
    const uint32_t swizzled = Layout::plain_offset(0, kTransposed ? across : along) ^ (line * 16);
    ptx::load_matrices<kTransposed>(pairs, address + row * kPanelRowBytes + swizzled);
  }
};

template <HalfWidth T, int kRows, int kColumns>
struct alignas(kSwizzleBytes) SharedTile {
  using Layout = TileLayout<kRows, kColumns>;
  static constexpr int kBytes = Layout::kBytes;

  T panels[Layout::kPanels][kRows * kPanelColumns];

  // Where a tile starts in a (batch, rows, heads, columns) tensor.
  struct Origin {
    int batch, row, head;

    __device__ __forceinline__ ptx::Corner panel(int index) const { return {index * kPanelColumns, row, head, batch}; }
  };

  // Starts a load of kBytes, from a map whose boxes have kRows rows.
  __device__ __forceinline__ void load(const TensorMap& map, Origin origin, ptx::Barrier& barrier) {
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel)
      ptx::load_box(panels[panel], map, origin.panel(panel), barrier);
  }

  __device__ __forceinline__ uint32_t address(int row, int column) const {
    return ptx::shared_address(this) + Layout::offset(row, column);
  }

  // The elements from (row, column) on, up to 16 bytes of them, as one word.
  template <class Word>
  __device__ __forceinline__ Word& at(int row, int column) {
    return *reinterpret_cast<Word*>(reinterpret_cast<char*>(this) + Layout::offset(row, column));
  }

  // kCount rows from `first`, a multiple of 8, for a product that sums over the columns.
  template <int kCount = kRows>
  __device__ __forceinline__ SharedOperand<T, Layout, kCount, kColumns, false> rows(int first = 0) const {
    return {ptx::shared_address(this) + Layout::plain_offset(first, 0)};
  }

  // kCount columns from `first`, a multiple of 64, for a product that sums over the rows.
  template <int kCount = kColumns>
  __device__ __forceinline__ SharedOperand<T, Layout, kCount, kRows, true> columns(int first = 0) const {
    return {ptx::shared_address(this) + Layout::plain_offset(0, first)};
  }
};

// The block's dynamic shared memory, as the kernel's own struct.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(kSwizzleBytes) unsigned char dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

}  // namespace sf::cuda
