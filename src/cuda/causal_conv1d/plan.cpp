#include "cuda/causal_conv1d/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/error.hpp"
#include "core/expect.hpp"
#include "cuda/causal_conv1d/params.hpp"
#include "cuda/driver/stream.hpp"

namespace sf::cuda {
namespace {

using namespace conv;

constexpr std::string_view kStatesImage = "causal_conv1d/states";
constexpr int kWarp = 32;

// Channel-first: the most vectors that a thread takes for one load of its filter, and the least worth leaving a warp
// partly idle for.
constexpr int64_t kLongestWalk = 16;
constexpr int64_t kShortestWalk = 4;

// Channel-last, backward: about the tokens that a thread takes. Fewer spend too much on the overlap between spans.
constexpr int64_t kBackwardWalk = 128;

int taps_for(const Conv& p) { return p.width <= kFewTaps ? kFewTaps : kManyTaps; }

std::string kernel_name(const Conv& p, std::string_view job) {
  return concat("sf_causal_conv1d_", job, "_", short_name(p.x.dtype), "_w", taps_for(p));
}

int log2_ceil(int64_t value) { return std::countr_zero(std::bit_ceil(static_cast<uint64_t>(value))); }

// Fewer threads than this leave the memory system waiting.
int64_t threads_to_fill(const Device& device) { return int64_t{device.multiprocessors} * 1024; }

ConvPlan plan_channel_first(const Conv& p, const Tensor& result, const Tensor& dout, const Device& device) {
  for (const Tensor* input : {&p.x, &dout}) expect_contiguous_along(*input, 2);
  const bool backward = static_cast<bool>(dout);
  const int tokens = kVectorBytes / static_cast<int>(size_of(p.x.dtype));
  const auto whole = [tokens](const Tensor& tensor) { return divides_into_chunks(tensor, tokens); };
  const int max_shift = whole(result) ? 0 : tokens - 1;
  const int64_t row_vectors =
      std::max<int64_t>(ceil_div(p.batch * p.length / std::max<int64_t>(p.sequences, 1) + max_shift, tokens), 1);
  const auto team_for = [&](int64_t rounds) {
    return log2_ceil(std::min<int64_t>(ceil_div(row_vectors, rounds), kWarp));
  };
  // A small problem gets shorter walks, until it fills the GPU.
  const int64_t share = std::max<int64_t>(p.x.elements() / tokens / threads_to_fill(device), 1);
  const int64_t walk = std::min(share, kLongestWalk);
  const bool aligned =
      taps_for(p) == kFewTaps && !p.cu_seqlens && !p.seq_idx && whole(p.x) && whole(dout) && whole(result);
  const int64_t aligned_rounds = backward ? kBackwardVectors : kForwardVectors;

  ConvPlan plan;
  plan.team_log2 = team_for(aligned ? aligned_rounds : std::min(walk, kShortestWalk));
  const int64_t team = int64_t{1} << plan.team_log2;
  const int64_t row_rounds = ceil_div(row_vectors, team);
  // Dense rows are cut into equal windows. Packed ones fall anywhere, so the longer the windows the fewer are cut.
  const int64_t any_rounds = p.cu_seqlens ? walk : ceil_div(row_rounds, ceil_div(row_rounds, walk));
  const int64_t rounds = aligned ? aligned_rounds : any_rounds;
  plan.spans = p.spans(static_cast<int>(rounds * team * tokens), max_shift);

  // Backward, a team takes short spans until it has done a warp's work, for which it leaves one share of the sums.
  const int64_t team_vectors = std::min(share * team, (aligned ? aligned_rounds : kLongestWalk) * kWarp);
  const int64_t spans_per_part =
      backward ? std::max<int64_t>(team_vectors / std::min(rounds * team, row_vectors), 1) : 1;
  plan.sum_rows = plan.parts = ceil_div(int64_t{plan.spans.count}, spans_per_part);
  if (plan.parts * p.channels > std::numeric_limits<int32_t>::max()) {
    unsupported("x", "got ", plan.parts * p.channels, " runs of tokens over all channels, expected under 2^31");
  }
  plan.blocks = ceil_div(plan.parts * p.channels * team, kThreads);

  const char* schedule = aligned ? "channel_first_aligned" : "channel_first";
  plan.image = concat("causal_conv1d/", schedule);
  plan.kernel = kernel_name(p, concat(backward ? "backward_" : "forward_", schedule));
  if (!aligned) {
    plan.reason =
        "the fastest kernel needs rows that divide into aligned runs of 16 bytes, a width of at most 4, and no packing";
  }
  return plan;
}

// Long walks make few blocks, and a last wave that is nearly empty would take as long as a full one. So the walks are
// stretched or cut until the blocks make whole waves.
void fill_whole_waves(const Conv& p, int64_t teams, const Device& device, ConvPlan& plan) {
  const int taps = taps_for(p);
  const int64_t wave = int64_t{device.multiprocessors} * backward_blocks(size_of(p.x.dtype), taps);
  const int64_t blocks = ceil_div(p.batch * p.length, kBackwardWalk * teams) * plan.tiles;
  const int64_t waves = std::max<int64_t>((blocks + wave / 2) / wave, 1);
  const int64_t parts = std::max<int64_t>(waves * wave / plan.tiles, 1) * teams;
  const int64_t windows =
      p.cu_seqlens ? std::max(parts - p.sequences - 1, parts / 2) : parts / std::max<int64_t>(p.batch, 1);
  const int64_t size = std::clamp<int64_t>(ceil_div(p.length, std::max<int64_t>(windows, 1)), taps, 4 * kBackwardWalk);
  // A walk goes taps - 1 tokens past its span, and is whole bursts.
  plan.spans = p.spans(static_cast<int>(round_up(size + taps - 1, kBackwardBurst)) - (taps - 1));
  plan.parts = std::min<int64_t>(plan.spans.count, parts);
}

ConvPlan plan_channel_last(const Conv& p, const Tensor& result, const Tensor& dout, const Device& device) {
  const int packet = dout ? kBackwardChannels : forward_channels(size_of(p.x.dtype), taps_for(p));
  const auto whole = [packet](const Tensor& tensor) { return divides_into_chunks(tensor.transposed(1, 2), packet); };
  const bool packets = whole(p.x) && whole(dout) && whole(result);
  const int64_t threads = std::max<int64_t>(packets ? p.channels / packet : p.channels, 1);

  ConvPlan plan;
  plan.image = "causal_conv1d/channel_last";
  plan.kernel = kernel_name(p, concat(dout ? "backward" : "forward", packets ? "_channel_last" : "_strided"));
  if (!packets) plan.reason = "the channels of a token do not divide into contiguous, aligned packets";
  plan.team_log2 = log2_ceil(std::min<int64_t>(threads, kWarp));
  plan.tiles = ceil_div(threads, 1 << plan.team_log2);
  const int64_t teams = kThreads >> plan.team_log2;
  if (dout) {
    fill_whole_waves(p, teams, device, plan);
  } else {
    // Short spans keep the addresses in flight compact, and their overlap is read from L2.
    const int64_t share = p.batch * p.length * threads / threads_to_fill(device);
    const int longest = packets && taps_for(p) == kFewTaps ? 2 * kForwardBurst : 4 * kForwardBurst;
    plan.spans = p.spans(static_cast<int>(std::bit_floor(std::clamp<uint64_t>(share, kForwardBurst, longest))));
    plan.parts = plan.spans.count;
  }
  plan.sum_rows = ceil_div(plan.parts, teams);
  plan.blocks = p.channels > 0 ? plan.sum_rows * plan.tiles : 0;
  return plan;
}

// The layout of `result`, which is out or dx, picks the kernel: scattered stores cost more than scattered loads.
ConvPlan plan_pass(const Conv& p, const Tensor& result, const Tensor& dout, const Device& device) {
  expect_contiguous_along(p.seq_idx, 1);
  const bool channel_first = p.length > 1 && result.strides[2] == 1;
  return (channel_first ? plan_channel_first : plan_channel_last)(p, result, dout, device);
}

FilterParams filter_params(const Conv& p) {
  return {operand<2>(p.weight), operand<2>(p.bias), static_cast<uint32_t>(p.channels), p.width, p.silu};
}

Params pass_params(const Conv& p, const ConvPlan& plan, const Tensor& result, const Tensor& final_state) {
  return {.filter = filter_params(p),
          .x = operand<3>(p.x),
          .initial_state = operand<3>(p.initial_state),
          .seq_idx = {.data = p.seq_idx.data, .strides = {p.seq_idx.strides[0], 0, 1}},
          .out = operand<3>(result),
          .final_state = operand<3>(final_state),
          .spans = plan.spans,
          .windows = Divisor::of(plan.spans.per_item),
          .parts = Divisor::of(std::max<int64_t>(plan.parts, 1)),
          .team_log2 = plan.team_log2,
          .tiles = Divisor::of(plan.tiles)};
}

LaunchShape shape_of(int64_t blocks, int threads = kThreads) {
  return {.blocks = blocks, .threads = threads, .overlaps_prior = true};
}

LaunchShape one_thread_a_line(const Conv& p) { return shape_of(ceil_div(p.sequences * p.channels, kThreads)); }

}  // namespace

ConvPlan plan(const ConvForward& problem, const Device& device) { return plan_pass(problem, problem.out, {}, device); }

ConvPlan plan(const ConvBackward& problem, const Device& device) {
  ConvPlan plan = plan_pass(problem, problem.dx, problem.dout, device);
  plan.sums = plan.reserve<float>(plan.sum_rows * (problem.width + 1) * problem.channels);
  return plan;
}

Plan plan(const ConvUpdate& problem, const Device& /*device*/) { return {.kernel = kernel_name(problem, "update")}; }

void launch(const ConvForward& p, const ConvPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  const Params params = pass_params(p, plan, p.out, p.final_state);
  stream.launch(plan.image, plan.kernel, shape_of(plan.blocks), params);
  if (!p.final_state) return;
  const char* kernel =
      size_of(p.x.dtype) == 4 ? "sf_causal_conv1d_final_state_b32" : "sf_causal_conv1d_final_state_b16";
  stream.launch(kStatesImage, kernel, one_thread_a_line(p), params);
}

void launch(const ConvBackward& p, const ConvPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  Params params = pass_params(p, plan, p.dx, p.dfinal_state);
  params.dout = operand<3>(p.dout);
  params.dinitial_state = operand<3>(p.dinitial_state);
  params.sums = resources[plan.sums];
  stream.launch(plan.image, plan.kernel, shape_of(plan.blocks), params);

  const SumParams sum_params{.sums = params.sums,
                             .rows = static_cast<uint32_t>(plan.sum_rows),
                             .channels = params.filter.channels,
                             .width = p.width,
                             .dweight = operand<2>(p.dweight),
                             .dbias = operand<2>(p.dbias)};
  const int64_t sum_blocks = ceil_div(p.channels, kSumChannels) * (p.width + 1);
  stream.launch(kStatesImage, "sf_causal_conv1d_filter_gradient", shape_of(sum_blocks, kSumChannels * kSumRows),
                sum_params);
  if (p.dfinal_state || p.dinitial_state) {
    stream.launch(kStatesImage, kernel_name(p, "state_gradients"), one_thread_a_line(p), params);
  }
}

void launch(const ConvUpdate& p, const Plan& plan, const Device& device, const Resources& resources) {
  const UpdateParams params{.filter = filter_params(p),
                            .x = operand<3>(p.x),
                            .state = operand<3>(p.state),
                            .out = operand<3>(p.out),
                            .state_indices = index_list(p.state_indices),
                            .cache_seqlens = index_list(p.cache_seqlens),
                            .length = static_cast<int>(p.length),
                            .slots = p.slots,
                            .columns = static_cast<int>(p.columns),
                            .blocks_per_item = Divisor::of(std::max<int64_t>(ceil_div(p.channels, kThreads), 1))};
  const int64_t blocks = p.x.elements() > 0 ? p.batch * params.blocks_per_item.value : 0;
  Stream(device, resources.stream).launch(kStatesImage, plan.kernel, shape_of(blocks), params);
}

}  // namespace sf::cuda
