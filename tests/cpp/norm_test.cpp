#include <gmock/gmock.h>

#include <cmath>
#include <seqfuse/seqfuse.hpp>

#include "core/text.hpp"
#include "cuda/common/divisor.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

using Values = std::vector<double>;

constexpr int64_t kRows = 35;
constexpr int64_t kGroups = 2;
constexpr double kEps = 1e-3;

double logistic(double z) { return 1 / (1 + std::exp(-z)); }

// The tensors of one forward and backward call, with a float32 residual stream.
struct Passes {
  Passes(DType dtype, int64_t group_size, sf_norm_kind norm_kind, bool is_gate_first)
      : width(group_size), kind(norm_kind), gate_first(is_gate_first), element(dtype) {
    unsigned seed = 0;
    for (HostTensor* input : {&x, &gate, &dout, &residual, &dsum, &weight, &bias}) input->fill_normal(++seed);
  }

  HostTensor rows(DType dtype) const { return {dtype, {kRows, kGroups * width}, {kGroups * width + 3, 1}}; }
  HostTensor row() const { return {element, {kGroups * width}}; }

  sf_norm_forward_args forward() const {
    return {0, x, weight, bias, residual, gate, out, sum, kind, width, SF_NORM_GATE_SILU, gate_first, kEps};
  }

  sf_norm_backward_args backward() const {
    sf_norm_backward_args args{0,  sum,     weight, bias,      gate,  dout, dsum,
                               dx, dweight, dbias,  dresidual, dgate, kind, width};
    args.gate_first = gate_first;
    args.eps = kEps;
    return args;
  }

  int64_t width;
  sf_norm_kind kind;
  bool gate_first;
  DType element;
  HostTensor x = rows(element), gate = rows(element), out = rows(element);
  HostTensor dout = rows(element), dx = rows(element), dgate = rows(element);
  HostTensor residual = rows(DType::kFloat32), sum = rows(DType::kFloat32);
  HostTensor dsum = rows(DType::kFloat32), dresidual = rows(DType::kFloat32);
  HostTensor weight = row(), bias = row(), dweight = row(), dbias = row();
};

struct Expected {
  explicit Expected(const Passes& p) : sum(p.x.values()), dx(p.dsum.values()) {
    const Values residual = p.residual.values(), z = p.gate.values(), dout = p.dout.values();
    const Values weight = p.weight.values(), bias = p.bias.values();
    out = dgate = Values(sum.size());
    dweight = dbias = Values(weight.size());
    Values before(sum.size()), after(sum.size());
    for (size_t i = 0; i < sum.size(); ++i) {
      sum[i] += residual[i];
      before[i] = p.gate_first ? z[i] * logistic(z[i]) : 1;
      after[i] = p.gate_first ? 1 : z[i] * logistic(z[i]);
    }
    for (int64_t first = 0; first < std::ssize(sum); first += p.width) {
      const auto mean = [&](const auto& term) {
        double total = 0;
        for (int64_t i = first; i < first + p.width; ++i) total += term(i);
        return total / static_cast<double>(p.width);
      };
      const double centre = p.kind == SF_NORM_LAYER ? mean([&](int64_t i) { return sum[i] * before[i]; }) : 0;
      const auto centred = [&](int64_t i) { return sum[i] * before[i] - centre; };
      const double scale = 1 / std::sqrt(mean([&](int64_t i) { return centred(i) * centred(i); }) + kEps);
      const auto g = [&](int64_t i) { return dout[i] * after[i] * weight[i % weight.size()]; };
      const double mean_g = p.kind == SF_NORM_LAYER ? mean(g) : 0;
      const double mean_gn = mean([&](int64_t i) { return g(i) * centred(i) * scale; });
      for (int64_t i = first; i < first + p.width; ++i) {
        const size_t feature = i % weight.size();
        const double n = centred(i) * scale;
        const double affine = n * weight[feature] + bias[feature];
        const double dinput = scale * (g(i) - mean_g - n * mean_gn);
        const double slope = logistic(z[i]) * (1 + z[i] * (1 - logistic(z[i])));
        out[i] = affine * after[i];
        dx[i] += dinput * before[i];
        dgate[i] = slope * (p.gate_first ? dinput * sum[i] : dout[i] * affine);
        dweight[feature] += dout[i] * after[i] * n;
        dbias[feature] += dout[i] * after[i];
      }
    }
  }

