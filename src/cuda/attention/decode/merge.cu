// Finishes the rows whose keys were run in several parts, and zeroes those of no sequence.
//
// Its time is that of one warp's instructions after the wait, so there are few: a thread takes four columns, and up to
// a warp of neighbours share out those columns' parts.
#include "cuda/attention/decode/merge.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::attention::decode {

// Keeps the compiler from putting off the arithmetic behind a 64-bit value until after the wait.
template <class T>
__device__ __forceinline__ void settle(T& value) {
  asm volatile("" : "+l"(value));
}

// Reads the parts `first`, `first + step` and so on of four columns.
class Reader {
 public:
  __device__ __forceinline__ Reader(const Params& params, int first, int step, int column)
      : first_(first), step_(step), row_size_(params.value_size) {
    const Workspace& work = params.work;
    const int64_t first_row = int64_t{first} * work.stride;
    totals_ = work.totals + first_row;
    sums_ = work.sums + first_row * row_size_ + column;
    totals_step_ = int64_t{step} * work.stride;
    sums_step_ = totals_step_ * row_size_;
    settle(totals_), settle(sums_), settle(totals_step_), settle(sums_step_);
  }

  // They are asked for in batches, since each wait is a trip to L2.
  __device__ __forceinline__ Partial gather(Parts parts) const {
    const Totals* totals = totals_ + parts.first;
    const float* sums = sums_ + int64_t{parts.first} * row_size_;
    Partial result;
#pragma unroll 1
    for (int left = parts.count - first_; left > 0; left -= kMergeBatch * step_) {
      Partial batch[kMergeBatch];
#pragma unroll
      for (int i = 0; i < kMergeBatch; ++i, totals += totals_step_, sums += sums_step_) {
        if (i * step_ < left) batch[i] = {*reinterpret_cast<const float4*>(sums), *totals};
      }
      result.add(batch);
    }
    return result;
  }

 private:
  int first_, step_, row_size_;
  const Totals* totals_;
  const float* sums_;
  int64_t totals_step_, sums_step_;
};

// Leaves the sum of `count` neighbouring lanes in each of them.
__device__ __forceinline__ void join_lanes(Partial& own, int count) {
  float maximum = own.totals.maximum;
#pragma unroll 1
  for (int bit = 1; bit < count; bit *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, bit));
  own.rebase(maximum);
#pragma unroll 1
  for (int bit = 1; bit < count; bit *= 2) {
    const auto join = [&](float& value) { value += __shfl_xor_sync(kWholeWarp, value, bit); };
    join(own.sums.x), join(own.sums.y), join(own.sums.z), join(own.sums.w), join(own.totals.sum);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 8)
    sf_attention_decode_merge(const __grid_constant__ Params params) {
  const int sharers = 1 << params.log2_merge_lanes;
  const uint64_t piece = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) >> params.log2_merge_lanes;
  const auto row = static_cast<uint32_t>(piece >> (params.log2_width - 2));
  const int column = static_cast<int>(piece * 4 & ((1 << params.log2_width) - 1));
  const Side<int>& queries = params.sequences.queries;
  const int head = static_cast<int>(row % params.heads);
  const int query = static_cast<int>(row / params.heads % queries.rows);
  const int batch = static_cast<int>(row / params.heads / queries.rows);
  const bool exists = batch < queries.batch && column < params.value_size;
  Target target(params, batch, query, head, column);
  const int first = static_cast<int>(threadIdx.x) & (sharers - 1);
  const Reader reader(params, first, sharers, column);
  const Parts* own_parts = params.work.parts + row;
  settle(target.out), settle(target.lse), settle(own_parts);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  const Parts parts = exists ? *own_parts : Parts{.first = 0, .count = 1};
  if (__all_sync(kWholeWarp, parts.count == 1)) return;
  Partial result = reader.gather(parts.count == 1 ? Parts{} : parts);
  if (sharers > 1) join_lanes(result, sharers);
  if (parts.count > 1) result.add_sink(params, head);
  if (parts.count != 1 && first == 0) result.finish(params, target);
}

}  // namespace sf::cuda::attention::decode
