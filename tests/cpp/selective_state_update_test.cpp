#include <gmock/gmock.h>

#include <cmath>
#include <seqfuse/seqfuse.hpp>

#include "core/text.hpp"
#include "cuda/selective_state_update/plan.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

constexpr int64_t kBatch = 3;
constexpr int64_t kSlots = 4;
constexpr int64_t kHeads = 4;
constexpr int64_t kGroups = 2;

struct Step {
  Step(DType dtype, int64_t rows, int64_t columns, bool one_rate)
      : head_size(rows),
        size(columns),
        state(dtype, {kSlots, kHeads, rows, columns}),
        u(dtype, {kBatch, kHeads, rows}),
        delta(dtype, {kBatch, kHeads, rows}, {kHeads, 1, 0}),
        z(dtype, {kBatch, kHeads, rows}),
        out(dtype, {kBatch, kHeads, rows}),
        A(DType::kFloat32, {kHeads, rows, columns}, one_rate ? std::vector<int64_t>{1, 0, 0} : std::vector<int64_t>{}),
        B(dtype, {kBatch, kGroups, columns}),
        C(dtype, {kBatch, kGroups, columns}),
        D(dtype, {kHeads, rows}),
        bias(DType::kFloat32, {kHeads, rows}),
        indices(DType::kInt32, {kBatch}) {
    unsigned seed = 0;
    for (HostTensor* input : {&state, &u, &delta, &z, &A, &B, &C, &D, &bias}) input->fill_normal(++seed, 0.5);
    indices.assign(std::vector<double>{3, -1, 0});
  }

  sf_selective_state_update_args args() const {
    return {sizeof(sf_selective_state_update_args), state, u, delta, A, B, C, D, z, bias, indices, out, 1};
  }

  // Returns the new state and the output.
  std::pair<std::vector<double>, std::vector<double>> expected() const {
    const auto us = u.values(), deltas = delta.values(), zs = z.values(), As = A.values(), Bs = B.values();
    const auto Cs = C.values(), Ds = D.values(), biases = bias.values(), slots = indices.values();
    std::vector<double> h = state.values();
    std::vector<double> outs(us.size());
    const int64_t channels = kHeads * head_size;
    for (int64_t at = 0; at < std::ssize(us); ++at) {
      const int64_t channel = at % channels;
      const auto slot = static_cast<int64_t>(slots[at / channels]);
      if (slot < 0) continue;
      const int64_t coupling = at / (channels / kGroups) * size;
      const double step = std::log1p(std::exp(deltas[at] + biases[channel]));
      double sum = Ds[channel] * us[at];
      for (int64_t n = 0; n < size; ++n) {
        double& value = h[(slot * channels + channel) * size + n];
        value = std::exp(step * As[channel * size + n]) * value + step * Bs[coupling + n] * us[at];
        sum += Cs[coupling + n] * value;
      }
      outs[at] = sum * zs[at] / (1 + std::exp(-zs[at]));
    }
    return {h, outs};
  }

  int64_t head_size, size;
  HostTensor state, u, delta, z, out, A, B, C, D, bias, indices;
};

TEST(SelectiveStateUpdate, MatchesDoubles) {
  for_each_isa([] {
    for (const DType dtype : kFloatDTypes) {
      for (const auto& [rows, columns] : {std::pair{1, 1}, {130, 16}, {5, 19}, {2, 257}}) {
        for (const bool one_rate : {false, true}) {
          SCOPED_TRACE(concat(dtype, ", ", rows, " by ", columns, one_rate ? ", one rate" : ""));
          const Step step(dtype, rows, columns, one_rate);
          const auto [state, out] = step.expected();
          run(seqfuse::selective_state_update, step.args());
          EXPECT_TRUE(is_close(step.state, state, 2e-5));
          EXPECT_TRUE(is_close(step.out, out, 2e-5));
        }
      }
    }
  });
}

TEST(SelectiveStateUpdate, ABadIndexWritesNothing) {
  Step step(DType::kFloat32, 4, 8, false);
  step.indices.assign(std::vector<double>{0, 1, kSlots});
  const std::vector<double> before = step.state.values();
  const sf_selective_state_update_args args = step.args();
  EXPECT_EQ(sf_selective_state_update(&args, nullptr), SF_INVALID_ARGUMENT);
  EXPECT_STREQ(sf_last_error_argument(), "state_indices");
  EXPECT_EQ(step.state.values(), before);
  EXPECT_TRUE(step.out.is_untouched());
}

TEST(SelectiveStateUpdate, TheShapesOfRealModelsGetADenseGpuKernel) {
  const auto kernel = [](int64_t rows, int64_t columns, bool one_rate) {
    const Step step(DType::kBFloat16, rows, columns, one_rate);
    return cuda::plan(StateUpdate::check(step.args()), cuda::Device{}).kernel;
  };
  EXPECT_EQ(kernel(64, 16, false), "sf_selective_state_update_bf16_bf16_dense");
  EXPECT_EQ(kernel(64, 128, true), "sf_selective_state_update_bf16_bf16_dense");
  EXPECT_EQ(kernel(63, 16, false), "sf_selective_state_update_bf16_general");
  EXPECT_EQ(kernel(256, 18, true), "sf_selective_state_update_bf16_general");
}

}  // namespace
}  // namespace sf::test
