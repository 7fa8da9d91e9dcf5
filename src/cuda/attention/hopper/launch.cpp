#include <algorithm>
#include <initializer_list>
#include <numbers>

#include "core/text.hpp"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/attention/hopper/plan.hpp"
#include "cuda/driver/framed_map.hpp"

namespace sf::cuda::attention::hopper {
namespace {

constexpr const char* kRowImage = "attention/hopper/rows_sm90";

PerHead per_head(const Tensor& tensor) { return {tensor.at<float>(), tensor.strides[0]}; }

// Never zero, which would turn a masked score of -inf into NaN.
float log2_scale(const Attention& p) { return std::max(p.scale * std::numbers::log2e_v<float>, 1e-30F); }

Schedule schedule_of(const Attention& p, const Pass& pass, const Resources& resources, int32_t* counter) {
  Schedule schedule = pass.schedule;
  if (pass.claims) schedule.claimed = counter;
  if (needs_survey(p)) schedule.survey = resources[pass.survey];
  return schedule;
}

LaunchShape row_kernel_shape(int64_t blocks) {
  return {.blocks = blocks, .threads = kRowKernelThreads, .overlaps_prior = true};
}

// Gathers the survey kernel's tasks.
class Survey {
 public:
  Survey(const Attention& p, int block_queries)
      : params_{.sequences = p.placement<int32_t>(), .block_queries = block_queries} {}

  void list(const Pass& pass, bool of_keys, const Resources& resources, int32_t* counter) {
    if (!pass) return;
    params_.lists[params_.list_count++] = {
        .entries = resources[pass.survey],
        .counter = counter,
        .tiling = pass.tiling,
        .capacity = static_cast<int32_t>(pass.tiling.heads.quotient(pass.schedule.tiles)),
        .of_keys = of_keys ? 1 : 0};
    ++blocks_;
  }

  void clear(const Tensor& zeros, bool of_keys, const Tensor& lse = {}) {
    if (!(of_keys ? params_.sequences.keys : params_.sequences.queries).ragged()) return;
    const int64_t blocks = zeros.shape[0] * ceil_div(zeros.shape[1], kRowKernelRows);
    params_.clearings[clearings_++] = {.zeros = rows_of(zeros),
                                       .lse = rows_of_lse(lse),
                                       .heads = static_cast<int32_t>(zeros.shape[2]),
                                       .size = static_cast<int32_t>(zeros.shape[3]),
                                       .of_keys = of_keys ? 1 : 0,
                                       .blocks = static_cast<int32_t>(blocks)};
    blocks_ += blocks;
  }

  void launch(const Stream& stream) const {
    stream.launch("attention/hopper/survey_sm90", "sf_attention_survey_sm90", row_kernel_shape(blocks_), params_);
  }

