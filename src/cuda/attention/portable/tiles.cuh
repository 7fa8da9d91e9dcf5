// Tiles for mma.sync: in a warp's registers, in shared memory, and the two products between them.
#pragma once

#include <cstddef>

#include "cuda/attention/portable/params.hpp"
#include "cuda/attention/portable/variants.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/store.cuh"

namespace sf::cuda::attention::portable {

// A warp's float32 tile, in strips of 16 rows. A lane has kOwnRows of the rows, 8 apart.
template <int kRows, int kColumns>
struct WarpTile {
  static constexpr int kStrips = kRows / 16;
  static constexpr int kOwnRows = kRows / 8;

  Accumulator<kColumns> strips[kStrips];

  static __device__ __forceinline__ int row(int own) { return ptx::lane() / 4 + 8 * own; }

  // Calls visit(value, own, column) for the value in row(own) and own_column() + column.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      strips[strip].for_each([&](float& value, int half, int column) { visit(value, 2 * strip + half, column); });
    }
  }

  __device__ __forceinline__ float& at(int own, int column) {
    return strips[own / 2].values[column / 8 * 4 + own % 2 * 2 + column % 2];
  }

  __device__ __forceinline__ void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }
};

// The same in 16 bits: the left operand of a product that sums over its columns.
template <HalfWidth T, int kRows, int kColumns>
struct PackedTile {
  RegisterOperand<T, kColumns> strips[kRows / 16];

  __device__ __forceinline__ void pack(const WarpTile<kRows, kColumns>& source) {
#pragma unroll
    for (int strip = 0; strip < kRows / 16; ++strip) strips[strip].pack(source.strips[strip]);
  }

  __device__ __forceinline__ void unpack(WarpTile<kRows, kColumns>& target) const {
#pragma unroll
    for (int strip = 0; strip < kRows / 16; ++strip) strips[strip].unpack(target.strips[strip]);
  }

  // In either type, a negative number's bits are a negative integer.
  __device__ __forceinline__ void clear_negatives() {
    for_each_block([](uint32_t(&pairs)[4], int, int) {
#pragma unroll
      for (uint32_t& pair : pairs) pair = __vmaxs2(pair, 0);
    });
  }

  // Calls visit(the four pairs of a block of 16 x 16, strip, step).
  template <class Visit>
  __device__ __forceinline__ void for_each_block(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kRows / 16 * (kColumns / 16); ++i) {
      visit(strips[i / (kColumns / 16)].pairs[i % (kColumns / 16)], i / (kColumns / 16), i % (kColumns / 16));
    }
  }
};

// Reads a shared tile in blocks of 16 x 16. The swizzle makes a step along a row an XOR of the lane's address.
template <int kTileRows, bool kTransposed>
struct Blocks {
  uint32_t address;

  __device__ __forceinline__ void load(uint32_t (&pairs)[4], int down, int across) const {
    const uint32_t offset = (across / 4 * kTileRows + 16 * down) * kPanelRowBytes;
    ptx::load_matrices<kTransposed>(pairs, (address ^ (across % 4 * 32)) + offset);
  }
};

// One head of one batch item of an Input.
struct Line {
  const std::byte* data;
  int64_t stride;
  int columns;

  __device__ __forceinline__ Line from_row(int first) const { return {data + first * stride, stride, columns}; }
  __device__ __forceinline__ Line from_column(int first) const {
    return {data + first * kElementBytes, stride, columns - first};
  }
};

__device__ __forceinline__ Line line_of(const Input& input, uint32_t batch, uint32_t head) {
  return {input.bytes.at<const std::byte>(batch, 0, head), input.bytes.row_stride, input.columns};
}

// A 16-bit tile in shared memory, laid out as in tile/layout.hpp.
template <int kRows, int kColumns>
struct Tile {
  using Layout = TileLayout<kRows, kColumns>;

  std::byte* data;

  // A team loads the tile in rounds, with eight threads to a row.
  static constexpr int kRounds = kRows / (kTeamThreads / 8);
  static __device__ __forceinline__ int own_row(int round) {
    return static_cast<int>(threadIdx.x % kTeamThreads / 8) + kRows / kRounds * round;
  }

