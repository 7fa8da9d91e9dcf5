#include <gmock/gmock.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

#include <cmath>
#include <random>
#include <seqfuse/seqfuse.hpp>

#include "attention_call.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

using testing::Each;
using testing::EndsWith;

void check_both_masks(AttentionShape shape, DType dtype = DType::kFloat32, const StridesOf& strides = row_major) {
  for (const bool causal : {false, true}) {
    shape.causal = causal;
    AttentionTensors call(shape, dtype, strides);
    call.check();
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
  for (const int64_t queries : around({4, 6, 12, 16, 24, 48, 96, 192, 384, 528})) {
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
    AttentionTensors call({.queries = size % 5 < 3 ? 3 : 17, .keys = 9, .head_size = size, .causal = true},
                          kFloatDTypes[size % 3]);
    call.check();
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
    AttentionTensors call(shape);
    call.check();
  }
}

TEST(Attention, SplitsTheLongSideOfALoneHead) {
  for (const DType dtype : kFloatDTypes) {
    for (const bool causal : {false, true}) {
      AttentionTensors decode({.queries = 2, .keys = 2100, .heads = 2, .head_size = 15, .causal = causal}, dtype);
      decode.check();
      EXPECT_THAT(decode.forward_kernel, EndsWith("_split"));
      AttentionTensors cross({.queries = 700, .keys = 300, .head_size = 5, .causal = causal}, dtype);
      cross.check();
      EXPECT_THAT(cross.backward_kernel, EndsWith("_split"));
    }
  }
}

TEST(Attention, MergesSplitsThatARowDoesNotSee) {
  AttentionTensors call({.queries = 1100, .keys = 1030, .head_size = 3, .causal = true});
  call.check();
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
    AttentionTensors call({2, 9, 33, 4, 2, 16}, DType::kBFloat16);
    AttentionTensors donor(call.shape, DType::kBFloat16, broadcast);
    call.k = std::move(donor.k);
    call.dout = std::move(donor.dout);
    call.check();
  }
}

#ifndef _WIN32  // which would commit all 8 GB
TEST(Attention, FollowsStridesPast32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 32) + 16;
  constexpr size_t kBytes = (kStride + 4096) * sizeof(uint16_t);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  AttentionTensors call({2, 2, 2, 2, 2, 8}, DType::kBFloat16);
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
#endif

TEST(Attention, GivesTheSameBitsOnAnyNumberOfThreads) {
  const AttentionShape shapes[] = {{1, 400, 530, 1, 1, 8, true}, {7, 30, 300, 6, 3, 8, true}, {1, 1, 3000, 4, 1, 24}};
  for (const AttentionShape& shape : shapes) {
    AttentionTensors call(shape);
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
  AttentionTensors call({.queries = 1, .keys = 1, .head_size = 16}, DType::kFloat16);
  call.q.fill(3);
  call.k.fill(-3);
  call.dout.fill(1);
  call.check();
  EXPECT_EQ(call.out.values(), call.v.values());
  EXPECT_EQ(call.dv.values(), call.dout.values());
}

TEST(Attention, PicksOneKeyExactlyWhenScoresAreHuge) {
  for (const auto& [scale, queries] : {std::pair{1e9, 20}, {1e30, 20}, {1e9, 3}}) {
    AttentionTensors call({.queries = queries, .keys = 300, .causal = true});
    call.scale = scale;
    AttentionReference expected = call.reference();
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
  AttentionTensors call({.queries = 40, .keys = 30, .causal = true});
  call.scale = 0;
  call.check();
}

TEST(Attention, SpreadsANanKeyToJustTheRowsThatSeeIt) {
  AttentionTensors call({.queries = 20, .keys = 20, .head_size = 1, .causal = true});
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
