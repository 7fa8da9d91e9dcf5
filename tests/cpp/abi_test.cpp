// The rules that all operators share, shown on attention, and the C++ wrapper over them.
#include <gmock/gmock.h>

#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <seqfuse/seqfuse.hpp>
#include <thread>
#include <type_traits>
#include <vector>

#include "core/tensor.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

// A struct as a later release might have it.
template <class Struct>
struct Extended {
  Struct known;
  int64_t added = 0;
};

class Abi : public testing::Test {
 protected:
  Abi() {
    q.fill_normal(1);
    k.fill_normal(2);
  }

  void expect_refused(const char* message, sf_status status = SF_INVALID_ARGUMENT) {
    expect_refused(&args, &context, message, status);
  }

  void expect_refused(const sf_attention_forward_args* given, const sf_context* with, const std::string& message,
                      sf_status status = SF_INVALID_ARGUMENT) {
    EXPECT_EQ(sf_attention_forward(given, with), status) << message;
    EXPECT_THAT(sf_last_error(), StartsWith(message));
    EXPECT_EQ(sf_last_error_argument(), message.substr(0, message.find(':')));
    EXPECT_TRUE(out.is_untouched() && lse.is_untouched()) << message;
  }

  // With a changed copy of one tensor.
  template <class Change>
  void expect_refused(const DLTensor*& field, const Change& change, const char* message,
                      sf_status status = SF_INVALID_ARGUMENT) {
    DLTensor changed = *field;
    change(changed);
    const DLTensor* original = std::exchange(field, &changed);
    expect_refused(message, status);
    field = original;
  }

  std::vector<double> result_of(const sf_attention_forward_args* given, const sf_context* with) {
    out.fill(std::nan(""));
    EXPECT_EQ(sf_attention_forward(given, with), SF_OK) << sf_last_error();
    return out.values();
  }

  HostTensor q{DType::kFloat32, {2, 3, 4, 8}};
  HostTensor k{DType::kFloat32, {2, 5, 2, 8}};
  HostTensor out{DType::kFloat32, {2, 3, 4, 8}};
  HostTensor lse{DType::kFloat32, {2, 4, 3}};
  std::vector<std::byte> workspace{1 << 20};
  sf_attention_forward_args args{sizeof args, q, k, k, out, lse};
  sf_context context{sizeof context, nullptr, workspace.data(), workspace.size(), 1};
};

TEST_F(Abi, AnOlderStructLeavesLaterFieldsAtTheirDefaults) {
  const std::vector<double> full = result_of(&args, &context);
  args.causal = 1;
  EXPECT_NE(result_of(&args, &context), full);
  args.struct_size = offsetof(sf_attention_forward_args, causal);
  context.threads = -1;
  context.struct_size = offsetof(sf_context, threads);
  EXPECT_EQ(result_of(&args, &context), full);
}

TEST_F(Abi, ANewerStructIsTakenOnlyIfItsNewFieldsAreZero) {
  Extended<sf_attention_forward_args> newer_args{args, 1};
  Extended<sf_context> newer_context{context, 1};
  newer_args.known.struct_size = sizeof newer_args;
  newer_context.known.struct_size = sizeof newer_context;
  expect_refused(&newer_args.known, &context, "args: got a field of a later release", SF_UNSUPPORTED);
  expect_refused(&args, &newer_context.known, "context: got a field of a later release", SF_UNSUPPORTED);
  newer_args.added = newer_context.added = 0;
  EXPECT_EQ(result_of(&newer_args.known, &newer_context.known), result_of(&args, &context));
}

TEST_F(Abi, APlanIsWrittenNoFurtherThanBothSidesKnow) {
  sf_plan older{.struct_size = offsetof(sf_plan, flops), .flops = -1};
  ASSERT_EQ(sf_attention_forward_plan(&args, nullptr, &older), SF_OK);
  EXPECT_THAT(older.kernel, StartsWith("sf_attention_forward_f32_"));
  EXPECT_EQ(older.flops, -1);

  Extended<sf_plan> newer{{.struct_size = sizeof newer}, -1};
  ASSERT_EQ(sf_attention_forward_plan(&args, nullptr, &newer.known), SF_OK);
  EXPECT_EQ(newer.known.flops, 4 * 2 * 3 * 5 * 4 * 8);
  EXPECT_EQ(newer.added, -1);
  EXPECT_TRUE(out.is_untouched());
}

TEST_F(Abi, RefusesImpossibleStructSizes) {
  for (const size_t size : {size_t{0}, size_t{13}, size_t{1} << 40}) {
    args.struct_size = size;
    expect_refused("args: got struct_size");
  }
}

TEST_F(Abi, RefusesNullPointers) {
  expect_refused(nullptr, &context, "args: got a null pointer");
  expect_refused(args.k, [](DLTensor& t) { t.data = nullptr; }, "k: got a null data pointer");
  expect_refused(args.k, [](DLTensor& t) { t.shape = nullptr; }, "k: got a null shape");
  EXPECT_EQ(sf_attention_forward_plan(&args, &context, nullptr), SF_INVALID_ARGUMENT);
  EXPECT_STREQ(sf_last_error_argument(), "plan");
  args.v = nullptr;
  expect_refused("v: got nothing, expected a tensor");
}

