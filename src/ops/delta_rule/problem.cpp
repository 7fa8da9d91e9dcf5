#include "ops/delta_rule/problem.hpp"

#include <cmath>

#include "core/error.hpp"
#include "ops/counts.hpp"

namespace sf {
namespace {

const Tensor& read_queries(const DLTensor* source, DeltaRule& p) {
  p.q = view(source, "q", kFloats);
  expect_shape(p.q, {{"batch"}, {"length"}, {"heads"}, {"key_size"}});
  expect_last_size(p.q, "key size", kMaxKeySize);
  p.heads = p.q.shape[2];
  p.key_size = p.q.shape[3];
  return p.q;
}

// Fills in what the three calls share, all but the initial state, and reads each one's further tensors.
class Reader : public MatrixScanReader {
 public:
  template <class Args>
  Reader(const Args& args, DeltaRule& p)
      : MatrixScanReader(read_queries(args.q, p), args.cu_seqlens, p), p_(p), v_first_(args.state_v_first != 0) {
    p.k = view_like(args.k, "k", p.q);
    read_values(args.v);
    expect_countable("v", "elements in all the states", {p.sequences, p.value_heads, p.key_size, p.value_size});
    p.g = optional(args.g, "g", {batch(), length(), value_heads()});
    p.beta = optional(args.beta, "beta", {batch(), length(), value_heads()});
    p.A_log = optional(args.A_log, "A_log", {value_heads()});
    p.dt_bias = optional(args.dt_bias, "dt_bias", {value_heads()});
    if (p.A_log && !p.g) invalid("g", "got nothing, expected a tensor when A_log is given");
    if (p.dt_bias && !p.A_log) invalid("A_log", "got nothing, expected a tensor when dt_bias is given");
    read_options(args.has_scale != 0 ? args.scale : 1 / std::sqrt(static_cast<double>(p.key_size)),
                 args.beta_activation);
    p.normalize_qk = args.normalize_qk != 0;
  }

  Axis value_heads() const { return {"value_heads", p_.value_heads}; }
  Axis keys() const { return {"key_size", p_.key_size}; }
  Axis values() const { return {"value_size", p_.value_size}; }

  Tensor state(const DLTensor* source, const char* name, Axis rows) const {
    if (!v_first_) return optional(source, name, {rows, value_heads(), keys(), values()}, {DType::kFloat32});
    return optional(source, name, {rows, value_heads(), values(), keys()}, {DType::kFloat32}).transposed(2, 3);
  }

  Tensor state(const DLTensor* source, const char* name) const { return state(source, name, sequences()); }

 private:
  void read_values(const DLTensor* v) {
    p_.v = required(v, "v", {batch(), length(), {"value_heads"}, {"value_size"}});
    expect_dtype_of(p_.v, p_.q);
    expect_last_size(p_.v, "value size", kMaxValueSize);
    p_.value_heads = p_.v.shape[2];
    p_.value_size = p_.v.shape[3];
    if (p_.value_heads != p_.heads && (p_.heads == 0 || p_.value_heads == 0 || p_.value_heads % p_.heads != 0)) {
      invalid("v", "got ", p_.value_heads, " heads, expected a multiple of the ", p_.heads, " heads of q");
    }
  }

  void read_options(double scale, int64_t activation) {
    p_.scale = static_cast<float>(scale);
    if (!std::isfinite(p_.scale)) invalid("scale", "got ", scale, ", expected a finite number");
    if (activation < SF_BETA_IDENTITY || activation > SF_BETA_DOUBLE_SIGMOID) {
      invalid("beta_activation", "got ", activation, ", expected an sf_beta_activation");
    }
    p_.beta_sigmoid = activation != SF_BETA_IDENTITY;
    p_.beta_gain = activation == SF_BETA_DOUBLE_SIGMOID ? 2 : 1;
    if (p_.beta_sigmoid && !p_.beta) invalid("beta", "got nothing, expected a tensor to take the sigmoid of");
  }

