// The arguments of the delta rule's recurrent kernel.
#pragma once

#include "cuda/matrix_scan/params.hpp"

namespace sf::cuda::delta_rule {

inline constexpr int kStepThreads = 128;
inline constexpr int kWarpValues = 16;  // the columns of a state that one warp holds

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
};

}  // namespace sf::cuda::delta_rule
