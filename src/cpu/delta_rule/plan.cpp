#include "cpu/delta_rule/plan.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace sf::cpu {
namespace {

constexpr int64_t kTasksPerThread = 2;
constexpr int64_t kMaxTaskStates = 16;

ChunkForward as_chunks(const DeltaRuleForward& p) {
  ChunkForward scan{as_chunk_scan(p), p.out, p.final_state};
  scan.checkpoints = p.checkpoints;
  return scan;
}

ChunkBackward as_chunks(const DeltaRuleBackward& p) {
  ChunkBackward scan{as_chunk_scan(p), p.dout, p.dfinal_state};
  scan.checkpoints = p.checkpoints;
  scan.dq = p.dq;
  scan.dk = p.dk;
  scan.dv = p.dv;
  scan.dinitial_state = p.dinitial_state;
  scan.dstep = p.dg;
  scan.dbeta = p.dbeta;
  scan.dbias = p.ddt_bias;
  scan.drate = p.dA_log;
  return scan;
}

// Whether both states, where given, have whole dense vectors along `axis`.
bool dense_along(const DeltaRuleStep& p, int axis) {
  const auto dense = [=](const Tensor& state) {
    return !state || (state.strides[axis] == 1 && state.shape[axis] % kLineFloats == 0);
  };
  return dense(p.initial_state) && dense(p.final_state);
}

}  // namespace

ChunkScan as_chunk_scan(const DeltaRule& p) {
  ChunkScan scan{static_cast<const MatrixScan&>(p), p.q, p.k, p.v};
  scan.initial_state = p.initial_state;
  scan.gates = {.step = p.g,
                .beta = p.beta,
                .bias = p.dt_bias,
                .rate = p.A_log,
                .softplus = static_cast<bool>(p.A_log),
                .rate_is_log = static_cast<bool>(p.A_log),
                .beta_sigmoid = p.beta_sigmoid,
                .beta_gain = p.beta_gain};
  scan.scale = p.scale;
  scan.normalize_qk = p.normalize_qk;
  scan.corrects = true;
  return scan;
}

ChunkPlan plan(const DeltaRuleForward& p, const Device& device) {
  return plan_chunks(as_chunks(p), device, "sf_delta_rule_forward");
}

void launch(const DeltaRuleForward& p, const ChunkPlan& plan, const Device& device, const Resources& resources) {
  SF_FOR_ISA(device.isa, chunk_forward)(as_chunks(p), plan, resources);
}

ChunkBackwardPlan plan(const DeltaRuleBackward& p, const Device& device) {
  return plan_chunks(as_chunks(p), device, "sf_delta_rule_backward");
}

void launch(const DeltaRuleBackward& p, const ChunkBackwardPlan& plan, const Device& device,
            const Resources& resources) {
  SF_FOR_ISA(device.isa, chunk_backward)(as_chunks(p), plan, resources);
}

DeltaStepPlan plan(const DeltaRuleStep& p, const Device& device) {
  DeltaStepPlan plan;
  plan.values_first = !dense_along(p, 3) && dense_along(p, 2);
  plan.direct = plan.values_first || dense_along(p, 3);
  plan.kernel = concat("sf_delta_rule_step_", plan.direct ? "" : "staged_", isa_name(device.isa));
  if (!plan.direct) plan.reason = "the states have no contiguous axis of a size that is a multiple of 16";
  plan.prepare(as_chunk_scan(p), device, p.sequences * p.value_heads);
  const int64_t states = p.sequences * p.value_heads;
  plan.states = {states, std::clamp<int64_t>(states / (kTasksPerThread * plan.threads), 1, kMaxTaskStates)};
  plan.keys = plan.layout.add(5, p.key_size);
  plan.values = plan.layout.add(4, p.value_size);
  if (!plan.direct || !p.initial_state || !p.final_state) {
    plan.state =
        plan.values_first ? plan.layout.add(p.value_size, p.key_size) : plan.layout.add(p.key_size, p.value_size);
  }
  plan.scratch = plan.reserve<float>(plan.threads * plan.layout.floats());
  return plan;
}

void launch(const DeltaRuleStep& p, const DeltaStepPlan& plan, const Device& device, const Resources& resources) {
  SF_FOR_ISA(device.isa, delta_step)(p, plan, resources);
}

}  // namespace sf::cpu
