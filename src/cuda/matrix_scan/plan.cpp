#include "cuda/matrix_scan/plan.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace sf::cuda::matrix_scan {
namespace {

constexpr const char* kGateImage = "matrix_scan/gates";
constexpr int kOldestArch = 80;
constexpr int kMostStages = 3;
constexpr int kReservedSharedBytes = 1024;  // the driver's, in each block
constexpr int64_t kMostSlots = int64_t{1} << 31;

// Adds the steps of one pass to a plan.
class Planner {
 public:
  Planner(ChunkPlan& plan, const Device& device)
      : plan_(plan),
        device_(device),
        in_(plan.call.params.in),
        records_(in_.sequences.slots() * in_.value_heads),
        streams_(in_.sequences.count * in_.value_heads) {}

  void prepare() {
    plan_.scalars = plan_.reserve<Scalars>(records_);
    plan_.scores = plan_.reserve<StoredTile>(records_);
    if (plan_.call.solves) plan_.inverse = plan_.reserve<StoredTile>(records_);
    const int64_t parts = in_.heads > 0 ? ceil_div(in_.group(), kPreparedHeads) : 0;
    add(forward_image(), name("prepare"), in_.sequences.slots() * in_.heads * parts, kGroupThreads,
        prepare_bytes(ceil_div(in_.key_size, kChunk)));
  }

  // Splits time where the sweeps alone would leave most of the GPU idle. A summary costs about as much as the sweep
  // that it lets start early, so two segments gain nothing, and short ones lose to their chain.
  void summarize() {
    constexpr int64_t kLeastSegments = 3;
    constexpr int64_t kMostSegments = 32;
    constexpr int64_t kLeastChunks = 8;
    if (streams_ == 0 || in_.key_panels() > 2) return;
    const int64_t typical_chunks = in_.sequences.slots() / in_.sequences.count;
    const int64_t segments = std::min(
        {device_.multiprocessors / (streams_ * in_.value_panels()), typical_chunks / kLeastChunks, kMostSegments});
    if (segments < kLeastSegments) return;
    plan_.call.params.segments = static_cast<int32_t>(segments);
    const int64_t summaries = streams_ * (segments - 1);
    plan_.segment_states = plan_.reserve<float>(summaries * in_.value_panels() * in_.key_panels() * kChunk * kChunk);
    plan_.segment_maps = plan_.reserve<StoredTile>(summaries * in_.key_panels() * in_.key_panels());
    add_sweep(forward_image(), "summary", summaries * (in_.value_panels() + in_.key_panels()), plan_.call.solves, true);
  }

  void outputs() {
    add_sweep(forward_image(), "outputs", streams_ * in_.value_panels() * plan_.call.params.segments, plan_.call.solves,
              hopper() && !plan_.call.solves);
    plan_.kernel = plan_.steps.back().kernel;
  }

  // SSD's gate needs the ungated output, which the forward sweep forms again.
  void gate_dout() {
    const int64_t batch = in_.sequences.bounds != nullptr ? 1 : in_.sequences.count;
    plan_.gated_dout = plan_.reserve<uint16_t>(batch * in_.sequences.length * in_.value_heads * in_.value_size);
    plan_.gate_step = static_cast<int>(plan_.steps.size());
    outputs();
  }

  void sweeps() {
    const int64_t panels = records_ * in_.value_panels();
    plan_.states = plan_.reserve<StoredTile>(panels * in_.key_panels());
    plan_.state_gradients = plan_.reserve<StoredTile>(panels * in_.key_panels());
    plan_.writes = plan_.reserve<StoredTile>(panels);
    plan_.write_gradients = plan_.reserve<StoredTile>(panels);
    if (!plan_.call.solves) plan_.skip_terms = plan_.reserve<float>(streams_ * in_.value_panels() * kChunk);
    add_sweep(backward_image(), "sweeps", 2 * streams_ * in_.value_panels(), true, false);
    plan_.kernel = plan_.steps.back().kernel;
  }

