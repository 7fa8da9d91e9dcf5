// The delta rule and SSD against their recurrences in float64. Gradients are held to differences of the same code.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <seqfuse/seqfuse.hpp>

#include "core/text.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

using Numbers = std::vector<double>;
using Inputs = std::map<std::string, Numbers>;

constexpr double kTolerance = 2e-5;  // of the largest value; every dtype is held to float32 plus one rounding

struct Shape {
  std::vector<int64_t> lengths;  // of the packed sequences, which three spare tokens follow
  int64_t heads, value_heads, key_size, value_size;
  DType dtype = DType::kFloat32;

  int64_t sequences() const { return std::ssize(lengths); }
  int64_t tokens() const { return std::accumulate(lengths.begin(), lengths.end(), int64_t{3}); }
};

// Either side of a chunk and of a span; sizes that fill no vector; many heads to a key head; several column blocks.
std::vector<Shape> shapes() {
  return {{{31, 0, 1, 32, 33, 129}, 2, 4, 16, 32},
          {{261}, 1, 1, 7, 5, DType::kBFloat16},
          {{40, 2}, 1, 19, 1, 17, DType::kFloat16},
          {{35}, 1, 1, 40, 150}};
}

struct Results {
  Numbers out, final_state;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double dot(const Numbers& a, const Numbers& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// Calls step(token, head, state, out) for each token of each sequence and value head, in order.
template <class Step>
Results recur(const Shape& s, const Numbers& initial_state, const Step& step) {
  Results results{Numbers(s.tokens() * s.value_heads * s.value_size), initial_state};
  for (int64_t sequence = 0, token = 0; sequence < s.sequences(); ++sequence) {
    for (const int64_t end = token + s.lengths[sequence]; token < end; ++token) {
      for (int64_t head = 0; head < s.value_heads; ++head) {
        step(token, head, &results.final_state[(sequence * s.value_heads + head) * s.key_size * s.value_size],
             &results.out[(token * s.value_heads + head) * s.value_size]);
      }
    }
  }
  return results;
}

Numbers key_of(const Shape& s, const Numbers& keys, int64_t token, int64_t head) {
  const auto first = keys.begin() + (token * s.heads + head / (s.value_heads / s.heads)) * s.key_size;
  return {first, first + s.key_size};
}

Numbers normalized(Numbers x) {
  const double norm = std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value /= norm;
  return x;
}

// With every fused option on, and states that put the values first.
Results delta_rule(const Shape& s, const Inputs& in) {
  return recur(s, in.at("initial_state"), [&](int64_t token, int64_t head, double* state, double* out) {
    const int64_t gate = token * s.value_heads + head;
    const Numbers q = normalized(key_of(s, in.at("q"), token, head));
    const Numbers k = normalized(key_of(s, in.at("k"), token, head));
    const double* v = &in.at("v")[gate * s.value_size];
    const double decay =
        std::exp(-std::exp(in.at("A_log")[head]) * softplus(in.at("g")[gate] + in.at("dt_bias")[head]));
    const double beta = 2 * sigmoid(in.at("beta")[gate]);
    for (int64_t j = 0; j < s.value_size; ++j, state += s.key_size) {
      const double update = beta * (v[j] - decay * std::inner_product(k.begin(), k.end(), state, 0.0));
      for (int64_t i = 0; i < s.key_size; ++i) state[i] = decay * state[i] + k[i] * update;
      out[j] = std::inner_product(q.begin(), q.end(), state, 0.0) / std::sqrt(s.key_size);
    }
  });
}

constexpr double kLeastStep = 0.01;
constexpr double kMostStep = 0.3;
constexpr int64_t kResetToken = 20;

Results ssd(const Shape& s, const Inputs& in) {
  return recur(s, in.at("initial_state"), [&](int64_t token, int64_t head, double* state, double* out) {
    const int64_t gate = token * s.value_heads + head;
    const Numbers b = key_of(s, in.at("B"), token, head);
    const Numbers c = key_of(s, in.at("C"), token, head);
    const double* x = &in.at("x")[gate * s.value_size];
    const double* z = &in.at("z")[gate * s.value_size];
    const double* d = &in.at("D")[head * s.value_size];
    const double t = std::clamp(softplus(in.at("dt")[gate] + in.at("dt_bias")[head]), kLeastStep, kMostStep);
    const double decay = token == kResetToken ? 0 : std::exp(t * in.at("A")[head]);
    for (int64_t j = 0; j < s.value_size; ++j, state += s.key_size) {
      for (int64_t i = 0; i < s.key_size; ++i) state[i] = decay * state[i] + t * x[j] * b[i];
      out[j] = (std::inner_product(c.begin(), c.end(), state, 0.0) + d[j] * x[j]) * z[j] * sigmoid(z[j]);
    }
  });
}

void expect_right(const char* name, const HostTensor& actual, const Numbers& expected) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  EXPECT_TRUE(is_close(actual, expected, kTolerance * largest)) << name;
}

// An operator's inputs by name, each with a gradient "d" + name, and the tensors that both operators have.
class Call {
 public:
  using Reference = Results (*)(const Shape&, const Inputs&);

