// Which tile a block works on next, and which scores in it count. Plain arithmetic, so that the host can test it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.hpp"
#include "cuda/attention/rows.hpp"
#include "cuda/common/divisor.hpp"
#include "ops/attention/band.hpp"
#include "ops/attention/sequences.hpp"

namespace sf::cuda::attention::hopper {

struct Shape {
  int32_t queries;  // the rows of a batch item
  int32_t keys;
  int32_t query_frame;  // the rows of each side's frame: a batch item's, unless that side is ragged
  int32_t key_frame;
  int32_t heads;
  Divisor group;  // query heads per key head
  int32_t head_size;
  int32_t value_size;
  int32_t left, right, top_left;  // as in Reach
  int32_t padded_queries;         // the rows of a batch item in the backward pass's workspace

  SF_HOST_DEVICE Band<int> band(int used_queries, int used_keys) const {
    return {{.left = left, .right = right, .chunk = 0, .top_left = top_left}, used_queries, used_keys};
  }

  SF_HOST_DEVICE int64_t sum_index(int batch, int head, int row) const {
    return int64_t{batch * heads + head} * padded_queries + row;
  }
};

// In the workspace each packed sequence starts on a whole block of queries.
SF_HOST_DEVICE int first_sum_row(int first_query, int sequence, int block) {
  return (first_query / block + sequence) * block;
}

// The last of `count` sequences that starts_by(sequence) holds for, or the first.
template <class StartsBy>
SF_HOST_DEVICE int last_sequence(int count, const StartsBy& starts_by) {
  int found = 0;
  for (; count > 1; count -= count / 2) {
    if (starts_by(found + count / 2)) found += count / 2;
  }
  return found;
}

struct Sequence {
  RowSpan<int> queries;
  RowSpan<int> keys;
  int32_t first_sum_row;
};

// A row of a tensor, as a FramedMap shows it. Rows outside the frame load as zeros and are not stored. With an edge of
// the frame at an end of a sequence, no tile touches that neighbour, whose values may be NaN.
struct Place {
  int32_t batch;
  int32_t row;  // within the frame
  int32_t anchor;
  int32_t back;

  static SF_HOST_DEVICE Place cut_before(const RowSpan<int>& span, int row) { return {span.batch, row, span.first, 0}; }

  static SF_HOST_DEVICE Place cut_after(const RowSpan<int>& span, int row, int frame) {
    return {span.batch, frame - span.length + row, span.end(), frame};
  }

  SF_HOST_DEVICE int tensor_row() const { return anchor - back + row; }
};

// A tile of one head, and the blocks of the other length that it meets. Counting from the two places, query r sees
// key c when low <= c - r <= high.
struct alignas(16) Work {
  static constexpr int32_t kNone = -1;

  Place queries;
  Place keys;
  int32_t head;    // of the tile's own side
  int32_t blocks;  // kNone: there is no work left
  int32_t low, high;
  int32_t key_limit;  // the first key past the end of the sequence
  int32_t backwards;  // nonzero: a tile of keys starts at its last block of queries
  int64_t sum_index;  // of the first query, in the first head that the tile meets

  SF_HOST_DEVICE int key_end(int query) const { return std::min(key_limit, query + high + 1); }
  SF_HOST_DEVICE int query_begin(int key) const { return key < key_limit ? key - high : int{kMaxLength}; }
};

// A tile's place in an Order.
struct Turn {
  int batch, head;
  int rank;        // among its head's tiles, longest first
  int in_section;  // how many of its section's tiles come before it
};

// The order of the tiles. Heads go in sections whose data fit L2 together. A section runs all its heads' longest
// tiles, then their second longest, and so on. The last section may be wider, to have short tiles enough to even out
// the end.
struct Order {
  int32_t tiles_per_head;
  Divisor heads;  // per batch item
  int32_t section_heads;
  int32_t last_section;  // its first head, counted over the batch: a multiple of section_heads
  int32_t last_heads;

