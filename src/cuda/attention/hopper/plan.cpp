#include "cuda/attention/hopper/plan.hpp"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/expect.hpp"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/driver/framed_map.hpp"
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

// The sizes of the smallest variants that hold a problem's.
std::pair<int, int> padded_sizes(const Attention& p) {
  const auto* fits = std::ranges::find_if(kForwardVariants, [&](const QueryConfig& variant) {
    return variant.head_size >= p.head_size && variant.value_size >= p.value_size;
  });
  return {fits->head_size, fits->value_size};
}

bool has_sizes_of(const auto& variant, const Attention& p) {
  return std::pair(variant.head_size, variant.value_size) == padded_sizes(p);
}

void expect_loadable(const Tensor& tensor, bool ragged) {
  expect_mappable(tensor);
  if (ragged) expect_frameable(tensor);
}

void expect_supported(const Attention& p) {
  expect_loadable(p.q, p.ragged_queries());
  expect_loadable(p.k, p.ragged_keys());
  expect_loadable(p.v, p.ragged_keys());
  expect_contiguous_along(p.out, 3, 16);
}

// `tiling` comes with what depends on the kernel.
void schedule(Pass& pass, Plan& plan, const Attention& p, Tiling tiling, bool of_keys, const Device& device) {
  // Each half of L2 keeps its own copy of what its multiprocessors read, and other data pass through as well.
  constexpr int kL2Parts = 12;
  constexpr int kClosingL2Parts = 8;
  constexpr int kClosingTilesPerBlock = 4;
  tiling.section_bytes = static_cast<int32_t>(device.l2_bytes / kL2Parts);
  tiling.closing_bytes = kClosingL2Parts * tiling.section_bytes;
  tiling.closing_tiles = kClosingTilesPerBlock * device.multiprocessors;
  if (of_keys && p.window_right >= 0 && pass.schedule.route != Route::kHeadByHead) {
    // Each causal tile of keys starts further into the queries than the one before. With two tiles for each block in a
    // section, it is claimed just as that one gets there, and the two share their loads whatever L2 can hold. If all go
    // up, a few less keep it safely ahead.
    tiling.section_tiles = (pass.schedule.route == Route::kDownThenUp ? 4 : 3) * device.multiprocessors / 2;
    tiling.closing_tiles = 2 * device.multiprocessors;
    tiling.closing_bytes = std::numeric_limits<int32_t>::max();
  }
  if (!p.banded()) tiling.section_bytes = tiling.closing_bytes = 0;  // equal tiles simply go head by head

  const int64_t length = of_keys ? p.keys : p.queries;
  const bool packed = static_cast<bool>(of_keys ? p.cu_seqlens_k : p.cu_seqlens_q);
  const int64_t entries = packed ? length / tiling.rows + p.sequences : p.sequences * ceil_div(length, tiling.rows);
  const int64_t tiles = entries * tiling.heads.value;
  if (tiles >= kMaxTiles) unsupported(of_keys ? "k" : "q", "got ", tiles, " tiles, expected under 2^30 on a GPU");
  pass.tiling = tiling;
  pass.schedule.tiles = static_cast<int32_t>(tiles);
  pass.shape.blocks = std::min<int64_t>(tiles, device.multiprocessors);
  pass.schedule.blocks = Divisor::of(std::max<int64_t>(pass.shape.blocks, 1));
  pass.claims = (p.banded() || p.ragged()) && tiles > pass.shape.blocks;
  if (needs_survey(p)) {
    pass.schedule.order.heads = tiling.heads;
    pass.survey = plan.reserve<Entry>(entries);
  } else {
    pass.schedule.order = tiling.order(static_cast<int>(p.batch * tiling.heads.value), static_cast<int>(length),
                                       static_cast<int>(of_keys ? p.queries : p.keys));
  }
}

LaunchShape block_of(int maths_warpgroups) {
  return {.threads = (1 + maths_warpgroups) * kWarpgroupThreads, .shared_bytes = kSharedBytes, .overlaps_prior = true};
}

std::string kernel_name(const char* stem, const Attention& p, const char* variant) {
  return concat("sf_attention_", stem, "_sm90_", short_name(p.q.dtype), "_", variant);
}

