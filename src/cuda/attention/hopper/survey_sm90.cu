// What a call on ragged sequences needs first, since the host cannot see their lengths: a list of each pass's tiles,
// and zeros in the rows that no sequence uses.
#include "cuda/attention/hopper/params.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/warpgroup.cuh"

namespace sf::cuda::attention::hopper {

// Sequences are sorted by their tiles, into four classes an octave.
constexpr int kClasses = 128;

__device__ __forceinline__ int length_class(int tiles) {
  const int shift = max(29 - __clz(tiles), 0);
  return 4 * shift + (tiles >> shift);
}

// A counting sort, by one block. The order within a class varies from run to run, and changes no result.
__device__ __forceinline__ void make_list(const SurveyParams& params, const Listing& list) {
  __shared__ unsigned sizes[kClasses];
  __shared__ unsigned cursors[kClasses];
  const Sequences<int>& all = params.sequences;
  const Side<int>& own = list.of_keys ? all.keys : all.queries;
  const Tiling& tiling = list.tiling;
  const int heads = tiling.heads.value;
  const unsigned capacity = list.capacity;  // only boundaries that fall can pass it
  if (threadIdx.x == 0) *list.counter = 0;
  if (threadIdx.x < kClasses) sizes[threadIdx.x] = 0;
  __syncthreads();

  for (int index = threadIdx.x; index < all.count; index += kRowKernelThreads) {
    const int tiles = ceil_div(own.used(index).length, tiling.rows);
    atomicAdd(&sizes[length_class(tiles)], tiles);
  }
  __syncthreads();

  unsigned total = 0;
#pragma unroll 16
  for (int each = kClasses - 1; each >= 0; --each) {
    if (each == threadIdx.x) cursors[each] = total;
    total += sizes[each];
  }
  total = min(total, capacity);
  // Every entry is written before any sequence is, so that bad boundaries leave none as the workspace held it.
  for (unsigned at = threadIdx.x; at < capacity; at += kRowKernelThreads) list.entries[at].tiles_per_head = 0;
  __syncthreads();

  for (int index = threadIdx.x; index < all.count; index += kRowKernelThreads) {
    const RowSpan<int> queries = all.queries.used(index);
    const RowSpan<int> keys = all.keys.used(index);
    const int length = list.of_keys ? keys.length : queries.length;
    const unsigned tiles = ceil_div(length, tiling.rows);
    const unsigned first = atomicAdd(&cursors[length_class(tiles)], tiles);
    if (tiles == 0 || first >= total || tiles > total - first) continue;

    const Order order =
        tiling.order(heads, length, list.of_keys ? queries.length : keys.length, (total - first - tiles) * heads);
    const int sum_row = all.queries.bounds ? first_sum_row(queries.first, index, params.block_queries) : 0;
    const Entry entry{.sequence = {queries, keys, sum_row},
                      .first_tile = static_cast<int>(first) * heads,
                      .tiles_per_head = order.tiles_per_head,
                      .section_heads = order.section_heads,
                      .last_section = order.last_section};
    for (unsigned at = first; at < first + tiles; ++at) list.entries[at] = entry;
  }
}

// A warp looks at kWarpRows rows, and clears the unused ones together.
__device__ __forceinline__ void clear_unused(const Sequences<int>& all, const Clearing& target, int block) {
  const Side<int>& side = target.of_keys ? all.keys : all.queries;
  const int blocks = ceil_div(side.rows, kRowKernelRows);
  const int batch = block / blocks;
  const int first = block % blocks * kRowKernelRows + threadIdx.x / 32 * kWarpRows;
  const int own = first + ptx::lane();
  bool unused = false;
  if (ptx::lane() < kWarpRows && own < side.rows) {
    const RowSpan<int> used = side.used(
        side.bounds ? last_sequence(all.count, [&](int index) { return side.slot(index).first <= own; }) : batch);
    unused = own < used.first || own >= used.end();
  }

  const int chunks = target.size / 8;
  for (unsigned rows = __ballot_sync(kWholeWarp, unused); rows != 0; rows &= rows - 1) {
    const int row = first + __ffs(rows) - 1;
    for (int64_t i = ptx::lane(); i < int64_t{target.heads} * chunks; i += 32) {
      reinterpret_cast<uint4*>(target.zeros.at<uint16_t>(batch, row, i / chunks))[i % chunks] = {};
    }
    for (int head = ptx::lane(); head < target.heads && target.lse.data != nullptr; head += 32) {
      *target.lse.at<float>(batch, row, head) = -kInfinity;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    sf_attention_survey_sm90(const __grid_constant__ SurveyParams params) {
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (blockIdx.x < params.list_count) return make_list(params, params.lists[blockIdx.x]);
  int block = blockIdx.x - params.list_count;
  int target = 0;
  for (; block >= params.clearings[target].blocks; ++target) block -= params.clearings[target].blocks;
  clear_unused(params.sequences, params.clearings[target], block);
}

}  // namespace sf::cuda::attention::hopper
