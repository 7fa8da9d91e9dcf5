#include "cuda/attention/portable/plan.hpp"

#include <algorithm>

#include "core/expect.hpp"
#include "core/text.hpp"
#include "cuda/attention/portable/params.hpp"
#include "cuda/attention/portable/variants.hpp"

namespace sf::cuda::attention::portable {
namespace {

template <class Config>
struct Variant : Config {
  const char* name;
};

#define SF_ROW(NAME, ...) {{__VA_ARGS__}, #NAME},
constexpr Variant<ForwardConfig> kForwardVariants[] = {SF_PORTABLE_FORWARD_VARIANTS(SF_ROW)};
constexpr Variant<BackwardConfig> kBackwardVariants[] = {SF_PORTABLE_BACKWARD_VARIANTS(SF_ROW)};
#undef SF_ROW

constexpr int kColumnAxis = 3;
constexpr int kChunkBytes = 16;
constexpr int kChunkElements = kChunkBytes / kElementBytes;

void expect_aligned(std::initializer_list<const Tensor*> rows) {
  for (const Tensor* tensor : rows) expect_contiguous_along(*tensor, kColumnAxis, kChunkBytes);
}

const auto& choose(const auto& variants, const Attention& p) {
  const bool options = p.softcap != 0 || p.alibi_slopes || p.mask || p.bias || p.dropout_share > 0 || p.page_table;
  const int64_t least = std::min(p.head_size, p.value_size);
  const int64_t most = std::max(p.head_size, p.value_size);
  return *std::ranges::find_if(variants, [&](const auto& variant) {
    return variant.head_size >= most && (variant.options || (!options && variant.head_size - least < kRunColumns));
  });
}

std::string kernel_name(const char* pass, const Attention& p, const char* variant) {
  return concat("sf_attention_", pass, "_portable_", short_name(p.q.dtype), "_", variant);
}

// A line to a section.
Tiling tiling_of(const Attention& p, const Tensor& cu_seqlens, int64_t length, int64_t heads, int rows) {
  const int64_t tiles = ceil_div(length, rows) + (cu_seqlens ? p.sequences : 0);
  return {.rows = rows,
          .tiles = static_cast<int32_t>(tiles),
          .heads = static_cast<int32_t>(heads),
          .lines = static_cast<int32_t>((cu_seqlens ? 1 : p.sequences) * heads),
          .section = 1,
          .reversed = 0};
}

// Even sections, as wide as a part of L2 allows; `sharing` lines in a row stream the same `bytes`. When the `resident`
// blocks are renewed only a few times, a long tile that starts late costs more than misses do, and sections are wider.
int32_t section_of(const Tiling& tiling, int64_t bytes, int64_t sharing, int64_t resident, const Device& device) {
  constexpr int kL2Parts = 3;
  constexpr int kFewRounds = 8;
  if (tiling.count() == 0) return 1;
  const int64_t groups = tiling.lines / sharing;
  int64_t sections = ceil_div(groups, std::max<int64_t>(device.l2_bytes / kL2Parts / std::max<int64_t>(bytes, 1), 1));
  if (tiling.count() < kFewRounds * resident) {
    sections = std::clamp<int64_t>(tiling.count() / (2 * resident), 1, sections);
  }
  return static_cast<int32_t>(ceil_div(groups, sections) * sharing);
}

// Shares the steps of each tile of keys among as many blocks as ends the pass soonest. A block has a multiprocessor to
// itself, so a few key heads or a short run of keys would otherwise leave most of them idle.
void share_steps(BackwardPlan& plan, const AttentionBackward& p, const BackwardConfig& config, const Device& device) {
  constexpr int kEnoughRounds = 4;
  constexpr int kMostQueryParts = 32;
  constexpr double kBlockSteps = 6;  // what a block's start, its end and the sum of its parts are worth
  const int64_t tiles = p.sequences * p.kv_heads * ceil_div(p.typical_keys(), config.keys);
  if (tiles == 0 || tiles >= kEnoughRounds * device.multiprocessors) return;

  const double mean = p.scores() / static_cast<double>(tiles * config.keys * config.queries);
  const auto all = static_cast<double>(p.group() * ceil_div(p.typical_queries(), config.queries));
  const double longest = std::min(all, 2 * mean);
  const auto cost = [&](int parts) {
    const auto rounds = static_cast<double>(ceil_div(tiles * parts, device.multiprocessors));
    return std::max(rounds * (mean / parts + kBlockSteps), longest / parts + kBlockSteps) +
           (parts > 1 ? kBlockSteps : 0);
  };
  const auto consider = [&](int head_parts, int query_parts) {
    constexpr double kWorthwhile = 0.9;
    if (cost(head_parts * query_parts) >= kWorthwhile * cost(plan.parts())) return;
    plan.head_parts = head_parts;
    plan.query_parts = query_parts;
  };
  const int64_t most = 2 * kEnoughRounds * device.multiprocessors / tiles;
  for (int parts = 2; parts <= std::min(p.group(), most); ++parts) {
    if (p.group() % parts == 0) consider(parts, 1);
  }
  const int head_parts = plan.head_parts;
  for (int parts = 2; parts <= std::min<int64_t>(kMostQueryParts, most / head_parts); parts *= 2) {
    consider(head_parts, parts);
  }
}

// Whether every 8 keys of a tile are 16 aligned bytes of a bias or of its gradient.
bool lies_in_chunks(const Tensor& tensor, const Attention& p) {
  return tensor && tensor.dtype == p.q.dtype && !p.cu_seqlens_k && !p.key_starts &&
         divides_into_chunks(tensor, kChunkElements);
}

SummaryPlan plan_summary(Plan& plan, const Tensor& tensor, int queries, int keys) {
  if (tensor.elements() == 0) return {};
  const auto cells = [&](int axis, int size) { return static_cast<int32_t>(ceil_div(tensor.shape[axis], size)); };
  const Extents extents{cells(0, 1), cells(1, 1), cells(2, queries), cells(3, keys)};
  return {.cells = extents, .queries = queries, .keys = keys, .flags = plan.reserve<uint8_t>(extents.count())};
}

bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

BiasGradientPlan plan_bias_gradient(Plan& plan, const AttentionBackward& p, const Device& device) {
  using Way = BiasGradientPlan::Way;
  constexpr int kBlocksPerMultiprocessor = 4;
  BiasGradientPlan result;
  const Tensor& dbias = p.dbias;
  if (dbias.elements() == 0) return result;

  // With a softcap, the backward kernel's dS is the gradient from before the cap.
  if (dbias.elements() == p.batch * p.heads * p.queries * p.keys && lies_in_chunks(dbias, p) && p.softcap == 0) {
    const bool skips = p.banded() || p.ragged() || p.mask;
    result.way = skips ? Way::kCleared : Way::kFused;
    if (!skips || is_dense(dbias)) return result;
  }

  const int64_t sizes[] = {p.sequences, p.heads, p.queries, p.keys};
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t tile = axis < 2 ? 1 : kBiasTile;
    const auto tiles = static_cast<int32_t>(ceil_div(sizes[axis], tile));
    const bool broadcast = dbias.shape[axis] == 1;
    result.tiles.of[axis] = broadcast ? 1 : tiles;
    result.terms.of[axis] = broadcast ? tiles : 1;
    result.partial_sizes.of[axis] =
        static_cast<int32_t>(broadcast ? std::clamp<int64_t>(sizes[axis], 1, tile) : sizes[axis]);
  }
  const int64_t wanted = kBlocksPerMultiprocessor * device.multiprocessors / result.tiles.count();
  result.shares = static_cast<int>(std::max<int64_t>(std::min(wanted, result.terms.count()), 1));
  result.summary = plan_summary(plan, p.mask ? p.mask : p.bias, kBiasTile, kBiasTile);
  const int64_t partial = result.shares * result.partial_sizes.count();
  result.way = partial == dbias.elements() ? Way::kDirect : Way::kSummed;
  if (result.way == Way::kSummed) result.partial = plan.reserve<float>(partial);
  return result;
}

}  // namespace

