#include "cuda/matrix_scan/plan.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/error.hpp"

namespace sf::cuda::matrix_scan {
namespace {

constexpr const char* kGateImage = "matrix_scan/gates";
constexpr const char* kLinkImage = "matrix_scan/link";
constexpr const char* kPrepareImage = "matrix_scan/prepare";
constexpr int64_t kMostSlots = int64_t{1} << 31;

// Whether Hopper's copy engine can address every tensor that the kernels load.
bool is_mappable(const Params& params) {
  constexpr int64_t kStrideLimit = int64_t{1} << 39;
  const auto fits = [](const Operand<4>* tensor) {
    return std::all_of(tensor->strides, tensor->strides + 3,
                       [](int64_t stride) { return stride >= 0 && stride < kStrideLimit; });
  };
  return params.in.sequences.length <= std::numeric_limits<int32_t>::max() &&
         std::ranges::all_of(std::array{&params.in.q, &params.in.k, &params.in.v, &params.dout, &params.dv}, fits);
}

int64_t batch_of(const Sequences& sequences) { return sequences.bounds != nullptr ? 1 : sequences.count; }

Maps maps_of(const Params& params, const Call& call, const Operand<4>& dout) {
  const Inputs& in = params.in;
  const auto map = [&](const Operand<4>& tensor, int64_t heads, int64_t size) {
    Tensor view{.name = "",
                .data = tensor.data,
                .dtype = call.dtype,
                .rank = 4,
                .shape = {batch_of(in.sequences), in.sequences.length, heads, size}};
    std::copy_n(tensor.strides, 4, view.strides.begin());
    return tensor.data != nullptr && view.elements() > 0 ? tensor_map(view, kChunk) : TensorMap{};
  };
  return {.q = map(in.q, in.heads, in.key_size),
          .k = map(in.k, in.heads, in.key_size),
          .v = map(in.v, in.value_heads, in.value_size),
          .dout = map(dout, in.value_heads, in.value_size),
          .dv = call.solves ? map(params.dv, in.value_heads, in.value_size) : TensorMap{}};
}

// Adds the steps of one pass to a plan.
class Planner {
 public:
  Planner(ChunkPlan& plan, const Device& device)
      : plan_(plan),
        device_(device),
        in_(plan.call.params.in),
        records_(in_.sequences.slots() * in_.value_heads),
        streams_(in_.sequences.count * in_.value_heads) {}

  // Whether the outputs kernel can prepare its own chunks, which spares the host a launch and the workspace. Its blocks
  // take longer then, so they must all run at once.
  bool is_short() const {
    return can_prepare(in_.key_panels(), plan_.hopper) && in_.sequences.length <= int64_t{kChunk} * stages_of(false) &&
           streams_ * in_.value_panels() <= device_.multiprocessors;
  }

  void prepare() {
    plan_.scalars = plan_.reserve<Scalars>(records_);
    const int64_t blocks = ceil_div(records_, kRowWarps);
    if (!plan_.call.solves) return add(kPrepareImage, "sf_chunk_ssd_prepare", blocks, kRowThreads, 0);
    plan_.inverse = plan_.reserve<StoredTile>(2 * records_);
    add(kPrepareImage, concat("sf_chunk_delta_prepare_", short_name(plan_.call.dtype)), blocks, kRowThreads, 0);
  }

  // Splits time where the sweeps alone would leave most of the GPU idle. A summary costs more than the sweep that it
  // lets start early, so a few segments gain nothing, and short ones lose to the links between them.
  void split_time() {
    constexpr int64_t kMostSegments = 32;
    constexpr int64_t kLeastChunks = 8;
    if (streams_ == 0 || in_.key_size > kLinkKeys) return;
    Split& split = plan_.call.params.split;
    const int64_t typical_chunks = in_.sequences.slots() / in_.sequences.count;
    const int64_t room = device_.multiprocessors / (streams_ * in_.value_panels());
    const int64_t segments = std::min({room, typical_chunks / kLeastChunks, kMostSegments});
    const bool catches_up = split.directions == 1 && can_catch_up(in_.key_panels(), plan_.hopper);
    const int64_t least_segments = split.directions > 1 || (catches_up && plan_.call.solves) ? 4 : 3;
    if (segments >= least_segments) {
      split.segments = static_cast<int32_t>(segments);
      summarize();
    } else if (catches_up && room >= 2 && typical_chunks >= kLeastChunks) {
      split.segments = 2;
      split.lead = plan_.call.solves ? kDeltaLead : kSsdLead;
    }
  }

  void outputs() { add_sweep("outputs", streams_ * in_.value_panels() * plan_.call.params.split.segments, false); }

