// The arguments of the kernel that moves and turns tokens.
#pragma once

#include "cuda/common/operand.hpp"
#include "ops/rotary/route.hpp"

namespace sf::cuda::rotary {

inline constexpr int kThreads = 128;
inline constexpr int kWideChunk = 8;    // elements, where sizes and strides allow
inline constexpr int kThreadHeads = 4;  // which share a thread's angles

// A thread takes two chunks of each of its heads.
struct Move {
  Operand<4> source, target;
  TokenRun run;
  int64_t tokens;
  int64_t heads;
  int64_t token_threads;
  int64_t first_block;
  int32_t head_threads;
  int32_t size;
};

struct Params {
  Move moves[3];
  Route route;
  Operand<2> cos, sin;
  int32_t* new_lengths;
  int64_t new_lengths_stride;
  int64_t first_length_block;  // those from here on write new_lengths
  int32_t pairs;
  int32_t interleaved;
  float sin_sign;
};

}  // namespace sf::cuda::rotary