  SF_HOST_DEVICE Turn locate(uint32_t index) const {
    const int first_head = std::min<int>(index / (tiles_per_head * section_heads) * section_heads, last_section);
    const uint32_t width = first_head < last_section ? section_heads : last_heads;
    const uint32_t within = index - first_head * tiles_per_head;
    const uint32_t head = first_head + within % width;
    return {static_cast<int>(heads.quotient(head)), static_cast<int>(heads.remainder(head)),
            static_cast<int>(within / width), static_cast<int>(within)};
  }
};

// Ragged sequences go one by one, longest first, each in an Order of its own. A survey lists them on the device, each
// once for every tile of a head, so that a tile's number over the heads is its entry.
struct alignas(16) Entry {
  Sequence sequence;
  int32_t first_tile;
  int32_t tiles_per_head;  // 0 past the end of the list
  int32_t section_heads;
  int32_t last_section;
};

// How a tile of keys goes through the query blocks and heads that it meets. Tiles that read the same block at nearly
// the same time find it in L2, and the sum of its dq too.
enum class Route : uint8_t {
  kUp,          // block by block, each for all heads of the group
  kHeadByHead,  // for a window: neighbouring tiles are a block or two apart, which would be that many whole groups
  // For a causal mask. A section has two tiles for each multiprocessor. The longer ones start together at the last
  // query and go down. As each ends on the diagonal, its block takes a shorter one up, in step with those before it.
  kDownThenUp,
};

struct Schedule {
  int32_t* claimed;     // counts the tiles that blocks have taken after their first; null deals them out in rotation
  const Entry* survey;  // null: each sequence is a whole batch item
  int32_t tiles;        // in all; with a survey, at most
  Order order;          // with a survey, only its heads count
  Route route;
  Divisor blocks;  // of the grid
};

// One of a head's tiles in a sequence.
struct Tile {
  Sequence sequence;
  int32_t head;
  int32_t rank;
  bool backwards;
};

// Finds tile number `index`, and returns whether there is one.
SF_HOST_DEVICE bool locate(const Shape& shape, const Schedule& schedule, uint32_t index, Tile& tile) {
  if (index >= static_cast<uint32_t>(schedule.tiles)) return false;
  Order order = schedule.order;
  if (schedule.survey != nullptr) {
    const Entry& entry = schedule.survey[order.heads.quotient(index)];
    if (entry.tiles_per_head == 0) return false;
    order = {entry.tiles_per_head, order.heads, entry.section_heads, entry.last_section,
             static_cast<int32_t>(order.heads.value) - entry.last_section};
    index -= entry.first_tile;
    tile.sequence = entry.sequence;
  }
  const Turn turn = order.locate(index);
  if (schedule.survey == nullptr) tile.sequence = {{turn.batch, 0, shape.queries}, {turn.batch, 0, shape.keys}, 0};
  tile.head = turn.head;
  tile.rank = turn.rank;
  tile.backwards = schedule.route == Route::kDownThenUp && schedule.blocks.quotient(turn.in_section) % 2 == 0;
  return true;
}

// Tiles of queries are counted from the last one, so the partial tile starts below row 0, where a causal mask leaves
// the least to do. Key blocks start at the first key that the tile sees. A tile that sees none still meets one block.
template <int kQueries, int kKeys>
SF_HOST_DEVICE void describe_query_tile(const Shape& shape, const Tile& tile, Work& work) {
  const Sequence& sequence = tile.sequence;
  const Band<int> band = shape.band(sequence.queries.length, sequence.keys.length);
  const int first = band.queries - (tile.rank + 1) * kQueries;
  const int first_key = band.key_begin(first);
  work.queries = Place::cut_before(sequence.queries, first);
  work.head = tile.head;
  work.keys = Place::cut_after(sequence.keys, first_key, shape.key_frame);
  work.blocks = ceil_div(std::max(band.key_end(first + kQueries - 1) - first_key, 1), kKeys);
  work.key_limit = band.keys - first_key;
  work.low = band.position(first) - first_key - shape.left;
  work.high = band.position(first) - first_key + shape.right;
  work.sum_index = shape.sum_index(sequence.queries.batch, tile.head, sequence.first_sum_row + first);
}

// A tile of keys meets the whole query blocks that see it, if any, once for each head of its group.
template <int kQueries, int kKeys>
SF_HOST_DEVICE void describe_key_tile(const Shape& shape, const Tile& tile, Work& work) {
  const Sequence& sequence = tile.sequence;
  const Band<int> band = shape.band(sequence.queries.length, sequence.keys.length);
  const int first = tile.rank * kKeys;
  const int begin = band.query_begin(first);
  const int end = band.query_end(std::min(first + kKeys, band.keys) - 1);
  const int first_query = begin / kQueries * kQueries;
  work.queries = Place::cut_after(sequence.queries, first_query, shape.query_frame);
  work.head = tile.head;
  work.keys = Place::cut_after(sequence.keys, first, shape.key_frame);
  work.blocks = begin < end ? ceil_div(end - first_query, kQueries) : 0;
  work.backwards = tile.backwards ? 1 : 0;
  work.key_limit = band.keys - first;
  work.low = band.position(first_query) - first - shape.left;
  work.high = band.position(first_query) - first + shape.right;
  work.sum_index = shape.sum_index(sequence.queries.batch, tile.head * static_cast<int>(shape.group.value),
                                   sequence.first_sum_row + first_query);
}

// A place on a key tile's Route.
template <int kQueries>
struct Walk {
  int member = 0;   // of the group of query heads
  int first_query;  // counted from the Work's
  int stride;

