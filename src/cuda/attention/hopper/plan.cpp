#include "cuda/attention/hopper/plan.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/expect.hpp"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/driver/tensor_map.hpp"
#include "cuda/tile/layout.hpp"

namespace sf::cuda::attention::hopper {
namespace {

template <class Config>
struct Variant : Config {
  const char* name;
};

#define SF_ROW(NAME, ...) {{__VA_ARGS__}, #NAME},
constexpr Variant<QueryConfig> kForwardVariants[] = {SF_FORWARD_VARIANTS(SF_ROW)};
constexpr Variant<QueryConfig> kQueryVariants[] = {SF_QUERY_VARIANTS(SF_ROW)};
constexpr Variant<KeyConfig> kKeyVariants[] = {SF_KEY_VARIANTS(SF_ROW) SF_WIDE_KEY_VARIANTS(SF_ROW)};
#undef SF_ROW

constexpr int kGroupThreads = 128;

int padded_head_size(const Attention& p) { return p.head_size <= 64 ? 64 : p.head_size <= 128 ? 128 : 256; }

bool has_scores(const Attention& p) { return p.batch > 0 && p.queries > 0 && p.keys > 0; }

void expect_supported(const Attention& p) {
  for (const Tensor* input : {&p.q, &p.k, &p.v}) expect_mappable(*input);
  expect_contiguous_along(p.out, 3, 16);
}

// What a pass works through.
struct Tiling {
  int64_t heads;  // per batch item
  int64_t tiles_per_head;
  int64_t streamed_bytes;  // what each tile of a head reads again, and should find in L2
  int64_t sharing = 1;     // consecutive heads that stream the same bytes
  int warpgroups = 2;      // for the maths
};

void schedule(Pass& pass, const Attention& p, const Tiling& tiling, const Device& device) {
  // Each half of L2 keeps its own copy of what its multiprocessors read, and other data pass through as well.
  // The last section may take four times as much: there, blocks that end unevenly cost more than some misses.
  constexpr int kL2Parts = 6;
  constexpr int kClosingL2Parts = 4;
  constexpr int64_t kClosingTilesPerBlock = 4;
  const int64_t all_heads = p.batch * tiling.heads;
  const int64_t tiles = all_heads * tiling.tiles_per_head;
  const int64_t blocks = std::min<int64_t>(tiles, device.multiprocessors);

  // Equal tiles simply go head by head.
  int64_t section_heads = 1;
  int64_t closing_heads = 1;
  if (p.causal) {
    const auto heads_in = [&](int64_t bytes) {
      return std::min(std::max<int64_t>(bytes / tiling.streamed_bytes, 1) * tiling.sharing, all_heads);
    };
    section_heads = heads_in(device.l2_bytes / kL2Parts);
    closing_heads = std::min(ceil_div(kClosingTilesPerBlock * blocks, tiling.tiles_per_head),
                             heads_in(device.l2_bytes / kL2Parts * kClosingL2Parts));
  }
  pass.schedule = {.claimed = nullptr,
                   .tiles = static_cast<int32_t>(tiles),
                   .tiles_per_head = static_cast<int32_t>(tiling.tiles_per_head),
                   .heads = static_cast<int32_t>(tiling.heads),
                   .section_heads = static_cast<int32_t>(section_heads),
                   .last_section = static_cast<int32_t>((all_heads - closing_heads) / section_heads * section_heads)};
  pass.claims = p.causal && tiles > blocks;
  pass.shape = {.blocks = blocks,
                .threads = (1 + tiling.warpgroups) * kGroupThreads,
                .shared_bytes = kSharedBytes,
                .overlaps_prior = true};
}

std::string kernel_name(const char* stem, const Attention& p, const char* variant) {
  return concat("sf_attention_", stem, "_sm90_", short_name(p.q.dtype), "_", variant);
}

// Taller tiles run faster, but pad more rows, waste more of a diagonal and leave more multiprocessors idle.
double estimated_cost(const QueryConfig& variant, const Attention& p, const Device& device) {
  const int64_t rounds = ceil_div(p.batch * p.heads * ceil_div(p.queries, variant.queries), device.multiprocessors);
  const int64_t keys = p.keys + (p.causal ? variant.queries : 0);
  return static_cast<double>(rounds * variant.queries * variant.cost_per_row) * static_cast<double>(keys);
}

const Variant<QueryConfig>& choose(std::span<const Variant<QueryConfig>> variants, const Attention& p,
                                   const Device& device) {
  return *std::ranges::min_element(variants, {}, [&](const QueryConfig& variant) {
    return std::pair(variant.head_size != padded_head_size(p), estimated_cost(variant, p, device));
  });
}

const Variant<KeyConfig>& choose_key_variant(const AttentionBackward& p) {
  const double keys_per_query = p.scores() / static_cast<double>(p.batch * p.queries * p.heads);
  return *std::ranges::find_if(kKeyVariants, [&](const KeyConfig& variant) {
    return variant.head_size == padded_head_size(p) && keys_per_query >= variant.pays_from &&
           !(variant.sums_dq && p.deterministic);
  });
}

Pass query_pass(const char* stem, const Variant<QueryConfig>& variant, const Attention& p, const Device& device) {
  Pass pass{.image = concat("attention/hopper/", stem, "_sm90"),
            .kernel = kernel_name(stem, p, variant.name),
            .query_box = kMmaRows,
            .key_box = variant.keys};
  schedule(pass, p,
           {.heads = p.heads,
            .tiles_per_head = ceil_div(p.queries, variant.queries),
            .streamed_bytes = 2 * p.keys * p.head_size * size_of(p.k.dtype),
            .sharing = p.group(),
            .warpgroups = variant.queries / kMmaRows},
           device);
  return pass;
}

Pass key_pass(const Variant<KeyConfig>& variant, const Attention& p, const Device& device) {
  Pass pass{.image = variant.head_size > 128 ? "attention/hopper/backward_wide_keys_sm90"
                                             : "attention/hopper/backward_keys_sm90",
            .kernel = kernel_name("backward_keys", p, variant.name),
            .query_box = variant.queries,
            .key_box = variant.keys};
  const int64_t element_bytes = 2 * size_of(p.q.dtype) + (variant.sums_dq ? size_of(DType::kFloat32) : 0);
  schedule(pass, p,
           {.heads = p.kv_heads,
            .tiles_per_head = ceil_div(p.keys, variant.keys),
            .streamed_bytes = p.group() * p.queries * p.head_size * element_bytes},
           device);
  return pass;
}

}  // namespace

const char* refusal(const Attention& p) {
  const bool plain_scores = p.softcap == 0 && !p.alibi_slopes && !p.sinks && !p.mask && !p.bias && p.dropout_share == 0;
  const bool plain_band = p.window_left < 0 && p.window_right <= 0 && p.chunk == 0 && !p.top_left;
  const bool plain_rows = !p.ragged() && !p.cache_rows && !p.page_table && p.value_size == p.head_size;
  return plain_scores && plain_band && plain_rows ? nullptr : "Hopper's own kernels lack one of the options";
}

Shape shape_of(const Attention& p) {
  return {.queries = static_cast<int32_t>(p.queries),
          .keys = static_cast<int32_t>(p.keys),
          .heads = static_cast<int32_t>(p.heads),
          .group = static_cast<int32_t>(p.group()),
          .head_size = static_cast<int32_t>(p.head_size),
          .diagonal = p.causal ? static_cast<int32_t>(p.keys - p.queries) : Shape::kNoDiagonal};
}

ForwardPlan plan(const AttentionForward& p, const Device& device) {
  expect_supported(p);
  ForwardPlan result;
  result.kernel = kFillKernel;
  if (!has_scores(p)) return result;

  result.pass = query_pass("forward", choose(kForwardVariants, p, device), p, device);
  result.kernel = result.pass.kernel;
  if (result.pass.claims) result.counter = result.reserve<int32_t>(1);
  return result;
}

BackwardPlan plan(const AttentionBackward& p, const Device& device) {
  expect_supported(p);
  expect_mappable(p.dout);
  for (const Tensor* output : {&p.dq, &p.dk, &p.dv}) expect_contiguous_along(*output, 3, 16);
  BackwardPlan result;
  result.kernel = kFillKernel;
  if (!has_scores(p)) return result;

  const auto& keys = choose_key_variant(p);
  result.keys = key_pass(keys, p, device);
  result.kernel = result.keys.kernel;
  result.padded_queries = static_cast<int>(round_up(p.queries, keys.queries));
  const int64_t rows = p.batch * p.heads * result.padded_queries;
  result.counters = result.reserve<int32_t>(kScheduleCounters);
  result.log2_sum = result.reserve<float>(rows);
  result.delta = result.reserve<float>(rows);
  if (keys.sums_dq) {
    result.dq_width = keys.head_size;
    result.piece_queries = keys.piece_queries();
    result.dq = result.reserve<float>(rows * keys.head_size);
  } else {
    result.queries = query_pass("backward_queries", choose(kQueryVariants, p, device), p, device);
  }
  return result;
}

}  // namespace sf::cuda::attention::hopper
