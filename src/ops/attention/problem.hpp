// Attention calls whose arguments have been checked. Whatever layout the caller used, tensors here are
// (batch, length, heads, size), and lse is (batch, heads, queries).
#pragma once

#include <seqfuse/attention.h>

#include <algorithm>

#include "core/tensor.hpp"
#include "ops/attention/band.hpp"
#include "ops/attention/dropout.hpp"
#include "ops/attention/sequences.hpp"

namespace sf {

class Indices;

inline constexpr int64_t kMaxAttentionHeadSize = 512;

IndexTable table_of(const Tensor& tensor);

// What the two passes share. Any size but those of heads may be zero.
struct Attention {
  Tensor q, k, v, out, lse;
  Tensor cu_seqlens_q, cu_seqlens_k, query_lengths, key_lengths, key_starts;
  Tensor cache_rows, page_table;  // forward only
  Tensor alibi_slopes;            // (sequences, heads); the first stride may be 0
  Tensor sinks;
  Tensor mask, bias;  // an axis of size 1 has stride 0
  Tensor dropout_seed;

  int64_t batch = 0;  // of q
  int64_t sequences = 0;
  int64_t queries = 0;  // the rows of one batch item: with cu_seqlens, of all sequences together
  int64_t keys = 0;     // the same; with a page table, the rows that one row of it names
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;

  int64_t window_left = -1;   // -1: unbounded, as is any window that hides nothing
  int64_t window_right = -1;  // 0 with the causal option
  int64_t chunk = 0;
  bool top_left = false;
  bool causal = false;  // window_right is 0
  float scale = 0;
  float softcap = 0;
  double dropout_share = 0;

  DeviceId device() const { return q.device; }

  // Query heads per key head.
  int64_t group() const { return heads / kv_heads; }

  bool banded() const { return window_left >= 0 || window_right >= 0 || chunk > 0; }
  bool ragged_queries() const { return cu_seqlens_q || query_lengths; }
  bool ragged_keys() const { return cu_seqlens_k || key_lengths || key_starts; }
  bool ragged() const { return ragged_queries() || ragged_keys(); }

  // A plan cannot see the lengths of packed sequences, so it goes by their mean.
  int64_t typical_queries() const {
    return cu_seqlens_q ? ceil_div(queries, std::max<int64_t>(sequences, 1)) : queries;
  }
  int64_t typical_keys() const { return cu_seqlens_k ? ceil_div(keys, std::max<int64_t>(sequences, 1)) : keys; }

  // The scores that causal, the window and chunk leave in all heads, were every sequence of the typical lengths.
  double scores() const;

  // What kernels take. Int is as in band.hpp.
  template <class Int>
  Reach<Int> reach() const;
  template <class Int>
  Sequences<Int> placement() const;
  Dropout dropout() const;

  void check_indices(const Indices& indices) const;

 protected:
  double input_bytes() const;
};

struct AttentionForward : Attention {
  static constexpr const char* kName = "attention_forward";
  static AttentionForward check(const sf_attention_forward_args& args);

  int64_t splits = 0;
  bool batch_invariant = false;

  double flops() const { return 2 * scores() * static_cast<double>(head_size + value_size); }
  double bytes() const { return input_bytes() + static_cast<double>(out.bytes() + lse.bytes()); }
};

struct AttentionBackward : Attention {
  static constexpr const char* kName = "attention_backward";
  static AttentionBackward check(const sf_attention_backward_args& args);

  Tensor dout, dq, dk, dv, dlse, dsinks;
  Tensor dbias;  // an axis of size 1 has stride 0
  bool deterministic = false;

  double flops() const { return 2 * scores() * static_cast<double>(3 * head_size + 2 * value_size); }
  double bytes() const { return 2 * input_bytes() + static_cast<double>(2 * out.bytes() + lse.bytes()); }
};

}  // namespace sf
