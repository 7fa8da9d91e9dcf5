// Which tile a block works on next, and which scores in it count. Plain arithmetic, so that the host can test it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.hpp"
#include "cuda/attention/rows.hpp"

namespace sf::cuda::attention::hopper {

struct Shape {
  int32_t queries;
  int32_t keys;
  int32_t heads;
  int32_t group;  // query heads per key head
  int32_t head_size;
  int32_t diagonal;  // query i sees key j when j <= i + diagonal; kNoDiagonal without a causal mask

  static constexpr int32_t kNoDiagonal = 2 * kMaxLength;

  // Query `row` sees the keys below this.
  SF_HOST_DEVICE int key_end(int row) const { return std::min(keys, row + diagonal + 1); }

  // Key `column` is seen by the queries from this on, and one past the end by none.
  SF_HOST_DEVICE int first_query(int column) const { return column < keys ? column - diagonal : int{kNoDiagonal}; }
};

// A tile of one head, and how many blocks of the other length it meets. No blocks: there is no work left.
struct alignas(16) Work {
  int32_t batch;
  int32_t head;
  int32_t first;  // the tile's first query or key
  int32_t blocks;
};

// The order of the tiles. Heads go in sections whose data fit L2 together. A section runs all its heads' longest
// tiles, then their second longest, and so on. The last section may be wider, to have short tiles enough to even out
// the end.
struct Schedule {
  int32_t* claimed;  // counts the tiles that blocks have taken after their first; null deals them out in rotation
  int32_t tiles;     // in all
  int32_t tiles_per_head;
  int32_t heads;  // per batch item
  int32_t section_heads;
  int32_t last_section;  // its first head, counted over the batch: a multiple of section_heads

  // Work::first is the tile's rank by length for now, and Work::blocks is left to the caller.
  SF_HOST_DEVICE Work locate(uint32_t index) const {
    const int first_head = std::min<int>(index / tiles_per_head / section_heads * section_heads, last_section);
    const uint32_t width = first_head < last_section ? section_heads : tiles / tiles_per_head - last_section;
    const uint32_t within = index - first_head * tiles_per_head;
    const uint32_t head = first_head + within % width;
    return {static_cast<int32_t>(head / heads), static_cast<int32_t>(head % heads),
            static_cast<int32_t>(within / width), 0};
  }
};

// A tile of queries meets the key blocks from the first on. Tiles are counted from the last query, so the partial one
// starts below row 0, where a causal mask leaves the least to do. One that sees no key still meets one block.
template <int kQueries, int kKeys>
SF_HOST_DEVICE Work query_tile(const Shape& shape, const Schedule& schedule, uint32_t index) {
  Work work = schedule.locate(index);
  work.first = shape.queries - (work.first + 1) * kQueries;
  work.blocks = ceil_div(std::max(shape.key_end(work.first + kQueries - 1), 1), kKeys);
  return work;
}

// A tile of keys meets the query blocks up to the last, once for each head of its group.
template <int kQueries, int kKeys>
SF_HOST_DEVICE Work key_tile(const Shape& shape, const Schedule& schedule, uint32_t index) {
  Work work = schedule.locate(index);
  work.first *= kKeys;
  work.blocks = ceil_div(shape.queries, kQueries) - std::max(shape.first_query(work.first), 0) / kQueries;
  return work;
}

}  // namespace sf::cuda::attention::hopper