  void gradients() {
    plan_.gate_terms = plan_.reserve<GateTerms>(records_ * in_.key_panels());
    plan_.beta_terms = plan_.reserve<float>(records_ * in_.beta_parts() * kChunk);
    plan_.rate_terms = plan_.reserve<float>(2 * records_);
    const int stages = std::min((device_.shared_bytes - kGradientFixedBytes) / kGradientStageBytes, 2);
    add(backward_image(), name("gradients"), in_.sequences.slots() * in_.heads, kGradientThreads,
        kGradientFixedBytes + stages * kGradientStageBytes, stages);
    add(kGateImage, "sf_chunk_gate_gradients", ceil_div(32 * records_, kRowThreads), kRowThreads, 0);
    const Params& params = plan_.call.params;
    if (params.drate.data != nullptr) add(kGateImage, "sf_chunk_head_gradients", in_.value_heads, 32, 0);
  }

 private:
  bool hopper() const { return device_.hopper_path(); }
  const char* forward_image() const { return hopper() ? "matrix_scan/forward_sm90" : "matrix_scan/forward"; }
  const char* backward_image() const { return hopper() ? "matrix_scan/backward_sm90" : "matrix_scan/backward"; }

  std::string name(const char* stem, const std::string& size = "") const {
    return concat("sf_chunk_", plan_.call.solves ? "delta_" : "ssd_", stem, "_", short_name(plan_.call.dtype), size,
                  hopper() ? "_sm90" : "_portable");
  }

  void add(const char* image, std::string kernel, int64_t blocks, int threads, int shared_bytes, int stages = 1) {
    const LaunchShape shape{.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes, .overlaps_prior = true};
    plan_.steps.push_back({image, std::move(kernel), shape, stages});
  }

  // A second block on a multiprocessor hides more than a third stage does, where the kernel's registers allow one.
  void add_sweep(const char* image, const char* stem, int64_t blocks, bool has_third_tile, bool may_pair) {
    const int stage_bytes = sweep_stage_bytes(in_.key_panels(), has_third_tile);
    int stages = std::min(device_.shared_bytes / stage_bytes, kMostStages);
    if (may_pair && in_.key_panels() <= 2 && blocks > device_.multiprocessors) {
      stages = std::clamp((device_.shared_bytes - kReservedSharedBytes) / 2 / stage_bytes, 1, stages);
    }
    add(image, name(stem, concat("_k", in_.key_panels() * kChunk)), blocks, kSweepThreads, stages * stage_bytes,
        stages);
  }

  ChunkPlan& plan_;
  const Device& device_;
  const Inputs& in_;
  int64_t records_;  // chunks times value heads
  int64_t streams_;  // sequences times value heads
};

ChunkPlan start_plan(const Call& call) {
  ChunkPlan plan;
  plan.call = call;
  plan.call.params.segments = 1;
  plan.steps.reserve(6);
  return plan;
}

}  // namespace

Inputs inputs_of(const MatrixScan& scan, const Tensor& q, const Tensor& k, const Tensor& v, const Device& device) {
  if (device.arch < kOldestArch) {
    unsupported(v.name, "got a GPU of compute capability ", device.arch / 10, ".", device.arch % 10,
                ", expected 8.0 or newer");
  }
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
  ChunkPlan plan = start_plan(call);
  Planner planner(plan, device);
  planner.prepare();
  planner.summarize();
  planner.outputs();
  return plan;
}

ChunkPlan plan_backward(const Call& call, const Device& device) {
  ChunkPlan plan = start_plan(call);
  Planner planner(plan, device);
  planner.prepare();
  if (call.params.z.data != nullptr) planner.gate_dout();
  planner.sweeps();
  planner.gradients();
  return plan;
}

void launch(const MatrixScan& /*problem*/, const ChunkPlan& plan, const Device& device, const Resources& resources) {
  const Stream stream(device, resources.stream);
  Params params = plan.call.params;
  params.work = {.scalars = resources[plan.scalars],
                 .scores = resources[plan.scores],
                 .inverse = resources[plan.inverse],
                 .states = resources[plan.states],
                 .state_gradients = resources[plan.state_gradients],
                 .writes = resources[plan.writes],
                 .write_gradients = resources[plan.write_gradients],
                 .gate_terms = resources[plan.gate_terms],
                 .beta_terms = resources[plan.beta_terms],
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
  for (int index = 0; const Step& step : plan.steps) {
    params.stages = step.stages;
    stream.launch(step.image, step.kernel, step.shape, params);
    if (index++ == plan.gate_step) params.dout = params.out;
  }
}

}  // namespace sf::cuda::matrix_scan
