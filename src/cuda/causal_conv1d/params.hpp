// What the plan and the kernels of the causal convolution agree on.
#pragma once

#include <cstdint>

#include "cuda/common/divisor.hpp"
#include "cuda/common/operand.hpp"
#include "ops/causal_conv1d/spans.hpp"

namespace sf::cuda::conv {

using sf::conv::clamped;
using sf::conv::IndexList;
using sf::conv::Sequence;
using sf::conv::Span;
using sf::conv::Spans;

// Kernels are built for up to 4 taps and for up to 8. Taps beyond the width are switched off, not multiplied by zero.
inline constexpr int kFewTaps = 4;
inline constexpr int kManyTaps = 8;

inline constexpr int kVectorBytes = 16;

inline constexpr int kThreads = 128;

// Channel-first and aligned: the vectors that a thread takes.
inline constexpr int kForwardVectors = 4;
inline constexpr int kBackwardVectors = 4;

// Channel-last: the channels that a thread takes, and the tokens that it loads at once.
SF_HOST_DEVICE constexpr int forward_channels(int64_t element_bytes, int taps) {
  return element_bytes == 2 && taps == kFewTaps ? 4 : 2;
}
inline constexpr int kBackwardChannels = 2;
inline constexpr int kForwardBurst = 8;
inline constexpr int kBackwardBurst = 4;

// Channel-last: the blocks of the backward kernel that a multiprocessor has registers for.
SF_HOST_DEVICE constexpr int backward_blocks(int64_t element_bytes, int taps) {
  return taps == kManyTaps ? 4 : element_bytes == 2 ? 6 : 5;
}

// The sum over parts: a block adds up this many channels of one tap, with this many threads on each.
inline constexpr int kSumChannels = 32;
inline constexpr int kSumRows = 8;

// x, a state or one of their gradients: rows, channels, tokens.
using Activations = Operand<3>;

// The weight, the bias or one of their gradients: channels, taps.
using Coefficients = Operand<2>;

struct FilterParams {
  Coefficients weight;
  Coefficients bias;
  uint32_t channels;
  int width;
  bool silu;
};

// A team of threads works on one span at a time: along its tokens if channel-first, else across channels. The teams
// that share a channel are its parts, and part i takes spans i, i + parts and so on.
struct Params {
  FilterParams filter;
  Activations x;
  Activations initial_state;
  Activations seq_idx;      // its channel stride is 0
  Activations out;          // backward: dx
  Activations final_state;  // backward: its gradient
  Activations dout;
  Activations dinitial_state;
  Spans spans;
  Divisor windows;  // spans.per_item
  Divisor parts;
  int team_log2;
  Divisor tiles;  // channel-last: the teams that span the channels
  float* sums;    // backward: (rows, width + 1, channels), shares of dweight and then dbias
};

struct SumParams {
  const float* sums;
  uint32_t rows;
  uint32_t channels;
  int width;
  Coefficients dweight;
  Coefficients dbias;
};

struct UpdateParams {
  FilterParams filter;
  Activations x;
  Activations state;
  Activations out;
  IndexList state_indices;
  IndexList cache_seqlens;
  int length;
  int64_t slots;
  int columns;
  Divisor blocks_per_item;
};

}  // namespace sf::cuda::conv
