// One token of the selective scan. A row is one channel's state, and a team is the lanes of a warp that share a row.
#include "cuda/common/activation.cuh"
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/selective_state_update/params.hpp"

namespace sf::cuda::state_update {
namespace {

// Where a lane works.
struct Place {
  uint32_t item, head, group;
  uint32_t tile;  // within its head
  int team_size;
  int teams;  // in a warp
  int team;
  int rank;  // within its team

  __device__ __forceinline__ Place(const Params& p, uint32_t warp, int lane)
      : item(p.heads.quotient(p.tiles_per_head.quotient(warp))),
        head(p.heads.remainder(p.tiles_per_head.quotient(warp))),
        group(p.heads_per_group.quotient(head)),
        tile(p.tiles_per_head.remainder(warp)),
        team_size(1 << p.log2_team_size),
        teams(32 >> p.log2_team_size),
        team(lane >> p.log2_team_size),
        rank(lane & (team_size - 1)) {}
};

// The sum of each index times its axis's stride, in the arithmetic of Int.
template <class Int, int kRank, class... Index>
__device__ __forceinline__ Int offset(const Operand<kRank>& tensor, Index... index) {
  int axis = 0;
  Int sum = 0;
  ((sum += static_cast<Int>(index) * static_cast<Int>(tensor.strides[axis++])), ...);
  return sum;
}

// The item's slot of the state, or -1 for padding.
__device__ __forceinline__ int64_t slot_of(const Params& p, uint32_t item) {
  if (p.indices == nullptr) return item;
  const int64_t at = item * p.index_stride;
  const int64_t slot =
      p.wide_indices ? static_cast<const int64_t*>(p.indices)[at] : static_cast<const int32_t*>(p.indices)[at];
  return slot < p.slots ? slot : -1;
}

// One element of any dtype, or zero for a tensor that was left out. Every dtype takes the same two loads and no
// branch, so nothing waits for them before value() does.
class Element {
 public:
  __device__ __forceinline__ Element(const auto& from, auto at) : type_(from.type) {
    if (from.data == nullptr) return;
    const int halves = type_ == FloatType::kFloat32 ? 2 : 1;
    const uint16_t* first = static_cast<const uint16_t*>(from.data) + int64_t{at} * halves;
    low_ = first[0];
    high_ = first[halves - 1];
  }

  __device__ __forceinline__ float value() const {
    const float half = ptx::to_float(Float16{static_cast<uint16_t>(low_)});
    const float other = __uint_as_float(high_ << 16 | (type_ == FloatType::kFloat32 ? low_ : 0));
    return type_ == FloatType::kFloat16 ? half : other;
  }

