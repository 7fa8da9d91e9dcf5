// The portable kernels' tile shapes, and where their parts lie in shared memory.
#pragma once

#include <cstdint>

#include "cuda/tile/layout.hpp"

namespace sf::cuda::attention::portable {

inline constexpr int kSharedBudget = 99 * 1024;  // of a block on a consumer card
inline constexpr int kTeamWarps = 4;             // one for each of a multiprocessor's schedulers
inline constexpr int kTeamThreads = 32 * kTeamWarps;
inline constexpr int kElementBytes = 2;
inline constexpr int kRunColumns = 32;     // the products take a head in runs of this many columns
inline constexpr int kContextBytes = 128;  // what a block knows of its tile

// One team owns a tile of queries, and meets the keys a step at a time.
struct ForwardConfig {
  int head_size;  // the largest head or value size
  int queries;
  int keys;
  int held;      // the columns of q that stay in registers
  bool options;  // takes softcap, ALiBi, dropout, masks, biases and pages, and skips the runs that a head lacks

  constexpr int width() const { return round_up(head_size, kPanelColumns); }
  constexpr int stage_bytes() const { return 2 * keys * width() * kElementBytes; }
  constexpr int queries_at() const { return 2 * stage_bytes(); }
  constexpr int context_at() const { return queries_at() + queries * (width() - held) * kElementBytes; }
  constexpr int bias_at() const { return context_at() + kContextBytes; }
  constexpr int shared_bytes(bool stages_bias) const {
    return bias_at() + (stages_bias ? queries * keys * kElementBytes : 0);
  }
};

// Two teams own a tile of keys, and meet the queries a step at a time.
struct BackwardConfig {
  int head_size;
  int queries;
  int keys;
  int held_k;  // the columns of k that the first team keeps in registers
  int held_v;  // and of v, the second
  bool options;

  static constexpr int kNoteBytes = 16;  // besides two floats for each query

  constexpr int width() const { return round_up(head_size, kPanelColumns); }
  constexpr int stage_bytes() const { return 2 * queries * width() * kElementBytes; }
  constexpr int exchange_bytes() const { return queries * keys * kElementBytes; }
  constexpr int k_at() const { return 2 * stage_bytes(); }
  constexpr int v_at() const { return k_at() + keys * width() * kElementBytes; }
  constexpr int exchange_at() const { return v_at() + keys * (width() - held_v) * kElementBytes; }
  constexpr int context_at() const { return exchange_at() + 2 * exchange_bytes(); }
  constexpr int notes_at() const { return context_at() + kContextBytes; }
  constexpr int shared_bytes() const { return notes_at() + 2 * (kNoteBytes + 2 * queries * 4); }
};

// A call takes the first variant that has what it needs and would multiply no run of padding.
// clang-format off
#define SF_PORTABLE_FORWARD_VARIANTS(X)                                                         \
  X(d32,          .head_size = 32,  .queries = 128, .keys = 64, .held = 64,  .options = false) \
  X(d64,          .head_size = 64,  .queries = 128, .keys = 64, .held = 64,  .options = false) \
  X(d64_options,  .head_size = 64,  .queries = 128, .keys = 32, .held = 0,   .options = true)  \
  X(d96,          .head_size = 96,  .queries = 128, .keys = 32, .held = 64,  .options = false) \
  X(d128,         .head_size = 128, .queries = 128, .keys = 32, .held = 64,  .options = false) \
  X(d128_options, .head_size = 128, .queries = 128, .keys = 32, .held = 64,  .options = true)  \
  X(d256,         .head_size = 256, .queries = 64,  .keys = 32, .held = 192, .options = false) \
  X(d256_options, .head_size = 256, .queries = 64,  .keys = 32, .held = 128, .options = true)

#define SF_PORTABLE_BACKWARD_VARIANTS(X)                                                                        \
  X(d32,          .head_size = 32,  .queries = 64, .keys = 128, .held_k = 64,  .held_v = 64,  .options = false) \
  X(d64,          .head_size = 64,  .queries = 64, .keys = 128, .held_k = 64,  .held_v = 64,  .options = false) \
  X(d64_options,  .head_size = 64,  .queries = 32, .keys = 128, .held_k = 64,  .held_v = 0,   .options = true)  \
  X(d96,          .head_size = 96,  .queries = 32, .keys = 128, .held_k = 64,  .held_v = 64,  .options = false) \
  X(d128,         .head_size = 128, .queries = 32, .keys = 128, .held_k = 64,  .held_v = 64,  .options = false) \
  X(d128_options, .head_size = 128, .queries = 32, .keys = 128, .held_k = 0,   .held_v = 64,  .options = true)  \
  X(d256,         .head_size = 256, .queries = 16, .keys = 64,  .held_k = 256, .held_v = 128, .options = false) \
  X(d256_options, .head_size = 256, .queries = 16, .keys = 64,  .held_k = 128, .held_v = 128, .options = true)
// clang-format on

// The kernel for the bias's gradient has square tiles, and a ring of stages that each hold a panel of both operands.
inline constexpr int kBiasTile = 64;
inline constexpr int kBiasStages = 3;
inline constexpr int kBiasSharedBytes = kBiasStages * 2 * kBiasTile * kPanelColumns * kElementBytes;

}  // namespace sf::cuda::attention::portable
