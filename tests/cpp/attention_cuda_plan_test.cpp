// What the Hopper attention kernels are told to do, checked without a GPU.
#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>
#include <tuple>

#include "core/error.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/tile/layout.hpp"

namespace sf::cuda::attention::hopper {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kH100{.arch = 90, .multiprocessors = 132, .shared_bytes = kSharedBytes, .l2_bytes = 50 << 20};

struct Sizes {
  int64_t batch = 1;
  int64_t queries = 1;
  int64_t keys = queries;
  int64_t heads = 1;
  int64_t kv_heads = heads;
  int64_t head_size = 64;
  bool causal = false;
};

Tensor dense(const char* name, int64_t batch, int64_t length, int64_t heads, int64_t head_size) {
  return {.name = name,
          .dtype = DType::kBFloat16,
          .rank = 4,
          .shape = {batch, length, heads, head_size},
          .strides = {length * heads * head_size, heads * head_size, head_size, 1}};
}

template <class Problem>
Problem make(const Sizes& s) {
  Problem p;
  p.q = p.out = dense("q", s.batch, s.queries, s.heads, s.head_size);
  p.k = p.v = dense("k", s.batch, s.keys, s.kv_heads, s.head_size);
  std::tie(p.batch, p.queries, p.keys, p.heads, p.kv_heads, p.head_size, p.causal) =
      std::tie(s.batch, s.queries, s.keys, s.heads, s.kv_heads, s.head_size, s.causal);
  p.sequences = s.batch;
  p.value_size = s.head_size;
  p.window_right = s.causal ? 0 : -1;
  return p;
}

ForwardPlan forward(const Sizes& sizes) { return hopper::plan(make<AttentionForward>(sizes), kH100); }

BackwardPlan backward(const Sizes& sizes, bool deterministic = false) {
  auto problem = make<AttentionBackward>(sizes);
  problem.deterministic = deterministic;
  return hopper::plan(problem, kH100);
}

// Seeded, with an L2 small enough to make several sections.
template <class Visit>
void for_random_problems(const Visit& visit) {
  std::mt19937 random(7);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int round = 0; round < 200; ++round) {
    const int64_t kv_heads = up_to(5);
    const Sizes sizes{.batch = up_to(6),
                      .queries = up_to(700),
                      .keys = up_to(700),
                      .heads = kv_heads * up_to(3),
                      .kv_heads = kv_heads,
                      .head_size = 128,
                      .causal = round % 3 != 0};
    visit(sizes, Device{.arch = 90, .multiprocessors = static_cast<int>(up_to(8)), .l2_bytes = up_to(8 << 20)});
  }
}

bool sees(const Sizes& s, int64_t query, int64_t key) {
  return query >= 0 && query < s.queries && key < s.keys && (!s.causal || key <= query + s.keys - s.queries);
}

TEST(AttentionCudaPlan, QueryTilesCoverEachRowOnceAndMeetJustTheKeysItSees) {
  for_random_problems([](const Sizes& sizes, const Device& device) {
    const auto problem = make<AttentionForward>(sizes);
    const Schedule schedule = hopper::plan(problem, device).pass.schedule;
    std::set<std::tuple<int, int, int>> seen;
    for (int index = 0; index < schedule.tiles; ++index) {
      const Work work = query_tile<128, 128>(shape_of(problem), schedule, index);
      const int last = work.first + 127;
      ASSERT_TRUE(work.batch < sizes.batch && work.head < sizes.heads && last >= 0 && last < sizes.queries);
      ASSERT_EQ((sizes.queries - work.first) % 128, 0);
      seen.emplace(work.batch, work.head, work.first);
      ASSERT_FALSE(sees(sizes, last, int64_t{128} * work.blocks));
      ASSERT_TRUE(work.blocks == 1 || sees(sizes, last, int64_t{128} * (work.blocks - 1)));
    }
    ASSERT_EQ(std::ssize(seen), sizes.batch * sizes.heads * ceil_div(sizes.queries, 128));
  });
}

