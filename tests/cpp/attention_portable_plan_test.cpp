// What the portable attention kernels are told to do, checked without a GPU.
#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "core/error.hpp"
#include "cuda/attention/portable/plan.hpp"
#include "cuda/attention/portable/variants.hpp"

namespace sf::cuda::attention::portable {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Way = BiasGradientPlan::Way;
using Shape = std::array<int64_t, 4>;

constexpr Device kRtx4090{.arch = 89, .multiprocessors = 128, .shared_bytes = kSharedBudget, .l2_bytes = 72 << 20};

// Row-major, and broadcast along an axis of size 1.
Tensor tensor(const char* name, const Shape& shape, DType dtype = DType::kBFloat16) {
  Tensor result{.name = name, .dtype = dtype, .rank = 4};
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; stride *= shape[axis--]) {
    result.shape[axis] = shape[axis];
    result.strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
  return result;
}

// `q` is (batch, queries, heads, head_size).
template <class Problem>
Problem make(const Shape& q, int64_t keys, int64_t kv_heads, int64_t value_size = 0) {
  Problem p;
  std::tie(p.batch, p.queries, p.heads, p.head_size) = std::tuple(q[0], q[1], q[2], q[3]);
  p.sequences = p.batch;
  p.keys = keys;
  p.kv_heads = kv_heads;
  p.value_size = value_size > 0 ? value_size : p.head_size;
  p.q = tensor("q", q);
  p.k = tensor("k", {p.batch, keys, kv_heads, p.head_size});
  p.v = tensor("v", {p.batch, keys, kv_heads, p.value_size});
  p.out = tensor("out", {p.batch, p.queries, p.heads, p.value_size});
  if constexpr (std::is_same_v<Problem, AttentionBackward>) {
    std::tie(p.dq, p.dk, p.dv, p.dout) = std::tie(p.q, p.k, p.v, p.out);
  }
  return p;
}

AttentionBackward with_bias(const Shape& bias, DType dtype = DType::kBFloat16) {
  auto p = make<AttentionBackward>({4, 2048, 16, 128}, 2048, 16);
  p.bias = p.dbias = tensor("bias", bias, dtype);
  return p;
}

template <class Problem>
void expect_every_size_to_fit() {
  for (int64_t head = 8; head <= 256; head += 8) {
    for (int64_t value = 8; value <= 256; value += 8) {
      auto p = make<Problem>({2, 300, 4, head}, 400, 2, value);
      EXPECT_LE(plan(p, kRtx4090).shape.shared_bytes, kSharedBudget);
      p.bias = tensor("bias", {2, 4, 300, 400});
      const auto with_options = plan(p, kRtx4090);
      EXPECT_TRUE(with_options.stages_bias);
      EXPECT_THAT(with_options.kernel, EndsWith("_options"));
      EXPECT_LE(with_options.shape.shared_bytes, kSharedBudget);
    }
  }
}

TEST(PortableAttentionPlan, FitsAConsumerCardAtEverySize) {
  expect_every_size_to_fit<AttentionForward>();
  expect_every_size_to_fit<AttentionBackward>();
}

TEST(PortableAttentionPlan, TakesAKernelThatMultipliesNoPadding) {
  const std::tuple<int, int, const char*> cases[] = {
      {32, 64, "d64_options"},    {40, 64, "d64"},    {80, 80, "d96"},
      {128, 64, "d128_options"},  {104, 128, "d128"}, {256, 256, "d256"},
      {192, 128, "d256_options"},
  };
  for (const auto& [head, value, variant] : cases) {
    EXPECT_THAT(plan(make<AttentionForward>({1, 200, 2, head}, 200, 2, value), kRtx4090).kernel, EndsWith(variant));
    EXPECT_THAT(plan(make<AttentionBackward>({1, 200, 2, head}, 200, 2, value), kRtx4090).kernel, EndsWith(variant));
  }
}

TEST(PortableAttentionPlan, LeavesRoomForTwoForwardBlocksOnAConsumerCard) {
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  for (const int64_t head : {32, 64, 96, 128}) {
    auto p = make<AttentionForward>({1, 200, 2, head}, 200, 2);
    for (const float softcap : {0.0F, 30.0F}) {
      p.softcap = softcap;
      EXPECT_LE(2 * (plan(p, kRtx4090).shape.shared_bytes + kReservedBytes), kSharedBudget + kReservedBytes);
    }
  }
}

TEST(PortableAttentionPlan, AsksForACopyOfRowsThatAreNotAligned) {
  auto p = make<AttentionForward>({1, 200, 2, 64}, 200, 2);
  p.v.strides[1] += 4;
  EXPECT_THAT([&] { plan(p, kRtx4090); }, ThrowsMessage<Error>(HasSubstr("v: got strides")));
}

TEST(PortableAttentionPlan, SharesTilesOfKeysOnlyWhenThereAreFew) {
  EXPECT_EQ(plan(make<AttentionBackward>({4, 4096, 32, 128}, 4096, 8), kRtx4090).parts(), 1);
  EXPECT_EQ(plan(make<AttentionBackward>({1, 64, 2, 64}, 64, 2), kRtx4090).parts(), 1);

  auto few_heads = make<AttentionBackward>({1, 2048, 28, 128}, 2048, 4);
  few_heads.window_right = 0;
  EXPECT_EQ(plan(few_heads, kRtx4090).head_parts, 7);

  const auto few_keys = plan(make<AttentionBackward>({2, 4096, 8, 64}, 77, 8), kRtx4090);
  EXPECT_EQ(few_keys.query_parts, 8);
  EXPECT_EQ(few_keys.shape.blocks, kRtx4090.multiprocessors);
}

TEST(PortableAttentionPlan, StartsAllLongTilesFirstWhenThereAreFew) {
  auto few = make<AttentionBackward>({1, 4096, 32, 128}, 4096, 8);
  auto many = make<AttentionBackward>({16, 4096, 32, 128}, 4096, 8);
  few.window_right = many.window_right = 0;
  EXPECT_EQ(plan(few, kRtx4090).tiling.section, plan(few, kRtx4090).tiling.lines);
  EXPECT_EQ(plan(many, kRtx4090).tiling.section, 1);  // q, dout and the sum of dq are 16 MB a key head
}

TEST(PortableAttentionPlan, WritesTheGradientOfABiasInTheCheapestWay) {
  auto full = with_bias({4, 16, 2048, 2048});
  EXPECT_EQ(plan(full, kRtx4090).dbias.way, Way::kFused);
  EXPECT_EQ(plan(full, kRtx4090).summary.cells.count(), 0);  // a skipped tile would not be written
  full.window_right = 0;
  EXPECT_EQ(plan(full, kRtx4090).dbias.way, Way::kCleared);
  full.softcap = 30;
  EXPECT_EQ(plan(full, kRtx4090).dbias.way, Way::kDirect);
  EXPECT_EQ(plan(with_bias({4, 16, 2048, 2048}, DType::kFloat32), kRtx4090).dbias.way, Way::kDirect);

  const auto shared = plan(with_bias({1, 16, 2048, 2048}), kRtx4090).dbias;
  EXPECT_EQ(shared.way, Way::kDirect);
  EXPECT_EQ(shared.terms.count(), 4);

  const auto of_keys = plan(with_bias({1, 1, 1, 2048}), kRtx4090).dbias;
  EXPECT_EQ(of_keys.way, Way::kSummed);
  EXPECT_GE(of_keys.shares * of_keys.tiles.count(), kRtx4090.multiprocessors);
  EXPECT_EQ(of_keys.partial_sizes.count(), kBiasTile * 2048);
}

TEST(PortableAttentionPlan, CountsAWorkspaceOfOver2To32Floats) {
  const auto result = plan(make<AttentionBackward>({72000, 15, 16, 128}, 15, 16), kRtx4090);
  const int64_t floats = int64_t{72000} * 16 * 32 * 128;
  EXPECT_EQ(result.zero_bytes, 4 * floats);
  EXPECT_GT(result.workspace_bytes, 4 * floats);
}

Side<int> packed_side(const std::vector<int32_t>& bounds, int rows) {
  return {.bounds = {.data = bounds.data(), .strides = {1, 0}, .is_int64 = 0}, .batch = 1, .rows = rows};
}

TEST(PortableAttentionTiling, GivesEachTileOfPackedSequencesOneBlockAndOneNumber) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const int sequences = trial % 7;
    std::vector<int32_t> bounds{static_cast<int32_t>(random() % 2 * 40)};
    std::set<std::tuple<int, int, int>> wanted;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const auto length = static_cast<int>(random() % 3 == 0 ? random() % 3 * 32 : random() % 100);
      bounds.push_back(bounds.back() + length);
      for (int index = 0; index < 3 * ceil_div(length, 32); ++index)
        wanted.emplace(sequence, index % 3, index / 3 * 32);
    }
    const Side<int> side = packed_side(bounds, bounds.back() + trial % 50);
    const Tiling tiling{.rows = 32,
                        .tiles = ceil_div(side.rows, 32) + sequences,
                        .heads = 3,
                        .lines = 3,
                        .section = 1 + trial % 3,
                        .reversed = trial % 2};

    std::set<int> numbers;
    for (uint32_t block = 0; block < tiling.count(); ++block) {
      const Work work = tiling.locate(side, sequences, block);
      if (work.first < 0) continue;
      ASSERT_EQ(wanted.erase({work.sequence, work.head, work.first}), 1);
      const int number = tiling.number(side, work.sequence, work.head) + work.first / 32;
      ASSERT_LT(number, tiling.count());
      ASSERT_TRUE(numbers.insert(number).second);
    }
    ASSERT_TRUE(wanted.empty());
  }
}

