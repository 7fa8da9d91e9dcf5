// Attention in bfloat16 on a matrix unit: this CPU's if it has one, and otherwise one in plain code.
#include <gmock/gmock.h>

#include "attention_call.hpp"
#include "cpu/attention/plan.hpp"
#include "support/cpu.hpp"
#include "support/matrix_unit.hpp"

namespace sf::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

AttentionTensors on_unit(AttentionTensors call) {
  call.matrix_unit = cpu::active_matrix_unit() != nullptr ? cpu::active_matrix_unit() : &kPlainUnit;
  return call;
}

AttentionTensors on_unit(const AttentionShape& shape, const AttentionOptions& options = {}) {
  return on_unit({shape, options, DType::kBFloat16});
}

TEST(AttentionOnMatrixUnit, TakesSizesAroundATile) {
  for (const int64_t size : {1, 15, 16, 17, 31, 32, 33, 48, 65}) {
    on_unit({.queries = 16 + size, .keys = 35, .head_size = 4}).check();
    on_unit({.queries = 19, .keys = size, .head_size = 3, .causal = true}).check();
    on_unit({.queries = 18, .keys = 18, .head_size = size, .value_size = 66 - size}).check();
  }
}

TEST(AttentionOnMatrixUnit, TakesSeveralBlocksAndSplits) {
  on_unit({.queries = 600, .keys = 600, .head_size = 5, .causal = true}, {.window_left = 70}).check();
  AttentionTensors wide = on_unit({.queries = 20, .keys = 1100, .head_size = 4});
  wide.check();
  EXPECT_THAT(wide.forward_kernel, HasSubstr("_split"));
  AttentionTensors tall = on_unit({.queries = 200, .keys = 40, .heads = 3, .head_size = 5});
  tall.check();
  EXPECT_THAT(tall.backward_kernel, HasSubstr("_split"));
}

TEST(AttentionOnMatrixUnit, TakesRandomOptions) {
  for (unsigned seed = 1; seed < 40; seed += 2) {
    SCOPED_TRACE(seed);
    on_unit(random_call(seed, DType::kBFloat16)).check();
  }
}

TEST(AttentionOnMatrixUnit, GivesTheSameBitsOnAnyNumberOfThreads) {
  AttentionTensors call = on_unit({.queries = 330, .keys = 330, .head_size = 6, .causal = true}, {.window_left = 90});
  call.run_both(1);
  const auto alone = call.results();
  for (const int64_t threads : {2, 7}) {
    call.run_both(threads);
    EXPECT_TRUE(call.results() == alone) << threads << " threads";
  }
}

// The pack's second sequence is streamed, and so has other scores.
TEST(AttentionOnMatrixUnit, PicksOneKeyExactlyWhenScoresAreHuge) {
  for (const double scale : {1e9, 0x1p40}) {
    AttentionTensors call = on_unit({.batch = 2, .queries = 23, .keys = 1200},
                                    {.cu_seqlens_q = {0, 20, 23}, .cu_seqlens_k = {0, 600, 1200}});
    call.scale = scale;
    call.run_both();
    AttentionReference expected = call.reference();
    expected.compute(call.out.values());
    EXPECT_EQ(call.out.values(), expected.out);
    expect_right("dv", call.dv, expected.dv);
  }
}

// All bits set is the NaN that rounding would carry into a zero.
TEST(AttentionOnMatrixUnit, KeepsAnyNan) {
  AttentionTensors call = on_unit({.queries = 20, .keys = 600}, {.alibi = true});
  call.slopes.emplace(DType::kFloat32, Sizes{1, 1});
  call.run_both();
  for (const HostTensor* result : {&call.out, &call.dq, &call.dk, &call.dv})
    EXPECT_THAT(result->values(), Each(IsNan()));
}

TEST(AttentionOnMatrixUnit, IsNamedByThePlanOrItsAbsenceExplained) {
  const auto plan_of = [](int64_t queries, DType dtype, const cpu::Device& device) {
    const AttentionTensors call({.queries = queries}, dtype);
    return Plan{cpu::plan(AttentionForward::check(call.forward()), device)};
  };
  const cpu::Device with{.isa = cpu::Isa::kAvx512, .threads = 1, .matrix_unit = &kPlainUnit};
  EXPECT_EQ(plan_of(17, DType::kBFloat16, with).kernel, "sf_attention_forward_bf16_plain");
  EXPECT_EQ(plan_of(16, DType::kBFloat16, with).kernel, "sf_attention_forward_bf16_avx512_stream");
  EXPECT_EQ(plan_of(17, DType::kFloat16, with).kernel, "sf_attention_forward_f16_avx512");

  const cpu::Device refused{.isa = cpu::Isa::kAvx512, .threads = 1, .why_no_matrix_unit = "refused"};
  EXPECT_EQ(plan_of(17, DType::kBFloat16, refused).kernel, "sf_attention_forward_bf16_avx512");
  EXPECT_STREQ(plan_of(17, DType::kBFloat16, refused).reason, "refused");
  EXPECT_STREQ(plan_of(17, DType::kFloat32, refused).reason, "");
}

}  // namespace
}  // namespace sf::test
