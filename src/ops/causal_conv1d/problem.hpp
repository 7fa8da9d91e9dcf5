// Causal convolution calls whose arguments have been checked.
#pragma once

#include <seqfuse/causal_conv1d.h>

#include "core/tensor.hpp"
#include "ops/causal_conv1d/spans.hpp"

namespace sf {

class Indices;

inline constexpr int kMinConvWidth = 2;
inline constexpr int kMaxConvWidth = 8;

conv::IndexList index_list(const Tensor& tensor);

// What the three calls share. x is (batch, channels, length), and any of those may be zero.
struct Conv {
  Tensor x, weight, bias, initial_state, cu_seqlens, seq_idx;
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t length = 0;
  int64_t sequences = 0;
  int width = 0;
  bool silu = false;

  DeviceId device() const { return x.device; }
  void check_indices(const Indices& indices) const;

  // Windows of `size` tokens, enough of them for any shift up to `max_shift`. Every sequence has at least one span.
  conv::Spans spans(int size, int max_shift = 0) const;

 protected:
  double filter_flops() const { return 2.0 * width * static_cast<double>(x.elements()); }
  int64_t input_bytes() const;
};

struct ConvForward : Conv {
  static constexpr const char* kName = "causal_conv1d_forward";
  static ConvForward check(const sf_causal_conv1d_forward_args& args);

  Tensor out, final_state;

  double flops() const { return filter_flops(); }
  double bytes() const;
};

struct ConvBackward : Conv {
  static constexpr const char* kName = "causal_conv1d_backward";
  static ConvBackward check(const sf_causal_conv1d_backward_args& args);

  Tensor dout, dfinal_state, dx, dweight, dbias, dinitial_state;

  double flops() const { return 2 * filter_flops(); }
  double bytes() const;
};

// x and out have a length axis here even if the caller's had none.
struct ConvUpdate : Conv {
  static constexpr const char* kName = "causal_conv1d_update";
  static ConvUpdate check(const sf_causal_conv1d_update_args& args);

  Tensor state, state_indices, cache_seqlens, out;
  int64_t slots = 0;
  int64_t columns = 0;

  void check_indices(const Indices& indices) const;
  double flops() const { return filter_flops(); }
  double bytes() const;
};

}  // namespace sf
