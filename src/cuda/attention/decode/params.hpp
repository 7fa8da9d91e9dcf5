// The arguments of the decoding kernels. docs/kernels/attention-decode-cuda.md has the schedule.
//
// The rows of a key head are its queries times the query heads that share it. An item is up to kItemRows of one
// sequence's rows, with all the keys that they may see. A part is a stretch of an item's keys that one block runs.
#pragma once

#include <cstdint>

#include "cuda/attention/rows.hpp"
#include "cuda/common/divisor.hpp"
#include "cuda/common/operand.hpp"
#include "ops/attention/band.hpp"
#include "ops/attention/sequences.hpp"

namespace sf::cuda::attention::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kWarpRows = 16;
inline constexpr int kItemRows = kWarps * kWarpRows;
inline constexpr int kStages = 3;
inline constexpr int kStageBytes = 32 * 1024;
inline constexpr int kSharedBytes = kStages * kStageBytes;
inline constexpr int kMergeBatch = 4;  // parts that a thread of the merge kernel loads at once

// The keys of one stage, which holds their values too, when a row is padded to `width` elements.
SF_HOST_DEVICE constexpr int tile_keys(int width) { return kStageBytes / (4 * width); }

// The largest score of some keys, and the sum of their weights relative to it.
struct alignas(8) Totals {
  float maximum;
  float sum;
};

// Where the parts of one output row lie. A row of one part has been finished; one of none is in no sequence.
struct alignas(8) Parts {
  int first;
  int count;
};

struct Workspace {
  Parts* parts;    // over [batch][query][head]; null if no row needs the merge kernel
  Totals* totals;  // over part rows
  float* sums;     // [part row][value]: the weighted values, not yet divided by the weights' sum
  int stride;      // from one part row of an output row to the next
};

struct Params {
  Sequences<int> sequences;
  Reach<int> reach;
  Rows q, k, v, out, lse;
  Operand<4> mask, bias;
  Operand<2> slopes;
  Operand<1> sinks;
  Workspace work;
  Divisor kv_heads, group, page_size, sequence_count;
  Divisor shares;  // the blocks of each key head
  FloatType type;
  int heads, head_size, value_size;
  float scale, softcap;
  int shapes_scores;     // nonzero with a softcap, slopes, a bias or a mask
  int splits;            // 0: a part ends where its block's share does. Else each item is cut into at most this many.
  int least_tiles;       // of a share, or with `splits` of a part
  int item_rows;         // the most that an item has
  int log2_width;        // of a padded row
  int log2_merge_lanes;  // that share out the parts of four columns
  int lookahead;         // the tiles that are on their way while one is used: 1 or 2
  int head_start;        // 0: none. Else the sequences from one block's guess to the next one's.
  int passing_units;     // a share of up to this many units leaves L2 to what it holds
};

}  // namespace sf::cuda::attention::decode