  // Starts to load it from row `first` on. Rows outside `wanted`, and columns that the line lacks, become zeros.
  // offset_of(round) is where this thread's row lies in the line, in bytes.
  template <class OffsetOf>
  __device__ __forceinline__ void gather(Line line, int first, Range wanted, const OffsetOf& offset_of) const {
    const int column = static_cast<int>(threadIdx.x % 8 * 8);
    std::byte* target = data + Layout::offset(own_row(0), column);
    const std::byte* base = line.data + column * kElementBytes;
    asm("" : "+l"(base));  // or the compiler takes the sum apart, and adds its terms again for every row
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool present = wanted.holds(first + own_row(round));
      const std::byte* source = base + offset_of(round);
#pragma unroll
      for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
        ptx::copy_async<16>(target + Layout::plain_offset(kRows / kRounds * round, panel),
                            source + panel * kElementBytes, present && column + panel < line.columns);
      }
    }
  }

  __device__ __forceinline__ void load(Line line, int first, Range wanted) const {
    gather(line, first, wanted, [&](int round) { return static_cast<uint32_t>(first + own_row(round)) * line.stride; });
  }

  template <int kFirst>
  __device__ __forceinline__ Tile<kRows, kColumns - kFirst> columns_from() const {
    return {data + Layout::plain_offset(0, kFirst)};
  }

  // As the left operand of a product that sums over the columns, from row `first`.
  __device__ __forceinline__ Blocks<kRows, false> left(int first) const {
    return {address(first + ptx::lane() % 16, ptx::lane() / 16 * 8)};
  }

  // As the right operand of such a product.
  __device__ __forceinline__ Blocks<kRows, false> right(int first = 0) const {
    return {address(first + ptx::lane() / 16 * 8 + ptx::lane() % 8, ptx::lane() / 8 % 2 * 8)};
  }

  // As the right operand of a product that sums over the rows, from column `first`.
  __device__ __forceinline__ Blocks<kRows, true> right_transposed(int first = 0) const {
    return {address(ptx::lane() % 16, first + ptx::lane() / 16 * 8)};
  }

  __device__ __forceinline__ uint32_t address(int row, int column) const {
    return ptx::shared_address(data) + Layout::offset(row, column);
  }
};

// A warp's rows of a tile that lasts as long as the block. The first kHeld columns stay in registers.
template <int kRows, int kTileRows, int kHeld>
struct Resident {
  uint32_t held[kHeld > 0 ? kHeld / 16 : 1][kRows / 16][4];
  Blocks<kTileRows, false> rest;

  __device__ __forceinline__ Resident(Blocks<kTileRows, false> first, Blocks<kTileRows, false> others) : rest(others) {
#pragma unroll
    for (int step = 0; step < kHeld / 16; ++step) {
#pragma unroll
      for (int strip = 0; strip < kRows / 16; ++strip) first.load(held[step][strip], strip, step);
    }
  }

  __device__ __forceinline__ void load(uint32_t (&pairs)[4], int strip, int step) const {
    if (step >= kHeld / 16) return rest.load(pairs, strip, step - kHeld / 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = held[step][strip][i];
  }
};

// The columns of a head that the products take: kSure, and of the runs from there to kMost those that `size` reaches.
// Each of these costs a branch, which the compiler cannot move loads across.
template <int kSure, int kMost>
struct Runs {
  int size;

  // Calls visit(first step, steps), in steps of 16 columns.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    visit(0, kSure / 16);
#pragma unroll
    for (int first = kSure; first < kMost; first += kRunColumns) {
      if (first < size) visit(first / 16, kRunColumns / 16);
    }
  }
};

// Heads of up to half a kernel's size have a kernel of their own.
template <auto kConfig>
using RunsOf = Runs<!kConfig.options           ? kConfig.head_size
                    : kConfig.head_size == 128 ? 96
                                               : kConfig.head_size / 2,
                    kConfig.head_size>;

