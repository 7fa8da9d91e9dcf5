#include <gmock/gmock.h>
#include <sys/mman.h>

#include <cmath>
#include <functional>
#include <random>
#include <seqfuse/seqfuse.hpp>

#include "attention_reference.hpp"
#include "core/text.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

using testing::Each;
using testing::EndsWith;
using testing::HasSubstr;

using Sizes = std::vector<int64_t>;
using StridesOf = std::function<Sizes(const Sizes& shape)>;

Sizes row_major(const Sizes& /*shape*/) { return {}; }

// The tensors of one forward and backward call.
struct Call {
  explicit Call(const AttentionShape& s, DType dtype = DType::kFloat32, const StridesOf& strides = row_major)
      : shape(s),
        scale(1 / std::sqrt(static_cast<double>(s.head_size))),
        q(make(dtype, s.queries, s.heads, strides)),
        out(make(dtype, s.queries, s.heads, strides)),
        dout(make(dtype, s.queries, s.heads, strides)),
        dq(make(dtype, s.queries, s.heads, strides)),
        k(make(dtype, s.keys, s.kv_heads, strides)),
        v(make(dtype, s.keys, s.kv_heads, strides)),
        dk(make(dtype, s.keys, s.kv_heads, strides)),
        dv(make(dtype, s.keys, s.kv_heads, strides)),
        lse(DType::kFloat32, {s.batch, s.heads, s.queries}) {
    unsigned seed = 0;
    for (HostTensor* input : {&q, &k, &v, &dout}) input->fill_normal(++seed);
  }

  HostTensor make(DType dtype, int64_t length, int64_t heads, const StridesOf& strides) const {
    const Sizes sizes = {shape.batch, length, heads, shape.head_size};
    return {dtype, sizes, strides(sizes)};
  }

  sf_attention_forward_args forward() const {
    return {.q = q, .k = k, .v = v, .out = out, .lse = lse, .causal = shape.causal, .has_scale = 1, .scale = scale};
  }

  sf_attention_backward_args backward() const {
    sf_attention_backward_args args{.q = q, .k = k, .v = v, .out = out, .lse = lse, .dout = dout};
    args.dq = dq;
    args.dk = dk;
    args.dv = dv;
    args.causal = shape.causal;
    args.has_scale = 1;
    args.scale = scale;
    return args;
  }

  void run_both(int64_t threads = 3) {
    for (HostTensor* output : {&out, &lse, &dq, &dk, &dv}) output->fill(std::nan(""));
    forward_kernel = run(seqfuse::attention_forward, forward(), threads).kernel;
    backward_kernel = run(seqfuse::attention_backward, backward(), threads).kernel;
  }

  std::vector<std::vector<double>> results() const {
    return {out.values(), lse.values(), dq.values(), dk.values(), dv.values()};
  }

  AttentionShape shape;
  double scale;
  HostTensor q, out, dout, dq, k, v, dk, dv, lse;
  std::string forward_kernel, backward_kernel;
};

