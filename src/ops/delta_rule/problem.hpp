// Gated delta rule calls whose arguments have been checked. Back ends see one form of each tensor, with any strides:
//
//     q, k and their gradients         (batch, length, heads, key_size)
//     v, out and their gradients       (batch, length, value_heads, value_size), in the dtype of q
//     g, beta and their gradients      (batch, length, value_heads), each in any float dtype
//     A_log, dt_bias, their gradients  (value_heads), each in any float dtype
//     states and their gradients       float32 (sequences, value_heads, key_size, value_size); state_v_first shows
//                                      only in the strides
//
// A back end sets its plan's checkpoint_elements, in both passes and whether or not checkpoints were given, from
// sizes and options alone: strides and thread counts may differ between the passes. The entry point checks the tensor.
#pragma once

#include <seqfuse/delta_rule.h>

#include "ops/matrix_scan.hpp"

namespace sf {

inline constexpr float kDeltaNormEpsilon = 1e-6f;

// What the three calls share. Batch, length, sequences and both head counts may be zero.
struct DeltaRule : MatrixScan {
  Tensor q, k, v;
  Tensor g, beta, A_log, dt_bias, initial_state;  // all optional
  int64_t heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  float scale = 1;
  bool normalize_qk = false;
  bool beta_sigmoid = false;
  float beta_gain = 1;  // the sigmoid's factor: 1 or 2

  DeviceId device() const { return q.device; }

  // Value heads that share a key head.
  int64_t group() const { return heads > 0 ? value_heads / heads : 1; }

 protected:
  double state_updates() const { return static_cast<double>(v.elements()) * static_cast<double>(key_size); }
  double token_bytes() const { return total_bytes({&q, &k, &v, &g, &beta, &A_log, &dt_bias}); }
};

struct DeltaRuleForward : DeltaRule {
  static constexpr const char* kName = "delta_rule_forward";
  static DeltaRuleForward check(const sf_delta_rule_forward_args& args);

  Tensor out;
  Tensor final_state, checkpoints;  // optional

  // The recurrence's own count: a multiply-add each for S'k, the update and S'q.
  double flops() const { return 6 * state_updates(); }
  double bytes() const { return token_bytes() + total_bytes({&initial_state, &out, &final_state}); }
};

struct DeltaRuleBackward : DeltaRule {
  static constexpr const char* kName = "delta_rule_backward";
  static DeltaRuleBackward check(const sf_delta_rule_backward_args& args);

  Tensor checkpoints, dout, dq, dk, dv;
  Tensor dg, dbeta, dA_log, ddt_bias;   // present exactly when their inputs are
  Tensor dfinal_state, dinitial_state;  // optional

  double flops() const { return 12 * state_updates(); }
  double bytes() const {
    return 2 * token_bytes() + total_bytes({&initial_state, &dout, &dfinal_state, &dinitial_state});
  }
};

// The two states have `slots` rows. They are either apart or the very same view.
struct DeltaRuleStep : DeltaRule {
  static constexpr const char* kName = "delta_rule_step";
  static DeltaRuleStep check(const sf_delta_rule_step_args& args);

  Tensor out;
  Tensor final_state, state_indices, gk, gv;  // optional; gk and gv each in any float dtype
  int64_t slots = 0;                          // sequences, unless there are state_indices

  void check_indices(const Indices& indices) const;
  double flops() const { return 6 * state_updates(); }
  double bytes() const;
};

}  // namespace sf