  // SSD's gate needs the ungated output, which the forward sweep forms again. Such a pass does not split time, since
  // the summaries of D would have to wait for that sweep, and it for those of S.
  void gate_dout() {
    plan_.gated_dout =
        plan_.reserve<uint16_t>(batch_of(in_.sequences) * in_.sequences.length * in_.value_heads * in_.value_size);
    plan_.gate_step = static_cast<int>(plan_.steps.size());
    outputs();
  }

  void sweeps() {
    const Params& params = plan_.call.params;
    const int64_t blocks = streams_ * in_.value_panels() * params.split.segments;
    const int64_t panels = records_ * in_.value_panels();
    plan_.states = plan_.reserve<StoredTile>(panels * in_.key_panels());
    plan_.state_gradients = plan_.reserve<StoredTile>(panels * in_.key_panels());
    if (params.initial_state.data != nullptr && params.dfinal_state.data != nullptr) {
      plan_.state_residuals = plan_.reserve<Residuals>(2 * panels * in_.key_panels());
    }
    if (plan_.call.solves) {
      plan_.writes = plan_.reserve<StoredTile>(panels);
      plan_.write_residuals = plan_.reserve<Residuals>(2 * panels);
      plan_.query_norms = plan_.reserve<TokenNumbers>(records_);
    } else {
      plan_.skip_terms = plan_.reserve<float>(plan_.slices * blocks * kChunk);
    }
    add_sweep("sweeps", 2 * blocks, true);
  }

  void gradients() {
    static_assert(sizeof(GateTerms) <= sizeof(StoredTile));  // they take the place of T, which only the sweeps read
    plan_.gate_terms = plan_.call.solves ? Scratch<GateTerms>{plan_.inverse.offset}
                                         : plan_.reserve<GateTerms>(records_ * in_.key_pairs());
    plan_.rate_terms = plan_.reserve<float>(plan_.slices * 2 * records_);
    const int64_t blocks = std::min<int64_t>(in_.sequences.slots() * in_.heads, device_.multiprocessors);
    add(plan_.hopper ? "matrix_scan/gradients_sm90" : "matrix_scan/gradients", name("gradients"), blocks,
        kGradientThreads, gradient_bytes(plan_.call.solves, plan_.hopper));
    add(kGateImage, "sf_chunk_gate_gradients", ceil_div(32 * records_, kRowThreads), kRowThreads, 0);
  }

  void finish() { plan_.workspace_bytes = std::max(plan_.workspace_bytes, borrowed_end_); }

 private:
  // The shares at which both segments end together, given what a chunk costs with and without its outputs.
  static constexpr int32_t kDeltaLead = 12;
  static constexpr int32_t kSsdLead = 11;

  // For an array that is dead before any later step runs: what those reserve may lie over it.
  template <class T>
  Scratch<T> borrow(int64_t count) {
    const Scratch<T> part = plan_.reserve<T>(count);
    borrowed_end_ = std::max(borrowed_end_, std::exchange(plan_.workspace_bytes, part.offset));
    return part;
  }

  void summarize() {
    const Split& split = plan_.call.params.split;
    const int64_t segments = streams_ * split.segments;
    const int map_panels = plan_.call.solves ? in_.key_panels() : 0;
    const int64_t columns = segments * split.directions * in_.key_size;
    plan_.segment_states = plan_.reserve<float>(columns * in_.value_size);
    if (plan_.call.solves) plan_.segment_maps = borrow<float>(columns * in_.key_size);
    add_sweep("sweeps", segments * (split.directions * in_.value_panels() + map_panels), true);
    plan_.steps.back().sweep.summarizes = 1;
    add(kLinkImage, plan_.call.solves ? "sf_chunk_delta_link" : "sf_chunk_ssd_link",
        streams_ * split.directions * (in_.value_size / kLinkValues), 32 * kLinkValues, 0);
  }

  const char* image(bool backward) const {
    if (backward) return plan_.hopper ? "matrix_scan/backward_sm90" : "matrix_scan/backward";
    return plan_.hopper ? "matrix_scan/forward_sm90" : "matrix_scan/forward";
  }

  std::string name(const char* stem, const std::string& size = "") const {
    return concat("sf_chunk_", plan_.call.solves ? "delta_" : "ssd_", stem, "_", short_name(plan_.call.dtype), size,
                  plan_.hopper ? "_sm90" : "_portable");
  }

  void add(const char* image, std::string kernel, int64_t blocks, int threads, int shared_bytes, int stages = 1) {
    const LaunchShape shape{.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes, .overlaps_prior = true};
    plan_.steps.push_back({image, std::move(kernel), shape, {.stages = stages}});
  }

