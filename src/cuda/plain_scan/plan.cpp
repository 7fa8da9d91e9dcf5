#include "cuda/plain_scan/plan.hpp"

namespace sf::cuda::plain_scan {
namespace {

struct Sizes {
  explicit Sizes(const matrix_scan::Inputs& in)
      : tokens((in.sequences.bounds != nullptr ? 1 : in.sequences.count) * in.sequences.length),
        rows(tokens * in.value_heads),
        records(in.sequences.slots() * in.value_heads),
        keys(round_up(in.key_size, 4)),
        values(round_up(in.value_size, 4)) {}

  int64_t tokens;
  int64_t rows;     // tokens times value heads
  int64_t records;  // chunks times value heads
  int64_t keys, values;
};

Workspace workspace_of(const Layout& layout, const Sizes& sizes, const Resources& resources) {
  const auto over_keys = [&](Scratch<float> part) { return Rows{resources[part], sizes.keys}; };
  const auto over_values = [&](Scratch<float> part) { return Rows{resources[part], sizes.values}; };
  Workspace work{.scalars = resources[layout.scalars],
                 .q = over_keys(layout.q),
                 .k = over_keys(layout.k),
                 .r = over_values(layout.r),
                 .y = over_values(layout.y)};
  if (!layout.backward) return work;
  work.dy = over_values(layout.dy);
  work.z = over_values(layout.z);
  work.p_dy = over_keys(layout.p_dy);
  work.p_z = over_keys(layout.p_z);
  work.d_r = over_keys(layout.d_r);
  work.r_dy = resources[layout.r_dy];
  work.states = over_keys(layout.states);
  work.anchors = over_values(layout.anchors);
  work.skip_terms = over_values(layout.skip_terms);
  work.rate_terms = resources[layout.rate_terms];
  return work;
}

Layout reserve_forward(ScanPlan& plan, const Sizes& sizes) {
  const int64_t key_rows = sizes.tokens * plan.call.params.in.heads;
  return {.scalars = plan.reserve<Scalars>(sizes.rows),
          .q = plan.reserve<float>(key_rows * sizes.keys),
          .k = plan.reserve<float>(key_rows * sizes.keys),
          .r = plan.reserve<float>(sizes.rows * sizes.values),
          .y = plan.reserve<float>(sizes.rows * sizes.values)};
}

ScanPlan start_plan(const matrix_scan::Call& call, const char* kernel) {
  ScanPlan plan({});
  plan.call = call;
  plan.kernel = kernel;
  plan.reason = call.dtype == DType::kFloat32
                    ? "float32 runs token by token; bfloat16 and float16 run in chunks, which is faster"
                    : "a size that is no multiple of 8 runs token by token; multiples run in chunks, which is faster";
  return plan;
}

}  // namespace

bool is_needed(const matrix_scan::Call& call) {
  return call.dtype == DType::kFloat32 || call.params.in.key_size % 8 != 0 || call.params.in.value_size % 8 != 0;
}

ScanPlan plan_forward(const matrix_scan::Call& call) {
  ScanPlan plan = start_plan(call, "sf_plain_scan_outputs");
  plan.plain = reserve_forward(plan, Sizes(call.params.in));
  return plan;
}

ScanPlan plan_backward(const matrix_scan::Call& call) {
  ScanPlan plan = start_plan(call, "sf_plain_scan_value_gradients");
  const Sizes sizes(call.params.in);
  Layout layout = reserve_forward(plan, sizes);
  layout.backward = true;
  layout.dy = plan.reserve<float>(sizes.rows * sizes.values);
  layout.z = plan.reserve<float>(sizes.rows * sizes.values);
  layout.p_dy = plan.reserve<float>(sizes.rows * sizes.keys);
  if (call.solves) layout.p_z = plan.reserve<float>(sizes.rows * sizes.keys);
  layout.d_r = plan.reserve<float>(sizes.rows * sizes.keys);
  layout.r_dy = plan.reserve<float>(sizes.rows);
  layout.states = plan.reserve<float>(sizes.records * call.params.in.value_size * sizes.keys);
  layout.anchors = plan.reserve<float>(sizes.records * sizes.values);
  layout.skip_terms = plan.reserve<float>(sizes.records * sizes.values);
  layout.rate_terms = plan.reserve<float>(2 * sizes.records);
  plan.plain = layout;
  return plan;
}

void launch(const MatrixScan& problem, const ScanPlan& plan, const Device& device, const Resources& resources) {
  if (!plan.plain) return matrix_scan::launch(problem, plan, device, resources);
  const matrix_scan::Inputs& in = plan.call.params.in;
  const Sizes sizes(in);
  const Params params{plan.call.params, workspace_of(*plan.plain, sizes, resources), plan.call.solves ? 1 : 0};
  const Stream stream(device, resources.stream);
  const auto by_chunk = [&](const char* kernel, int64_t heads) {
    stream.launch("plain_scan/tokens", kernel, {.blocks = in.sequences.slots() * heads, .threads = kThreads}, params);
  };
  const auto sweep = [&](const char* kernel, int lines, int size) {
    const int64_t warps = in.sequences.count * in.value_heads * warps_for(lines, size);
    stream.launch("plain_scan/sweeps", kernel, {.blocks = ceil_div(32 * warps, kThreads), .threads = kThreads}, params);
  };
  matrix_scan::clear_spare_tokens(stream, plan.call.spare, device);
  by_chunk("sf_plain_scan_prepare", in.value_heads);
  sweep("sf_plain_scan_outputs", in.value_size, in.key_size);
  if (!plan.plain->backward) return by_chunk("sf_plain_scan_finish", in.value_heads);
  sweep("sf_plain_scan_value_gradients", in.value_size, in.key_size);
  sweep("sf_plain_scan_state_products", in.key_size, in.value_size);
  sweep("sf_plain_scan_gradient_products", in.key_size, in.value_size);
  by_chunk("sf_plain_scan_head_gradients", in.value_heads);
  by_chunk("sf_plain_scan_key_gradients", in.heads);
  if (params.call.drate.data == nullptr) return;
  stream.launch("plain_scan/tokens", "sf_plain_scan_parameter_gradients", {.blocks = in.value_heads, .threads = 32},
                params);
}

}  // namespace sf::cuda::plain_scan
