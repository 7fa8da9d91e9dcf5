#include "cuda/attention/decode/plan.hpp"

#include <algorithm>
#include <bit>

#include "core/expect.hpp"
#include "core/text.hpp"
#include "cuda/driver/stream.hpp"

namespace sf::cuda::attention::decode {
namespace {

constexpr int64_t kMostSplits = 256;
constexpr int kLeastShareTiles = 2;

// With batch_invariant, parts depend on their own sequence's length alone.
constexpr int64_t kInvariantSplits = 32;
constexpr int kInvariantPartKeys = 512;

int64_t output_rows(const Attention& p) { return p.batch * p.queries * p.heads; }

int resident_blocks(const Device& device) { return std::max(device.shared_bytes / kSharedBytes, 1); }

int padded_width(const Attention& p) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::max({p.head_size, p.value_size, int64_t{64}}))));
}

int log2_of(int power) { return std::countr_zero(static_cast<unsigned>(power)); }

// Of four columns each.
int64_t output_pieces(const Attention& p) { return output_rows(p) * padded_width(p) / 4; }

// The most keys that one sequence's queries can see between them.
int64_t most_keys(const Attention& p) {
  const int64_t band = p.window_left >= 0 && p.window_right >= 0 ? p.window_left + p.window_right : p.keys;
  return std::min(p.keys, std::min(band, p.chunk > 0 ? 2 * p.chunk : p.keys) + p.queries);
}

// The kernels count output rows and units of work in 32 bits.
bool counts_fit(const Attention& p) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const int64_t most_items = output_rows(p) / p.kv_heads / kItemRows + p.sequences;
  return output_rows(p) < kLimit && most_items * (most_keys(p) / tile_keys(padded_width(p)) + 2) < kLimit;
}

int64_t most_tiles(const Attention& p) {
  return std::max<int64_t>(ceil_div(most_keys(p), tile_keys(padded_width(p))), 1);
}

// One wave of blocks. Memory is the bound, so a few multiprocessors may as well stand idle.
void choose_shares(const AttentionForward& p, const Device& device, ForwardPlan& plan) {
  const auto is_nearly = [](int64_t used, int64_t all) { return 16 * used >= 15 * all; };
  const int64_t items = p.sequences * ceil_div(p.typical_queries() * p.group(), kItemRows);
  const bool tiles_are_full = p.head_size + p.value_size == int64_t{2} * padded_width(p);

  // A second block on a multiprocessor makes more parts to merge. It pays where it fills the gaps between another's
  // parts, takes over half of a long chain of arithmetic, or covers the wait for a page's number, which arrives only
  // after the copies that were started before it.
  const int64_t single = device.multiprocessors / p.kv_heads;
  const bool one_is_enough = items <= single && is_nearly(single * p.kv_heads, device.multiprocessors) &&
                             plan.item_rows <= kWarpRows && padded_width(p) == 128 && tiles_are_full && !p.page_table;
  const int resident = one_is_enough ? 1 : resident_blocks(device);
  const int64_t most = std::max<int64_t>(int64_t{device.multiprocessors} * resident / p.kv_heads, 1);

  // Where shares divide the items, those of equal length stay whole.
  int64_t shares = most;
  while (items % shares != 0 && is_nearly(shares - 1, most)) --shares;
  plan.shares = static_cast<int>(std::min(items % shares == 0 ? shares : most, items * most_tiles(p)));

  // Two full tiles in flight on each multiprocessor saturate memory. With four, an H200 can lose a tenth of its rate.
  plan.lookahead = resident > 1 && tiles_are_full ? 1 : 2;
}

void choose_caching(const AttentionForward& p, const Device& device, ForwardPlan& plan) {
  // A stream that passes through L2 spares it writing its dirty lines back. Over a longer one they trickle out all the
  // same, and that slows the reads by more than writing them at once does.
  constexpr int64_t kPassingL2Sizes = 4;
  const int64_t blocks = std::max<int64_t>(plan.shares * p.kv_heads, 1);
  if (device.hopper_path())
    plan.passing_units = static_cast<int>(kPassingL2Sizes * device.l2_bytes / (blocks * kStageBytes));

  const bool starts_at_first_key = !p.cu_seqlens_k && !p.key_starts && most_keys(p) == p.keys;
  if (starts_at_first_key && plan.shares > 0 && p.k.shape[0] > 0) {
    plan.head_start = static_cast<int>(std::max<int64_t>(p.sequences / plan.shares, 1));
  }
}

void choose_parts(const AttentionForward& p, ForwardPlan& plan) {
  const int keys = tile_keys(padded_width(p));
  const int64_t tiles = most_tiles(p);
  if (p.splits > 0) {
    plan.splits = static_cast<int>(std::min({p.splits, kMostSplits, tiles}));
  } else if (p.batch_invariant && p.ragged_queries()) {
    plan.splits = 1;
    plan.reason = "with batch_invariant and queries of several lengths, keys are split only if `splits` is given";
  } else if (p.batch_invariant) {
    plan.least_tiles = kInvariantPartKeys / keys;
    plan.splits = static_cast<int>(std::min(kInvariantSplits, ceil_div(tiles, plan.least_tiles)));
  } else if (plan.shares == 1 || tiles <= 2 * kLeastShareTiles) {
    plan.splits = 1;
  } else {
    plan.least_tiles = kLeastShareTiles;
  }
}

