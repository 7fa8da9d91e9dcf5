// The CPU's selective scan against a recurrence in double. Gradients are checked by central differences of it.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <complex>
#include <numeric>
#include <random>
#include <seqfuse/seqfuse.hpp>
#include <vector>

#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

constexpr int64_t kChannels = 38;
constexpr int64_t kGroups = 2;
constexpr int64_t kState = 6;
constexpr int64_t kLength = 150;
constexpr std::array<double, 4> kBounds = {0, 7, 7, 147};
constexpr int64_t kSequences = kBounds.size() - 1;

enum Input : uint8_t { kU, kDelta, kA, kB, kC, kD, kZ, kBias, kInitial, kInputs };
using Values = std::vector<double>;
using AllValues = std::array<Values, kInputs>;

struct Form {
  const char* name;
  DType dtype = DType::kFloat32;
  bool channel_last = false;
  bool reverse = false;
  bool is_complex = false;
  bool constant_c = false;

  int64_t parts() const { return is_complex ? 2 : 1; }
};

struct Results {
  Values out, final_state;
};

Results recurrence(const Form& form, const AllValues& x) {
  const auto number = [&](Input input, int64_t index) {
    return form.is_complex ? std::complex(x[input][2 * index], x[input][2 * index + 1]) : x[input][index];
  };
  Results results{.out = Values(kChannels * kLength)};
  for (int64_t row = 0; row < kSequences * kChannels; ++row) {
    const int64_t channel = row % kChannels;
    const auto begin = static_cast<int64_t>(kBounds[row / kChannels]);
    const auto end = static_cast<int64_t>(kBounds[row / kChannels + 1]);
    std::array<std::complex<double>, kState> h;
    for (int64_t n = 0; n < kState; ++n) h[n] = number(kInitial, row * kState + n);
    for (int64_t step = 0; step < end - begin; ++step) {
      const int64_t token = form.reverse ? end - 1 - step : begin + step;
      const int64_t at = channel * kLength + token;
      const double t = std::log1p(std::exp(x[kDelta][at] + x[kBias][channel]));
      double y = x[kD][channel] * x[kU][at];
      for (int64_t n = 0; n < kState; ++n) {
        const int64_t constant = channel * kState + n;
        const int64_t varying = (channel / (kChannels / kGroups) * kState + n) * kLength + token;
        h[n] = std::exp(t * number(kA, constant)) * h[n] + t * x[kU][at] * number(kB, varying);
        y += static_cast<double>(form.parts()) * (number(kC, form.constant_c ? constant : varying) * h[n]).real();
      }
      results.out[at] = y * x[kZ][at] / (1 + std::exp(-x[kZ][at]));
    }
    for (const std::complex<double> value : h) {
      results.final_state.push_back(value.real());
      if (form.is_complex) results.final_state.push_back(value.imag());
    }
  }
  return results;
}

// A tensor shaped like one of the inputs. A complex one is kept as floats, with a last axis of 2.
class Argument {
 public:
  Argument(const Form& form, Input like) : values(allocate(form, like)), view_(*static_cast<const DLTensor*>(values)) {
    if (!form.is_complex || !is_like_a(form, like)) return;
    view_.dtype = {kDLComplex, 64, 1};
    view_.ndim -= 1;
    view_.strides = nullptr;
  }

  const DLTensor* tensor() const { return &view_; }

  HostTensor values;

 private:
  static bool is_like_a(const Form& form, Input input) {
    return input == kA || input == kInitial || (input == kC && form.constant_c);
  }

  static HostTensor allocate(const Form& form, Input like) {
    if (is_like_a(form, like)) {
      std::vector<int64_t> shape = {kChannels, kState};
      if (like == kInitial) shape.insert(shape.begin(), kSequences);
      if (form.is_complex) shape.push_back(2);
      return {DType::kFloat32, shape};
    }
    if (like == kD || like == kBias) return {DType::kFloat32, {kChannels}};
    if (like == kB || like == kC) return {form.dtype, {1, kGroups, kState, form.parts() * kLength}};
    return {form.dtype,
            {1, kChannels, kLength},
            form.channel_last ? std::vector<int64_t>{0, 1, kChannels + 1} : std::vector<int64_t>{0, kLength + 1, 1}};
  }

  DLTensor view_;
};

double dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

class SelectiveScanTest : public testing::TestWithParam<Form> {
 protected:
  SelectiveScanTest() {
    for (int input = 0; input < kInputs; ++input) {
      HostTensor& tensor = inputs_.emplace_back(form_, static_cast<Input>(input)).values;
      tensor.fill_normal(input);
      Values values = tensor.values();
      for (double& value : values) value = input == kA ? -std::abs(value) : input == kBias ? value - 2 : value;
      tensor.assign(values);
      x_[input] = tensor.values();
    }
    cu_seqlens_.assign(kBounds);
    dout_.values.fill_normal(kInputs);
    dfinal_state_.values.fill_normal(kInputs + 1);
  }

  template <class Args>
  Args shared_args() const {
    return {.u = inputs_[kU].tensor(),
            .delta = inputs_[kDelta].tensor(),
            .A = inputs_[kA].tensor(),
            .B = inputs_[kB].tensor(),
            .C = inputs_[kC].tensor(),
            .D = inputs_[kD].tensor(),
            .z = inputs_[kZ].tensor(),
            .delta_bias = inputs_[kBias].tensor(),
            .initial_state = inputs_[kInitial].tensor(),
            .cu_seqlens = cu_seqlens_,
            .delta_softplus = 1,
            .reverse = form_.reverse};
  }

