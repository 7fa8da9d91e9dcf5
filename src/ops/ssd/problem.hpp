// SSD calls whose arguments have been checked. Back ends see one form of each tensor, with any strides:
//
//     x, z, out and their gradients   (batch, length, heads, head_size)
//     B, C and their gradients        (batch, length, groups, state_size), in the dtype of x
//     dt, ddt                         (batch, length, heads), in any float dtype
//     A, dt_bias, their gradients     (heads), each in any float dtype
//     D, dD                           (heads, head_size), in any float dtype. For one value a head, `d_per_head`, the
//                                     last stride is 0, and dD takes the sum over the head.
//     states and their gradients      float32 (sequences, heads, head_size, state_size)
//
// A back end sets its plan's checkpoint_elements, in both passes and whether or not checkpoints were given, from
// sizes and options alone: strides and thread counts may differ between the passes. The entry point checks the tensor.
#pragma once

#include <seqfuse/ssd.h>

#include <limits>

#include "ops/matrix_scan.hpp"

namespace sf {

// What the two passes share. Batch, length, sequences, heads and groups may be zero.
struct Ssd : MatrixScan {
  Tensor x, dt, A, B, C;
  Tensor D, z, dt_bias, initial_state, seq_idx, checkpoints;  // all optional
  int64_t heads = 0;
  int64_t groups = 0;
  int64_t head_size = 0;
  int64_t state_size = 0;
  bool d_per_head = false;
  bool dt_softplus = false;
  float dt_min = -std::numeric_limits<float>::infinity();
  float dt_max = std::numeric_limits<float>::infinity();

  DeviceId device() const { return x.device; }

 protected:
  double state_updates() const { return static_cast<double>(x.elements()) * static_cast<double>(state_size); }
  double token_bytes() const { return total_bytes({&x, &dt, &A, &B, &C, &z, &dt_bias}); }
};

struct SsdForward : Ssd {
  static constexpr const char* kName = "ssd_forward";
  static SsdForward check(const sf_ssd_forward_args& args);

  Tensor out;
  Tensor final_state;  // optional

  // The recurrence's own count: a multiply-add each for the update and for h C.
  double flops() const { return 4 * state_updates(); }
  double bytes() const { return token_bytes() + total_bytes({&seq_idx, &initial_state, &out, &final_state}); }
};

struct SsdBackward : Ssd {
  static constexpr const char* kName = "ssd_backward";
  static SsdBackward check(const sf_ssd_backward_args& args);

  Tensor dout, dx, ddt, dA, dB, dC;
  Tensor dD, dz, ddt_bias;              // present exactly when D, z and dt_bias are
  Tensor dfinal_state, dinitial_state;  // optional

  double flops() const { return 8 * state_updates(); }
  double bytes() const {
    return 2 * token_bytes() + total_bytes({&seq_idx, &initial_state, &dout, &dfinal_state, &dinitial_state});
  }
};

}  // namespace sf
