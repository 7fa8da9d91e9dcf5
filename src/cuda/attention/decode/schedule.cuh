// Shares the keys of all sequences out among the blocks of a key head. The host cannot see the lengths, so each block
// adds them up for itself.
#pragma once

#include "cuda/attention/decode/params.hpp"
#include "cuda/ptx/math.cuh"

namespace sf::cuda::attention::decode {

// Work is counted in units: an item takes one for each tile of keys, and one more for starting and finishing.
template <int kKeys>
struct Sequence {
  int index;
  RowSpan<int> queries, keys;
  int first_key;  // that any query sees; tiles count from here
  int tiles;      // at least 1
  int items;

  Sequence() = default;
  __device__ __forceinline__ Sequence(const Params& params, int sequence)
      : index(sequence), queries(params.sequences.queries.used(sequence)), keys(params.sequences.keys.used(sequence)) {
    first_key = band(params).key_begin(0);
    tiles = ceil_div<uint32_t>(max(band(params).key_end(queries.length - 1) - first_key, 1), kKeys);
    items = ceil_div<uint32_t>(rows(params), kItemRows);
  }

  __device__ __forceinline__ Band<int> band(const Params& params) const {
    return {params.reach, queries.length, keys.length};
  }
  __device__ __forceinline__ int rows(const Params& params) const { return queries.length * params.group.value; }
  __device__ __forceinline__ uint32_t units() const { return items * (tiles + 1); }
};

// One part. It is all that a block has to remember about where it is.
struct Part {
  int sequence;
  int kv_head;
  RowSpan<int> queries, keys;
  int first_row, rows;
  int key_begin, key_end;
  bool passing;      // its tiles should not push anything else out of L2
  int index, count;  // among its item's parts
  int first_slot;    // of its item, when parts end with shares
};

// A cursor over the parts of this block's share. It lives in shared memory, and one thread moves it.
template <int kKeys>
class Schedule {
 public:
  // For the whole block. True for the one thread that is to move the cursor.
  __device__ __forceinline__ bool start(const Params& params) {
    const int count = params.sequences.count;
    const int each = ceil_div(count, kThreads);
    const int first = min(static_cast<int>(threadIdx.x) * each, count);
    const int last = min(first + each, count);
    Sequence<kKeys> sequence;
    uint32_t own = 0;
#pragma unroll 1
    for (int index = last - 1; index >= first; --index) {
      sequence = {params, index};
      own += sequence.units();
    }

    uint32_t through_own = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kWholeWarp, through_own, distance);
      if (threadIdx.x % 32 >= distance) through_own += earlier;
    }
    if (threadIdx.x % 32 == 31) warp_units_[threadIdx.x / 32] = through_own;
    __syncthreads();
    uint32_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total += warp_units_[warp];
      if (warp < threadIdx.x / 32) through_own += warp_units_[warp];
    }

    const uint32_t even_share = params.shares.quotient(total + params.shares.value - 1);
    const uint32_t share = max(even_share, params.splits > 0 ? 1 : params.least_tiles);
    const uint32_t begin = share * params.kv_heads.quotient(blockIdx.x);
    const bool moves = begin < total ? through_own - own <= begin && begin < through_own : threadIdx.x == 0;
    if (moves) {
      share_ = share;
      sequence_ = sequence;
      sequence_begin_ = through_own - own;
      unit_ = begin;
      end_ = min(begin + share, total);
    }
    return moves;
  }

  // Leaves `part` with no rows at the end of the share.
  __device__ __forceinline__ void next(const Params& params, Part& part) {
    part.rows = 0;
    while (unit_ < end_) {
      if (unit_ < sequence_begin_ + sequence_.units()) {
        if (take(params, part)) return;
      } else if (sequence_.index + 1 < params.sequences.count) {
        sequence_begin_ += sequence_.units();
        sequence_ = {params, sequence_.index + 1};
      } else {
        return;
      }
    }
  }

 private:
  // Moves on within the sequence, and says whether it passed a part.
  __device__ __forceinline__ bool take(const Params& params, Part& part) {
    const Sequence<kKeys> sequence = sequence_;
    const int tiles = sequence.tiles;
    const int item = sequence.items > 1 ? static_cast<int>((unit_ - sequence_begin_) / (tiles + 1)) : 0;
    const uint32_t item_begin = sequence_begin_ + item * (tiles + 1);
    const int stop = static_cast<int>(min(end_ - item_begin, static_cast<uint32_t>(tiles)));
    int begin = static_cast<int>(unit_ - item_begin);
    int end = stop;
    if (params.splits > 0) {  // a part belongs to the share in which it begins
      const int size = max(ceil_div(tiles, params.splits), params.least_tiles);
      part.index = ceil_div(begin, size);
      part.count = ceil_div(tiles, size);
      begin = part.index * size;
      end = min(begin + size, tiles);
    } else {
      const int first_share = static_cast<int>(item_begin / share_);
      part.index = static_cast<int>(params.kv_heads.quotient(blockIdx.x)) - first_share;
      part.count = static_cast<int>((item_begin + tiles - 1) / share_) - first_share + 1;
      part.first_slot = 2 * first_share;  // past those of any item that began in an earlier share
    }
    unit_ = item_begin + (end < tiles ? end : tiles + 1);
    if (begin >= stop) return false;

    part.sequence = sequence.index;
    part.kv_head = static_cast<int>(params.kv_heads.remainder(blockIdx.x));
    part.queries = sequence.queries;
    part.keys = sequence.keys;
    part.first_row = item * kItemRows;
    part.rows = min(sequence.rows(params) - part.first_row, kItemRows);
    const int last_query = static_cast<int>(params.group.quotient(part.first_row + part.rows - 1));
    part.key_begin = sequence.first_key + begin * kKeys;
    part.key_end = min(sequence.first_key + end * kKeys, sequence.band(params).key_end(last_query));
    part.passing = sequence.items == 1 && share_ <= params.passing_units;
    return true;
  }

  uint32_t warp_units_[kWarps];
  uint32_t share_;  // units
  uint32_t unit_, end_;
  uint32_t sequence_begin_;
  Sequence<kKeys> sequence_;
};

}  // namespace sf::cuda::attention::decode
