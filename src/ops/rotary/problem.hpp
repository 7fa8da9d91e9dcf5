// Rotary and cache-append calls whose arguments have been checked. To a back end both are the same thing: tokens that
// move from up to three tensors into others, some of them turned on the way.
#pragma once

#include <seqfuse/rotary.h>

#include <array>

#include "core/tensor.hpp"
#include "ops/indices.hpp"
#include "ops/rotary/route.hpp"

namespace sf {

inline constexpr int64_t kMaxRotaryHeadSize = 512;

// Both tensors are (batch or items, length or rows, heads, size), in one dtype. Without a target nothing moves.
struct TokenMove {
  Tensor source, target, cu_seqlens;
  bool turns = false;
  bool stays = false;
  bool cached = false;

  int64_t tokens() const { return target && source.shape[2] > 0 ? source.shape[0] * source.shape[1] : 0; }
  TokenRun run() const;
};

struct TokenMoves {
  std::array<TokenMove, 3> moves;  // x; or k, v and q
  Tensor cos, sin, offsets;
  Tensor cache_lengths, cache_rows, page_table, new_lengths;
  int64_t sequences = 0;
  int64_t offset = 0;
  int64_t pairs = 0;
  bool interleaved = false;
  bool inverse = false;

  DeviceId device() const { return moves[0].source.device; }
  Route route() const;
  double flops() const;
  double bytes() const;
  void check_indices(const Indices& indices) const;
};

struct Rotary : TokenMoves {
  static constexpr const char* kName = "rotary";
  static Rotary check(const sf_rotary_args& args);
};

struct CacheAppend : TokenMoves {
  static constexpr const char* kName = "cache_append";
  static CacheAppend check(const sf_cache_append_args& args);
};

}  // namespace sf