TEST(PortableAttentionTiling, StaysInsideTheTensorWhateverTheBoundariesHold) {
  const std::vector<int32_t> bounds{90, -5, 1 << 30, 7, 60};
  const Side<int> side = packed_side(bounds, 100);
  const Tiling tiling{.rows = 32, .tiles = 8, .heads = 1, .lines = 1, .section = 1, .reversed = 0};
  int tiles = 0;
  for (uint32_t block = 0; block < tiling.count(); ++block) {
    const Work work = tiling.locate(side, 4, block);
    if (work.first < 0) continue;
    EXPECT_LT(side.slot(work.sequence).first + work.first, side.rows);
    ++tiles;
  }
  EXPECT_GT(tiles, 0);
}

// A block that sums dq in a fixed order waits for the tile before its own, which must have started.
TEST(PortableAttentionTiling, StartsTheTilesOfALineInOrder) {
  const Side<int> side{.batch = 5, .rows = 300};
  const Tiling tiling{.rows = 128, .tiles = 3, .heads = 2, .lines = 10, .section = 4, .reversed = 0};
  std::map<std::pair<int, int>, int> started;
  for (uint32_t block = 0; block < tiling.count(); ++block) {
    const Work work = tiling.locate(side, 5, block);
    EXPECT_EQ(work.first, (128 * started[{work.sequence, work.head}]++));
  }
  EXPECT_EQ(started.size(), 10);
}

TEST(PortableAttentionSummary, JoinsTheCellsThatATileOverlaps) {
  uint8_t cells[] = {0, 0, 0, 0, Summary::kSomeMasked, Summary::kSomeSeen};
  const Summary summary{.cells = cells, .strides = {0, 0, 3, 1}};
  const auto over = [&](Range queries, Range keys) { return summary.over<16, 8>(3, 4, queries, keys); };
  EXPECT_EQ(over({0, 16}, {8, 16}), 0);
  EXPECT_EQ(over({1, 17}, {8, 16}), Summary::kSomeMasked);
  EXPECT_EQ(over({1, 17}, {9, 17}), Summary::kSomeMasked | Summary::kSomeSeen);
}

}  // namespace
}  // namespace sf::cuda::attention::portable
