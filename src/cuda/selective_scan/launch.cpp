// Turns a selective scan and its plan into the kernels' parameters, and launches them.
#include <algorithm>

#include "core/text.hpp"
#include "cuda/selective_scan/plan.hpp"

namespace sf::cuda {
namespace {

using namespace scan;

const char* end_of(const Tensor& tensor) {
  const auto* first = static_cast<const char*>(tensor.data);
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank; ++axis)
    last += std::max<int64_t>((tensor.shape[axis] - 1) * tensor.strides[axis], 0);
  return tensor.elements() > 0 ? first + (last + 1) * size_of(tensor.dtype) : first;
}

TokenView token_view(const SelectiveScan& p, const ScanPlan& plan, const Tensor& tensor) {
  const int64_t size = size_of(p.u.dtype);
  const int64_t row = tensor.strides[1] * size;
  return {.data = static_cast<char*>(tensor.data),
          .end = end_of(tensor),
          .batch = tensor.strides[0] * size,
          .group = p.group_channels() * row,
          .share = plan.share_tiles * kTileChannels * row,
          .row = row,
          .token = tensor.strides[2] * size,
          .present = static_cast<bool>(tensor)};
}

TokenView coupling_view(const ScanCoupling& coupling, int half) {
  const Tensor& tensor = coupling.values;
  if (!coupling.varying) return {};
  const int64_t size = size_of(tensor.dtype);
  return {.data = static_cast<char*>(tensor.data) + half * coupling.imaginary * size,
          .end = end_of(tensor),
          .batch = tensor.strides[0] * size,
          .group = tensor.strides[1] * size,
          .share = 0,
          .row = tensor.strides[2] * size,
          .token = tensor.strides[3] * size,
          .present = true};
}

// (sequences, channels, state), (channels, state) or (channels).
StateView state_view(const Tensor& tensor) {
  auto* data = static_cast<float*>(tensor.data);
  if (tensor.rank == 3) return {data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
  return {data, 0, tensor.strides[0], tensor.rank == 2 ? tensor.strides[1] : 0};
}

// Our own buffers are dense, so that a warp's four channels lie together.
StateView scratch_view(void* data, int64_t channels, int64_t states, int64_t parts) {
  return {static_cast<float*>(data), channels * states * parts, states * parts, parts};
}

// What the kernels' parameters share.
template <class Params>
Params scan_params(const SelectiveScan& p, const ScanPlan& plan, const Resources& resources) {
  Params params{};
  static_cast<ScanParams&>(params) = {
      .A = state_view(p.A),
      .D = state_view(p.D),
      .delta_bias = state_view(p.delta_bias),
      .initial_state = state_view(p.initial_state),
      .constant_B = p.B.varying ? StateView{} : state_view(p.B.values),
      .constant_C = p.C.varying ? StateView{} : state_view(p.C.values),
      .checkpoints = scratch_view(p.checkpoints.data, p.channels, p.state, p.parts()),
      .summaries = scratch_view(resources[plan.summaries], p.channels, p.state, p.parts()),
      .durations = scratch_view(resources[plan.durations], p.channels, 1, 1),
      .handed = plan.in_turn ? resources[plan.flags] : nullptr,
      .cu_seqlens = static_cast<const int32_t*>(p.cu_seqlens.data),
      .length = p.length,
      .group_channels = p.group_channels(),
      .row_checkpoints = plan.row_checkpoints,
      .sequences = static_cast<uint32_t>(p.sequences),
      .pieces = static_cast<uint32_t>(plan.pieces),
      .groups = static_cast<uint32_t>(p.groups),
      .piece_strips = static_cast<uint32_t>(plan.strips / plan.pieces),
      .shares = static_cast<uint32_t>(plan.shares),
      .share_channels = static_cast<int>(plan.share_tiles * kTileChannels),
      .state = static_cast<int>(p.state),
      .has_constant = !p.B.varying || !p.C.varying,
      .delta_softplus = p.delta_softplus,
      .reverse = p.reverse};
  params.views[kU] = token_view(p, plan, p.u);
  params.views[kDelta] = token_view(p, plan, p.delta);
  params.views[kZ] = token_view(p, plan, p.z);
  for (int half = 0; half < 2; ++half) {
    params.views[kCouplings + half] = coupling_view(p.B, half);
    params.views[kCouplings + 2 + half] = coupling_view(p.C, half);
  }
  return params;
}

// `dout` is null for the forward pass.
void launch_summary(const SelectiveScan& p, const Tensor* dout, const ScanPlan& plan, const Resources& resources,
                    const Stream& stream) {
  if (plan.pieces == 1 || plan.in_turn) return;
  auto params = scan_params<SummaryParams>(p, plan, resources);
  params.for_backward = dout != nullptr;
  params.views[kU] = token_view(p, plan, params.for_backward ? *dout : p.u);
  if (!params.for_backward) params.views[kZ] = {};
  for (int half = 0; half < 2; ++half) {
    params.views[kCouplings + half] = {};
    params.views[kCouplings + 2 + half] = coupling_view(params.for_backward ? p.C : p.B, half);
  }
  stream.launch("selective_scan/summary", concat("sf_selective_scan_summary_", short_name(p.u.dtype)),
                plan.summary_shape, params);
}

void launch_reduce(const SelectiveScanBackward& p, const BackwardParams& backward, const Stream& stream) {
  ReduceParams params{.dB = p.B.varying ? operand<4>(p.dB.values) : Operand<4>{},
                      .dC = p.C.varying ? operand<4>(p.dC.values) : Operand<4>{},
                      .imaginary = {p.dB.imaginary, p.dC.imaginary},
                      .relay = backward.relay,
                      .last_boundary = p.cu_seqlens ? backward.cu_seqlens + p.sequences : nullptr,
                      .batch = p.batch,
                      .groups = p.groups,
                      .channels = p.channels,
                      .length = p.length,
                      .pieces = p.sequences * backward.pieces,
                      .state = backward.state,
                      .parts = static_cast<int>(p.parts())};
  const auto gradients = total_gradients(p);
  int64_t blocks = 0;
  for (int total = 0; total < kTotals; ++total) {
    params.totals[total] = backward.totals[total];
    params.gradients[total] = state_view(gradients[total]);
    blocks += ceil_div(gradients[total].elements() * (total < kTotalD ? p.parts() : 1), kReduceThreads);
    params.first_blocks[total + 1] = static_cast<uint32_t>(blocks);
  }
  blocks += ceil_div(p.batch * p.groups * backward.relay.chain_floats / 4, kReduceThreads);
  stream.launch("selective_scan/reduce", "sf_selective_scan_reduce",
                {.blocks = blocks, .threads = kReduceThreads, .overlaps_prior = true}, params);
}

}  // namespace

void launch(const SelectiveScanForward& p, const ScanPlan& plan, const Device& device, const Resources& resources) {
  auto params = scan_params<ForwardParams>(p, plan, resources);
  params.views[kOutOrDout] = token_view(p, plan, p.out);
  params.final_state = state_view(p.final_state);

  const Stream stream(device, resources.stream);
  stream.fill_zero(resources[plan.flags], plan.flag_count * sizeof(uint32_t));
  launch_summary(p, nullptr, plan, resources, stream);
  stream.launch(plan.is_serial ? "selective_scan/serial" : "selective_scan/forward", plan.kernel, plan.shape, params);
}

void launch(const SelectiveScanBackward& p, const ScanBackwardPlan& plan, const Device& device,
            const Resources& resources) {
  auto params = scan_params<BackwardParams>(p, plan, resources);
  params.views[kOutOrDout] = token_view(p, plan, p.dout);
  params.views[kGradients + kU] = token_view(p, plan, p.du);
  params.views[kGradients + kDelta] = token_view(p, plan, p.ddelta);
  params.views[kGradients + kZ] = token_view(p, plan, p.dz);
  params.views[kGradients + kOutOrDout] = token_view(p, plan, p.out);
  params.dfinal_state = state_view(p.dfinal_state);
  params.dinitial_state = state_view(p.dinitial_state);
  const auto gradients = total_gradients(p);
  for (int total = 0; total < kTotals; ++total) {
    if (!gradients[total]) continue;
    float* sums = resources[plan.totals[total]];
    params.totals[total] =
        total < kTotalD ? scratch_view(sums, p.channels, p.state, p.parts()) : scratch_view(sums, p.channels, 1, 1);
  }
  params.relay = {.sums = plan.chain_floats > 0 ? resources[plan.chain_sums] : nullptr,
                  .pass_floats = plan.pass_floats,
                  .chain_floats = plan.chain_floats,
                  .chains = static_cast<uint32_t>(plan.chains),
                  .links = static_cast<uint32_t>(plan.links)};
  params.progress = resources[plan.flags] + plan.first_progress;

  const Stream stream(device, resources.stream);
  stream.fill_zero(resources[plan.flags], plan.flag_count * sizeof(uint32_t));
  launch_summary(p, &p.dout, plan, resources, stream);
  stream.launch("selective_scan/backward", plan.kernel, plan.shape, params);
  launch_reduce(p, params, stream);
}

}  // namespace sf::cuda
