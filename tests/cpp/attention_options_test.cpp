// Attention's options on the CPU, alone and together, and its kernel for few rows.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "attention_call.hpp"
#include "support/cpu.hpp"

namespace sf::test {
namespace {

using testing::EndsWith;

// Two blocks of keys in each pass, several of rows, and grouped heads.
constexpr AttentionShape kTiled{.batch = 1, .queries = 110, .keys = 290, .heads = 2, .kv_heads = 1, .head_size = 4};
constexpr AttentionShape kStreamed{.batch = 2, .queries = 3, .keys = 600, .heads = 2, .kv_heads = 2, .head_size = 4};

void check(const AttentionShape& shape, const AttentionOptions& options, DType dtype = DType::kFloat32) {
  AttentionTensors(shape, options, dtype).check();
}

void check_both_kernels(const AttentionOptions& options) {
  for (const AttentionShape& shape : {kTiled, kStreamed}) check(shape, options);
}

TEST(AttentionOptions, Windows) {
  check_both_kernels({.window_left = 0, .window_right = 0});
  check_both_kernels({.window_left = 70, .window_right = 17});
  check_both_kernels({.top_left = true, .window_right = 3});
  check({.queries = 500, .keys = 400, .head_size = 2, .causal = true}, {.window_left = 33});
}

TEST(AttentionOptions, Chunks) {
  check_both_kernels({.chunk = 50});
  check({.queries = 450, .keys = 400, .head_size = 2}, {.window_left = 5, .chunk = 192});
  check({.queries = 300, .keys = 200, .head_size = 2, .causal = true}, {.top_left = true, .chunk = 7});
}

TEST(AttentionOptions, SoftcapsFromTinyToHuge) {
  for (const double softcap : {1e-30, 0.4, 30.0, 1e38}) check({.queries = 20, .keys = 200}, {.softcap = softcap});
}

TEST(AttentionOptions, Alibi) { check_both_kernels({.alibi = true}); }
TEST(AttentionOptions, Dropout) { check_both_kernels({.dropout = 0.3}); }

TEST(AttentionOptions, SinksAndTheGradientOfLse) {
  check_both_kernels({.sinks = true, .dlse = true});
  check({.queries = 30, .keys = 20, .heads = 2, .causal = true}, {.sinks = true, .dlse = true});
}

TEST(AttentionOptions, IgnoresTheGradientOfAnEmptyLse) {
  AttentionTensors call({.queries = 4, .keys = 2, .causal = true}, {.dlse = true});
  call.dlse.emplace(DType::kFloat32, Sizes{1, 1, 4}).assign(std::vector<double>{std::nan(""), std::nan(""), 1, 2});
  call.check();
}

TEST(AttentionOptions, ValueSizesOfTheirOwn) {
  for (const auto& [head_size, value_size] : {std::pair{192, 128}, {3, 70}, {512, 1}, {257, 512}}) {
    for (const int64_t queries : {2, 17}) {
      check({.queries = queries, .keys = 66, .head_size = head_size, .value_size = value_size}, {});
    }
  }
}

TEST(AttentionOptions, BroadcastsMasksAndBiasesAlongAnyAxes) {
  const AttentionShape shape{.batch = 2, .queries = 9, .keys = 21, .heads = 4, .kv_heads = 2, .head_size = 4};
  for (int axes = 0; axes < 16; ++axes) {
    Sizes sizes = {shape.batch, shape.heads, shape.queries, shape.keys};
    for (int axis = 0; axis < 4; ++axis) sizes[axis] = (axes >> axis & 1) != 0 ? 1 : sizes[axis];
    check(shape, {.mask_shape = sizes}, kFloatDTypes[axes % 3]);
    check(shape, {.bias_shape = sizes}, kFloatDTypes[axes % 3]);
  }
}

TEST(AttentionOptions, SumsTheBiasGradientOverSeveralTiles) {
  for (const Sizes& sizes : {Sizes{1, 1, 110, 290}, {1, 2, 1, 290}}) check(kTiled, {.softcap = 2, .bias_shape = sizes});
  check(kTiled, {.dlse = true, .bias_shape = {1, 1, 110, 1}});
}

TEST(AttentionOptions, FollowsTheStridesOfMasksAndBiases) {
  const auto reversed = [](const Sizes& n) { return Sizes{1, n[0], n[0] * n[1], n[0] * n[1] * n[2]}; };
  for (const int64_t queries : {2, 19}) {
    const Sizes sizes = {2, 2, queries, 35};
    AttentionTensors({2, queries, 35, 2, 1}, DType::kFloat16, reversed, {.mask_shape = sizes, .bias_shape = sizes})
        .check();
  }
}

// The values of the second block of keys are NaN, so a product with them would show, whatever their weights.
TEST(AttentionOptions, SkipsHiddenBlocks) {
  for (const DType dtype : kFloatDTypes) {
    for (const int64_t queries : {1, 20}) {
      const Sizes sizes = {1, 1, queries, 512};
      for (const bool by_mask : {false, true}) {
        AttentionTensors call({.queries = queries, .keys = 512, .head_size = 1}, {}, dtype);
        std::vector<double> values = call.v.values();
        std::fill(values.begin() + 384, values.end(), std::nan(""));
        call.v.assign(values);
        std::vector<double> hiding(queries * 512);
        const double hidden = by_mask ? 0 : -std::numeric_limits<double>::infinity();
        for (size_t i = 0; i < hiding.size(); ++i) hiding[i] = i % 512 < 256 ? 1 : hidden;
        (by_mask ? call.mask : call.bias).emplace(by_mask ? DType::kBool : dtype, sizes).assign(hiding);
        (by_mask ? call.options.mask_shape : call.options.bias_shape) = sizes;
        call.check();
      }
    }
  }
}

TEST(AttentionOptions, SumsDqAroundHiddenBlocks) {
  const AttentionShape shape{.queries = 210, .keys = 600, .head_size = 2};
  check(shape, {.mask_shape = {1, 1, 210, 600}, .blocks = true});
  check(shape, {.bias_shape = {1, 1, 210, 600}, .blocks = true});
}

TEST(AttentionOptions, PacksWithEmptySequencesAndSpareRows) {
  const AttentionShape shape{
      .batch = 5, .queries = 140, .keys = 300, .heads = 6, .kv_heads = 3, .head_size = 2, .causal = true};
  AttentionTensors call(shape, {.cu_seqlens_q = {0, 0, 1, 110, 130, 138}, .cu_seqlens_k = {0, 4, 30, 290, 290, 295}});
  call.check();
  EXPECT_THAT(call.forward_kernel, EndsWith("_mixed"));
  check({.batch = 0}, {.cu_seqlens_q = {0}, .cu_seqlens_k = {0}, .sinks = true, .bias_shape = {1, 1, 5, 7}});
}

TEST(AttentionOptions, PacksMoreThan65535Sequences) {
  Sizes bounds(65538);
  std::iota(bounds.begin(), bounds.end(), 0);
  check({65537, 65537, 65537, 1, 1, 1}, {.cu_seqlens_q = bounds, .cu_seqlens_k = bounds});
}

TEST(AttentionOptions, RandomCombinations) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    random_call(seed, kFloatDTypes[seed % 5 % 3]).check();
  }
}

