#include <algorithm>
#include <numbers>

#include "core/text.hpp"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/attention/hopper/plan.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace sf::cuda::attention::hopper {
namespace {

constexpr const char* kRowImage = "attention/hopper/rows_sm90";

// Never zero, which would turn a masked score of -inf into NaN.
float log2_scale(const Attention& p) { return std::max(p.scale * std::numbers::log2e_v<float>, 1e-30F); }

Schedule schedule_of(const Pass& pass, int32_t* counter) {
  Schedule schedule = pass.schedule;
  if (pass.claims) schedule.claimed = counter;
  return schedule;
}

LaunchShape row_kernel_shape(int64_t blocks) {
  return {.blocks = blocks, .threads = kRowKernelThreads, .overlaps_prior = true};
}

void fill(const Stream& stream, const Tensor& zeros, const Tensor& lse = {}) {
  const FillParams params{.zeros = rows_of(zeros),
                          .lse = rows_of_lse(lse),
                          .rows = zeros.shape[0] * zeros.shape[1] * zeros.shape[2],
                          .length = static_cast<int32_t>(zeros.shape[1]),
                          .heads = static_cast<int32_t>(zeros.shape[2]),
                          .head_size = static_cast<int32_t>(zeros.shape[3])};
  stream.launch(kRowImage, kFillKernel, row_kernel_shape(ceil_div(params.rows, kRowKernelThreads)), params);
}

void run_backward_pass(const Stream& stream, const AttentionBackward& p, const Pass& pass, const RowSums& sums,
                       int32_t* counter) {
  const BackwardParams params{.q = tensor_map(p.q, pass.query_box),
                              .k = tensor_map(p.k, pass.key_box),
                              .v = tensor_map(p.v, pass.key_box),
                              .dout = tensor_map(p.dout, pass.query_box),
                              .dq = rows_of(p.dq),
                              .dk = rows_of(p.dk),
                              .dv = rows_of(p.dv),
                              .sums = sums,
                              .schedule = schedule_of(pass, counter),
                              .shape = shape_of(p),
                              .scale = p.scale,
                              .log2_scale = log2_scale(p)};
  stream.launch(pass.image, pass.kernel, pass.shape, params);
}

}  // namespace

void launch(const AttentionForward& p, const ForwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const Pass& pass = plan.pass;
  if (!pass) {
    fill(stream, p.out, p.lse);
    return;
  }
  const ForwardParams params{.q = tensor_map(p.q, pass.query_box),
                             .k = tensor_map(p.k, pass.key_box),
                             .v = tensor_map(p.v, pass.key_box),
                             .out = rows_of(p.out),
                             .lse = rows_of_lse(p.lse),
                             .schedule = schedule_of(pass, resources[plan.counter]),
                             .shape = shape_of(p),
                             .log2_scale = log2_scale(p)};
  if (pass.claims) stream.fill_zero(params.schedule.claimed, sizeof(int32_t));
  stream.launch(pass.image, pass.kernel, pass.shape, params);
}

void launch(const AttentionBackward& p, const BackwardPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  if (!plan.keys) {
    for (const Tensor* gradient : {&p.dq, &p.dk, &p.dv}) fill(stream, *gradient);
    return;
  }
  const char* dtype = short_name(p.q.dtype);
  const LaunchShape by_rows = row_kernel_shape(p.batch * p.heads * ceil_div(plan.padded_queries, kRowKernelQueries));
  int32_t* counters = resources[plan.counters];
  const RowSums sums{.log2_sum = resources[plan.log2_sum],
                     .delta = resources[plan.delta],
                     .dq = plan.queries ? nullptr : resources[plan.dq],
                     .padded_queries = plan.padded_queries,
                     .dq_width = plan.dq_width};

  stream.launch(kRowImage, concat("sf_attention_prepare_sm90_", dtype), by_rows,
                PrepareParams{.out = rows_of(p.out),
                              .dout = rows_of(p.dout),
                              .lse = rows_of_lse(p.lse),
                              .sums = sums,
                              .counters = counters,
                              .shape = shape_of(p)});
  run_backward_pass(stream, p, plan.keys, sums, counters);
  if (plan.queries) {
    run_backward_pass(stream, p, plan.queries, sums, counters + 1);
    return;
  }
  stream.launch(kRowImage, concat("sf_attention_round_dq_sm90_", dtype), by_rows,
                RoundParams{.dq = rows_of(p.dq),
                            .sums = sums,
                            .shape = shape_of(p),
                            .piece_queries = plan.piece_queries,
                            .scale = p.scale});
}

}  // namespace sf::cuda::attention::hopper
