#include "cuda/delta_rule/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace sf::cuda {
namespace {

static_assert(matrix_scan::kNormEpsilon == kDeltaNormEpsilon);

matrix_scan::Inputs inputs_of(const DeltaRule& p) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  matrix_scan::Inputs in = matrix_scan::inputs_of(p, p.q, p.k, p.v);
  const int32_t gate_is_fused = p.A_log ? 1 : 0;
  in.gates = {.g = operand<3>(p.g),
              .beta = operand<3>(p.beta),
              .rate = operand<1>(p.A_log),
              .bias = operand<1>(p.dt_bias),
              .softplus = gate_is_fused,
              .rate_is_log = gate_is_fused,
              .sigmoid_gain = p.beta_sigmoid ? p.beta_gain : 0,
              .least = -kInfinity,
              .most = kInfinity};
  in.normalize = p.normalize_qk ? 1 : 0;
  in.scale = p.scale;
  return in;
}

matrix_scan::Call call_of(const DeltaRule& p) {
  return {
      .solves = true, .dtype = p.q.dtype, .params = {.in = inputs_of(p), .initial_state = operand<4>(p.initial_state)}};
}

delta_rule::Runs runs_of(const Tensor& state) {
  if (divides_into_chunks(state, 4)) return delta_rule::Runs::kValues;
  return divides_into_chunks(state.transposed(2, 3), 4) ? delta_rule::Runs::kKeys : delta_rule::Runs::kNone;
}

}  // namespace

plain_scan::ScanPlan plan(const DeltaRuleForward& p, const Device& device) {
  matrix_scan::Call call = call_of(p);
  call.params.out = operand<4>(p.out);
  call.params.final_state = operand<4>(p.final_state);
  call.spare = matrix_scan::spare_tokens_of(call.params.in.sequences, {&p.out});
  if (plain_scan::is_needed(call)) return plain_scan::plan_forward(call);
  matrix_scan::expect_tiles({&p.q, &p.k, &p.v, &p.out});
  return matrix_scan::plan_forward(call, device);
}

plain_scan::ScanPlan plan(const DeltaRuleBackward& p, const Device& device) {
  matrix_scan::Call call = call_of(p);
  matrix_scan::Params& params = call.params;
  params.dout = operand<4>(p.dout);
  params.dfinal_state = operand<4>(p.dfinal_state);
  params.dinitial_state = operand<4>(p.dinitial_state);
  params.dq = operand<4>(p.dq);
  params.dk = operand<4>(p.dk);
  params.dv = operand<4>(p.dv);
  params.dg = operand<3>(p.dg);
  params.dbeta = operand<3>(p.dbeta);
  params.drate = operand<1>(p.dA_log);
  params.dbias = operand<1>(p.ddt_bias);
  call.spare = matrix_scan::spare_tokens_of(params.in.sequences, {&p.dq, &p.dk, &p.dv, &p.dg, &p.dbeta});
  if (plain_scan::is_needed(call)) return plain_scan::plan_backward(call);
  matrix_scan::expect_tiles({&p.q, &p.k, &p.v, &p.dout, &p.dq, &p.dk, &p.dv});
  return matrix_scan::plan_backward(call, device);
}

delta_rule::StepPlan plan(const DeltaRuleStep& p, const Device& device) {
  using namespace delta_rule;
  constexpr int kPrefetchedBlocks = 2;  // for each multiprocessor; more are pushed out of L2 before their turn
  StepPlan result;
  result.params = {.in = inputs_of(p),
                   .initial_state = operand<4>(p.initial_state),
                   .final_state = operand<4>(p.final_state),
                   .out = operand<4>(p.out),
                   .key_decay = operand<4>(p.gk),
                   .value_decay = operand<4>(p.gv),
                   .slot_of = p.state_indices.data,
                   .slot_stride = p.state_indices.strides[0],
                   .slots_are_64_bit = p.state_indices.dtype == DType::kInt64 ? 1 : 0,
                   .slots = p.slots,
                   .initial_runs = runs_of(p.initial_state),
                   .final_runs = runs_of(p.final_state),
                   .log2_key_groups = std::max(2, static_cast<int>(std::bit_width(uint64_t(p.key_size - 1) / 16)))};
  StepParams& params = result.params;
  params.panels = Divisor::of(ceil_div(p.value_size, params.columns()));
  params.value_heads = Divisor::of(std::max<int64_t>(p.value_heads, 1));
  params.group = Divisor::of(std::max<int64_t>(p.group(), 1));
  if (p.initial_state && !p.state_indices) params.prefetch_distance = kPrefetchedBlocks * device.multiprocessors;
  result.kernel = "sf_delta_rule_recurrent";
  if (params.initial_runs == Runs::kNone || params.final_runs == Runs::kNone) {
    result.reason = "a state moves faster if its keys or its values lie in aligned, dense runs of 4";
  }
  result.shape = {
      .blocks = p.sequences * p.value_heads * params.panels.value, .threads = kStepThreads, .overlaps_prior = true};
  return result;
}

void launch(const DeltaRuleStep& p, const delta_rule::StepPlan& plan, const Device& device,
            const Resources& resources) {
  const Stream stream(device, resources.stream);
  matrix_scan::clear_spare_tokens(stream, matrix_scan::spare_tokens_of(plan.params.in.sequences, {&p.out}), device);
  stream.launch("delta_rule/step", plan.kernel, plan.shape, plan.params);
}

}  // namespace sf::cuda
