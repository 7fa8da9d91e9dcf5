#include <algorithm>
#include <numbers>

#include "core/text.hpp"
#include "cuda/attention/portable/params.hpp"
#include "cuda/attention/portable/plan.hpp"
#include "cuda/attention/portable/variants.hpp"

namespace sf::cuda::attention::portable {
namespace {

using Way = BiasGradientPlan::Way;

constexpr const char* kRowImage = "attention/portable/rows";
constexpr const char* kBiasImage = "attention/portable/bias_gradient";
constexpr float kLog2E = std::numbers::log2e_v<float>;

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

std::string kernel_name(const char* stem, const Attention& p) {
  return concat("sf_attention_", stem, "_portable_", short_name(p.q.dtype));
}

Input input_of(const Tensor& tensor) {
  const auto bytes = [&](int axis) { return tensor.strides[axis] * kElementBytes; };
  return {{tensor.data, bytes(0), bytes(1), bytes(2)}, narrow(tensor.shape[3])};
}

LaunchShape shape_for(int64_t threads) {
  return {.blocks = ceil_div(threads, kRowKernelThreads), .threads = kRowKernelThreads};
}

// Row-major, with stride 0 for an axis of size 1.
void set_strides(int64_t (&strides)[4], const Extents& extents) {
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; stride *= extents.of[axis--]) strides[axis] = extents.of[axis] > 1 ? stride : 0;
}

Summary summarise(const Stream& stream, const Attention& p, const SummaryPlan& plan, const Resources& resources) {
  constexpr int kMaskChunk = 16;
  Summary summary{};
  if (plan.cells.count() == 0) return summary;
  summary.cells = resources[plan.flags];
  set_strides(summary.strides, plan.cells);

  const Tensor& tensor = p.mask ? p.mask : p.bias;
  const auto mask_source =
      divides_into_chunks(p.mask, kMaskChunk) ? SummaryParams::kMaskInChunks : SummaryParams::kMask;
  stream.launch(kRowImage, "sf_attention_summary_portable", shape_for(32 * plan.cells.count()),
                SummaryParams{.tensor = operand<4>(tensor),
                              .flags = summary.cells,
                              .cells = plan.cells,
                              .queries = narrow(tensor.shape[2]),
                              .keys = narrow(tensor.shape[3]),
                              .cell_queries = plan.queries,
                              .cell_keys = plan.keys,
                              .source = p.mask ? mask_source : SummaryParams::kBias});
  return summary;
}

Scoring scoring_of(const Attention& p, const Summary& summary, bool stages_bias) {
  return {.sequences = p.placement<int32_t>(),
          .reach = p.reach<int32_t>(),
          .heads = narrow(p.heads),
          .group = Divisor::of(p.group()),
          .scale = p.scale,
          .log2_scale = std::max(p.scale * kLog2E, 1e-30F),  // zero would turn a hidden score into NaN
          .softcap = p.softcap,
          .softcap_rate = p.softcap == 0 ? 0 : std::min(p.scale / p.softcap, 1e38F),
          .slopes = operand<2>(p.alibi_slopes),
          .mask = operand<4>(p.mask),
          .bias = operand<4>(p.bias),
          .stages_bias = stages_bias ? 1 : 0,
          .summary = summary,
          .dropout = p.dropout()};
}

void prepare(const Stream& stream, const AttentionBackward& p, const BackwardPlan& plan, const RowSums& sums,
             void* zeros) {
  const int64_t blocks = std::max<int64_t>(ceil_div(p.queries, kRowKernelThreads / kPrepareLanes), 1);
  stream.launch(kRowImage, kernel_name("prepare", p),
                {.blocks = std::max<int64_t>(p.batch * p.heads * blocks, 1), .threads = kRowKernelThreads},
                PrepareParams{.out = rows_of(p.out),
                              .dout = rows_of(p.dout),
                              .lse = rows_of_lse(p.lse),
                              .dlse = rows_of_lse(p.dlse),
                              .sums = sums,
                              .zeros = zeros,
                              .zero_bytes = plan.zero_bytes,
                              .batch = narrow(p.batch),
                              .queries = narrow(p.queries),
                              .heads = narrow(p.heads),
                              .value_size = narrow(p.value_size),
                              .blocks = narrow(blocks),
                              .lse_factor = plan.options ? 1 : kLog2E});
}

// Where the backward kernel writes dk or dv.
Rows rows_of_parts(const Tensor& gradient, int parts, uint16_t* workspace) {
  if (parts == 1) return rows_of(gradient);
  const int64_t row = gradient.shape[2] * parts * gradient.shape[3];
  return {workspace, gradient.shape[1] * row, row, gradient.shape[3]};
}

void sum_parts(const Stream& stream, const AttentionBackward& p, const BackwardPlan& plan, const Resources& resources) {
  const Extents chunks{narrow(p.k.shape[0]), narrow(p.keys), narrow(p.kv_heads),
                       narrow((p.head_size + p.value_size) / 8)};
  stream.launch(kRowImage, kernel_name("sum_parts", p), shape_for(chunks.count()),
                PartSumParams{.gradients = {{rows_of(p.dk), resources[plan.dk_parts], narrow(p.head_size)},
                                            {rows_of(p.dv), resources[plan.dv_parts], narrow(p.value_size)}},
                              .chunks = chunks,
                              .parts = plan.parts()});
}

void differentiate_bias(const Stream& stream, const AttentionBackward& p, const BiasGradientPlan& plan,
                        const RowSums& sums, const Resources& resources) {
  const Extents& partial = plan.partial_sizes;
  Operand<4> target = operand<4>(p.dbias);
  if (plan.way == Way::kSummed) {
    target = {.data = resources[plan.partial], .strides = {}, .type = FloatType::kFloat32};
    set_strides(target.strides, partial);
  }
  const Summary summary = summarise(stream, p, plan.summary, resources);
  stream.launch(kBiasImage, kernel_name("bias_gradient", p),
                {.blocks = plan.shares * plan.tiles.count(), .threads = kTeamThreads, .shared_bytes = kBiasSharedBytes},
                BiasGradientParams{.q = input_of(p.q),
                                   .k = input_of(p.k),
                                   .v = input_of(p.v),
                                   .dout = input_of(p.dout),
                                   .scoring = scoring_of(p, summary, false),
                                   .sums = sums,
                                   .target = target,
                                   .share_stride = partial.count(),
                                   .tiles = plan.tiles,
                                   .terms = plan.terms,
                                   .shares = plan.shares,
                                   .rows = partial.of[2],
                                   .columns = partial.of[3]});
  if (plan.way != Way::kSummed) return;

  constexpr int kTermsOfOneLane = 64;
  const auto& shape = p.dbias.shape;
  const int lanes = plan.shares * partial.count() > kTermsOfOneLane * p.dbias.elements() ? 32 : 1;
  stream.launch(kBiasImage, "sf_attention_bias_sum_portable", shape_for(lanes * p.dbias.elements()),
                BiasSumParams{.dbias = operand<4>(p.dbias),
                              .partial = resources[plan.partial],
                              .share_stride = partial.count(),
                              .sizes = {narrow(shape[0]), narrow(shape[1]), narrow(shape[2]), narrow(shape[3])},
                              .shares = plan.shares,
                              .rows = partial.of[2],
                              .columns = partial.of[3],
                              .lanes = lanes});
}

}  // namespace