  Values sum, dx, out, dgate, dweight, dbias;
};

void expect_matches_doubles(const Passes& p) {
  constexpr double kTolerance = 4e-5;  // a few float32 roundings of values up to 50
  const Expected expected(p);
  run(seqfuse::norm_forward, p.forward());
  run(seqfuse::norm_backward, p.backward());
  EXPECT_TRUE(is_close(p.sum, expected.sum, 0));
  EXPECT_TRUE(is_close(p.out, expected.out, kTolerance));
  EXPECT_TRUE(is_close(p.dx, expected.dx, kTolerance));
  EXPECT_TRUE(is_close(p.dresidual, expected.dx, kTolerance));
  EXPECT_TRUE(is_close(p.dgate, expected.dgate, kTolerance));
  EXPECT_TRUE(is_close(p.dweight, expected.dweight, kTolerance));
  EXPECT_TRUE(is_close(p.dbias, expected.dbias, kTolerance));
}

TEST(Norm, BothPassesMatchDoubles) {
  for_each_isa([] {
    for (const DType dtype : kFloatDTypes) {
      for (const int64_t width : {11, 64, 83}) {
        for (const bool gate_first : {false, true}) {
          SCOPED_TRACE(concat(dtype, ", width ", width, gate_first ? ", gate first" : ""));
          expect_matches_doubles({dtype, width, SF_NORM_RMS, gate_first});
          expect_matches_doubles({dtype, width, SF_NORM_LAYER, gate_first});
        }
      }
    }
  });
}

TEST(Norm, TheForwardPassWorksInPlace) {
  for_each_isa([] {
    for (const DType dtype : kFloatDTypes) {
      const Passes p(dtype, 64, SF_NORM_LAYER, true);
      sf_norm_forward_args args = p.forward();
      run(seqfuse::norm_forward, args);
      args.out = p.x;
      args.sum = p.residual;
      run(seqfuse::norm_forward, args);
      EXPECT_EQ(p.x.values(), p.out.values());
      EXPECT_EQ(p.residual.values(), p.sum.values());
    }
  });
}

TEST(Norm, ARefusedCallWritesNothing) {
  const Passes p(DType::kFloat32, 8, SF_NORM_RMS, false);
  sf_norm_backward_args args = p.backward();
  args.struct_size = sizeof args;
  args.kind = 2;
  EXPECT_EQ(sf_norm_backward(&args, nullptr), SF_INVALID_ARGUMENT);
  EXPECT_STREQ(sf_last_error(), "kind: got 2, expected SF_NORM_RMS or SF_NORM_LAYER");
  args.kind = SF_NORM_RMS;
  args.gate = nullptr;
  EXPECT_EQ(sf_norm_backward(&args, nullptr), SF_INVALID_ARGUMENT);
  EXPECT_STREQ(sf_last_error_argument(), "dgate");
  EXPECT_TRUE(p.dx.is_untouched());
}

TEST(Divisor, IsExactUpToTheLargestNumber) {
  constexpr uint32_t kLargest = 0x7fffffff;
  for (const uint32_t value : {1U, 2U, 3U, 7U, 96U, 641U, 65537U, (1U << 30) + 1, kLargest}) {
    const auto divisor = cuda::Divisor::of(value);
    const uint32_t last_multiple = kLargest / value * value;
    for (const uint32_t number : {0U, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(divisor.quotient(number), number / value) << number << " / " << value;
      EXPECT_EQ(divisor.remainder(number), number % value) << number << " % " << value;
    }
  }
}

}  // namespace
}  // namespace sf::test