// Every dtype is held to float32 arithmetic, plus one rounding of the result.
void expect_right(const char* name, const HostTensor& actual, const std::vector<double>& expected,
                  const std::vector<double>& slack = {}) {
  double largest = 1;
  for (const double value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  EXPECT_TRUE(is_close(actual, expected, 1e-5 * largest, slack)) << name;
}

void check(Call& call) {
  const AttentionShape& s = call.shape;
  SCOPED_TRACE(concat(call.q.dtype(), " batch ", s.batch, " queries ", s.queries, " keys ", s.keys, " heads ", s.heads,
                      "/", s.kv_heads, " size ", s.head_size, s.causal ? " causal" : ""));
  AttentionReference expected{s, call.scale, call.q.values(), call.k.values(), call.v.values(), call.dout.values()};
  for_each_isa([&] {
    call.run_both();
    EXPECT_THAT(call.forward_kernel, HasSubstr(cpu::isa_name(cpu::active_isa())));
    if (expected.lse.empty() || call.q.dtype() != DType::kFloat32) expected.compute(call.out.values());
    expect_right("out", call.out, expected.out);
    expect_right("lse", call.lse, expected.lse);
    if (call.q.dtype() == DType::kFloat32) expected.dq_slack = expected.dk_slack = {};
    expect_right("dq", call.dq, expected.dq, expected.dq_slack);
    expect_right("dk", call.dk, expected.dk, expected.dk_slack);
    expect_right("dv", call.dv, expected.dv);
  });
}

void check_both_masks(AttentionShape shape, DType dtype = DType::kFloat32, const StridesOf& strides = row_major) {
  for (const bool causal : {false, true}) {
    shape.causal = causal;
    Call call(shape, dtype, strides);
    check(call);
  }
}

Sizes around(std::initializer_list<int64_t> sizes) {
  Sizes result;
  for (const int64_t size : sizes) result.insert(result.end(), {size - 1, size, size + 1});
  return result;
}

TEST(Attention, TakesEmptyAndTinyLengths) {
  for (const DType dtype : kFloatDTypes) {
    for (const int64_t batch : {0, 2}) {
      for (const int64_t queries : {0, 1, 2}) {
        for (const int64_t keys : {0, 1, 2}) check_both_masks({batch, queries, keys, 4, 2, 16}, dtype);
      }
    }
  }
}

TEST(Attention, TakesQueriesAroundEveryTileSize) {
  for (const int64_t queries : around({4, 6, 12, 24, 48, 96, 192, 384, 528})) {
    check_both_masks({.queries = queries, .keys = 70, .heads = 3, .kv_heads = 3});
  }
}

TEST(Attention, TakesKeysAroundEveryTileSize) {
  for (const int64_t keys : around({4, 6, 8, 16, 32, 64, 128, 192, 256, 512, 1024})) {
    for (const int64_t queries : {1, 50}) check_both_masks({.queries = queries, .keys = keys});
  }
}

TEST(Attention, TakesEqualLengthsAroundTheKeyBlocksOfEveryHeadSize) {
  for (const auto& [head_size, block] : {std::pair{64, 192}, {128, 256}, {256, 96}, {256, 128}}) {
    for (const int64_t length : around({block})) {
      check_both_masks({.queries = length, .keys = length, .head_size = head_size});
    }
  }
}

TEST(Attention, TakesEveryHeadSize) {
  for (int64_t size = 1; size <= 256; ++size) {
    Call call({.queries = 7, .keys = 9, .head_size = size, .causal = true}, kFloatDTypes[size % 3]);
    check(call);
  }
}

TEST(Attention, TakesRandomShapes) {
  std::mt19937 engine(7);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(engine() % most); };
  for (int i = 0; i < 24; ++i) {
    const int64_t kv_heads = up_to(3);
    check_both_masks({up_to(3), up_to(70), up_to(300), kv_heads * up_to(5), kv_heads, up_to(20)}, kFloatDTypes[i % 3]);
  }
}

TEST(Attention, TakesGroupsLargerThanARowBlock) { check_both_masks({.queries = 3, .keys = 20, .heads = 600}); }

TEST(Attention, TakesMoreThan65535ItemsOrHeads) {
  for (const AttentionShape& shape : {AttentionShape{65537, 1, 2, 1, 1, 1}, AttentionShape{1, 1, 2, 65537, 65537, 1}}) {
    Call call(shape);
    check(call);
  }
}

TEST(Attention, SplitsTheLongSideOfALoneHead) {
  for (const DType dtype : kFloatDTypes) {
    for (const bool causal : {false, true}) {
      Call decode({.queries = 2, .keys = 2100, .heads = 2, .head_size = 15, .causal = causal}, dtype);
      check(decode);
      EXPECT_THAT(decode.forward_kernel, EndsWith("_split"));
      Call cross({.queries = 700, .keys = 300, .head_size = 5, .causal = causal}, dtype);
      check(cross);
      EXPECT_THAT(cross.backward_kernel, EndsWith("_split"));
    }
  }
}

TEST(Attention, MergesSplitsThatARowDoesNotSee) {
  Call call({.queries = 1100, .keys = 1030, .head_size = 3, .causal = true});
  check(call);
  EXPECT_THAT(call.forward_kernel, EndsWith("_split"));
}

TEST(Attention, FollowsAnyStrides) {
  const StridesOf layouts[] = {
      [](const Sizes& n) { return Sizes{n[1] * n[2] * n[3], n[3], n[1] * n[3], 1}; },      // heads first
      [](const Sizes& n) { return Sizes{n[1] * n[2] * n[3], 1, n[1] * n[3], n[1]}; },      // length last
      [](const Sizes& n) { return Sizes{n[1] * n[2] * n[3], n[2] * n[3], 1, n[2]}; },      // heads last
      [](const Sizes& n) { return Sizes{n[1] * n[2] * 64, n[2] * 64, 63, 3}; },            // with gaps
      [](const Sizes& n) { return Sizes{-n[1] * n[2] * n[3], -n[2] * n[3], -n[3], -1}; },  // reversed
  };
  for (const DType dtype : kFloatDTypes) {
    for (const StridesOf& strides : layouts) {
      for (const int64_t heads : {2, 6}) check_both_masks({2, 19, 35, heads, 2, 20}, dtype, strides);
    }
  }
}

TEST(Attention, ReadsBroadcastInputs) {
  for (size_t axis = 0; axis < 4; ++axis) {
    const auto broadcast = [&](const Sizes& n) {
      Sizes strides = {n[1] * n[2] * n[3], n[2] * n[3], n[3], 1};
      strides[axis] = 0;
      return strides;
    };
    Call call({2, 9, 33, 4, 2, 16}, DType::kBFloat16);
    Call donor(call.shape, DType::kBFloat16, broadcast);
    call.k = std::move(donor.k);
    call.dout = std::move(donor.dout);
    check(call);
  }
}

