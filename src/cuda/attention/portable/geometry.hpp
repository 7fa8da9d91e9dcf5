// Which tile a block works on, and what it can skip. Plain arithmetic, so that the host can test it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/integer.hpp"
#include "ops/attention/sequences.hpp"

namespace sf::cuda::attention::portable {

struct Work {
  int sequence;
  int head;
  int place;  // among the tiles of its line
  int first;  // the tile's first row in the sequence's slot; -1: the block has no tile
};

// Cuts the slots of the queries or of the keys into tiles, one for each block.
//
// A line is one head of one batch item. Packed sequences share a line: sequence s starts at tile (its first row /
// rows) + s, which leaves each enough tiles, wastes at most one, and needs no sum over the sequences before it.
//
// Lines go in sections whose data fit L2 together. A section runs the first tile of each line, then the second, and so
// on, so that under a causal mask the long tiles start early.
struct Tiling {
  int32_t rows;   // of a tile
  int32_t tiles;  // of a line
  int32_t heads;
  int32_t lines;
  int32_t section;   // in lines
  int32_t reversed;  // nonzero: a line's last tile runs first

  SF_HOST_DEVICE int64_t count() const { return int64_t{lines} * tiles; }

  // The place of a sequence's first tile.
  SF_HOST_DEVICE int start(const Side<int>& side, int sequence) const {
    return side.bounds ? side.bounds.read(0, side.rows, sequence) / rows + sequence : 0;
  }

  // Numbers the tiles line by line, for a workspace: the number of a sequence's first.
  SF_HOST_DEVICE int number(const Side<int>& side, int sequence, int head) const {
    return (side.bounds ? head : sequence * heads + head) * tiles + start(side, sequence);
  }

  SF_HOST_DEVICE Work locate(const Side<int>& side, int sequences, uint32_t block) const {
    const uint32_t first_line = block / (section * tiles) * section;
    const uint32_t width = std::min<uint32_t>(section, lines - first_line);
    const uint32_t within = block - first_line * tiles;
    const uint32_t line = first_line + within % width;
    const int rank = static_cast<int>(within / width);
    Work work{.sequence = static_cast<int>(line / heads),
              .head = static_cast<int>(line % heads),
              .place = reversed ? tiles - 1 - rank : rank,
              .first = -1};
    if (sequences == 0) return work;
    for (int end = side.bounds ? sequences : 0; end - work.sequence > 1;) {
      const int middle = (work.sequence + end) / 2;
      if (start(side, middle) <= work.place) {
        work.sequence = middle;
      } else {
        end = middle;
      }
    }
    const int tile = work.place - start(side, work.sequence);
    if (tile >= 0 && tile < ceil_div(side.slot(work.sequence).length, rows)) work.first = tile * rows;
    return work;
  }
};

// Rows [begin, end).
struct Range {
  int begin;
  int end;

  SF_HOST_DEVICE bool empty() const { return begin >= end; }
  SF_HOST_DEVICE bool holds(int row) const { return row >= begin && row < end; }
  SF_HOST_DEVICE bool holds(Range other) const { return other.begin >= begin && other.end <= end; }
  SF_HOST_DEVICE Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  SF_HOST_DEVICE Range operator+(int shift) const { return {begin + shift, end + shift}; }
};

SF_HOST_DEVICE Range range_of(RowSpan<int> span) { return {span.first, span.end()}; }

// The sizes of something that has the four axes of the scores: batch, heads, queries, keys.
struct Extents {
  int32_t of[4];

  SF_HOST_DEVICE int64_t count() const { return int64_t{of[0]} * of[1] * of[2] * of[3]; }

  // The place that has this number in row-major order. Leaves number / count() behind.
  SF_HOST_DEVICE std::array<int, 4> take_from(int64_t& number) const {
    std::array<int, 4> place{};
    for (int axis = 3; axis >= 0; --axis) {
      place[axis] = static_cast<int>(number % of[axis]);
      number /= of[axis];
    }
    return place;
  }
};

// What a mask or a bias leaves of each cell of the scores. An axis that is broadcast has one cell and stride 0.
struct Summary {
  static constexpr uint32_t kSomeSeen = 1;
  static constexpr uint32_t kSomeMasked = 2;  // never set for a bias, whose -inf needs no further work

  uint8_t* cells;      // null: there is neither
  int64_t strides[4];  // batch, head, cell of queries, cell of keys

  // Over some rows of q and of k, neither empty, for cells of kQueries x kKeys.
  template <int kQueries, int kKeys>
  SF_HOST_DEVICE uint32_t over(int batch, int head, Range queries, Range keys) const {
    const uint8_t* line = cells + batch * strides[0] + head * strides[1];
    const uint8_t* upper = line + static_cast<uint32_t>(queries.begin) / kQueries * strides[2];
    const uint8_t* lower = line + static_cast<uint32_t>(queries.end - 1) / kQueries * strides[2];
    const int64_t left = static_cast<uint32_t>(keys.begin) / kKeys * strides[3];
    const int64_t right = static_cast<uint32_t>(keys.end - 1) / kKeys * strides[3];
    return upper[left] | upper[right] | lower[left] | lower[right];  // a tile is no larger than a cell
  }
};

}  // namespace sf::cuda::attention::portable