// Enough lanes to load a row's parts in one batch, as far as the merge kernel stays small. They decide the order of a
// sum.
int merge_lanes(const AttentionForward& p, const ForwardPlan& plan, const Device& device) {
  constexpr int kWarpLanes = 32;
  if (p.batch_invariant) return 1;
  const int most_parts = plan.splits > 0 ? plan.splits : plan.shares;
  int lanes = 1;
  while (lanes < kWarpLanes && lanes * kMergeBatch < most_parts &&
         2 * lanes * output_pieces(p) <= int64_t{2} * kThreads * device.multiprocessors) {
    lanes *= 2;
  }
  return lanes;
}

Params params_of(const AttentionForward& p, const ForwardPlan& plan, const Resources& resources) {
  return {.sequences = p.placement<int>(),
          .reach = p.reach<int>(),
          .q = rows_of(p.q),
          .k = rows_of(p.k),
          .v = rows_of(p.v),
          .out = rows_of(p.out),
          .lse = rows_of_lse(p.lse),
          .mask = operand<4>(p.mask),
          .bias = operand<4>(p.bias),
          .slopes = operand<2>(p.alibi_slopes),
          .sinks = operand<1>(p.sinks),
          .work = {.parts = plan.merge_lanes > 0 ? resources[plan.parts] : nullptr,
                   .totals = resources[plan.totals],
                   .sums = resources[plan.sums],
                   .stride = plan.part_stride},
          .kv_heads = Divisor::of(p.kv_heads),
          .group = Divisor::of(p.group()),
          .page_size = Divisor::of(std::max<int64_t>(p.k.shape[1], 1)),
          .sequence_count = Divisor::of(std::max<int64_t>(p.sequences, 1)),
          .shares = Divisor::of(std::max(plan.shares, 1)),
          .type = operand<1>(p.q).type,
          .heads = static_cast<int>(p.heads),
          .head_size = static_cast<int>(p.head_size),
          .value_size = static_cast<int>(p.value_size),
          .scale = p.scale,
          .softcap = p.softcap,
          .shapes_scores = p.softcap != 0 || p.alibi_slopes || p.bias || p.mask ? 1 : 0,
          .splits = plan.splits,
          .least_tiles = plan.least_tiles,
          .item_rows = plan.item_rows,
          .log2_width = log2_of(padded_width(p)),
          .log2_merge_lanes = log2_of(std::max(plan.merge_lanes, 1)),
          .lookahead = plan.lookahead,
          .head_start = plan.head_start,
          .passing_units = plan.passing_units};
}

}  // namespace

bool takes(const AttentionForward& p, const Device& /*device*/) {
  constexpr int64_t kFewQueries = 8;
  constexpr int64_t kManyKeys = 256;
  if (p.dropout_share > 0 || !counts_fit(p)) return false;
  const bool reads_cache = p.page_table || p.cache_rows || (p.key_lengths && !p.cu_seqlens_k);
  const bool few = p.typical_queries() <= kFewQueries || p.typical_queries() * p.group() <= kItemRows;
  // The choice itself must not depend on the other sequences' lengths.
  if (p.batch_invariant) return p.ragged_queries() ? reads_cache : few;
  return few && (reads_cache || p.splits > 0 || p.typical_keys() >= kManyKeys);
}

ForwardPlan plan(const AttentionForward& p, const Device& device) {
  for (const Tensor* tensor : {&p.q, &p.k, &p.v, &p.out}) expect_contiguous_along(*tensor, 3, 16);
  ForwardPlan plan;
  plan.kernel = concat("sf_attention_decode_", short_name(p.q.dtype), "_d", padded_width(p));
  plan.item_rows = static_cast<int>(std::min<int64_t>(p.queries * p.group(), kItemRows));
  choose_shares(p, device, plan);
  choose_caching(p, device, plan);
  choose_parts(p, plan);
  if (plan.splits == 1 && !p.ragged_queries()) return plan;

  plan.merge_lanes = merge_lanes(p, plan, device);
  plan.parts = plan.reserve<Parts>(output_rows(p));
  if (plan.splits == 1) return plan;
  plan.part_stride = static_cast<int>(plan.splits > 0 ? output_rows(p) : p.kv_heads * plan.item_rows);
  const int64_t part_rows = int64_t{plan.part_stride} * (plan.splits > 0 ? plan.splits : 2 * plan.shares);
  plan.totals = plan.reserve<Totals>(part_rows);
  plan.sums = plan.reserve<float>(part_rows * p.value_size);
  return plan;
}

void launch(const AttentionForward& p, const ForwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const Params params = params_of(p, plan, resources);
  if (p.ragged_queries()) stream.fill_zero(params.work.parts, output_rows(p) * sizeof(Parts));
  stream.launch(
      "attention/decode/parts", plan.kernel,
      {.blocks = plan.shares * p.kv_heads, .threads = kThreads, .shared_bytes = kSharedBytes, .overlaps_prior = true},
      params);
  stream.launch(
      "attention/decode/merge", "sf_attention_decode_merge",
      {.blocks = ceil_div(output_pieces(p) * plan.merge_lanes, kThreads), .threads = kThreads, .overlaps_prior = true},
      params);
}

}  // namespace sf::cuda::attention::decode