TEST_F(Abi, NeedsExactlyThePlannedWorkspace) {
  const size_t planned = seqfuse::attention_forward.plan(args, context).workspace_bytes;
  context.workspace_bytes = planned - 1;
  expect_refused(&args, &context, "workspace: got " + std::to_string(planned - 1) + " bytes, expected the plan's");
  expect_refused(&args, nullptr, "workspace: got 0 bytes");
  context.workspace_bytes = planned;
  context.workspace = nullptr;
  expect_refused("workspace: got 0 bytes");
  context.workspace = workspace.data();
  EXPECT_EQ(sf_attention_forward(&args, &context), SF_OK);
}

TEST_F(Abi, NamesTheArgumentAndTheExpectedForm) {
  int64_t narrow[] = {2, 5, 2, 4};
  int64_t three_heads[] = {2, 5, 3, 8};
  int64_t wide[] = {2, 3, 4, 513};
  int64_t negative[] = {2, -3, 4, 8};
  expect_refused(args.q, [](DLTensor& t) { t.ndim = 3; }, "q: got shape (2, 3, 4), expected (batch, queries, heads, ");
  expect_refused(args.q, [&](DLTensor& t) { t.shape = negative; }, "q: got shape (2, -3, 4, 8), expected sizes that");
  expect_refused(args.q, [&](DLTensor& t) { t.shape = wide; }, "q: got head size 513, expected 1 to", SF_UNSUPPORTED);
  expect_refused(args.k, [&](DLTensor& t) { t.shape = narrow; }, "k: got shape (2, 5, 2, 4), expected (batch=2, keys");
  expect_refused(args.k, [&](DLTensor& t) { t.shape = three_heads; }, "k: got 3 heads, expected a divisor of q's 4");
  expect_refused(args.q, [](DLTensor& t) { t.dtype = seqfuse::kInt32; }, "q: got dtype int32, expected bfloat16, ");
  expect_refused(args.v, [](DLTensor& t) { t.dtype = seqfuse::kFloat16; }, "v: got dtype float16, expected float32");
  expect_refused(args.v, [](DLTensor& t) { t.device = {kDLCUDA, 1}; }, "v: got device cuda:1, expected cpu like k");
  expect_refused(args.q, [](DLTensor& t) { t.device = {kDLMetal, 0}; }, "q: got DLPack device type", SF_UNSUPPORTED);
  expect_refused(args.q, [](DLTensor& t) { t.byte_offset = 2; }, "q: got a misaligned address", SF_UNSUPPORTED_LAYOUT);
}

TEST_F(Abi, RefusesBadOptions) {
  context.threads = -2;
  expect_refused("threads: got -2");
  context.threads = 1;
  args.has_scale = 1;
  for (const double scale : {-1.0, 1e300, std::nan("")}) {
    args.scale = scale;
    expect_refused("scale: got ");
  }
  args.layout = 2;
  expect_refused("layout: got 2, expected SF_LAYOUT_BSHD or SF_LAYOUT_BHSD");
}

TEST_F(Abi, RefusesAnOutputThatOverlapsItself) {
  int64_t broadcast[] = {0, 32, 8, 1};
  int64_t overlapping[] = {96, 32, 7, 1};
  expect_refused(args.out, [&](DLTensor& t) { t.strides = broadcast; }, "out: got strides (0, 32, 8, 1)");
  expect_refused(args.out, [&](DLTensor& t) { t.strides = overlapping; }, "out: got strides (96, 32, 7, 1)");
}

TEST_F(Abi, ReadsNullStridesAndByteOffsets) {
  const std::vector<double> expected = result_of(&args, &context);
  DLTensor shifted = *args.q;
  shifted.strides = nullptr;
  shifted.data = static_cast<char*>(shifted.data) - 64;
  shifted.byte_offset = 64;
  args.q = &shifted;
  EXPECT_EQ(result_of(&args, &context), expected);
}

TEST_F(Abi, ReadsHeadsFirstShapes) {
  const std::vector<double> expected = result_of(&args, &context);
  const seqfuse::TensorView q_view(args.q->data, seqfuse::kFloat32, {2, 4, 3, 8}, {96, 8, 32, 1});
  const seqfuse::TensorView k_view(args.k->data, seqfuse::kFloat32, {2, 2, 5, 8}, {80, 8, 16, 1});
  const seqfuse::TensorView out_view(args.out->data, seqfuse::kFloat32, {2, 4, 3, 8}, {96, 8, 32, 1});
  args = {sizeof args, q_view, k_view, k_view, out_view, lse, SF_LAYOUT_BHSD};
  EXPECT_EQ(result_of(&args, &context), expected);
}