  DeltaRule& p_;
  bool v_first_;
};

}  // namespace

DeltaRuleForward DeltaRuleForward::check(const sf_delta_rule_forward_args& args) {
  DeltaRuleForward p;
  const Reader reader(args, p);
  p.initial_state = reader.state(args.initial_state, "initial_state");
  p.out = Reader::output(args.out, "out", p.v);
  p.final_state = reader.state(args.final_state, "final_state");
  expect_apart(p.final_state, {&p.initial_state});
  p.checkpoints = reader.optional(args.checkpoints, "checkpoints", {{"checkpoint_elements"}}, {DType::kFloat32});
  return p;
}

DeltaRuleBackward DeltaRuleBackward::check(const sf_delta_rule_backward_args& args) {
  DeltaRuleBackward p;
  const Reader reader(args, p);
  p.initial_state = reader.state(args.initial_state, "initial_state");
  p.checkpoints = reader.optional(args.checkpoints, "checkpoints", {{"checkpoint_elements"}}, {DType::kFloat32});
  if (!p.checkpoints) invalid("checkpoints", "got nothing, expected the tensor that the forward call wrote");
  p.dout = view_like(args.dout, "dout", p.v);
  p.dfinal_state = reader.state(args.dfinal_state, "dfinal_state");
  p.dq = Reader::output(args.dq, "dq", p.q);
  p.dk = Reader::output(args.dk, "dk", p.k);
  p.dv = Reader::output(args.dv, "dv", p.v);
  p.dg = Reader::output(args.dg, "dg", p.g);
  p.dbeta = Reader::output(args.dbeta, "dbeta", p.beta);
  p.dA_log = Reader::output(args.dA_log, "dA_log", p.A_log);
  p.ddt_bias = Reader::output(args.ddt_bias, "ddt_bias", p.dt_bias);
  p.dinitial_state = reader.state(args.dinitial_state, "dinitial_state");
  expect_apart(p.dv, {&p.dout});
  expect_apart(p.dinitial_state, {&p.initial_state, &p.dfinal_state});
  return p;
}

DeltaRuleStep DeltaRuleStep::check(const sf_delta_rule_step_args& args) {
  DeltaRuleStep p;
  const Reader reader(args, p);
  p.gk = reader.optional(args.gk, "gk", {reader.batch(), reader.length(), reader.value_heads(), reader.keys()});
  p.gv = reader.optional(args.gv, "gv", {reader.batch(), reader.length(), reader.value_heads(), reader.values()});
  p.out = Reader::output(args.out, "out", p.v);

  p.state_indices = reader.optional(args.state_indices, "state_indices", {reader.sequences()}, kIntegers);
  Axis rows = p.state_indices ? Axis{"slots"} : reader.sequences();
  p.initial_state = reader.state(args.initial_state, "initial_state", rows);
  if (p.state_indices) {
    if (!p.initial_state) invalid("initial_state", "got nothing, expected the slots that state_indices names");
    rows.size = p.initial_state.shape[0];
  }
  p.slots = rows.size;
  p.final_state = reader.state(args.final_state, "final_state", rows);
  expect_writable(p.final_state);
  if (p.final_state.strides != p.initial_state.strides) expect_apart(p.final_state, {&p.initial_state});
  return p;
}

void DeltaRuleStep::check_indices(const Indices& indices) const {
  MatrixScan::check_indices(indices);
  indices.expect_slots(state_indices, slots);
}

double DeltaRuleStep::bytes() const {
  const int64_t states = (initial_state ? sequences : 0) + (final_state ? sequences : 0);
  const int64_t state_bytes = value_heads * key_size * value_size * size_of(DType::kFloat32);
  return token_bytes() + total_bytes({&gk, &gv, &out}) + static_cast<double>(states * state_bytes);
}

}  // namespace sf