TEST(Attention, FollowsStridesPast32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 32) + 16;
  constexpr size_t kBytes = (kStride + 4096) * sizeof(uint16_t);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  Call call({2, 2, 2, 2, 2, 8}, DType::kBFloat16);
  for (size_t axis = 0; axis < 3; ++axis) {
    Sizes strides = {32, 16, 8, 1};
    strides[axis] = kStride;
    const seqfuse::TensorView far(memory, seqfuse::kBFloat16, {2, 2, 2, 8}, strides);
    // One call writes its output both ways, and the next reads each as all of its inputs.
    run(seqfuse::attention_forward, {.q = call.q, .k = call.k, .v = call.v, .out = far});
    run(seqfuse::attention_forward, {.q = call.q, .k = call.k, .v = call.v, .out = call.out});
    run(seqfuse::attention_forward, {.q = far, .k = far, .v = far, .out = call.dq});
    run(seqfuse::attention_forward, {.q = call.out, .k = call.out, .v = call.out, .out = call.dk});
    EXPECT_EQ(call.dq.values(), call.dk.values());
  }
  munmap(memory, kBytes);
}

TEST(Attention, GivesTheSameBitsOnAnyNumberOfThreads) {
  const AttentionShape shapes[] = {{1, 400, 530, 1, 1, 8, true}, {7, 30, 300, 6, 3, 8, true}, {1, 1, 3000, 4, 1, 24}};
  for (const AttentionShape& shape : shapes) {
    Call call(shape);
    for_each_isa([&] {
      call.run_both(1);
      const auto alone = call.results();
      for (const int64_t threads : {2, 2, 5, 16}) {
        call.run_both(threads);
        EXPECT_TRUE(call.results() == alone) << threads << " threads";
      }
    });
  }
}

TEST(Attention, GivesALoneKeyAllTheWeight) {
  Call call({.queries = 1, .keys = 1, .head_size = 16}, DType::kFloat16);
  call.q.fill(3);
  call.k.fill(-3);
  call.dout.fill(1);
  check(call);
  EXPECT_EQ(call.out.values(), call.v.values());
  EXPECT_EQ(call.dv.values(), call.dout.values());
}

TEST(Attention, PicksOneKeyExactlyWhenScoresAreHuge) {
  for (const double scale : {1e9, 1e30}) {
    Call call({.queries = 20, .keys = 300, .causal = true});
    call.scale = scale;
    AttentionReference expected{call.shape,      scale,           call.q.values(),
                                call.k.values(), call.v.values(), call.dout.values()};
    for_each_isa([&] {
      call.run_both();
      expected.compute(call.out.values());
      EXPECT_EQ(call.out.values(), expected.out);
      expect_right("dv", call.dv, expected.dv);
      EXPECT_THAT(call.dq.values(), Each(testing::Truly([](double x) { return std::isfinite(x); })));
    });
  }
}

TEST(Attention, AveragesValuesAtScaleZero) {
  Call call({.queries = 40, .keys = 30, .causal = true});
  call.scale = 0;
  check(call);
}

TEST(Attention, SpreadsANanKeyToJustTheRowsThatSeeIt) {
  Call call({.queries = 20, .keys = 20, .head_size = 1, .causal = true});
  std::vector<double> keys = call.k.values();
  keys[13] = std::nan("");
  call.k.assign(keys);
  for_each_isa([&] {
    call.run_both();
    const std::vector<double> out = call.out.values();
    for (size_t query = 0; query < out.size(); ++query) EXPECT_EQ(std::isnan(out[query]), query >= 13) << query;
  });
}

TEST(Attention, NeedsWorkspaceLinearInLength) {
  const auto workspaces = [](int64_t length) {
    const float nowhere = 0;
    const seqfuse::TensorView x(&nowhere, seqfuse::kFloat32, {1, length, 1, 64});
    const seqfuse::TensorView lse(&nowhere, seqfuse::kFloat32, {1, 1, length});
    const sf_context context{.threads = 4};
    return std::pair(seqfuse::attention_forward.plan({0, x, x, x, x, lse}, context).workspace_bytes,
                     seqfuse::attention_backward.plan({0, x, x, x, x, lse, x, x, x, x}, context).workspace_bytes);
  };
  constexpr size_t kLength = size_t{1} << 27;
  const auto [forward, backward] = workspaces(kLength);
  EXPECT_LT(forward, 4 << 20);
  EXPECT_GT(backward, kLength * 64 * sizeof(float));
  EXPECT_LT(backward, kLength * 68 * sizeof(float));
}

}  // namespace
}  // namespace sf::test
