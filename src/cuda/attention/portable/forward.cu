// Attention's forward pass on mma.sync. A block owns a tile of one head's queries, a quarter to each warp, and meets
// the keys from the last to the first. The next step's keys and values load while this one's are used.
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"

namespace sf::cuda::attention::portable {

// It lies in shared memory, so that what only the rare branches and the end need takes no registers.
struct ForwardContext {
  Work work;
  Sequence sequence;
  const uint16_t* bias;  // its first_entry(), if it is staged
};

template <HalfWidth T, ForwardConfig kConfig>
class Forward {
 public:
  static __device__ __forceinline__ void run(const ForwardParams& params) {
    const Sequences<int>& sequences = params.scoring.sequences;
    const Work work = params.tiling.locate(sequences.queries, sequences.count, blockIdx.x);
    for_each_spare_row(sequences.queries, sequences.count, kQueries, work.place, [&](int64_t row) {
      clear_row(params.out, row, work.head, params.v.columns);
      if (params.lse.data != nullptr) *params.lse.at<float>(0, row, work.head) = -kInfinity;
    });
    if (work.first < 0) return;
    const Sequence sequence(params.scoring, work.sequence);
    const ForwardContext own{
        work, sequence, kOptions ? first_entry<const uint16_t>(params.scoring.bias, sequence, work.head) : nullptr};
    if (threadIdx.x == 0) context() = own;
    Forward(params, own).attend(own);
  }

 private:
  static constexpr int kQueries = kConfig.queries;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kWidth = kConfig.width();
  static constexpr int kRows = kQueries / kTeamWarps;
  static constexpr bool kOptions = kConfig.options;
  static_assert(kConfig.shared_bytes(kOptions) <= kSharedBudget && sizeof(ForwardContext) <= kContextBytes);
  static_assert(kQueries * kConfig.held * kElementBytes <= kConfig.stage_bytes());

  using Scores = WarpTile<kRows, kKeys>;
  using Output = WarpTile<kRows, kWidth>;
  using Place = ScorePlace<T, kRows, kKeys, false>;
  using Softmax = RunningSoftmax<kRows, kOptions>;

  __device__ __forceinline__ Forward(const ForwardParams& params, const ForwardContext& own)
      : params_(params),
        scoring_(params.scoring),
        keys_(sight(own).of_any({own.work.first, own.work.first + kQueries})),
        k_(keys_of(params.k, own)),
        v_(keys_of(params.v, own)),
        steps_(keys_.empty() ? Range{} : Range{keys_.begin / kKeys, ceil_div(keys_.end, kKeys)}) {}

  __device__ __forceinline__ void attend(const ForwardContext& own) {
    // The columns of q that stay in registers come through the second stage.
    const Tile<kQueries, kConfig.held> q_held{k_tile(1).data};
    const Tile<kQueries, kWidth - kConfig.held> q_rest{shared() + kConfig.queries_at()};
    const RowSpan<int> queries = own.sequence.queries;
    const Line q_line = line_of(params_.q, queries.batch, own.work.head);
    q_held.load(q_line, queries.first + own.work.first, range_of(queries));
    q_rest.load(q_line.from_column(kConfig.held), queries.first + own.work.first, range_of(queries));
    Step step = load_next(0, own);
    request_bias(step, own);
    const Range seen_by_all = sight(own).of_all(own_queries(own));
    ptx::wait_for_copies();
    __syncthreads();
    const int first_row = ptx::warp_in_group() * kRows;
    const Resident<kRows, kQueries, kConfig.held> q(q_held.left(first_row), q_rest.left(first_row));

    Output output;
    output.clear();
    Softmax softmax(scoring_.log2_scale);
    for (int stage = 0; step; stage ^= 1) {
      ptx::wait_for_copies();
      __syncthreads();
      const Step next = load_next(stage ^ 1, context());
      const Range columns{step.index * kKeys, (step.index + 1) * kKeys};
      const bool at_edge = !seen_by_all.holds(columns);
      if (at_edge && (columns & sight(context()).of_any(own_queries(context()))).empty()) {
        request_bias(next, context());
      } else {
        Scores scores;
        dot_rows<T>(scores, q, k_tile(stage), RunsOf<kConfig>{params_.k.columns});
        if constexpr (kOptions) apply_options(scores, step, next);
        if (at_edge) place_of(step, context()).hide(scores);
        softmax.weigh(scores, output);
        if (kOptions && scoring_.dropout.seed != nullptr) {
          place_of(step, context()).draw(scores, [](float& weight, bool kept) { weight = kept ? weight : 0; });
        }
        PackedTile<T, kRows, kKeys> weights;
        weights.pack(scores);
        add_weighted_rows(output, weights, v_tile(stage), RunsOf<kConfig>{params_.v.columns});
      }
      step = next;
    }
    store(output, softmax, context());
  }

  static __device__ __forceinline__ std::byte* shared() { return &shared_memory<std::byte>(); }
  static __device__ __forceinline__ Tile<kKeys, kWidth> k_tile(int stage) {
    return {shared() + stage * kConfig.stage_bytes()};
  }
  static __device__ __forceinline__ Tile<kKeys, kWidth> v_tile(int stage) {
    return {k_tile(stage).data + kConfig.stage_bytes() / 2};
  }
  static __device__ __forceinline__ ForwardContext& context() {
    return *reinterpret_cast<ForwardContext*>(shared() + kConfig.context_at());
  }
  static __device__ __forceinline__ int own_warp() {
    return ptx::uniform(static_cast<int>(ptx::fresh_thread_index() / 32));
  }
  static __device__ __forceinline__ std::byte* bias_slot() {
    return shared() + kConfig.bias_at() + own_warp() * kRows * kKeys * kElementBytes;
  }