  SF_HOST_DEVICE Walk(int blocks, bool backwards)
      : first_query(backwards ? (blocks - 1) * kQueries : 0), stride(backwards ? -kQueries : kQueries) {}

  SF_HOST_DEVICE void advance(Route route, int blocks, int group) {
    const bool by_heads = route == Route::kHeadByHead;
    const bool head_ends = !by_heads || first_query + stride == blocks * kQueries;
    const bool block_ends = by_heads || member + 1 == group;
    first_query = by_heads && head_ends ? 0 : first_query + (block_ends ? stride : 0);
    member = !by_heads && block_ends ? 0 : member + (head_ends ? 1 : 0);
  }

  // In the backward pass's workspace, counted from the Work's sum_index.
  SF_HOST_DEVICE int64_t sum_row(const Shape& shape) const {
    return int64_t{member} * shape.padded_queries + first_query;
  }
};

// What a pass knows of its tiles, to put them in order.
struct Tiling {
  Divisor heads;      // per batch item
  int32_t rows;       // of a tile
  int32_t sharing;    // consecutive heads that stream the same bytes
  int32_t row_bytes;  // what each tile of a head reads again of each row of the other length, and should find in L2
  int32_t section_bytes;
  int32_t section_tiles;  // a section has about this many at least, whatever their bytes
  int32_t closing_bytes;  // for the last section, where blocks that end unevenly cost more than some misses
  int32_t closing_tiles;  // enough to even out the end

  // For `all_heads` heads of `length` rows that meet `other_length`, with `later_tiles` more to come after them.
  SF_HOST_DEVICE Order order(int all_heads, int length, int other_length, int later_tiles = 0) const {
    const auto heads_in = [&](int bytes) {
      return std::min(std::max(bytes / row_bytes / std::max(other_length, 1), 1), all_heads / sharing) * sharing;
    };
    const int tiles_per_head = ceil_div(length, rows);
    const int for_tiles = (section_tiles + tiles_per_head / 2) / tiles_per_head;
    const int section = std::max(heads_in(section_bytes), std::min(for_tiles, all_heads));
    const int wanted = ceil_div(std::max(closing_tiles - later_tiles, 1), tiles_per_head);
    const int last_section = (all_heads - std::min(wanted, heads_in(closing_bytes))) / section * section;
    return {tiles_per_head, heads, section, last_section, all_heads - last_section};
  }
};

}  // namespace sf::cuda::attention::hopper