  int sweep_bytes(int stages, bool backward) const {
    return stages * sweep_stage_bytes(in_.key_panels(), plan_.call.solves, backward, plan_.hopper) +
           sweep_score_bytes(plan_.call.solves, plan_.hopper);
  }

  // cp.async's loads are all waited for together, so a third stage would gain nothing.
  int stages_of(bool backward) const {
    int stages = plan_.hopper ? 4 : 2;
    while (stages > 1 && sweep_bytes(stages, backward) > device_.shared_bytes) --stages;
    return stages;
  }

  // The last sweep names the plan.
  void add_sweep(const char* stem, int64_t blocks, bool backward) {
    const int stages = stages_of(backward);
    plan_.kernel = name(stem, concat("_k", in_.key_panels() * kChunk));
    add(image(backward), plan_.kernel, blocks, sweep_threads(plan_.hopper), sweep_bytes(stages, backward), stages);
  }

  ChunkPlan& plan_;
  const Device& device_;
  const Inputs& in_;
  int64_t records_;  // chunks times value heads
  int64_t streams_;  // sequences times value heads
  size_t borrowed_end_ = 0;
};

ChunkPlan start_plan(const Call& call, const Device& device) {
  ChunkPlan plan;
  plan.call = call;
  plan.call.params.group = call.params.in.heads > 0 ? call.params.in.group() : 0;
  plan.hopper = device.hopper_path() && is_mappable(call.params);
  if (device.hopper_path() && !plan.hopper) plan.reason = "a stride or the length is out of the copy engine's range";
  plan.steps.reserve(8);
  return plan;
}

// The most slices that each still fill the GPU as well as the whole batch, and are long enough to hide their launches.
int64_t slices_of(const Inputs& in, const Device& device) {
  constexpr int64_t kLeastStateBytes = int64_t{256} << 20;
  constexpr double kTolerance = 0.98;
  if (in.sequences.bounds != nullptr) return 1;
  const auto use = [&](int64_t blocks) {
    return static_cast<double>(blocks) /
           static_cast<double>(ceil_div(blocks, device.multiprocessors) * device.multiprocessors);
  };
  const int64_t sweeps = 2 * in.sequences.count * in.value_heads * in.value_panels();
  const int64_t units = in.sequences.slots() * in.heads;
  const int64_t state_bytes = sweeps * ceil_div(in.sequences.length, kChunk) * in.key_panels() * kTileBytes;
  for (int64_t slices = std::min(state_bytes / kLeastStateBytes, in.sequences.count); slices > 1; --slices) {
    if (in.sequences.count % slices == 0 && sweeps / slices > device.multiprocessors &&
        use(sweeps / slices) >= kTolerance * use(sweeps) && use(units / slices) >= kTolerance * use(units)) {
      return slices;
    }
  }
  return 1;
}

// Moves a backward pass on to the next slice of its batch.
void advance(Params& params) {
  Inputs& in = params.in;
  const auto move = [&](auto&... tensors) {
    const auto one = [&](auto& tensor) {
      if (tensor.data == nullptr) return;
      const int64_t bytes = tensor.type == FloatType::kFloat32 ? 4 : 2;
      tensor.data = static_cast<char*>(tensor.data) + in.sequences.count * tensor.strides[0] * bytes;
    };
    (one(tensors), ...);
  };
  move(in.q, in.k, in.v, in.gates.g, in.gates.beta, in.gates.seq_idx, params.initial_state, params.z, params.dout,
       params.dfinal_state, params.dinitial_state, params.dq, params.dk, params.dv, params.dz, params.dg, params.dbeta);
  params.work.rate_terms += 2 * in.sequences.slots() * in.value_heads;
  params.work.skip_terms += in.sequences.count * in.value_heads * in.value_panels() * kChunk;
}

void launch_steps(const Stream& stream, const ChunkPlan& plan, Params& params) {
  const Operand<4> dout = params.dout;
  if (plan.hopper) params.maps = maps_of(params, plan.call, plan.gate_step >= 0 ? params.out : params.dout);
  for (int index = 0; const Step& step : plan.steps) {
    params.sweep = step.sweep;
    stream.launch(step.image, step.kernel, step.shape, params);
    if (index++ == plan.gate_step) params.dout = params.out;
  }
  params.dout = dout;
}

}  // namespace

Inputs inputs_of(const MatrixScan& scan, const Tensor& q, const Tensor& k, const Tensor& v) {
  const Sequences sequences{.bounds = scan.cu_seqlens.data,
                            .bounds_stride = scan.cu_seqlens.strides[0],
                            .bounds_are_64_bit = scan.cu_seqlens.dtype == DType::kInt64 ? 1 : 0,
                            .count = scan.sequences,
                            .length = scan.length};
  const int64_t pieces = std::max(sequences.slots(), scan.sequences);
  if (pieces >= kMostSlots / 16 / std::max<int64_t>(v.shape[2], 1)) {
    unsupported(v.name, "got ", pieces, " chunks of 64 tokens for each of ", v.shape[2],
                " heads, expected under 2^27 in all on a GPU");
  }
  return {.q = operand<4>(q),
          .k = operand<4>(k),
          .v = operand<4>(v),
          .sequences = sequences,
          .heads = static_cast<int32_t>(v.shape[2] > 0 ? k.shape[2] : 0),
          .value_heads = static_cast<int32_t>(v.shape[2]),
          .key_size = static_cast<int32_t>(k.shape[3]),
          .value_size = static_cast<int32_t>(v.shape[3]),
          .scale = 1};
}

void expect_tiles(std::initializer_list<const Tensor*> tensors) {
  for (const Tensor* tensor : tensors) expect_contiguous_along(*tensor, 3, 16);
}

ClearParams spare_tokens_of(const Sequences& sequences, std::initializer_list<const Tensor*> outputs) {
  ClearParams params{.sequences = sequences};
  int index = 0;
  for (const Tensor* output : outputs) {
    params.tensors[index] = operand<4>(*output);
    params.heads[index] = static_cast<int32_t>(output->shape[2]);
    params.sizes[index++] = output->rank == 4 ? static_cast<int32_t>(output->shape[3]) : 1;
  }
  return params;
}

void clear_spare_tokens(const Stream& stream, const ClearParams& spare, const Device& device) {
  constexpr int64_t kBlocksPerMultiprocessor = 4;
  if (spare.sequences.bounds == nullptr) return;
  const int64_t blocks = std::min(spare.sequences.length, kBlocksPerMultiprocessor * device.multiprocessors);
  stream.launch(kGateImage, "sf_chunk_clear_spare", {.blocks = blocks, .threads = kRowThreads, .overlaps_prior = true},
                spare);
}

ChunkPlan plan_forward(const Call& call, const Device& device) {
  ChunkPlan plan = start_plan(call, device);
  Planner planner(plan, device);
  if (planner.is_short()) {
    planner.outputs();
    plan.steps.back().sweep.prepares = 1;
    return plan;
  }
  planner.prepare();
  planner.split_time();
  planner.outputs();
  planner.finish();
  return plan;
}

ChunkPlan plan_backward(const Call& call, const Device& device) {
  ChunkPlan plan = start_plan(call, device);
  plan.slices = slices_of(call.params.in, device);
  plan.call.params.in.sequences.count /= plan.slices;
  plan.call.params.split.directions = 2;
  Planner planner(plan, device);
  planner.prepare();
  if (call.params.z.data != nullptr) {
    planner.gate_dout();
  } else {
    planner.split_time();
  }
  planner.sweeps();
  planner.gradients();
  planner.finish();
  return plan;
}

void launch(const MatrixScan& /*problem*/, const ChunkPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  Params params = plan.call.params;
  params.work = {.scalars = resources[plan.scalars],
                 .inverse = resources[plan.inverse],
                 .states = resources[plan.states],
                 .state_gradients = resources[plan.state_gradients],
                 .state_residuals = plan.state_residuals ? resources[*plan.state_residuals] : nullptr,
                 .writes = resources[plan.writes],
                 .write_residuals = resources[plan.write_residuals],
                 .query_norms = resources[plan.query_norms],
                 .gate_terms = resources[plan.gate_terms],
                 .rate_terms = resources[plan.rate_terms],
                 .skip_terms = resources[plan.skip_terms],
                 .segment_states = resources[plan.segment_states],
                 .segment_maps = resources[plan.segment_maps]};
  if (plan.gate_step >= 0) {
    const int64_t row = int64_t{params.in.value_heads} * params.in.value_size;
    params.out = {.data = resources[plan.gated_dout],
                  .strides = {params.in.sequences.length * row, row, params.in.value_size, 1},
                  .type = params.dout.type};
  }
  clear_spare_tokens(stream, plan.call.spare, device);
  launch_steps(stream, plan, params);
  if (plan.slices > 1) {
    Params later = params;
    for (int64_t slice = 1; slice < plan.slices; ++slice) {
      advance(later);
      launch_steps(stream, plan, later);
    }
    params.in.sequences.count *= plan.slices;
  }
  if (params.drate.data != nullptr) {
    stream.launch(kGateImage, "sf_chunk_head_gradients",
                  {.blocks = params.in.value_heads, .threads = 32, .overlaps_prior = true}, params);
  }
}

}  // namespace sf::cuda::matrix_scan