  Call(const Shape& s, Reference reference) : s_(s), reference_(reference) {
    const std::vector<int64_t> state = {s.sequences(), s.value_heads, s.value_size, s.key_size};
    add_input("initial_state", DType::kFloat32, state);
    add("final_state", DType::kFloat32, state);
    add("dfinal_state", DType::kFloat32, state).fill_normal(1);
    add("out", s.dtype, values());
    add("dout", s.dtype, values()).fill_normal(2);
    Numbers boundaries = {0};
    for (const int64_t length : s.lengths) boundaries.push_back(boundaries.back() + static_cast<double>(length));
    add("cu_seqlens", DType::kInt32, {s.sequences() + 1}).assign(boundaries);
  }

  std::vector<int64_t> keys() const { return {1, s_.tokens(), s_.heads, s_.key_size}; }
  std::vector<int64_t> values() const { return {1, s_.tokens(), s_.value_heads, s_.value_size}; }
  std::vector<int64_t> gates() const { return {1, s_.tokens(), s_.value_heads}; }

  HostTensor& operator[](const std::string& name) { return tensors_.at(name); }

  HostTensor& add(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
    return tensors_.insert_or_assign(name, HostTensor(dtype, shape)).first->second;
  }

  void add_input(const std::string& name, DType dtype, const std::vector<int64_t>& shape, double mean = 0) {
    HostTensor& input = add(name, dtype, shape);
    input.fill_normal(tensors_.size());
    Numbers numbers = input.values();
    for (double& number : numbers) number += mean;
    input.assign(numbers);
    add("d" + name, dtype, shape);
    names_.push_back(name);
  }

  Results expected() { return reference_(s_, inputs()); }

  // run(threads) runs both passes.
  void check(const std::function<void(int64_t)>& run) {
    const Results results = expected();
    std::map<std::string, Slope> slopes;
    for (const std::string& name : names_) slopes[name] = slope(name);
    for_each_isa([&] {
      run(3);
      expect_right("out", (*this)["out"], results.out);
      expect_right("final_state", (*this)["final_state"], results.final_state);
      for (const auto& [name, slope] : slopes) {
        const HostTensor& tensor = (*this)["d" + name];
        const Numbers gradient = tensor.values();
        // Along a standard normal direction, the error has the deviation of the gradient's own in the 2-norm.
        const double allowed = 3 * (kTolerance + unit_roundoff(tensor.dtype())) * std::sqrt(dot(gradient, gradient));
        EXPECT_NEAR(dot(gradient, slope.direction), slope.value, allowed + 1e-6) << "d" << name;
        EXPECT_TRUE(tensor.guards_are_intact()) << "d" << name;
      }
      const Inputs before = take_outputs();
      run(1);
      EXPECT_TRUE(take_outputs() == before) << "the thread count changed a bit";
    });
  }