TEST(AttentionOptions, GiveTheSameBitsOnAnyNumberOfThreads) {
  for (unsigned seed = 100; seed < 116; ++seed) {
    AttentionTensors call = random_call(seed, kFloatDTypes[seed % 5 % 3]);
    call.run_both(1);
    const auto alone = call.results();
    for (const int64_t threads : {2, 7}) {
      call.run_both(threads);
      EXPECT_TRUE(call.results() == alone) << "seed " << seed << ", " << threads << " threads";
    }
  }
}

TEST(AttentionDecoding, TakesEveryNumberOfRows) {
  for (int64_t rows = 1; rows <= 17; ++rows) {
    AttentionTensors call({.queries = 1, .keys = 37, .heads = rows, .head_size = 9 * rows}, kFloatDTypes[rows % 3]);
    call.check();
    EXPECT_EQ(call.forward_kernel.ends_with("_stream"), rows <= 16);
  }
}

TEST(AttentionDecoding, TakesMoreHeadsThanATaskHolds) { check({2, 4, 40, 36, 9, 4, true}, {}); }

TEST(AttentionDecoding, SplitsAsAsked) {
  for (const int64_t splits : {int64_t{1}, int64_t{3}, std::numeric_limits<int64_t>::max()}) {
    AttentionTensors call(kStreamed, {.key_lengths = {600, 5}, .sinks = true, .splits = splits});
    call.check();
    EXPECT_THAT(call.forward_kernel, EndsWith(splits == 1 ? "_stream" : "_stream_split"));
  }
}

