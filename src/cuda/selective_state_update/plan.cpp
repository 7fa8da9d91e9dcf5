#include "cuda/selective_state_update/plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "core/error.hpp"
#include "cuda/driver/stream.hpp"
#include "cuda/selective_state_update/params.hpp"

namespace sf::cuda {

namespace {

using state_update::kDenseRows;
using state_update::kLaneColumns;
using state_update::kThreads;

constexpr int64_t kMaxOffset = std::numeric_limits<int32_t>::max();

bool has_one_rate(const StateUpdate& p) { return p.A.strides[2] == 0; }

bool has_short_offsets(const Tensor& tensor) {
  int64_t reach = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) reach += (tensor.shape[axis] - 1) * std::abs(tensor.strides[axis]);
  return reach <= kMaxOffset;
}

// Whether the dense kernels' assumptions hold: a row is a chunk for each lane of a team, a head is whole tiles that lie
// end to end, and only the state needs offsets of 64 bits.
bool is_dense(const StateUpdate& p) {
  const int64_t team_size = p.state_size / kLaneColumns;
  const int64_t per_head = p.head_size * p.state_size;
  const auto has_dense_rows = [&](const Tensor& tensor) {
    return divides_into_chunks(tensor, 16 / size_of(tensor.dtype)) && tensor.strides[tensor.rank - 2] == p.state_size;
  };
  bool dense = team_size >= kDenseRows && team_size <= 32 && std::has_single_bit(static_cast<uint64_t>(team_size)) &&
               per_head % (int64_t{32} * kLaneColumns * kDenseRows) == 0 && per_head <= kMaxOffset &&
               has_dense_rows(p.state) && (has_one_rate(p) || has_dense_rows(p.A)) &&
               divides_into_chunks(p.B, kLaneColumns) && divides_into_chunks(p.C, kLaneColumns) &&
               (p.state.dtype == DType::kFloat32 || p.state.dtype == p.u.dtype);
  for (const Tensor* each : {&p.delta, &p.B, &p.C, &p.z}) dense = dense && (!*each || each->dtype == p.u.dtype);
  for (const Tensor* each : {&p.u, &p.delta, &p.A, &p.B, &p.C, &p.D, &p.z, &p.delta_bias, &p.out}) {
    dense = dense && has_short_offsets(*each);
  }
  return dense;
}

// An empty axis launches nothing, so any divisor will do for it.
Divisor divisor(int64_t value) { return Divisor::of(std::clamp<int64_t>(value, 1, kMaxOffset)); }

}  // namespace

StateUpdatePlan plan(const StateUpdate& p, const Device& device) {
  const bool dense = is_dense(p);
  const auto lanes = static_cast<uint64_t>(ceil_div(p.state_size, kLaneColumns));

  StateUpdatePlan chosen;
  chosen.kernel = concat("sf_selective_state_update_", short_name(p.state.dtype), "_",
                         dense ? concat(short_name(p.u.dtype), "_dense") : "general");
  if (!dense) {
    chosen.reason =
        "the dense kernel needs a contiguous state of a size that is a power of two, heads of whole tiles, and one "
        "dtype for u, delta, B, C and z";
  }
  chosen.team_size = static_cast<int>(std::min<uint64_t>(std::bit_ceil(lanes), 32));
  chosen.tiles_per_head = ceil_div(p.head_size, 32 / chosen.team_size * (dense ? kDenseRows : 1));
  chosen.tiles = p.batch * p.heads * chosen.tiles_per_head;
  if (chosen.tiles > kMaxOffset) {
    unsupported("u", "got ", p.u.elements(), " elements, expected under 2^31");
  }
  // About half as many tiles as the GPU runs at once. Any nearer gains less, and further only competes with them.
  const int64_t tiles_ahead = int64_t{device.multiprocessors} * state_update::kDenseBlocks * (kThreads / 32) / 2;
  const int64_t items = chosen.tiles > 0 ? tiles_ahead / (p.heads * chosen.tiles_per_head) : 0;
  chosen.items_ahead = items > 0 ? std::min(items, p.batch) : p.batch;
  return chosen;
}

void launch(const StateUpdate& p, const StateUpdatePlan& chosen, const Device& device, const Resources& resources) {
  const state_update::Params params{.state = operand<4>(p.state),
                                    .u = operand<3>(p.u),
                                    .delta = operand<3>(p.delta),
                                    .z = operand<3>(p.z),
                                    .out = operand<3>(p.out),
                                    .A = operand<3>(p.A),
                                    .B = operand<3>(p.B),
                                    .C = operand<3>(p.C),
                                    .D = operand<2>(p.D),
                                    .delta_bias = operand<2>(p.delta_bias),
                                    .indices = p.state_indices.data,
                                    .index_stride = p.state_indices.strides[0],
                                    .slots = p.slots,
                                    .head_size = p.head_size,
                                    .state_size = p.state_size,
                                    .batch = static_cast<uint32_t>(p.batch),
                                    .items_ahead = static_cast<uint32_t>(chosen.items_ahead),
                                    .tiles = static_cast<uint32_t>(chosen.tiles),
                                    .tiles_per_head = divisor(chosen.tiles_per_head),
                                    .heads = divisor(p.heads),
                                    .heads_per_group = divisor(p.heads_per_group),
                                    .log2_team_size = std::countr_zero(static_cast<unsigned>(chosen.team_size)),
                                    .one_rate = has_one_rate(p),
                                    .wide_indices = p.state_indices.dtype == DType::kInt64,
                                    .delta_softplus = p.delta_softplus};
  const LaunchShape shape{.blocks = ceil_div(chosen.tiles, kThreads / 32), .threads = kThreads, .overlaps_prior = true};
  Stream(device, resources.stream).launch("selective_state_update/update", chosen.kernel, shape, params);
}

}  // namespace sf::cuda
