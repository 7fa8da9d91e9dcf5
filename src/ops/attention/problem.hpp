// Attention calls whose arguments have been checked. Whatever layout the caller used, tensors here are
// (batch, length, heads, head_size), and lse is (batch, heads, queries).
#pragma once

#include <seqfuse/attention.h>

#include "core/tensor.hpp"

namespace sf {

inline constexpr int64_t kMaxAttentionHeadSize = 256;

// What the two passes share. Any size but heads, kv_heads and head_size may be zero.
struct Attention {
  Tensor q, k, v, out, lse;
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  float scale = 0;
  bool causal = false;

  DeviceId device() const { return q.device; }

  // Query heads per key head.
  int64_t group() const { return heads / kv_heads; }

  // The FLOPs of one matrix product over the scores that the mask leaves.
  double product_flops() const;
};

struct AttentionForward : Attention {
  static constexpr const char* kName = "attention_forward";
  static AttentionForward check(const sf_attention_forward_args& args);

  double flops() const { return 2 * product_flops(); }
  double bytes() const;
};

struct AttentionBackward : Attention {
  static constexpr const char* kName = "attention_backward";
  static AttentionBackward check(const sf_attention_backward_args& args);

  Tensor dout, dq, dk, dv;
  bool deterministic = false;

  double flops() const { return 5 * product_flops(); }
  double bytes() const;
};

}  // namespace sf
