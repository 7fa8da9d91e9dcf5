// What the Hopper attention kernels are told to do, checked without a GPU.
#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "core/error.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/attention/rows.hpp"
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
  int64_t left = -1;
  bool top_left = false;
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
  p.window_left = s.left;
  p.window_right = s.causal ? 0 : -1;
  p.top_left = s.top_left;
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
  for (int round = 0; round < 60; ++round) {
    const int64_t kv_heads = up_to(5);
    const Sizes sizes{.batch = up_to(6),
                      .queries = up_to(700),
                      .keys = up_to(700),
                      .heads = kv_heads * up_to(3),
                      .kv_heads = kv_heads,
                      .head_size = 128,
                      .causal = round % 3 != 0,
                      .left = round % 2 == 0 ? up_to(300) - 1 : -1,
                      .top_left = round % 5 == 0};
    visit(sizes, Device{.arch = 90, .multiprocessors = static_cast<int>(up_to(8)), .l2_bytes = up_to(8 << 20)});
  }
}

bool sees(const Sizes& s, int64_t query, int64_t key) {
  const int64_t position = s.top_left ? query : query + s.keys - s.queries;
  return (!s.causal || key <= position) && (s.left < 0 || key >= position - s.left);
}

template <class Describe>
std::vector<Work> all_work(const Shape& shape, const Schedule& schedule, const Describe& describe) {
  std::vector<Work> works;
  Tile tile{};
  for (uint32_t index = 0; locate(shape, schedule, index, tile); ++index) describe(shape, tile, works.emplace_back());
  return works;
}

// Over the first head's tiles, a score counts exactly once if it is seen. Each tile has its own place in every head.
void expect_coverage(const Sizes& sizes, const std::vector<Work>& works, bool of_keys, int block) {
  const auto queries = static_cast<int>(sizes.queries);
  const auto keys = static_cast<int>(sizes.keys);
  std::set<std::tuple<int, int, int>> places;
  std::vector<int> counts(static_cast<size_t>(queries) * keys);
  for (const Work& work : works) {
    ASSERT_TRUE(work.keys.batch < sizes.batch && work.head < (of_keys ? sizes.kv_heads : sizes.heads));
    places.emplace(work.keys.batch, work.head, of_keys ? work.keys.row : work.queries.row);
    if (work.keys.batch > 0 || work.head > 0) continue;
    int last_seen = 0;
    for (int r = std::max(-work.queries.row, 0); r < (of_keys ? block * work.blocks : 128); ++r) {
      const int query = work.queries.tensor_row() + r;
      const int end = std::min(of_keys ? 128 : block * work.blocks, work.key_end(r));
      for (int c = std::max(r + work.low, 0); c < end && query < queries; ++c) {
        ++counts[query * keys + work.keys.tensor_row() + c];
        last_seen = std::max(last_seen, of_keys ? r : c);
      }
    }
    ASSERT_LE(work.blocks, last_seen / block + 1);
  }
  ASSERT_EQ(places.size(), works.size());
  ASSERT_EQ(std::ssize(works),
            sizes.batch * (of_keys ? sizes.kv_heads * ceil_div(keys, 128) : sizes.heads * ceil_div(queries, 128)));
  for (int index = 0; index < std::ssize(counts); ++index) {
    ASSERT_TRUE(counts[index] == (sees(sizes, index / keys, index % keys) ? 1 : 0)) << index;
  }
}

TEST(AttentionCudaPlan, QueryTilesMeetJustTheKeysThatTheySee) {
  for_random_problems([](const Sizes& sizes, const Device& device) {
    const auto problem = make<AttentionForward>(sizes);
    const Schedule schedule = hopper::plan(problem, device).pass.schedule;
    expect_coverage(sizes, all_work(shape_of(problem), schedule, describe_query_tile<128, 128>), false, 128);
  });
}

TEST(AttentionCudaPlan, KeyTilesMeetJustTheQueriesThatSeeThem) {
  for_random_problems([](const Sizes& sizes, const Device& device) {
    const auto problem = make<AttentionBackward>(sizes);
    const BackwardPlan chosen = hopper::plan(problem, device);
    ASSERT_THAT(chosen.kernel, EndsWith("64x128"));
    Sizes in_parts = sizes;
    in_parts.kv_heads *= chosen.parts;
    expect_coverage(in_parts, all_work(shape_of(problem), chosen.keys.schedule, describe_key_tile<64, 128>), true, 64);
  });
}

TEST(AttentionCudaPlan, FramesEndWhereAPackedSequenceDoes) {
  const Shape shape = shape_of(make<AttentionForward>({.queries = 1000, .keys = 2000}), 1200);
  const Tile tile{.sequence = {.queries = {0, 300, 100}, .keys = {0, 500, 70}, .first_sum_row = 384}};
  Work work{};
  describe_query_tile<128, 128>(shape, tile, work);
  EXPECT_EQ(work.queries.row, -28);
  EXPECT_EQ(work.queries.tensor_row(), 272);
  EXPECT_EQ(work.keys.row, 2000 - 70);
  EXPECT_EQ(work.keys.tensor_row(), 500);
  describe_key_tile<64, 128>(shape, tile, work);
  EXPECT_EQ(work.queries.row, 1000 - 100);
  EXPECT_EQ(work.queries.tensor_row(), 300);
  EXPECT_EQ(work.blocks, 2);
  EXPECT_EQ(work.sum_index, 384);
}

