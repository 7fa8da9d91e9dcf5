// The Hopper attention kernels that are built, in one table for the kernels and the planner. A variant's name has its
// head size, any other value size and its tile, as queries x keys. Other sizes run on the next variant up: the copy
// engine pads with zeros.
#pragma once

namespace sf::cuda::attention::hopper {

// All that Hopper allows. Only one block fits a multiprocessor's registers, so each asks for it.
inline constexpr int kSharedBytes = 227 * 1024;

// A kernel whose blocks own queries: the forward pass, and dq on its own.
struct QueryConfig {
  int head_size;
  int value_size = head_size;
  int queries;  // 64 for each maths warpgroup
  int keys;
  int buffers;             // of k and v together
  int cost_per_row = 100;  // on long inputs, against the other variants of these sizes
};

// A kernel whose blocks own keys: dk and dv.
struct KeyConfig {
  int head_size;
  int value_size = head_size;
  int queries;
  int keys;
  int key_stages = 1;  // of k and v; q and dout always have two

  // If not 0 the kernel sums dq too, with atomic adds, which saves the two products that a pass of its own repeats.
  // With fewer keys per query than this, clearing and rounding the sum costs more than those.
  int pays_from = 0;
  int banded_pays_from = pays_from;  // under a causal mask or a window

  constexpr bool sums_dq() const { return pays_from > 0; }
  // A warpgroup's half of dQ^T is 64 of the head's columns by this many queries.
  constexpr int piece_queries() const { return head_size == 64 ? queries / 2 : queries; }
  constexpr int dq_width() const { return head_size == 64 ? 64 : 128; }
};

}  // namespace sf::cuda::attention::hopper

// Each table goes from small sizes to large.
// clang-format off
#define SF_FORWARD_VARIANTS(X)                                                                        \
  X(d64_192x128,      .head_size = 64,  .queries = 192, .keys = 128, .buffers = 8, .cost_per_row = 86) \
  X(d64_128x128,      .head_size = 64,  .queries = 128, .keys = 128, .buffers = 8)                    \
  X(d96_128x128,      .head_size = 96,  .queries = 128, .keys = 128, .buffers = 6)                    \
  X(d128_128x128,     .head_size = 128, .queries = 128, .keys = 128, .buffers = 6)                    \
  X(d192v128_128x128, .head_size = 192, .value_size = 128, .queries = 128, .keys = 128, .buffers = 4) \
  X(d192_128x96,      .head_size = 192, .queries = 128, .keys = 96,  .buffers = 4)                    \
  X(d256_128x64,      .head_size = 256, .queries = 128, .keys = 64,  .buffers = 4)

#define SF_QUERY_VARIANTS(X)                                                                         \
  X(d64_192x64,      .head_size = 64,  .queries = 192, .keys = 64,  .buffers = 8)                    \
  X(d96_128x128,     .head_size = 96,  .queries = 128, .keys = 128, .buffers = 4)                    \
  X(d128_128x128,    .head_size = 128, .queries = 128, .keys = 128, .buffers = 4)                    \
  X(d192v128_128x96, .head_size = 192, .value_size = 128, .queries = 128, .keys = 96, .buffers = 4)  \
  X(d192_128x96,     .head_size = 192, .queries = 128, .keys = 96,  .buffers = 3)                    \
  X(d256_128x64,     .head_size = 256, .queries = 128, .keys = 64,  .buffers = 3)

// The planner takes the first that fits.
#define SF_KEY_VARIANTS(X)                                                                                     \
  X(d64_128x128_dq, .head_size = 64,  .queries = 128, .keys = 128, .key_stages = 2, .pays_from = 640)          \
  X(d64_128x128,    .head_size = 64,  .queries = 128, .keys = 128, .key_stages = 2)                            \
  X(d96_80x128_dq,  .head_size = 96,  .queries = 80,  .keys = 128, .pays_from = 1536)                          \
  X(d96_96x128,     .head_size = 96,  .queries = 96,  .keys = 128, .key_stages = 2)                            \
  X(d128_80x128_dq, .head_size = 128, .queries = 80,  .keys = 128, .pays_from = 896, .banded_pays_from = 1280) \
  X(d128_64x128,    .head_size = 128, .queries = 64,  .keys = 128, .key_stages = 2)

#define SF_WIDE_KEY_VARIANTS(X)                                                      \
  X(d192v128_96x64, .head_size = 192, .value_size = 128, .queries = 96, .keys = 64)  \
  X(d192_96x64,     .head_size = 192, .queries = 96, .keys = 64)                     \
  X(d256_64x64,     .head_size = 256, .queries = 64, .keys = 64)
// clang-format on
