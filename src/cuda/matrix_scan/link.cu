// Takes a state through the summaries of a sequence's segments, and leaves in each the state that it starts from. The
// state's columns evolve on their own, so a block takes kLinkValues of them, in one direction. All is in float32.
#include <array>

#include "cuda/matrix_scan/tiles.cuh"

namespace sf::cuda::matrix_scan {
namespace {

// A warp has a column, and a lane four of its keys.
static_assert(kLinkKeys == 32 * 4);

struct Link {
  const Params& params;
  int lane = static_cast<int>(threadIdx.x % 32);
  int warp = static_cast<int>(threadIdx.x / 32);
  uint32_t columns = params.in.value_size / kLinkValues;
  int value = static_cast<int>(blockIdx.x % columns) * kLinkValues + warp;
  int direction = static_cast<int>(blockIdx.x / columns % params.split.directions);
  uint32_t stream = blockIdx.x / columns / params.split.directions;
  uint32_t sequence = stream / params.in.value_heads;
  uint32_t head = stream % params.in.value_heads;
  bool has_keys = 4 * lane < params.in.key_size;

  __device__ __forceinline__ int segment(int step) const {
    return direction == 0 ? step : params.split.segments - 1 - step;
  }

  // This lane's keys in a row of one of the workspace's matrices.
  __device__ __forceinline__ float4& at(float* matrices, int step, int rows, int row) const {
    const int64_t index = params.split.summary(stream, segment(step), direction);
    return reinterpret_cast<float4*>(matrices + (index * rows + row) * params.in.key_size)[lane];
  }

  // through(state, step) applies the step's M.
  template <class Through>
  __device__ __forceinline__ void run(const Through& through) const {
    const Operand<4>& given = direction == 0 ? params.initial_state : params.dfinal_state;
    const auto element = [&](int i) { return *address_of<float>(given, sequence, head, 4 * lane + i, value); };
    float4 state{};
    if (given.data != nullptr && has_keys) state = {element(0), element(1), element(2), element(3)};
#pragma unroll 1
    for (int step = 0;; ++step) {
      const bool is_last = step == params.split.segments - 1;
      float4& kept = at(params.work.segment_states, step, params.in.value_size, value);
      const float4 added = has_keys && !is_last ? kept : float4{};
      if (has_keys) kept = state;
      if (is_last) return;
      state = scaled_sum(through(state, step), 1, added);
    }
  }

  static __device__ __forceinline__ float4 scaled_sum(float4 a, float factor, float4 b) {
    return {fmaf(a.x, factor, b.x), fmaf(a.y, factor, b.y), fmaf(a.z, factor, b.z), fmaf(a.w, factor, b.w)};
  }
};

// Each warp sums over its own rows of the map, for all the block's columns.
__device__ __forceinline__ void link_delta_rule(const Params& params) {
  constexpr int kRows = kLinkKeys / kLinkValues;
  __shared__ float4 states[kLinkValues][32];
  __shared__ float4 shares[kLinkValues][kLinkValues][32];
  const Link link{params};
  std::array<float4, kRows> coming;
  const auto fetch = [&](int step) {
    const int first = kRows * link.warp;
    const int rows = link.has_keys && step < params.split.segments - 1 ? params.in.key_size - first : 0;
    const float4* source = &link.at(params.work.segment_maps, step, params.in.key_size, first);
#pragma unroll
    for (int i = 0; i < kRows; ++i) coming[i] = i < rows ? source[i * (params.in.key_size / 4)] : float4{};
  };
  fetch(0);
  link.run([&](float4 state, int step) {
    const auto map = coming;
    fetch(step + 1);
    states[link.warp][link.lane] = state;
    __syncthreads();
#pragma unroll 2
    for (int column = 0; column < kLinkValues; ++column) {
      float4 sum{};
#pragma unroll
      for (int i = 0; i < kRows; i += 4) {
        const float4 four = states[column][(kRows * link.warp + i) / 4];
        const float factors[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sum = Link::scaled_sum(map[i + j], factors[j], sum);
      }
      shares[column][link.warp][link.lane] = sum;
    }
    __syncthreads();
    float4 sum{};
#pragma unroll
    for (const auto& share : shares[link.warp]) sum = Link::scaled_sum(share[link.lane], 1, sum);
    return sum;
  });
}

__device__ __forceinline__ void link_ssd(const Params& params) {
  const Link link{params};
  const Sequence sequence(params.in.sequences, link.sequence);
  link.run([&](float4 state, int step) {
    const Segment segment(sequence.chunks(), params.split, link.segment(step));
    float decay = 1;
    for (int chunk = segment.first + link.lane; chunk < segment.first + segment.count; chunk += 32) {
      decay *= params.work.scalars[(sequence.first_slot + chunk) * params.in.value_heads + link.head].decay;
    }
    decay = scan_lanes(decay, [](float a, float b) { return a * b; });
    return Link::scaled_sum(state, __shfl_sync(kWholeWarp, decay, 31), {});
  });
}

}  // namespace

SF_CHUNK_KERNEL(delta, link, 32 * kLinkValues, 1, link_delta_rule)
SF_CHUNK_KERNEL(ssd, link, 32 * kLinkValues, 2, link_ssd)

}  // namespace sf::cuda::matrix_scan