  // Checks the forward pass, and returns its checkpoints.
  HostTensor check_forward(const Results& expected) const {
    const Argument out(form_, kU);
    const Argument final_state(form_, kInitial);
    auto args = shared_args<sf_selective_scan_forward_args>();
    args.out = out.tensor();
    args.final_state = final_state.tensor();
    HostTensor checkpoints(DType::kFloat32, {seqfuse::selective_scan_forward.plan(args).checkpoint_elements});
    args.checkpoints = checkpoints;
    run(seqfuse::selective_scan_forward, args);
    EXPECT_TRUE(is_close(out.values, expected.out, 3e-5));
    EXPECT_TRUE(is_close(final_state.values, expected.final_state, 1e-5));
    EXPECT_TRUE(checkpoints.guards_are_intact());
    return checkpoints;
  }

  std::vector<Argument> backward(const HostTensor& checkpoints) const {
    std::vector<Argument> gradients;
    gradients.reserve(kInputs);
    const auto add = [&](Input input) { return gradients.emplace_back(form_, input).tensor(); };
    auto args = shared_args<sf_selective_scan_backward_args>();
    args.checkpoints = checkpoints;
    args.dout = dout_.tensor();
    args.dfinal_state = dfinal_state_.tensor();
    args.du = add(kU);
    args.ddelta = add(kDelta);
    args.dA = add(kA);
    args.dB = add(kB);
    args.dC = add(kC);
    args.dD = add(kD);
    args.dz = add(kZ);
    args.ddelta_bias = add(kBias);
    args.dinitial_state = add(kInitial);
    run(seqfuse::selective_scan_backward, args);
    return gradients;
  }

  // The derivative of the loss as one input moves along `direction`.
  double slope(int input, const Values& direction) const {
    constexpr double kStep = 1e-6;
    const auto loss = [&](double step) {
      AllValues moved = x_;
      for (size_t i = 0; i < direction.size(); ++i) moved[input][i] += step * direction[i];
      const Results results = recurrence(form_, moved);
      return dot(results.out, dout_.values.values()) + dot(results.final_state, dfinal_state_.values.values());
    };
    return (loss(kStep) - loss(-kStep)) / (2 * kStep);
  }

  const Form form_ = GetParam();
  std::vector<Argument> inputs_;
  AllValues x_;
  HostTensor cu_seqlens_{DType::kInt32, {kSequences + 1}};
  Argument dout_{form_, kU};
  Argument dfinal_state_{form_, kInitial};
};

TEST_P(SelectiveScanTest, MatchesTheRecurrence) {
  const Results expected = recurrence(form_, x_);
  std::mt19937 random(1);
  AllValues directions;
  std::array<double, kInputs> slopes{};
  for (int input = 0; input < kInputs; ++input) {
    for (size_t i = 0; i < x_[input].size(); ++i) directions[input].push_back(random() % 2 == 0 ? 1 : -1);
    slopes[input] = slope(input, directions[input]);
  }
  for_each_isa([&] {
    const std::vector<Argument> gradients = backward(check_forward(expected));
    for (int input = 0; input < kInputs; ++input) {
      // The signs are random, so the elements' errors add up as a 2-norm.
      const HostTensor& gradient = gradients[input].values;
      const Values values = gradient.values();
      const double tolerance = (2 * unit_roundoff(gradient.dtype()) + 3e-6) * std::sqrt(dot(values, values));
      EXPECT_NEAR(dot(values, directions[input]), slopes[input], tolerance) << "input " << input;
      EXPECT_TRUE(gradient.guards_are_intact()) << "input " << input;
    }
  });
}

const Form kForms[] = {
    {.name = "Float32"},
    {.name = "ChannelLastReversed", .channel_last = true, .reverse = true},
    {.name = "ConstantC", .constant_c = true},
    {.name = "BFloat16Reversed", .dtype = DType::kBFloat16, .reverse = true},
    {.name = "Float16ChannelLast", .dtype = DType::kFloat16, .channel_last = true},
    {.name = "ComplexConstantC", .is_complex = true, .constant_c = true},
};
INSTANTIATE_TEST_SUITE_P(Forms, SelectiveScanTest, testing::ValuesIn(kForms),
                         [](const auto& test) { return test.param.name; });

// A plan reads no values, so one float can stand for every tensor.
TEST(SelectiveScanPlan, CountsCheckpointsPast32Bits) {
  const float value = 0;
  const DLDataType dtype = {kDLFloat, 32, 1};
  const seqfuse::TensorView u(&value, dtype, {64, 4096, 67584});
  const seqfuse::TensorView a(&value, dtype, {4096, 256});
  const seqfuse::TensorView b(&value, dtype, {64, 256, 67584});
  const sf_plan plan = seqfuse::selective_scan_forward.plan({.u = u, .delta = u, .A = a, .B = b, .C = b, .out = u});
  EXPECT_EQ(plan.checkpoint_elements, int64_t{64} * 4096 * 256 * (67584 / 64 - 1));
}

}  // namespace
}  // namespace sf::test