 private:
  struct Slope {
    Numbers direction;
    double value = 0;
  };

  Inputs inputs() {
    Inputs all;
    for (const std::string& name : names_) all[name] = (*this)[name].values();
    return all;
  }

  Inputs take_outputs() {
    Inputs all = {{"out", {}}, {"final_state", {}}};
    for (const std::string& name : names_) all["d" + name];
    for (auto& [name, numbers] : all) {
      numbers = (*this)[name].values();
      (*this)[name].fill(std::nan(""));
    }
    return all;
  }

  // The derivative of <dout, out> + <dfinal_state, final_state> along a random direction of one input.
  Slope slope(const std::string& name) {
    constexpr double kStep = 1e-6;
    Slope slope{(*this)[name].values()};
    std::mt19937 random(slope.direction.size());
    std::normal_distribution<double> normal;
    for (double& number : slope.direction) number = normal(random);
    for (const double sign : {1.0, -1.0}) {
      Inputs moved = inputs();
      Numbers& input = moved[name];
      for (size_t i = 0; i < input.size(); ++i) input[i] += sign * kStep * slope.direction[i];
      const Results results = reference_(s_, moved);
      const double loss =
          dot(results.out, (*this)["dout"].values()) + dot(results.final_state, (*this)["dfinal_state"].values());
      slope.value += sign * loss / (2 * kStep);
    }
    return slope;
  }