 private:
  SurveyParams params_;
  int clearings_ = 0;
  int64_t blocks_ = 0;
};

// Where the pass over keys writes `gradient`: there, or in parts in the workspace.
Tensor in_parts(Tensor gradient, int parts, std::byte* scratch) {
  if (parts == 1) return gradient;
  const auto& shape = gradient.shape;
  gradient.data = scratch;
  gradient.shape[2] *= parts;
  gradient.strides = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
  return gradient;
}

void add_parts(const Stream& stream, const AttentionBackward& p, const Tensor& dk, const Tensor& dv, int parts) {
  const PartParams params{.sums = {{dk.data, rows_of(p.dk), static_cast<int32_t>(p.head_size)},
                                   {dv.data, rows_of(p.dv), static_cast<int32_t>(p.value_size)}},
                          .batch = static_cast<int32_t>(p.k.shape[0]),
                          .rows = static_cast<int32_t>(p.keys),
                          .heads = static_cast<int32_t>(p.kv_heads),
                          .parts = parts};
  const int64_t chunks = std::max(p.dk.elements(), p.dv.elements()) / 8;
  stream.launch(kRowImage, concat("sf_attention_add_parts_sm90_", short_name(p.q.dtype)),
                row_kernel_shape(2 * ceil_div(chunks, kRowKernelThreads)), params);
}

BackwardParams backward_params(const AttentionBackward& p, const Pass& pass, const SumRows& rows,
                               const Schedule& schedule) {
  return {.q = framed_map(p.q, pass.query_box, p.ragged_queries()),
          .k = framed_map(p.k, pass.key_box, p.ragged_keys()),
          .v = framed_map(p.v, pass.key_box, p.ragged_keys()),
          .dout = framed_map(p.dout, pass.query_box, p.ragged_queries()),
          .dq = rows_of(p.dq),
          .sums = rows.sums,
          .schedule = schedule,
          .shape = rows.shape,
          .scale = p.scale,
          .log2_scale = log2_scale(p)};
}

}  // namespace

void launch(const AttentionForward& p, const ForwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const Pass& pass = plan.pass;
  int32_t* counter = resources[plan.counter];
  const ForwardParams params{.q = framed_map(p.q, pass.query_box, p.ragged_queries()),
                             .k = framed_map(p.k, pass.key_box, p.ragged_keys()),
                             .v = framed_map(p.v, pass.key_box, p.ragged_keys()),
                             .out = rows_of(p.out),
                             .lse = rows_of_lse(p.lse),
                             .sinks = per_head(p.sinks),
                             .schedule = schedule_of(p, pass, resources, counter),
                             .shape = shape_of(p),
                             .log2_scale = log2_scale(p)};
  if (needs_survey(p)) {
    Survey survey(p, 1);
    survey.list(pass, false, resources, counter);
    survey.clear(p.out, false, p.lse);
    survey.launch(stream);
  } else if (pass.claims) {
    stream.fill_zero(counter, sizeof *counter);
  }
  stream.launch(pass.image, pass.kernel, pass.shape, params);
}

void launch(const AttentionBackward& p, const BackwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const char* dtype = short_name(p.q.dtype);
  const LaunchShape by_rows = row_kernel_shape(p.batch * p.heads * ceil_div(plan.padded_queries, kRowKernelRows));
  int32_t* counters = resources[plan.counters];
  const Tensor dk = in_parts(p.dk, plan.parts, resources[plan.dk_parts]);
  const Tensor dv = in_parts(p.dv, plan.parts, resources[plan.dv_parts]);
  const SumRows rows{.sums = {.log2_sum = resources[plan.log2_sum],
                              .delta = resources[plan.delta],
                              .dq = plan.queries ? nullptr : resources[plan.dq],
                              .block_queries = plan.keys.query_box,
                              .dq_width = plan.dq_width},
                     .queries = p.placement<int32_t>().queries,
                     .shape = shape_of(p, plan.padded_queries),
                     .sequences = static_cast<int32_t>(p.sequences)};

  if (needs_survey(p)) {
    Survey survey(p, rows.sums.block_queries);
    survey.list(plan.keys, true, resources, counters);
    survey.list(plan.queries, false, resources, counters + 1);
    survey.clear(p.dq, false);
    survey.clear(dk, true);
    survey.clear(dv, true);
    survey.launch(stream);
  }
  stream.launch(kRowImage, concat("sf_attention_prepare_sm90_", dtype), by_rows,
                PrepareParams{.rows = rows,
                              .out = rows_of(p.out),
                              .dout = rows_of(p.dout),
                              .lse = rows_of_lse(p.lse),
                              .dlse = rows_of_lse(p.dlse),
                              .counters = counters});
  if (p.dsinks) {
    stream.launch(kRowImage, "sf_attention_sinks_sm90", row_kernel_shape(p.heads),
                  SinkParams{.sums = rows.sums,
                             .shape = rows.shape,
                             .sinks = per_head(p.sinks),
                             .dsinks = per_head(p.dsinks),
                             .batch = static_cast<int32_t>(p.batch)});
  }

  BackwardParams of_keys = backward_params(p, plan.keys, rows, schedule_of(p, plan.keys, resources, counters));
  of_keys.dk = rows_of(dk);
  of_keys.dv = rows_of(dv);
  of_keys.shape.group = Divisor::of(p.group() / plan.parts);
  of_keys.parts = Divisor::of(plan.parts);
  stream.launch(plan.keys.image, plan.keys.kernel, plan.keys.shape, of_keys);
  if (plan.parts > 1) add_parts(stream, p, dk, dv, plan.parts);

  if (const Pass& pass = plan.queries) {
    stream.launch(pass.image, pass.kernel, pass.shape,
                  backward_params(p, pass, rows, schedule_of(p, pass, resources, counters + 1)));
    return;
  }
  stream.launch(kRowImage, concat("sf_attention_round_dq_sm90_", dtype), by_rows,
                RoundParams{.rows = rows, .dq = rows_of(p.dq), .piece_queries = plan.piece_queries, .scale = p.scale});
}

}  // namespace sf::cuda::attention::hopper