 private:
  FloatType type_;
  uint32_t low_ = 0, high_ = 0;
};

__device__ __forceinline__ float step_size(const Params& p, float delta) {
  return p.delta_softplus ? softplus(delta) : delta;
}

__device__ __forceinline__ float output(const Params& p, float readout, float u, float D, float z) {
  const float sum = fmaf(D, u, readout);
  return p.z.data != nullptr ? sum * z * sigmoid(z) : sum;
}

// Sums over the lanes of a team whose ranks differ in the bits from kLowestBit up.
template <int kLowestBit>
__device__ __forceinline__ float sum_over_team(float value, const Place& at) {
#pragma unroll
  for (int bit = kLowestBit; bit < 32 && bit < at.team_size; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

// Sums each of four values over a team, and leaves rank r with total r % 4. The first two rounds each halve the values
// that a lane holds, so a team of four needs three shuffles instead of eight.
__device__ __forceinline__ float sum_to_owners(const Floats<kDenseRows>& values, const Place& at) {
  const auto exchange = [&](float even, float odd, int bit) {
    const bool is_odd = (at.rank & bit) != 0;
    return (is_odd ? odd : even) + __shfl_xor_sync(kWholeWarp, is_odd ? even : odd, bit);
  };
  return sum_over_team<4>(exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2), at);
}

// For the shapes of real models. The work is one read and one write of the state, so all of a lane's loads are issued
// before any is used. A tile is four runs of 32 chunks, each one access of the warp; a lane's four chunks are the same
// columns of four rows, so it needs B and C once. Rank i of a team works out the scalars of the team's row i.
//
// A warp has nothing in flight while it computes, so it also asks for the same tile of a later item.
template <class T, class State>
__device__ __forceinline__ void update_dense(const Params& p, const Place& at, int lane) {
  constexpr int kRun = 32 * kLaneColumns;
  const int64_t slot = slot_of(p, at.item);
  const int64_t later_slot = at.item + p.items_ahead < p.batch ? slot_of(p, at.item + p.items_ahead) : -1;
  const int row = (at.tile * kDenseRows + at.rank % kDenseRows) * at.teams + at.team;
  const auto of_token = [&](const Operand<3>& tensor) -> T& {
    return static_cast<T*>(tensor.data)[offset<int>(tensor, at.item, at.head, row)];
  };
  if (slot < 0) {
    if (at.rank < kDenseRows) of_token(p.out) = {};
    return;
  }

  const int in_head = at.tile * (kDenseRows * kRun) + lane * kLaneColumns;
  State* const state = static_cast<State*>(p.state.data) + offset<int64_t>(p.state, slot, at.head) + in_head;
  Chunk<State, kLaneColumns> h[kDenseRows];
#pragma unroll
  for (int i = 0; i < kDenseRows; ++i) h[i].load(state, i * kRun);
  if (later_slot >= 0 && lane == 0) {
    ptx::prefetch_bulk_to_l2(state + (later_slot - slot) * p.state.strides[0], kDenseRows * kRun * sizeof(State));
  }

  const T raw_u = of_token(p.u);
  const T raw_delta = of_token(p.delta);
  const T raw_z = p.z.data != nullptr ? of_token(p.z) : T{};
  const Element D(p.D, offset<int>(p.D, at.head, row));
  const Element delta_bias(p.delta_bias, offset<int>(p.delta_bias, at.head, row));
  Chunk<T, kLaneColumns> raw_B, raw_C;
  raw_B.load(p.B.data, offset<int>(p.B, at.item, at.group) + at.rank * kLaneColumns);
  raw_C.load(p.C.data, offset<int>(p.C, at.item, at.group) + at.rank * kLaneColumns);

  // A rate that a row shares goes into its step, and leaves ones here.
  const float* const A = static_cast<const float*>(p.A.data);
  Floats<kLaneColumns> rates[kDenseRows];
  const float row_rate = p.one_rate ? A[offset<int>(p.A, at.head, row)] : 1.0F;
#pragma unroll
  for (int i = 0; i < kDenseRows; ++i) {
    Chunk<float, kLaneColumns> chunk;
    if (!p.one_rate) chunk.load(A + (offset<int>(p.A, at.head) + in_head), i * kRun);
    rates[i] = p.one_rate ? Floats<kLaneColumns>{1, 1, 1, 1} : chunk.floats();
  }

  __syncwarp();  // keeps the compiler from saving registers by moving a load down to its use

  const float u = ptx::to_float(raw_u);
  const float step = step_size(p, ptx::to_float(raw_delta) + delta_bias.value());
  const Floats<kLaneColumns> B = raw_B.floats();
  const Floats<kLaneColumns> C = raw_C.floats();
  Floats<kDenseRows> readouts = {};
#pragma unroll
  for (int i = 0; i < kDenseRows; ++i) {
    const float log2_step = __shfl_sync(kWholeWarp, step * row_rate * kLog2E, i, at.team_size);
    const float drive = __shfl_sync(kWholeWarp, step * u, i, at.team_size);
    Floats<kLaneColumns> next = h[i].floats();
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      next[j] = fmaf(ptx::exp2(log2_step * rates[i][j]), next[j], drive * B[j]);
      readouts[i] = fmaf(next[j], C[j], readouts[i]);
    }
    Chunk<State, kLaneColumns>::store(next, state, i * kRun);
  }

  const float out = output(p, sum_to_owners(readouts, at), u, D.value(), ptx::to_float(raw_z));
  if (at.rank < kDenseRows) of_token(p.out) = ptx::from_float<T>(out);
}

// For any sizes, strides and mix of dtypes. A team takes one row, element by element.
template <class State>
__device__ __forceinline__ void update_general(const Params& p, const Place& at, int /*lane*/) {
  const int64_t slot = slot_of(p, at.item);
  const int64_t team_row = int64_t{at.tile} * at.teams + at.team;
  const bool exists = team_row < p.head_size;
  const int64_t row = exists ? team_row : 0;
  const auto of_token = [&](const Operand<3>& tensor) { return offset<int64_t>(tensor, at.item, at.head, row); };
  if (slot < 0) {
    if (exists && at.rank == 0) AnyChunk<1>::store({0.0F}, p.out, of_token(p.out));
    return;
  }

  const Element u(p.u, of_token(p.u));
  const Element delta(p.delta, of_token(p.delta));
  const Element z(p.z, of_token(p.z));
  const Element D(p.D, offset<int64_t>(p.D, at.head, row));
  const Element delta_bias(p.delta_bias, offset<int64_t>(p.delta_bias, at.head, row));
  const float step = step_size(p, delta.value() + delta_bias.value());

  State* const state = static_cast<State*>(p.state.data) + offset<int64_t>(p.state, slot, at.head, row);
  const float* const A = static_cast<const float*>(p.A.data) + offset<int64_t>(p.A, at.head, row);
  float readout = 0;
  for (int64_t first = at.rank; exists && first < p.state_size; first += at.team_size * kLaneColumns) {
    Floats<kLaneColumns> next;
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      const int64_t wanted = first + j * at.team_size;
      const int64_t column = wanted < p.state_size ? wanted : first;
      const float B = Element(p.B, offset<int64_t>(p.B, at.item, at.group, column)).value();
      const float C = Element(p.C, offset<int64_t>(p.C, at.item, at.group, column)).value();
      const float decay = ptx::exp2(step * kLog2E * A[column * p.A.strides[2]]);
      next[j] = fmaf(decay, ptx::to_float(state[column * p.state.strides[3]]), step * u.value() * B);
      if (wanted < p.state_size) readout = fmaf(next[j], C, readout);
    }
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      const int64_t column = first + j * at.team_size;
      if (column < p.state_size) state[column * p.state.strides[3]] = ptx::from_float<State>(next[j]);
    }
  }

