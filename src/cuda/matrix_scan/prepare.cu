// Prepares all chunks at once, into the workspace.
#include "cuda/matrix_scan/prepare.cuh"

namespace sf::cuda::matrix_scan {
namespace {

// A warp's chunk and head.
struct Task {
  int64_t record;
  int head;
  Place place{};

  __device__ __forceinline__ explicit Task(const Inputs& in) {
    const uint32_t index = blockIdx.x * kRowWarps + ptx::warp_in_group();
    record = index;
    head = static_cast<int>(index % in.value_heads);
    if (record < in.sequences.slots() * in.value_heads) place = place_of_slot(in.sequences, index / in.value_heads);
  }
};

__device__ __forceinline__ void publish(Scalars& target, const Scalars& scalars) {
  __syncwarp();
  for (int i = ptx::lane(); i < sizeof(Scalars) / 16; i += 32) {
    reinterpret_cast<uint4*>(&target)[i] = reinterpret_cast<const uint4*>(&scalars)[i];
  }
}

template <HalfWidth T>
__device__ __forceinline__ void prepare_delta_rule(const Params& params) {
  __shared__ Scalars all_scalars[kRowWarps];
  __shared__ Inverter inverters[kRowWarps];
  const Task task(params.in);
  if (task.place.tokens <= 0) return;
  Scalars& scalars = all_scalars[ptx::warp_in_group()];
  prepare_delta_chunk<T>(params, task.place, task.head, scalars, params.work.inverse + 2 * task.record,
                         inverters[ptx::warp_in_group()]);
  publish(params.work.scalars[task.record], scalars);
}

__device__ __forceinline__ void prepare_ssd(const Params& params) {
  __shared__ Scalars all_scalars[kRowWarps];
  const Task task(params.in);
  if (task.place.tokens <= 0) return;
  Scalars& scalars = all_scalars[ptx::warp_in_group()];
  prepare_ssd_chunk(params.in.gates, task.place, task.head, scalars);
  publish(params.work.scalars[task.record], scalars);
}

}  // namespace

SF_CHUNK_KERNEL(delta_prepare, bf16, kRowThreads, 3, prepare_delta_rule<BFloat16>)
SF_CHUNK_KERNEL(delta_prepare, f16, kRowThreads, 3, prepare_delta_rule<Float16>)
SF_CHUNK_KERNEL(ssd, prepare, kRowThreads, 8, prepare_ssd)

}  // namespace sf::cuda::matrix_scan
