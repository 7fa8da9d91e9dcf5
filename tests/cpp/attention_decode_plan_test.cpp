// How the GPU's decoding kernels share keys out, checked without a GPU.
#include <gtest/gtest.h>

#include "cuda/attention/decode/plan.hpp"

namespace sf::cuda::attention::decode {
namespace {

constexpr Device kH100{.arch = 90, .multiprocessors = 132, .shared_bytes = 227 * 1024};
constexpr Device kConsumer{.arch = 89, .multiprocessors = 128, .shared_bytes = 99 * 1024};

AttentionForward step_of(int64_t batch, int64_t queries, int64_t keys) {
  AttentionForward p;
  p.q.dtype = DType::kBFloat16;
  p.batch = p.sequences = batch;
  p.queries = queries;
  p.keys = keys;
  p.heads = 32;
  p.kv_heads = 8;
  p.head_size = p.value_size = 128;
  return p;
}

TEST(AttentionDecodePlan, LaunchesOneWave) {
  for (const int64_t batch : {1, 17, 4099}) {
    EXPECT_EQ(plan(step_of(batch, 1, 32768), kH100).shares * 8, batch == 1 ? 128 : 2 * 132);
    EXPECT_EQ(plan(step_of(batch, 1, 32768), kConsumer).shares * 8, 128);
  }
  EXPECT_EQ(plan(step_of(1, 16, 32768), kH100).shares * 8, 2 * 132);
  EXPECT_LT(kSharedBytes + 1024, kConsumer.shared_bytes);
}

TEST(AttentionDecodePlan, PagesKeepTwoBlocksOnAMultiprocessor) {
  AttentionForward p = step_of(16, 1, 8192);
  EXPECT_EQ(plan(p, kH100).shares, 16);
  p.page_table.name = "page_table";
  EXPECT_EQ(plan(p, kH100).shares * 8, 2 * 132);
}

TEST(AttentionDecodePlan, SharesDivideTheItemsIfThatIdlesFewBlocks) {
  EXPECT_EQ(plan(step_of(96, 1, 1024), kH100).shares, 32);
  EXPECT_EQ(plan(step_of(62, 1, 1024), kH100).shares, 31);
  EXPECT_EQ(plan(step_of(60, 1, 1024), kH100).shares, 33);
}

TEST(AttentionDecodePlan, GuessesTheFirstKeysUnlessAWindowLeavesThemOut) {
  AttentionForward p = step_of(96, 1, 1024);
  p.k.shape[0] = 96;
  EXPECT_EQ(plan(p, kH100).head_start, 3);
  p.window_left = 500;
  p.window_right = 0;
  EXPECT_EQ(plan(p, kH100).head_start, 0);
}

TEST(AttentionDecodePlan, ShortKeysOrANarrowWindowNeedNoMerge) {
  AttentionForward windowed = step_of(4, 1, 32768);
  windowed.window_left = 100;
  windowed.window_right = 0;
  for (const AttentionForward& p : {step_of(4, 1, 256), windowed}) {
    EXPECT_EQ(plan(p, kH100).merge_lanes, 0);
    EXPECT_EQ(plan(p, kH100).workspace_bytes, 0U);
  }
}

TEST(AttentionDecodePlan, TakesFewRowsOverManyKeys) {
  EXPECT_TRUE(takes(step_of(1, 16, 4096), kH100));
  EXPECT_FALSE(takes(step_of(1, 17, 4096), kH100));
  EXPECT_FALSE(takes(step_of(1, 16, 16), kH100));
}

TEST(AttentionDecodePlan, AnInvariantCallIsTakenWhateverItsKeys) {
  AttentionForward p = step_of(1, 16, 16);
  p.batch_invariant = true;
  EXPECT_TRUE(takes(p, kH100));
}

}  // namespace
}  // namespace sf::cuda::attention::decode