  const float out = output(p, sum_over_team<1>(readout, at), u.value(), D.value(), z.value());
  if (exists && at.rank == 0) AnyChunk<1>::store({out}, p.out, of_token(p.out));
}

template <auto kUpdate>
__device__ __forceinline__ void for_own_tile(const Params& p) {
  // Taking the index from one lane tells the compiler that the warp stays together.
  const uint32_t warp = __shfl_sync(kWholeWarp, blockIdx.x * (kThreads / 32) + threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  const Place at(p, warp, lane);
  ptx::allow_next_grid();
  ptx::wait_for_prior_grid();
  if (warp < p.tiles) kUpdate(p, at, lane);
}

}  // namespace

#define SF_KERNEL(name, blocks, ...)                                                              \
  extern "C" __global__ __launch_bounds__(                                                        \
      kThreads, blocks) void sf_selective_state_update_##name(const __grid_constant__ Params p) { \
    for_own_tile<__VA_ARGS__>(p);                                                                 \
  }

// A name gives the dtype of the state, and for a dense kernel then that of u.
SF_KERNEL(f32_f32_dense, kDenseBlocks, update_dense<float, float>)
SF_KERNEL(f32_f16_dense, kDenseBlocks, update_dense<Float16, float>)
SF_KERNEL(f32_bf16_dense, kDenseBlocks, update_dense<BFloat16, float>)
SF_KERNEL(f16_f16_dense, kDenseBlocks, update_dense<Float16, Float16>)
SF_KERNEL(bf16_bf16_dense, kDenseBlocks, update_dense<BFloat16, BFloat16>)
SF_KERNEL(f32_general, kGeneralBlocks, update_general<float>)
SF_KERNEL(f16_general, kGeneralBlocks, update_general<Float16>)
SF_KERNEL(bf16_general, kGeneralBlocks, update_general<BFloat16>)

}  // namespace sf::cuda::state_update
