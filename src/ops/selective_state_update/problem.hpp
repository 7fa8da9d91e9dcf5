// A selective state update whose arguments have been checked. Whichever form the caller used, tensors here have the
// headed one; a Mamba-1 call has a head for each group.
#pragma once

#include <seqfuse/selective_state_update.h>

#include "core/tensor.hpp"
#include "ops/indices.hpp"

namespace sf {

// batch, slots, heads and head_size may be zero.
struct StateUpdate {
  static constexpr const char* kName = "selective_state_update";
  static StateUpdate check(const sf_selective_state_update_args& args);

  Tensor state;             // (slots, heads, head_size, state_size)
  Tensor u, delta, z, out;  // (batch, heads, head_size)
  Tensor A;                 // (heads, head_size, state_size)
  Tensor B, C;              // (batch, groups, state_size)
  Tensor D, delta_bias;     // (heads, head_size)
  Tensor state_indices;     // (batch)
  int64_t batch = 0;
  int64_t slots = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t state_size = 0;
  int64_t heads_per_group = 0;
  bool delta_softplus = false;

  DeviceId device() const { return state.device; }
  double flops() const;
  double bytes() const;
  void check_indices(const Indices& indices) const { indices.expect_slots(state_indices, slots); }
};

}  // namespace sf