// The longest that a block works, over the mean, if each claims the next tile when it is free.
double imbalance(const Pass& pass, const std::vector<Work>& works) {
  EXPECT_TRUE(pass.claims);
  std::vector<double> busy(pass.shape.blocks);
  double total = 0;
  for (const Work& work : works) {
    *std::ranges::min_element(busy) += work.blocks;
    total += work.blocks;
  }
  return std::ranges::max(busy) / total * static_cast<double>(busy.size());
}

TEST(AttentionCudaPlan, CausalTilesEndTogether) {
  for (const int64_t length : {1024, 3000, 4096, 16384}) {
    const auto problem = make<AttentionForward>(
        {.batch = 16384 / length, .queries = length, .heads = 16, .head_size = 128, .causal = true});
    const Pass pass = hopper::plan(problem, kH100).pass;
    EXPECT_LE(imbalance(pass, all_work(shape_of(problem), pass.schedule, describe_query_tile<128, 128>)), 1.025)
        << length;
  }
}

TEST(AttentionCudaPlan, TilesOfSharedKeyHeadsEndTogether) {
  for (const int64_t length : {2048, 8192}) {
    const auto problem = make<AttentionBackward>(
        {.batch = 16384 / length, .queries = length, .heads = 32, .kv_heads = 8, .head_size = 128, .causal = true});
    const Pass pass = hopper::plan(problem, kH100).keys;
    EXPECT_LE(imbalance(pass, all_work(shape_of(problem), pass.schedule, describe_key_tile<64, 128>)), 1.06) << length;
  }
}

// The (query head, first query) of each step of a tile.
std::vector<std::pair<int, int>> steps_of(const Work& work, Route route, int group) {
  std::vector<std::pair<int, int>> steps;
  Walk<80> walk(work.blocks, work.backwards != 0);
  for (int step = 0; step < work.blocks * group; ++step, walk.advance(route, work.blocks, group)) {
    steps.emplace_back(walk.member, walk.first_query);
  }
  return steps;
}

TEST(AttentionCudaPlan, EachRouteMeetsEveryBlockOfEveryHeadOnce) {
  using Steps = std::vector<std::pair<int, int>>;
  EXPECT_EQ(steps_of({.blocks = 2}, Route::kUp, 3), (Steps{{0, 0}, {1, 0}, {2, 0}, {0, 80}, {1, 80}, {2, 80}}));
  EXPECT_EQ(steps_of({.blocks = 3}, Route::kHeadByHead, 2),
            (Steps{{0, 0}, {0, 80}, {0, 160}, {1, 0}, {1, 80}, {1, 160}}));
  EXPECT_EQ(steps_of({.blocks = 2, .backwards = 1}, Route::kDownThenUp, 2), (Steps{{0, 80}, {1, 80}, {0, 0}, {1, 0}}));
}

TEST(AttentionCudaPlan, OnlyTheLongerCausalTilesOfASummingVariantGoDown) {
  auto problem =
      make<AttentionBackward>({.queries = 8448, .heads = 32, .kv_heads = 8, .head_size = 128, .causal = true});
  const auto works = [&] {
    return all_work(shape_of(problem), hopper::plan(problem, kH100).keys.schedule, describe_key_tile<80, 128>);
  };
  for (const Work& work : works()) EXPECT_EQ(work.backwards != 0, work.keys.tensor_row() < 8448 / 2);
  problem.deterministic = true;
  for (const Work& work : works()) EXPECT_EQ(work.backwards, 0);
}

TEST(AttentionCudaPlan, GroupsAreSplitOnlyWhenKeyTilesAreFew) {
  EXPECT_EQ(backward({.batch = 4, .queries = 2048, .heads = 8, .kv_heads = 2, .causal = true}).parts, 2);
  EXPECT_EQ(backward({.queries = 2048, .heads = 6, .kv_heads = 1}).parts, 6);
  EXPECT_EQ(backward({.batch = 4, .queries = 2048, .heads = 8, .kv_heads = 2}).parts, 1);
  EXPECT_EQ(backward({.queries = 100, .heads = 4, .kv_heads = 1}).parts, 1);
}

TEST(AttentionCudaPlan, TallTilesAreForProblemsThatFillThem) {
  EXPECT_THAT(forward({.batch = 4, .queries = 4096, .heads = 32}).kernel, EndsWith("bf16_d64_192x128"));
  EXPECT_THAT(forward({.batch = 64, .queries = 256, .heads = 32}).kernel, EndsWith("d64_128x128"));
  EXPECT_THAT(forward({.queries = 2048, .heads = 8}).kernel, EndsWith("d64_128x128"));
}

TEST(AttentionCudaPlan, OtherHeadSizesRunOnTheNextVariantUp) {
  EXPECT_THAT(forward({.head_size = 72}).kernel, EndsWith("d96_128x128"));
  EXPECT_THAT(forward({.head_size = 104}).kernel, EndsWith("d128_128x128"));
  EXPECT_THAT(forward({.head_size = 136}).kernel, EndsWith("d192_128x96"));
  EXPECT_THAT(forward({.head_size = 200}).kernel, EndsWith("d256_128x64"));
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