// Most packed queries lie in the longer sequences: with lengths spread as in a geometric distribution, they meet twice
// the keys that the mean length suggests.
double keys_per_query(const Attention& p) {
  return (p.cu_seqlens_k && p.sequences > 1 && p.window_left < 0 ? 2 : 1) * p.scores() /
         static_cast<double>(p.sequences * p.typical_queries() * p.heads);
}

// Taller tiles run faster, but pad more rows, waste more of a diagonal and leave more multiprocessors idle.
double estimated_cost(const QueryConfig& variant, const Attention& p, const Device& device) {
  const int64_t tiles = p.sequences * p.heads * ceil_div(p.typical_queries(), variant.queries);
  const int edges = (p.window_left >= 0 ? 1 : 0) + (p.window_right >= 0 ? 1 : 0);
  return static_cast<double>(ceil_div(tiles, device.multiprocessors) * variant.queries * variant.cost_per_row) *
         (keys_per_query(p) + edges * variant.queries / 2.0);
}

// A tile's height decides where its key blocks start, and so the rounding: with `any_batch` it goes by size alone.
const Variant<QueryConfig>& choose(std::span<const Variant<QueryConfig>> variants, const Attention& p,
                                   const Device& device, bool any_batch = false) {
  return *std::ranges::min_element(variants, {}, [&](const QueryConfig& variant) {
    return std::pair(!has_sizes_of(variant, p), any_batch ? variant.queries : estimated_cost(variant, p, device));
  });
}

const Variant<KeyConfig>& choose_key_variant(const AttentionBackward& p) {
  return *std::ranges::find_if(kKeyVariants, [&](const KeyConfig& variant) {
    return has_sizes_of(variant, p) &&
           keys_per_query(p) >= (p.banded() ? variant.banded_pays_from : variant.pays_from) &&
           !(variant.sums_dq() && p.deterministic);
  });
}

Pass query_pass(const char* stem, const Variant<QueryConfig>& variant, Plan& plan, const Attention& p,
                const Device& device) {
  Pass pass{.image = concat("attention/hopper/", stem, "_sm90"),
            .kernel = kernel_name(stem, p, variant.name),
            .query_box = kMmaRows,
            .key_box = variant.keys,
            .shape = block_of(variant.queries / kMmaRows)};
  const Tiling tiling{.heads = Divisor::of(p.heads),
                      .rows = variant.queries,
                      .sharing = static_cast<int32_t>(p.group()),
                      .row_bytes = static_cast<int32_t>((p.head_size + p.value_size) * size_of(p.k.dtype))};
  schedule(pass, plan, p, tiling, false, device);
  return pass;
}

// With too few tiles of keys to keep every multiprocessor busy to the end, each is shared out by query heads.
int group_parts(const KeyConfig& variant, const Attention& p, const Device& device) {
  constexpr int64_t kLeastSteps = 4;  // for a part to be worth the pass that sums the parts
  const int64_t tiles = p.sequences * p.kv_heads * ceil_div(p.typical_keys(), variant.keys);
  const int64_t steps = p.group() * ceil_div(p.typical_queries(), variant.queries);
  const int64_t enough = (p.banded() ? 2 : 1) * device.multiprocessors * 7 / 8;  // a causal tile takes up to two means
  int parts = 1;
  for (int more = 2; more <= p.group() && tiles * parts < enough && steps >= more * kLeastSteps; ++more) {
    if (p.group() % more == 0) parts = more;
  }
  return parts;
}

// Without grouped heads, tiles that all go up stay close enough. Which ones would go down depends on the batch, and
// changes the rounding of dk and dv, so that is left to the variants whose bits vary anyway.
Route route_of(const KeyConfig& variant, int parts, const Attention& p) {
  if (p.window_right < 0) return Route::kUp;
  if (p.window_left >= 0 && 2 * (p.window_left + p.window_right) < p.queries) return Route::kHeadByHead;
  return variant.sums_dq() && p.group() > parts ? Route::kDownThenUp : Route::kUp;
}