void launch(const AttentionForward& p, const ForwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const Summary summary = summarise(stream, p, plan.summary, resources);
  stream.launch("attention/portable/forward", plan.kernel, plan.shape,
                ForwardParams{.q = input_of(p.q),
                              .k = input_of(p.k),
                              .v = input_of(p.v),
                              .out = rows_of(p.out),
                              .lse = rows_of_lse(p.lse),
                              .scoring = scoring_of(p, summary, plan.stages_bias),
                              .tiling = plan.tiling,
                              .page_size = Divisor::of(std::max<int64_t>(p.k.shape[1], 1)),
                              .sinks = operand<1>(p.sinks)});
}

void launch(const AttentionBackward& p, const BackwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const RowSums sums{.lse = resources[plan.lse], .delta = resources[plan.delta]};
  const DqSum dq{.data = resources[plan.dq], .tiling = plan.dq_tiling, .patches = plan.dq_patches};
  const Way way = plan.dbias.way;
  const Scoring scoring = scoring_of(p, summarise(stream, p, plan.summary, resources), plan.stages_bias);

  if (way == Way::kCleared) stream.fill_zero(p.dbias.data, p.dbias.bytes());
  prepare(stream, p, plan, sums, dq.data);
  stream.launch("attention/portable/backward", plan.kernel, plan.shape,
                BackwardParams{.q = input_of(p.q),
                               .k = input_of(p.k),
                               .v = input_of(p.v),
                               .dout = input_of(p.dout),
                               .dk = rows_of_parts(p.dk, plan.parts(), resources[plan.dk_parts]),
                               .dv = rows_of_parts(p.dv, plan.parts(), resources[plan.dv_parts]),
                               .dbias = way == Way::kFused || way == Way::kCleared ? operand<4>(p.dbias) : Operand<4>{},
                               .scoring = scoring,
                               .tiling = plan.tiling,
                               .sharing = {.parts = Divisor::of(plan.parts()),
                                           .query_parts = Divisor::of(plan.query_parts),
                                           .heads = Divisor::of(p.group() / plan.head_parts)},
                               .sums = sums,
                               .dq = dq,
                               .turns = p.deterministic ? resources[plan.turns] : nullptr});
  stream.launch(kRowImage, kernel_name("round_dq", p), {.blocks = dq.tiling.count(), .threads = kTeamThreads},
                RoundParams{.dq = rows_of(p.dq),
                            .sum = dq,
                            .side = scoring.sequences.queries,
                            .sequences = narrow(p.sequences),
                            .head_size = narrow(p.head_size),
                            .scale = p.scale});

  if (plan.parts() > 1) sum_parts(stream, p, plan, resources);
  if (way == Way::kDirect || way == Way::kSummed) differentiate_bias(stream, p, plan.dbias, sums, resources);
  if (!p.dsinks) return;
  stream.launch(kRowImage, "sf_attention_sink_gradient_portable", {.blocks = p.heads, .threads = kSinkThreads},
                SinkGradientParams{.sinks = operand<1>(p.sinks),
                                   .dsinks = operand<1>(p.dsinks),
                                   .lse = rows_of_lse(p.lse),
                                   .delta = sums.delta,
                                   .batch = narrow(p.batch),
                                   .heads = narrow(p.heads),
                                   .queries = narrow(p.queries)});
}

}  // namespace sf::cuda::attention::portable
