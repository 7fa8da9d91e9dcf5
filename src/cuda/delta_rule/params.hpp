// The arguments of the delta rule's recurrent kernel.
#pragma once

#include "cuda/common/divisor.hpp"
#include "cuda/matrix_scan/params.hpp"

namespace sf::cuda::delta_rule {

inline constexpr int kStepThreads = 128;
inline constexpr int kStepElements = 8192;  // of a state, in one block

// Along which axis a state can be moved 16 bytes at a time.
enum class Runs : int32_t { kNone, kKeys, kValues };

struct StepParams {
  matrix_scan::Inputs in;
  Operand<4> initial_state, final_state, out, key_decay, value_decay;
  const void* slot_of;  // state_indices, or null
  int64_t slot_stride;
  int64_t slots_are_64_bit;
  int64_t slots;
  Runs initial_runs, final_runs;
  int32_t log2_key_groups;  // 2 to 4: a block's threads lie in this many groups along the keys, 16 keys to each
  Divisor panels;           // of a state's columns
  Divisor value_heads, group;
  uint32_t prefetch_distance;  // in blocks; 0: none

  SF_HOST_DEVICE int columns() const { return kStepElements / 16 >> log2_key_groups; }
};

}  // namespace sf::cuda::delta_rule