TEST(AttentionCudaPlan, KeyTilesCoverEachKeyOnceAndMeetJustTheQueriesThatSeeIt) {
  for_random_problems([](const Sizes& sizes, const Device& device) {
    const auto problem = make<AttentionBackward>(sizes);
    const BackwardPlan chosen = hopper::plan(problem, device);
    ASSERT_THAT(chosen.kernel, EndsWith("64x128"));
    std::set<std::tuple<int, int, int>> seen;
    for (int index = 0; index < chosen.keys.schedule.tiles; ++index) {
      const Work work = key_tile<64, 128>(shape_of(problem), chosen.keys.schedule, index);
      ASSERT_TRUE(work.batch < sizes.batch && work.head < sizes.kv_heads && work.first < sizes.keys);
      seen.emplace(work.batch, work.head, work.first);
      const int64_t first_query = chosen.padded_queries - 64 * work.blocks;
      ASSERT_FALSE(sees(sizes, first_query - 1, work.first));
      ASSERT_TRUE(sees(sizes, std::min(first_query + 63, sizes.queries - 1), work.first));
    }
    ASSERT_EQ(std::ssize(seen), sizes.batch * sizes.kv_heads * ceil_div(sizes.keys, 128));
  });
}

TEST(AttentionCudaPlan, CausalTilesEndTogether) {
  for (const int64_t length : {1024, 3000, 4096, 16384}) {
    const auto problem = make<AttentionForward>(
        {.batch = 16384 / length, .queries = length, .heads = 16, .head_size = 128, .causal = true});
    const Pass pass = hopper::plan(problem, kH100).pass;
    ASSERT_TRUE(pass.claims);
    std::vector<int> busy(pass.shape.blocks);
    for (int index = 0; index < pass.schedule.tiles; ++index) {
      *std::ranges::min_element(busy) += query_tile<128, 128>(shape_of(problem), pass.schedule, index).blocks;
    }
    EXPECT_LE(std::ranges::max(busy), std::ranges::min(busy) * 1.03) << length;
  }
}

TEST(AttentionCudaPlan, TallTilesAreForProblemsThatFillThem) {
  EXPECT_THAT(forward({.batch = 4, .queries = 4096, .heads = 32}).kernel, EndsWith("bf16_d64_192x128"));
  EXPECT_THAT(forward({.batch = 64, .queries = 256, .heads = 32}).kernel, EndsWith("d64_128x128"));
  EXPECT_THAT(forward({.queries = 2048, .heads = 8}).kernel, EndsWith("d64_128x128"));
  EXPECT_THAT(forward({.head_size = 72}).kernel, EndsWith("d128_128x128"));
  EXPECT_THAT(forward({.head_size = 136}).kernel, EndsWith("d256_128x64"));
}

TEST(AttentionCudaPlan, DeterministicBackwardHasNoAtomicSum) {
  for (const int64_t head_size : {64, 128}) {
    const Sizes sizes{.queries = 4096, .head_size = head_size};
    EXPECT_THAT(backward(sizes).kernel, EndsWith("_dq"));
    EXPECT_FALSE(backward(sizes).queries);
    EXPECT_THAT(backward(sizes, true).kernel, EndsWith("x128"));
    EXPECT_TRUE(backward(sizes, true).queries);
  }
}

TEST(AttentionCudaPlan, WorkspacePasses32Bits) {
  const size_t rows = size_t{1024} * 16 * 4096;
  EXPECT_GE(backward({.batch = 1024, .queries = 4096, .heads = 16}).workspace_bytes, rows * 66 * sizeof(float));
}

TEST(AttentionCudaPlan, RefusesWhatItHasNoKernelFor) {
  const auto too_long = [] { cuda::plan(make<AttentionForward>({.keys = kMaxLength}), kH100); };
  EXPECT_THAT(too_long, ThrowsMessage<Error>(HasSubstr("k: got length 536870912")));
}

TEST(TileLayout, SwizzleIsOneToOneAndFreeOfBankConflicts) {
  using Layout = TileLayout<80, 128>;
  std::set<uint32_t> offsets;
  std::map<std::pair<int, int>, std::set<uint32_t>> banks_of_matrix;
  for (int row = 0; row < 80; ++row) {
    for (int column = 0; column < 128; ++column) {
      offsets.insert(Layout::offset(row, column));
      banks_of_matrix[{row / 8, column / 8}].insert(Layout::offset(row, column) / 4 % 32);
    }
  }
  EXPECT_EQ(offsets.size(), 80U * 128);
  EXPECT_EQ(*offsets.rbegin(), Layout::kBytes - 2U);
  for (const auto& [matrix, banks] : banks_of_matrix) EXPECT_EQ(banks.size(), 32U);
  EXPECT_EQ(Layout::offset(9, 72), 80U * 128 + 9 * 128);
}

}  // namespace
}  // namespace sf::cuda::attention::hopper