// Cuts a tensor like k into pages, last first, after a spare one. `table` gets the page of each part of the rows.
HostTensor paged(const HostTensor& tensor, int64_t page_size, Sizes& table) {
  const Sizes& n = tensor.shape();
  const int64_t pages = n[0] * n[1] / page_size;
  const int64_t size = page_size * n[2] * n[3];
  const std::vector<double> values = tensor.values();
  std::vector<double> moved(values.size() + size, std::nan(""));
  table.resize(pages);
  for (int64_t page = 0; page < pages; ++page) {
    table[page] = pages - page;
    std::copy_n(values.begin() + page * size, size, moved.begin() + table[page] * size);
  }
  HostTensor result(tensor.dtype(), {pages + 1, page_size, n[2], n[3]});
  result.assign(moved);
  return result;
}

TEST(AttentionDecoding, ReadsPagesAndCacheRowsToTheSameBits) {
  for (const int64_t queries : {2, 20}) {
    AttentionTensors call({2, queries, 300, 4, 2, 5, true},
                          {.key_lengths = {300, 77}, .key_starts = {13, 0}, .mask_shape = {2, 1, 1, 300}});
    call.check();
    for (const int64_t page_size : {1, 3, 20, 300}) {
      Sizes table;
      const HostTensor k = paged(call.k, page_size, table);
      const HostTensor v = paged(call.v, page_size, table);
      if (page_size < 300) table.back() = -1;  // it holds no used key
      const HostTensor indices = indices_of(table, page_size < 300 ? Sizes{2, 300 / page_size} : Sizes{2});
      for_each_isa([&] {
        sf_attention_forward_args args = call.forward();
        run(seqfuse::attention_forward, args);
        args.k = k;
        args.v = v;
        args.out = call.dq;
        (page_size < 300 ? args.page_table : args.cache_rows) = indices;
        call.dq.fill(std::nan(""));
        run(seqfuse::attention_forward, args);
        EXPECT_EQ(call.dq.values(), call.out.values()) << "pages of " << page_size;
      });
    }
  }
}

TEST(AttentionDecoding, GivesASequenceTheSameBitsInAnyBatch) {
  constexpr int64_t kKeys = 1100;
  constexpr int64_t kCompany = 300;
  for (const int64_t queries : {2, 20}) {
    AttentionTensors alone({.queries = queries, .keys = kKeys, .head_size = 2, .causal = true},
                           {.batch_invariant = true});
    Sizes cu_seqlens = {0, queries};
    while (std::ssize(cu_seqlens) <= kCompany) cu_seqlens.push_back(cu_seqlens.back() + 1);
    const HostTensor bounds = indices_of(cu_seqlens, {kCompany + 1});
    const HostTensor rows = indices_of(Sizes(kCompany, 0), {kCompany});
    Sizes lengths(kCompany, 1);
    lengths[0] = kKeys;
    const HostTensor key_lengths = indices_of(lengths, {kCompany});
    HostTensor q(DType::kFloat32, {1, cu_seqlens.back(), 1, 2});
    const HostTensor out(DType::kFloat32, q.shape());
    std::vector<double> values = alone.q.values();
    values.resize(q.elements(), 1);
    q.assign(values);
    for_each_isa([&] {
      run(seqfuse::attention_forward, alone.forward());
      sf_attention_forward_args args = alone.forward();
      args.q = q;
      args.out = out;
      args.lse = nullptr;
      args.cu_seqlens_q = bounds;
      args.key_lengths = key_lengths;
      args.cache_rows = rows;
      run(seqfuse::attention_forward, args);
      std::vector<double> first = out.values();
      first.resize(alone.out.elements());
      EXPECT_EQ(first, alone.out.values());
    });
  }
}

}  // namespace
}  // namespace sf::test
