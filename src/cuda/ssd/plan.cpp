#include "cuda/ssd/plan.hpp"

namespace sf::cuda {
namespace {

// SSD's states have the values first.
Operand<4> state_operand(const Tensor& state) { return operand<4>(state.transposed(2, 3)); }

matrix_scan::Call call_of(const Ssd& p) {
  matrix_scan::Inputs in = matrix_scan::inputs_of(p, p.C, p.B, p.x);
  in.gates = {.g = operand<3>(p.dt),
              .seq_idx = operand<3>(p.seq_idx),
              .rate = operand<1>(p.A),
              .bias = operand<1>(p.dt_bias),
              .softplus = p.dt_softplus ? 1 : 0,
              .beta_is_step = 1,
              .least = p.dt_min,
              .most = p.dt_max};
  return {.dtype = p.x.dtype,
          .params = {.in = in,
                     .initial_state = state_operand(p.initial_state),
                     .z = operand<4>(p.z),
                     .skip = operand<2>(p.D),
                     .skip_per_head = p.d_per_head ? 1 : 0}};
}

}  // namespace

plain_scan::ScanPlan plan(const SsdForward& p, const Device& device) {
  matrix_scan::Call call = call_of(p);
  call.params.out = operand<4>(p.out);
  call.params.final_state = state_operand(p.final_state);
  call.spare = matrix_scan::spare_tokens_of(call.params.in.sequences, {&p.out});
  if (plain_scan::is_needed(call)) return plain_scan::plan_forward(call);
  matrix_scan::expect_tiles({&p.x, &p.B, &p.C, &p.z, &p.out});
  return matrix_scan::plan_forward(call, device);
}

plain_scan::ScanPlan plan(const SsdBackward& p, const Device& device) {
  matrix_scan::Call call = call_of(p);
  matrix_scan::Params& params = call.params;
  params.dout = operand<4>(p.dout);
  params.dfinal_state = state_operand(p.dfinal_state);
  params.dinitial_state = state_operand(p.dinitial_state);
  params.dq = operand<4>(p.dC);
  params.dk = operand<4>(p.dB);
  params.dv = operand<4>(p.dx);
  params.dz = operand<4>(p.dz);
  params.dg = operand<3>(p.ddt);
  params.drate = operand<1>(p.dA);
  params.dbias = operand<1>(p.ddt_bias);
  params.dskip = operand<2>(p.dD);
  call.spare = matrix_scan::spare_tokens_of(params.in.sequences, {&p.dx, &p.dB, &p.dC, &p.dz, &p.ddt});
  if (plain_scan::is_needed(call)) return plain_scan::plan_backward(call);
  matrix_scan::expect_tiles({&p.x, &p.B, &p.C, &p.z, &p.dout, &p.dx, &p.dB, &p.dC, &p.dz});
  return matrix_scan::plan_backward(call, device);
}

}  // namespace sf::cuda