ForwardPlan plan(const AttentionForward& p, const Device& device) {
  expect_aligned({&p.q, &p.k, &p.v, &p.out});
  const auto& variant = choose(kForwardVariants, p);
  ForwardPlan result;
  result.kernel = kernel_name("forward", p, variant.name);
  result.tiling = tiling_of(p, p.cu_seqlens_q, p.queries, p.heads, variant.queries);
  result.tiling.reversed = 1;
  const int64_t streamed = p.keys * (p.head_size + p.value_size) * kElementBytes;
  result.tiling.section =
      p.banded() ? section_of(result.tiling, streamed, p.group(), 2 * device.multiprocessors, device) : 1;
  result.summary = plan_summary(result, p.mask ? p.mask : p.bias, variant.queries, variant.keys);
  result.stages_bias = lies_in_chunks(p.bias, p);
  result.shape = {.blocks = result.tiling.count(),
                  .threads = kTeamThreads,
                  .shared_bytes = variant.shared_bytes(result.stages_bias)};
  return result;
}

BackwardPlan plan(const AttentionBackward& p, const Device& device) {
  expect_aligned({&p.q, &p.k, &p.v, &p.out, &p.dout, &p.dq, &p.dk, &p.dv});
  const auto& variant = choose(kBackwardVariants, p);
  BackwardPlan result;
  result.kernel = kernel_name("backward", p, variant.name);
  result.options = variant.options;
  share_steps(result, p, variant, device);
  result.tiling = tiling_of(p, p.cu_seqlens_k, p.keys, p.kv_heads * result.parts(), variant.keys);
  const int64_t streamed = p.group() * p.queries * (3 * p.head_size + p.value_size) * kElementBytes / result.parts();
  result.tiling.section =
      p.banded() || p.deterministic ? section_of(result.tiling, streamed, 1, device.multiprocessors, device) : 1;
  result.stages_bias = lies_in_chunks(p.bias, p);
  result.shape = {.blocks = result.tiling.count(), .threads = 2 * kTeamThreads, .shared_bytes = variant.shared_bytes()};

  const int64_t rows = p.batch * p.heads * p.queries;
  result.lse = result.reserve<float>(rows);
  result.delta = result.reserve<float>(rows);
  result.dq_tiling = tiling_of(p, p.cu_seqlens_q, p.queries, p.heads, variant.queries);
  result.dq_patches = static_cast<int>(ceil_div(p.head_size, DqSum::kPatchColumns));
  result.dq =
      result.reserve<float>(result.dq_tiling.count() * variant.queries * result.dq_patches * DqSum::kPatchColumns);
  if (p.deterministic) result.turns = result.reserve<uint32_t>(1 + result.tiling.count() * kTeamWarps);
  result.zero_bytes = static_cast<int64_t>(result.workspace_bytes - result.dq.offset);

  if (result.parts() > 1) {
    result.dk_parts = result.reserve<uint16_t>(result.parts() * p.dk.elements());
    result.dv_parts = result.reserve<uint16_t>(result.parts() * p.dv.elements());
  }
  result.dbias = plan_bias_gradient(result, p, device);
  if (result.dbias.way != BiasGradientPlan::Way::kFused) {
    result.summary = plan_summary(result, p.mask ? p.mask : p.bias, variant.queries, variant.keys);
  }
  return result;
}

}  // namespace sf::cuda::attention::portable