// These are only planned, so one element stands for all of a tensor's.
TEST_F(Abi, PlansCountWithoutOverflow) {
  using seqfuse::kFloat32, seqfuse::TensorView;
  constexpr int64_t kMany = (int64_t{1} << 31) - 1;
  const int32_t word = 0;
  const TensorView bounds(&word, seqfuse::kInt32, {kMany + 1}, {0});
  const TensorView no_tokens(nullptr, kFloat32, {1, 0, kMany, 1});
  const auto plan_delta_rule = [&] {
    seqfuse::delta_rule_forward.plan(
        {.q = no_tokens, .k = no_tokens, .v = no_tokens, .cu_seqlens = bounds, .out = no_tokens});
  };
  EXPECT_THAT(plan_delta_rule, testing::ThrowsMessage<seqfuse::Error>(HasSubstr("states, expected under 2^56")));

  const TensorView queries(&word, kFloat32, {1, kMany, 1, 1}), no_keys(nullptr, kFloat32, {1, 0, 1, 1});
  for (int64_t left = 0; left < 64; ++left) {
    const sf_attention_forward_args call{.q = queries,
                                         .k = no_keys,
                                         .v = no_keys,
                                         .out = queries,
                                         .top_left = 1,
                                         .has_window = 1,
                                         .window_left = left,
                                         .window_right = left};
    EXPECT_GE(seqfuse::attention_forward.plan(call).flops, 0);
  }
}

TEST_F(Abi, KeepsAnErrorForEachThread) {
  expect_refused(nullptr, &context, "args: ");
  std::jthread([&] { expect_refused(&args, nullptr, "workspace: "); }).join();
  EXPECT_STREQ(sf_last_error_argument(), "args");
}

TEST_F(Abi, TheWrapperRunsAndThrows) {
  seqfuse::attention_forward.run_on_cpu({.q = q, .k = k, .v = k, .out = out});
  const std::vector<double> wrapped = out.values();
  EXPECT_EQ(result_of(&args, &context), wrapped);
  try {
    seqfuse::attention_forward.run_on_cpu({.q = q, .k = k, .v = q, .out = out});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const seqfuse::Error& error) {
    EXPECT_EQ(error.status(), SF_INVALID_ARGUMENT);
    EXPECT_EQ(error.argument(), "v");
    EXPECT_THAT(error.what(), HasSubstr("expected (batch=2, keys=5, kv_heads=2, value_size)"));
  }
}

// This is made before any of the library's statics, so it calls in after they would have been destroyed. It takes
// AddressSanitizer to see a read of one that has been.
const struct CallsAtExit {
  ~CallsAtExit() {
    float x = 1;
    int64_t size = 1;
    const DLTensor tensor{.data = &x, .device = {kDLCPU, 0}, .ndim = 1, .dtype = seqfuse::kFloat32, .shape = &size};
    const sf_norm_forward_args args{.struct_size = sizeof args, .x = &tensor, .out = &tensor};
    sf_plan plan{.struct_size = sizeof plan};
    if (sf_set_setting("cpu_isa", "auto") != SF_OK || sf_norm_forward_plan(&args, nullptr, &plan) != SF_OK)
      std::abort();
  }
} kCallsAtExit;

TEST(Tensor, TamesStridesThatLeadToNoElement) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const auto strides_of = [](std::vector<int64_t> shape, std::vector<int64_t> strides) {
    const float data[8] = {};
    const seqfuse::TensorView given(data, seqfuse::kFloat32, std::move(shape), std::move(strides));
    return describe(view(given, "x", {DType::kFloat32}).strides, 4);
  };
  EXPECT_EQ(strides_of({1, 1, 1, 8}, {kMost, -kMost - 1, 8, 1}), "(0, 0, 8, 1)");
  EXPECT_EQ(strides_of({2, 0, 3, 8}, {-64, kMost, 8, 1}), "(0, 0, 0, 1)");
}

TEST(TensorView, OwnsItsShapeAndStrides) {
  static_assert(!std::is_convertible_v<seqfuse::TensorView, const DLTensor*>, "a temporary would dangle");
  seqfuse::TensorView view(nullptr, seqfuse::kInt64, {2, 3}, {1, 2});
  const seqfuse::TensorView copy = view;
  view = seqfuse::TensorView(nullptr, seqfuse::kInt32, {7});
  const DLTensor* kept = copy;
  const DLTensor* replaced = view;
  EXPECT_THAT(std::vector(kept->shape, kept->shape + kept->ndim), testing::ElementsAre(2, 3));
  EXPECT_THAT(std::vector(kept->strides, kept->strides + kept->ndim), testing::ElementsAre(1, 2));
  EXPECT_THAT(std::vector(replaced->shape, replaced->shape + replaced->ndim), testing::ElementsAre(7));
  EXPECT_THROW(seqfuse::TensorView(nullptr, seqfuse::kInt32, {2, 3}, {1}), seqfuse::Error);
}

}  // namespace
}  // namespace sf::test