  Shape s_;
  Reference reference_;
  std::map<std::string, HostTensor> tensors_;
  std::vector<std::string> names_;
};

Call delta_call(const Shape& s) {
  Call call(s, delta_rule);
  for (const char* name : {"q", "k"}) call.add_input(name, s.dtype, call.keys());
  call.add_input("v", s.dtype, call.values());
  call.add_input("g", DType::kFloat32, call.gates());
  call.add_input("beta", s.dtype, call.gates());
  for (const char* name : {"A_log", "dt_bias"}) call.add_input(name, DType::kFloat32, {s.value_heads}, -2);
  return call;
}

template <class Args>
Args with_delta_inputs(Call& c, Args args) {
  args.q = c["q"];
  args.k = c["k"];
  args.v = c["v"];
  args.g = c["g"];
  args.beta = c["beta"];
  args.A_log = c["A_log"];
  args.dt_bias = c["dt_bias"];
  args.initial_state = c["initial_state"];
  args.cu_seqlens = c["cu_seqlens"];
  args.normalize_qk = args.state_v_first = 1;
  args.beta_activation = SF_BETA_DOUBLE_SIGMOID;
  return args;
}

template <class Args>
Args with_ssd_inputs(Call& c, Args args) {
  args.x = c["x"];
  args.dt = c["dt"];
  args.A = c["A"];
  args.B = c["B"];
  args.C = c["C"];
  args.D = c["D"];
  args.z = c["z"];
  args.dt_bias = c["dt_bias"];
  args.initial_state = c["initial_state"];
  args.cu_seqlens = c["cu_seqlens"];
  args.seq_idx = c["seq_idx"];
  args.dt_softplus = args.dt_clamp = 1;
  args.dt_min = kLeastStep;
  args.dt_max = kMostStep;
  return args;
}

template <class Forward, class ForwardArgs, class Backward, class BackwardArgs>
void run_both(Call& c, Forward forward, ForwardArgs first, Backward backward, BackwardArgs second, int64_t threads) {
  first.out = c["out"];
  first.final_state = c["final_state"];
  second.dout = c["dout"];
  second.dfinal_state = c["dfinal_state"];
  second.dinitial_state = c["dinitial_state"];
  const HostTensor checkpoints(DType::kFloat32, {forward.plan(first).checkpoint_elements});
  first.checkpoints = second.checkpoints = checkpoints;
  run(forward, first, threads);
  run(backward, second, threads);
  EXPECT_TRUE(checkpoints.guards_are_intact());
}

void check_delta_rule(Call& c) {
  const sf_delta_rule_backward_args gradients{.dq = c["dq"],
                                              .dk = c["dk"],
                                              .dv = c["dv"],
                                              .dg = c["dg"],
                                              .dbeta = c["dbeta"],
                                              .dA_log = c["dA_log"],
                                              .ddt_bias = c["ddt_bias"]};
  c.check([&](int64_t threads) {
    run_both(c, seqfuse::delta_rule_forward, with_delta_inputs(c, sf_delta_rule_forward_args{}),
             seqfuse::delta_rule_backward, with_delta_inputs(c, gradients), threads);
  });
}

std::string describe(const Shape& s) { return concat(s.dtype, " with sizes ", s.key_size, " and ", s.value_size); }

TEST(DeltaRule, MatchesTheRecurrence) {
  for (const Shape& s : shapes()) {
    SCOPED_TRACE(describe(s));
    Call call = delta_call(s);
    check_delta_rule(call);
  }
}

TEST(DeltaRule, IsAccurateAtTheEdgesOfTheStableRange) {
  for (const double beta_logit : {0.0, 30.0}) {  // beta is 1 or 2
    for (const double step : {-100.0, 1e4}) {    // no decay or total decay
      SCOPED_TRACE(concat("beta's logit ", beta_logit, ", step ", step));
      Call call = delta_call({{64}, 1, 1, 16, 16});
      call["k"].fill(0.25);
      call["beta"].fill(beta_logit);
      call["g"].fill(step);
      check_delta_rule(call);
    }
  }
}

TEST(DeltaRule, StepsMatchTheRecurrenceInPlace) {
  for (const Shape& s : shapes()) {
    SCOPED_TRACE(describe(s));
    const Results expected = delta_call(s).expected();
    for_each_isa([&] {
      Call c = delta_call(s);
      run(seqfuse::delta_rule_step,
          with_delta_inputs(c, sf_delta_rule_step_args{.out = c["out"], .final_state = c["initial_state"]}));
      expect_right("out", c["out"], expected.out);
      expect_right("state", c["initial_state"], expected.final_state);
    });
  }
}

TEST(Ssd, MatchesTheRecurrence) {
  for (const Shape& s : shapes()) {
    SCOPED_TRACE(describe(s));
    Call c(s, ssd);
    for (const char* name : {"x", "z"}) c.add_input(name, s.dtype, c.values());
    for (const char* name : {"B", "C"}) c.add_input(name, s.dtype, c.keys());
    c.add_input("dt", DType::kFloat32, c.gates());
    c.add_input("A", DType::kFloat32, {s.value_heads}, -2);
    c.add_input("D", DType::kFloat32, {s.value_heads, s.value_size});
    c.add_input("dt_bias", DType::kFloat32, {s.value_heads}, -3);
    Numbers ids(kResetToken, 5);
    ids.resize(s.tokens(), 2);
    c.add("seq_idx", DType::kInt32, {1, s.tokens()}).assign(ids);

    const sf_ssd_backward_args gradients{.dx = c["dx"],
                                         .ddt = c["ddt"],
                                         .dA = c["dA"],
                                         .dB = c["dB"],
                                         .dC = c["dC"],
                                         .dD = c["dD"],
                                         .dz = c["dz"],
                                         .ddt_bias = c["ddt_bias"]};
    c.check([&](int64_t threads) {
      run_both(c, seqfuse::ssd_forward, with_ssd_inputs(c, sf_ssd_forward_args{}), seqfuse::ssd_backward,
               with_ssd_inputs(c, gradients), threads);
    });
  }
}

}  // namespace
}  // namespace sf::test