  static __device__ __forceinline__ Range own_queries(const ForwardContext& own) {
    return Range{0, kRows} + (own.work.first + own_warp() * kRows);
  }

  __device__ __forceinline__ Sight<false> sight(const ForwardContext& own) const {
    return {own.sequence.band(scoring_)};
  }

  __device__ __forceinline__ Place place_of(Step step, const ForwardContext& own) const {
    return {scoring_, own.sequence, own.work.head, own_queries(own).begin, step.index * kKeys};
  }

  // From the sequence's first key on. With pages, from the first row of the first page.
  __device__ __forceinline__ Line keys_of(const Input& input, const ForwardContext& own) const {
    const RowSpan<int> keys = kOptions && scoring_.sequences.pages ? RowSpan<int>{} : own.sequence.keys;
    return line_of(input, keys.batch, scoring_.group.quotient(own.work.head)).from_row(keys.first);
  }

  __device__ __forceinline__ Step load_next(int stage, const ForwardContext& own) {
    const Step step = steps_.next([&](int index) {
      return summary_flags<kQueries, kKeys>(scoring_, own.sequence, own.work.head, own.work.first, index * kKeys);
    });
    if (!step) return step;
    if (kOptions && scoring_.sequences.pages) {
      load_pages(stage, step.index * kKeys, own.sequence);
    } else {
      k_tile(stage).load(k_, step.index * kKeys, keys_);
      v_tile(stage).load(v_, step.index * kKeys, keys_);
    }
    return step;
  }

  // A row that is not wanted looks up the nearest that is, so that the look-ups need no branch and go out together.
  __device__ __forceinline__ void load_pages(int stage, int first, Sequence sequence) const {
    using Keys = Tile<kKeys, kWidth>;
    uint32_t pages[Keys::kRounds];
    uint32_t rows[Keys::kRounds];
#pragma unroll
    for (int round = 0; round < Keys::kRounds; ++round) {
      const int row = sequence.keys.first + min(max(first + Keys::own_row(round), keys_.begin), keys_.end - 1);
      pages[round] = scoring_.sequences.pages.page(sequence.index, params_.page_size.quotient(row));
      rows[round] = params_.page_size.remainder(row);
    }
    const auto load = [&](Keys tile, Line line, int64_t page_stride) {
      tile.gather(line, first, keys_,
                  [&](int round) { return pages[round] * page_stride + rows[round] * line.stride; });
    };
    load(k_tile(stage), k_, params_.k.bytes.batch_stride);
    load(v_tile(stage), v_, params_.v.bytes.batch_stride);
  }

  __device__ __forceinline__ void request_bias(Step step, const ForwardContext& own) const {
    if (kOptions && scoring_.stages_bias && step) place_of(step, own).request_bias(own.bias, bias_slot());
  }

  __device__ __forceinline__ void apply_options(Scores& scores, Step step, Step next) const {
    const Place place = place_of(step, context());
    place.scale(scores);
    place.add_alibi(scores);
    if (scoring_.stages_bias) {
      place.add_bias(scores, bias_slot());
      __syncwarp();
      request_bias(next, context());
    } else if (scoring_.bias.data != nullptr) {
      place.add_bias(scores);
    }
    if (step.masked) place.mask(scores);
  }

  __device__ __forceinline__ void store(const Output& output, const Softmax& softmax, ForwardContext own) const {
    const int head = own.work.head;
    const int first = own_queries(own).begin;
    const RowSpan<int> slot = scoring_.sequences.queries.slot(own.work.sequence);
    const auto* sinks = static_cast<const float*>(params_.sinks.data);
    const float sink = sinks != nullptr ? sinks[head * params_.sinks.strides[0]] : -kInfinity;
    store_rows<T>(params_.out, slot, first, head, params_.v.columns, output, [&](int row) {
      const int query = first + Output::row(row);
      const auto [factor, lse] = softmax.total(row, query < own.sequence.queries.length ? sink : -kInfinity);
      if (params_.lse.data != nullptr && query < slot.length && own_column() == 0) {
        *params_.lse.at<float>(slot.batch, slot.first + query, head) = lse;
      }
      return kOptions ? factor * scoring_.dropout.gain : factor;
    });
  }

  const ForwardParams& params_;
  const Scoring& scoring_;
  const Range keys_;  // that some query of the tile sees; the others may hold anything, and load as zeros
  const Line k_;
  const Line v_;
  Steps<kOptions> steps_;  // blocks of keys
};

// At these sizes ptxas spills a few of the loop's bounds to start its loads of k and v earlier: a load or two a step.
// MAY_SPILL d96
// MAY_SPILL d128
#define SF_KERNEL(NAME, T, ...)                                                                                      \
  extern "C" __global__ void __launch_bounds__(kTeamThreads, 2) NAME(const __grid_constant__ ForwardParams params) { \
    Forward<T, ForwardConfig{__VA_ARGS__}>::run(params);                                                             \
  }
#define SF_KERNELS(NAME, ...)                                                 \
  SF_KERNEL(sf_attention_forward_portable_bf16_##NAME, BFloat16, __VA_ARGS__) \
  SF_KERNEL(sf_attention_forward_portable_f16_##NAME, Float16, __VA_ARGS__)
SF_PORTABLE_FORWARD_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::attention::portable
