// Selective scan calls whose arguments have been checked, and brought to few forms:
//
//     u, delta, z, out and their gradients   (batch, channels, length), one dtype, any strides
//     B, C, dB, dC                           a ScanCoupling, whichever form the caller used
//     A, dA                                  float32 (channels, state)
//     states and their gradients             float32 (sequences, channels, state)
//     D, delta_bias and their gradients      float32 (channels)
//
// No tensor here is complex64. When `is_complex`, A and the states view the real parts, with strides in floats, and
// each imaginary part is the next float.
//
// A back end sets its plan's checkpoint_elements, in both passes and whether or not checkpoints were given, from
// sizes and options alone: strides and thread counts may differ between the passes. The entry point checks the tensor.
#pragma once

#include <seqfuse/selective_scan.h>

#include "core/tensor.hpp"
#include "ops/indices.hpp"

namespace sf {

inline constexpr int64_t kMaxScanState = 256;

// B or C, or a gradient of one.
struct ScanCoupling {
  // Varying: (batch, groups, state, length) in u's dtype. Constant: float32 (channels, state), like A.
  Tensor values;
  bool varying = false;
  int64_t imaginary = 0;  // for a complex scan: elements from a real part, which `values` views, to its imaginary part
};

// What the two passes share. Any size but state and groups may be zero.
struct SelectiveScan {
  Tensor u, delta, A;
  ScanCoupling B, C;
  Tensor D, z, delta_bias, initial_state, cu_seqlens, checkpoints;  // all optional
  int64_t batch = 0;                                                // 1 when there are cu_seqlens
  int64_t channels = 0;
  int64_t length = 0;
  int64_t state = 0;
  int64_t groups = 1;     // of whichever of B and C vary
  int64_t sequences = 0;  // batch, unless there are cu_seqlens
  bool is_complex = false;
  bool delta_softplus = false;
  bool reverse = false;

  DeviceId device() const { return u.device; }
  void check_indices(const Indices& indices) const { indices.expect_boundaries(cu_seqlens, length); }
  int64_t group_channels() const { return channels / groups; }

  // Floats in one value of A or of a state.
  int64_t parts() const { return is_complex ? 2 : 1; }

 protected:
  double state_updates() const;
  double input_bytes() const;
};

struct SelectiveScanForward : SelectiveScan {
  static constexpr const char* kName = "selective_scan_forward";
  static SelectiveScanForward check(const sf_selective_scan_forward_args& args);

  Tensor out;
  Tensor final_state;  // optional

  double flops() const;
  double bytes() const;
};

struct SelectiveScanBackward : SelectiveScan {
  static constexpr const char* kName = "selective_scan_backward";
  static SelectiveScanBackward check(const sf_selective_scan_backward_args& args);

  Tensor dout, du, ddelta, dA;
  ScanCoupling dB, dC;
  Tensor dD, dz, ddelta_bias;                // present exactly when D, z and delta_bias are
  Tensor dfinal_state, dinitial_state, out;  // optional

  double flops() const;
  double bytes() const;
};

}  // namespace sf