// Columns 16 block to 16 block + 15 of sum += left right^T, over one step of 16.
template <HalfWidth T, int kRows, int kColumns, class Left>
__device__ __forceinline__ void multiply_block(WarpTile<kRows, kColumns>& sum, int block, const Left& left_strip,
                                               const uint32_t (&right)[4]) {
#pragma unroll
  for (int strip = 0; strip < kRows / 16; ++strip) {
    ptx::mma<T>(sum.strips[strip].values + 8 * block, left_strip(strip), right[0], right[1]);
    ptx::mma<T>(sum.strips[strip].values + 8 * block + 4, left_strip(strip), right[2], right[3]);
  }
}

// sum += left right, over `steps` steps of 16 from `first`. `right` lies transposed or not, as its type says.
template <HalfWidth T, int kRows, int kColumns, class Left, int kTileRows, bool kTransposed>
__device__ __forceinline__ void multiply(WarpTile<kRows, kColumns>& sum, const Left& left,
                                         Blocks<kTileRows, kTransposed> right, int first, int steps) {
#pragma unroll
  for (int step = first; step < first + steps; ++step) {
    uint32_t strips[kRows / 16][4];
#pragma unroll
    for (int strip = 0; strip < kRows / 16; ++strip) left.load(strips[strip], strip, step);
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      uint32_t pairs[4];
      right.load(pairs, kTransposed ? step : block, kTransposed ? block : step);
      multiply_block<T>(sum, block, [&](int strip) -> auto& { return strips[strip]; }, pairs);
    }
  }
}

// scores = left right^T.
template <HalfWidth T, int kRows, int kColumns, class Left, int kWidth>
__device__ __forceinline__ void dot_rows(WarpTile<kRows, kColumns>& scores, const Left& left,
                                         Tile<kColumns, kWidth> right, auto runs) {
  scores.clear();
  runs.for_each([&](int first, int steps) { multiply<T>(scores, left, right.right(), first, steps); });
}

// sum += weights right.
template <HalfWidth T, int kRows, int kDepth, int kWidth>
__device__ __forceinline__ void add_weighted_rows(WarpTile<kRows, kWidth>& sum,
                                                  const PackedTile<T, kRows, kDepth>& weights,
                                                  Tile<kDepth, kWidth> right, auto runs) {
  const auto blocks = right.right_transposed();
  runs.for_each([&](int first, int count) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
      for (int block = first; block < first + count; ++block) {
        uint32_t pairs[4];
        blocks.load(pairs, step, block);
        multiply_block<T>(sum, block, [&](int strip) -> auto& { return weights.strips[strip].pairs[step]; }, pairs);
      }
    }
  });
}

// Stores the warp's tile from row `first` of `slot` on, as far as the slot goes. Row(own) is scaled by factor(own).
template <HalfWidth T, int kRows, int kWidth, class Factor>
__device__ __forceinline__ void store_rows(const Rows& target, RowSpan<int> slot, int first, int head, int size,
                                           const WarpTile<kRows, kWidth>& tile, const Factor& factor) {
#pragma unroll
  for (int own = 0; own < tile.kOwnRows; ++own) {
    const int row = first + tile.row(own);
    store_row(target.at<T>(slot.batch, slot.first + row, head), tile.strips[own / 2], own % 2, factor(own),
              row < slot.length ? size : 0);
  }
}

// Rows of packed sequences that lie in no slot. The block at each place of a line looks after that run of rows, and
// calls visit(row) in one thread for each.
template <class Visit>
__device__ __forceinline__ void for_each_spare_row(const Side<int>& side, int sequences, int tile_rows, int place,
                                                   const Visit& visit) {
  if (!side.bounds || static_cast<int>(threadIdx.x) >= tile_rows) return;
  const int64_t row = int64_t{place} * tile_rows + threadIdx.x;
  const Range slots{side.bounds.read(0, side.rows, 0), side.bounds.read(0, side.rows, sequences)};
  if (row < side.rows && !slots.holds(static_cast<int>(row))) visit(row);
}

__device__ __forceinline__ void clear_row(const Rows& target, int64_t row, int head, int size) {
  auto* chunks = reinterpret_cast<uint4*>(target.at<uint16_t>(0, row, head));
#pragma unroll 1
  for (int i = 0; i < size / 8; ++i) chunks[i] = {};
}

}  // namespace sf::cuda::attention::portable
