// What the host and the state update's kernels agree on.
#pragma once

#include <cstdint>

#include "cuda/common/divisor.hpp"
#include "cuda/common/operand.hpp"

namespace sf::cuda::state_update {

inline constexpr int kThreads = 128;
inline constexpr int kDenseBlocks = 8;  // that a multiprocessor holds, at 64 registers a thread
inline constexpr int kGeneralBlocks = 6;
inline constexpr int kLaneColumns = 4;  // of a row, that a lane takes at a time
inline constexpr int kDenseRows = 4;    // that a team takes in the dense kernels; the general ones take one

// The axes are those of sf::StateUpdate. A warp takes one tile: consecutive rows of one head.
struct Params {
  Operand<4> state;
  Operand<3> u, delta, z, out, A, B, C;
  Operand<2> D, delta_bias;
  const void* indices;
  int64_t index_stride;
  int64_t slots;
  int64_t head_size;
  int64_t state_size;
  uint32_t batch;
  uint32_t items_ahead;  // of the item whose state a warp prefetches; batch for none
  uint32_t tiles;
  Divisor tiles_per_head, heads, heads_per_group;
  int log2_team_size;
  bool one_rate;  // A is the same along each row
  bool wide_indices;
  bool delta_softplus;
};

}  // namespace sf::cuda::state_update