Pass key_pass(const Variant<KeyConfig>& variant, int parts, Plan& plan, const Attention& p, const Device& device) {
  Pass pass{.image = concat("attention/hopper/backward_", variant.head_size > 128 ? "wide_" : "", "keys_sm90"),
            .kernel = kernel_name("backward_keys", p, variant.name),
            .query_box = variant.queries,
            .key_box = variant.keys,
            .shape = block_of(2)};
  pass.schedule.route = route_of(variant, parts, p);
  const int64_t head_bytes = (p.head_size + p.value_size) * size_of(p.q.dtype) +
                             (variant.sums_dq() ? p.head_size * size_of(DType::kFloat32) : 0);
  const Tiling tiling{.heads = Divisor::of(p.kv_heads * parts),
                      .rows = variant.keys,
                      .sharing = 1,
                      .row_bytes = static_cast<int32_t>(std::min(p.group() / parts * head_bytes, device.l2_bytes))};
  schedule(pass, plan, p, tiling, true, device);
  return pass;
}

}  // namespace

const char* refusal(const Attention& p) {
  if (p.mask || p.bias) return "a mask or a bias runs on the portable kernels";
  if (p.softcap > 0 || p.alibi_slopes) return "softcap and ALiBi run on the portable kernels";
  if (p.dropout_share > 0) return "dropout runs on the portable kernels";
  if (p.chunk > 0) return "chunked attention runs on the portable kernels";
  if (p.page_table) return "many queries over a paged cache run on the portable kernels";
  return nullptr;
}

Shape shape_of(const Attention& p, int padded_queries) {
  const Reach<int32_t> reach = p.reach<int32_t>();
  return {.queries = static_cast<int32_t>(p.queries),
          .keys = static_cast<int32_t>(p.keys),
          .query_frame = p.ragged_queries() ? kFrameRows : static_cast<int32_t>(p.queries),
          .key_frame = p.ragged_keys() ? kFrameRows : static_cast<int32_t>(p.keys),
          .heads = static_cast<int32_t>(p.heads),
          .group = Divisor::of(p.group()),
          .head_size = static_cast<int32_t>(p.head_size),
          .value_size = static_cast<int32_t>(p.value_size),
          .left = reach.left,
          .right = reach.right,
          .top_left = reach.top_left,
          .padded_queries = padded_queries};
}

ForwardPlan plan(const AttentionForward& p, const Device& device) {
  expect_supported(p);
  ForwardPlan result;
  result.pass = query_pass("forward", choose(kForwardVariants, p, device, p.batch_invariant), result, p, device);
  result.kernel = result.pass.kernel;
  if (result.pass.claims || needs_survey(p)) result.counter = result.reserve<int32_t>(1);
  return result;
}

BackwardPlan plan(const AttentionBackward& p, const Device& device) {
  expect_supported(p);
  expect_loadable(p.dout, p.ragged_queries());
  for (const Tensor* output : {&p.dq, &p.dk, &p.dv}) expect_contiguous_along(*output, 3, 16);
  BackwardPlan result;
  const auto& keys = choose_key_variant(p);
  result.parts = group_parts(keys, p, device);
  result.keys = key_pass(keys, result.parts, result, p, device);
  result.kernel = result.keys.kernel;

  const int64_t padded = round_up(p.queries, keys.queries) + (p.cu_seqlens_q ? p.sequences * keys.queries : 0);
  if (padded >= 2 * kMaxLength) unsupported("q", "got ", p.sequences, " sequences, expected under 2^22 on this GPU");
  result.padded_queries = static_cast<int>(padded);
  const int64_t rows = p.batch * p.heads * padded;
  result.counters = result.reserve<int32_t>(kMaxPasses);
  result.log2_sum = result.reserve<float>(rows);
  result.delta = result.reserve<float>(rows);
  if (result.parts > 1) {
    result.dk_parts = result.reserve<std::byte>(result.parts * p.dk.bytes());
    result.dv_parts = result.reserve<std::byte>(result.parts * p.dv.bytes());
  }
  if (keys.sums_dq()) {
    result.dq_width = keys.dq_width();
    result.piece_queries = keys.piece_queries();
    result.dq = result.reserve<float>(rows * keys.dq_width());
  } else {
    result.queries = query_pass("backward_queries", choose(kQueryVariants, p, device), result, p, device);
  }
  return result;
}

}  // namespace sf::cuda::attention::hopper
