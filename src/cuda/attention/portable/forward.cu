// Attention's forward pass on mma.sync. A block owns a tile of one head's queries, a quarter to each warp, and meets
// the keys from the last to the first. The next step's keys and values load while this one's are used.
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"

namespace sf::cuda::attention::portable {

// Starts to load a step's keys or values, of which only `wanted` are read.
template <bool kMayBePaged, int kKeys, int kWidth>
__device__ __forceinline__ void load_keys(Tile<kKeys, kWidth> tile, const Input& input, const ForwardParams& params,
                                          const Sequence& sequence, int kv_head, int first_key, Range wanted) {
  const Pages<int>& pages = params.scoring.sequences.pages;
  const int origin = sequence.keys.first;
  if (kMayBePaged && pages) {
    tile.gather(origin + first_key, wanted + origin, input.columns, [&](int row, bool present, int bytes) {
      const uint32_t page = present ? pages.page(sequence.index, params.page_size.quotient(row)) : 0;
      return input.bytes.at<const std::byte>(page, params.page_size.remainder(row), kv_head) + bytes;
    });
  } else {
    tile.load(line_of(input, sequence.keys.batch, kv_head), origin + first_key, wanted + origin);
  }
}

template <HalfWidth T, ForwardConfig kConfig>
__device__ __forceinline__ void forward(const ForwardParams& params) {
  constexpr int kQueries = kConfig.queries;
  constexpr int kKeys = kConfig.keys;
  constexpr int kWidth = kConfig.head_size;
  constexpr int kRows = kQueries / kTeamWarps;
  constexpr bool kOptions = kConfig.options;
  static_assert(kConfig.shared_bytes(kOptions) <= kSharedBudget);
  static_assert(kQueries * kConfig.held * kElementBytes <= kConfig.stage_bytes());
  using Place = ScorePlace<T, kRows, kKeys, false>;

  const Scoring& scoring = params.scoring;
  const Side<int>& side = scoring.sequences.queries;
  const Work work = params.tiling.locate(side, scoring.sequences.count, blockIdx.x);
  for_each_spare_row(side, scoring.sequences.count, kQueries, work.place, [&](int64_t row) {
    clear_row(params.out, row, work.head, params.v.columns);
    if (params.lse.data != nullptr) *params.lse.at<float>(0, row, work.head) = -kInfinity;
  });
  if (work.first < 0) return;

  const Sequence sequence(scoring, work.sequence);
  const Sight<false> sight{sequence.band(scoring)};
  const int warp = ptx::uniform(ptx::warp_in_group());
  const int first_query = work.first + warp * kRows;
  const int kv_head = scoring.group.quotient(work.head);
  const Range keys = sight.of_any({work.first, work.first + kQueries});
  const Range seen_by_some = sight.of_any({first_query, first_query + kRows});
  const Range seen_by_all = sight.of_all({first_query, first_query + kRows});

  std::byte* const shared = &shared_memory<std::byte>();
  std::byte* const bias_slot = shared + kConfig.bias_at() + warp * kRows * kKeys * kElementBytes;
  const auto k_tile = [&](int stage) { return Tile<kKeys, kWidth>{shared + stage * kConfig.stage_bytes()}; };
  const auto v_tile = [&](int stage) { return Tile<kKeys, kWidth>{k_tile(stage).data + kConfig.stage_bytes() / 2}; };

  const int last_block = ceil_div(keys.end, kKeys) - 1;
  Steps<kOptions> steps(keys.empty() ? 0 : last_block + 1 - keys.begin / kKeys);
  const auto first_key_of = [&](int index) { return (last_block - index) * kKeys; };
  const auto load_next = [&](int stage) {
    const auto step = steps.next([&](int index) {
      return summary_flags<kQueries, kKeys>(scoring, sequence, work.head, work.first, first_key_of(index));
    });
    if (step) {
      const int first = first_key_of(step.index);
      load_keys<kOptions>(k_tile(stage), params.k, params, sequence, kv_head, first, keys);
      load_keys<kOptions>(v_tile(stage), params.v, params, sequence, kv_head, first, keys);
    }
    return step;
  };
  const auto place_of = [&](auto step) {
    return Place{scoring, sequence, work.head, first_query, first_key_of(step.index)};
  };
  const auto request_bias = [&](auto step) {
    if (kOptions && scoring.stages_bias && step) place_of(step).request_bias(bias_slot);
  };

  // The columns of q that stay in registers come through the second stage.
  const Tile<kQueries, kConfig.held> q_held{k_tile(1).data};
  const Tile<kQueries, kWidth - kConfig.held> q_rest{shared + kConfig.queries_at()};
  const Line q_line = line_of(params.q, sequence.queries.batch, work.head);
  q_held.load(q_line, sequence.queries.first + work.first, range_of(sequence.queries));
  q_rest.load(q_line.from_column(kConfig.held), sequence.queries.first + work.first, range_of(sequence.queries));
  auto step = load_next(0);
  request_bias(step);
  ptx::wait_for_copies();
  __syncthreads();
  const Resident<kRows, kQueries, kConfig.held> q(q_held.left(warp * kRows), q_rest.left(warp * kRows));

  WarpTile<kRows, kWidth> output;
  output.clear();
  RunningSoftmax<kRows, kOptions> softmax(scoring.log2_scale);
  for (int stage = 0; step; stage ^= 1) {
    ptx::wait_for_copies();
    __syncthreads();
    const auto next = load_next(stage ^ 1);
    const Place place = place_of(step);
    const Range columns{place.first_column, place.first_column + kKeys};

    if ((columns & seen_by_some).empty()) {
      request_bias(next);
    } else {
      WarpTile<kRows, kKeys> scores;
      dot_rows<T>(scores, q, k_tile(stage), params.q.columns);
      if constexpr (kOptions) {
        place.scale(scores);
        place.add_alibi(scores);
        if (scoring.stages_bias) {
          place.add_bias(scores, bias_slot);
          __syncwarp();
          request_bias(next);
        } else if (scoring.bias.data != nullptr) {
          place.add_bias(scores);
        }
        if (step.masked) place.mask(scores);
      }
      if (!seen_by_all.holds(columns)) place.hide(scores);
      softmax.weigh(scores, output);
      if (kOptions && scoring.dropout.seed != nullptr) {
        place.draw(scores, [](float& weight, bool kept) { weight = kept ? weight : 0; });
      }
      PackedTile<T, kRows, kKeys> weights;
      weights.pack(scores);
      add_weighted_rows(output, weights, v_tile(stage), params.v.columns);
    }
    step = next;
  }

  const RowSpan<int> slot = side.slot(work.sequence);
  const auto* sinks = static_cast<const float*>(params.sinks.data);
  const float sink = sinks != nullptr ? sinks[work.head * params.sinks.strides[0]] : -kInfinity;
  store_rows<T>(params.out, slot, first_query, work.head, params.v.columns, output, [&](int own) {
    const int query = first_query + output.row(own);
    const auto [factor, lse] = softmax.total(own, query < sequence.queries.length ? sink : -kInfinity);
    if (params.lse.data != nullptr && query < slot.length && own_column() == 0) {
      *params.lse.at<float>(slot.batch, slot.first + query, work.head) = lse;
    }
    return kOptions ? factor * scoring.dropout.gain : factor;
  });
}

// A few words that the loops seldom read do not fit the registers.
// MAY_SPILL portable
#define SF_KERNEL(NAME, T, ...)                                                                   \
  extern "C" __global__ void __launch_bounds__(kTeamThreads, (ForwardConfig{__VA_ARGS__}.blocks)) \
      NAME(const __grid_constant__ ForwardParams params) {                                        \
    forward<T, ForwardConfig{__VA_ARGS__}>(params);                                               \
  }
#define SF_KERNELS(NAME, ...)                                                 \
  SF_KERNEL(sf_attention_forward_portable_bf16_##NAME, BFloat16, __VA_ARGS__) \
  SF_KERNEL(sf_attention_forward_portable_f16_##NAME, Float16, __VA_ARGS__)
SF_PORTABLE_FORWARD_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::attention::portable
