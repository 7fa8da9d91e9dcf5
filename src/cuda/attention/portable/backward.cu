// Attention's backward pass on mma.sync. A block owns a tile of keys and meets the queries from the last to the first,
// each step once for every head of the group. Scores are transposed, so a warp's rows are keys.
//
// Two teams of four warps share the five products, so that a warp holds dk or dv, but not both, for twice the keys:
//
//     first team     loads     S = K Q^T     P ---.     dV += P dO
//                                                 v
//     second team    dQ of the step before        dP = V dO^T     dS = P (dP - delta)     dK += dS Q
//
// P goes from each warp to its partner through the exchange, and dS takes its place there for the next step's dQ.
#include <bit>
#include <utility>

#include "cuda/attention/portable/dq.cuh"
#include "cuda/attention/portable/exchange.cuh"
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"

namespace sf::cuda::attention::portable {

// It lies in shared memory, so that it takes no registers between its uses.
struct alignas(16) BackwardContext {
  // Where the sequence starts in the block's first head.
  const std::byte* q;
  const std::byte* dout;
  int64_t sums;
  const uint16_t* bias;
  uint16_t* dbias;
  int dq_tile;

  Work work;
  Sequence sequence;
  int kv_head;
  int first_head;
  int first_key;  // counted from the sequence's first used one, and so maybe negative
  Range keys;     // of the tile, that some query sees; the others may hold anything, and load as zeros
  Range steps;    // step s is block s / heads of the queries, for head first_head + s % heads
};

// What comes with a step's tiles.
template <int kQueries>
struct alignas(16) Note {
  float lse[kQueries];
  float delta[kQueries];
  int32_t step;  // -1: there are no more
};

template <HalfWidth T, BackwardConfig kConfig>
class Backward {
 public:
  static __device__ __forceinline__ void run(const BackwardParams& params) {
    const Sequences<int>& sequences = params.scoring.sequences;
    const Work work = params.tiling.locate(sequences.keys, sequences.count, Turns::ticket(params.turns));
    for_each_spare_row(sequences.keys, sequences.count, kKeys, work.place, [&](int64_t row) {
      clear_row(params.dk, row, work.head, params.k.columns);
      clear_row(params.dv, row, work.head, params.v.columns);
    });
    if (work.first < 0) return Turns(params, work).pass(0);

    const Backward block(params);
    if (threadIdx.x == 0) context() = block.survey(work);
    __syncthreads();
    if (ptx::warpgroup() == 0) {
      block.weigh();
    } else {
      block.differentiate();
    }
  }

 private:
  static constexpr int kQueries = kConfig.queries;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kWidth = kConfig.width();
  static constexpr int kRows = kKeys / kTeamWarps;
  static constexpr bool kOptions = kConfig.options;
  static constexpr int kBlockBarrier = 1;
  static constexpr int kPairBarrier = 2;  // and the next three
  static_assert(kConfig.shared_bytes() <= kSharedBudget && sizeof(BackwardContext) <= kContextBytes);
  static_assert(kConfig.notes_at() + 2 * sizeof(Note<kQueries>) == kConfig.shared_bytes());
  static_assert(kKeys * kConfig.held_v * kElementBytes <= kConfig.stage_bytes());

  using Scores = WarpTile<kRows, kQueries>;
  using Packed = PackedTile<T, kRows, kQueries>;
  using Slopes = PackedTile<Float16, kRows, kQueries>;
  using Place = ScorePlace<T, kRows, kQueries, true>;
  using Slots = Exchange<T, kRows, kQueries>;

  __device__ __forceinline__ explicit Backward(const BackwardParams& params)
      : params_(params), scoring_(params.scoring), warp_(ptx::uniform(ptx::warp_in_group())) {}

  __device__ __forceinline__ BackwardContext survey(const Work& work) const {
    const Sharing& sharing = params_.sharing;
    const Sequence sequence(scoring_, work.sequence);
    const Band<int> band = sequence.band(scoring_);
    const int first_key = scoring_.sequences.keys.slot(work.sequence).first + work.first - sequence.keys.first;
    const Range keys = Sight<false>{band}.of_any({0, band.queries}) & Range{first_key, first_key + kKeys};
    const int share =
        sharing.query_parts.quotient(ceil_div(band.queries, kQueries) + sharing.query_parts.value - 1) * kQueries;
    const Range queries =
        Sight<true>{band}.of_any(keys) & (Range{0, share} + share * sharing.query_parts.remainder(work.head));
    const int heads = sharing.heads.value;
    const int head = static_cast<int>(sharing.query_parts.quotient(work.head)) * heads;
    const RowSpan<int> used = sequence.queries;
    return {.q = params_.q.bytes.at<const std::byte>(used.batch, used.first, head),
            .dout = params_.dout.bytes.at<const std::byte>(used.batch, used.first, head),
            .sums = int64_t{used.batch * scoring_.heads + head} * scoring_.sequences.queries.rows + used.first,
            .bias = kOptions ? first_entry<const uint16_t>(scoring_.bias, sequence, head) : nullptr,
            .dbias = kOptions ? first_entry<uint16_t>(params_.dbias, sequence, head) : nullptr,
            .dq_tile = params_.dq.tiling.number(scoring_.sequences.queries, work.sequence, head),
            .work = work,
            .sequence = sequence,
            .kv_head = static_cast<int>(sharing.parts.quotient(work.head)),
            .first_head = head,
            .first_key = first_key,
            .keys = keys,
            .steps = queries.empty()
                         ? Range{}
                         : Range{queries.begin / kQueries * heads, ceil_div(queries.end, kQueries) * heads}};
  }

  // The first team: dv.
  __device__ __forceinline__ void weigh() const {
    load_keys(k_tile(), params_.k, 0);
    Steps<kOptions> steps(context().steps);
    Step step = load_next(steps, 0);
    const Range own_keys = Range{0, kRows} + (context().first_key + warp_ * kRows);
    const Range seen_by_all = Sight<true>{context().sequence.band(scoring_)}.of_all(own_keys);
    meet();
    const auto k_rest = k_tile().template columns_from<kConfig.held_k>();
    const Resident<kRows, kKeys, kConfig.held_k> k(k_tile().left(warp_ * kRows), k_rest.left(warp_ * kRows));

    WarpTile<kRows, kWidth> dv;
    dv.clear();
    for (int stage = 0;; stage ^= 1) {
      meet();
      if (!step) break;
      const Slots slot = exchange(stage).of_warp(warp_);
      if (kOptions && scoring_.stages_bias) {
        place_of(step.index).request_bias(bias_of(step.index), slot.data);
        ptx::commit_copies();
      }
      const Step next = load_next(steps, stage ^ 1);

      Scores scores;
      dot_rows<T>(scores, k, q_tile(stage), RunsOf<kConfig>{params_.q.columns});
      const Place place = place_of(step.index);
      Slopes slopes;
      if constexpr (kOptions) apply_options(scores, slopes, place, slot, step.masked);
      if (!seen_by_all.holds({place.first_column, place.first_column + kQueries})) place.hide(scores);
      scores.for_each([&](float& score, int, int at) {
        score = ptx::exp2(log2_weight<kOptions>(score, of_query(note(stage).lse, at), scoring_.log2_scale));
      });
      const Packed weights = hand_over(scores, slopes, place, slot);
      meet_partner();
      if (kOptions && scoring_.stages_bias && next) place_of(next.index).prefetch_bias(bias_of(next.index));
      add_weighted_rows(dv, weights, dout_tile(stage), RunsOf<kConfig>{params_.v.columns});
      step = next;
    }
    store(params_.dv, params_.v.columns, dv, kOptions ? scoring_.dropout.gain : 1);
  }

  // The second team: dk and dq.
  __device__ __forceinline__ void differentiate() const {
    // The columns of v that stay in registers come through the second stage.
    const Tile<kKeys, kConfig.held_v> v_held{q_tile(1).data};
    const Tile<kKeys, kWidth - kConfig.held_v> v_rest{shared() + kConfig.v_at()};
    load_keys(v_held, params_.v, 0);
    load_keys(v_rest, params_.v, kConfig.held_v);
    turns().pass(context().steps.end);
    meet();
    const Resident<kRows, kKeys, kConfig.held_v> v(v_held.left(warp_ * kRows), v_rest.left(warp_ * kRows));

    WarpTile<kRows, kWidth> dk;
    dk.clear();
    int step = -1;
    for (int stage = 0;; stage ^= 1) {
      ptx::named_wait(kBlockBarrier, 2 * kTeamThreads);
      const int before = std::exchange(step, note(stage).step);
      if (before >= 0) add_dq(exchange(stage ^ 1), before);
      if (step < 0) break;

      Scores ds;
      dot_rows<T>(ds, v, dout_tile(stage), RunsOf<kConfig>{params_.v.columns});
      if (before >= 0) turns().pass(before);
      const Slots slot = exchange(stage).of_warp(warp_);
      Packed packed;
      meet_partner();
      slot.read(packed);
      through_softmax(ds, packed, note(stage).delta);
      packed.pack(ds);
      __syncwarp();
      slot.write(packed);
      add_weighted_rows(dk, packed, q_tile(stage), RunsOf<kConfig>{params_.q.columns});
      if (kOptions && params_.dbias.data != nullptr) store_dbias(slot, step);
    }
    if (!context().steps.empty()) turns().await(context().steps.begin);
    turns().pass(0);
    store(params_.dk, params_.k.columns, dk, scoring_.scale);
  }

  static __device__ __forceinline__ std::byte* shared() { return &shared_memory<std::byte>(); }
  static __device__ __forceinline__ Tile<kKeys, kWidth> k_tile() { return {shared() + kConfig.k_at()}; }
  static __device__ __forceinline__ Tile<kQueries, kWidth> q_tile(int stage) {
    return {shared() + stage * kConfig.stage_bytes()};
  }
  static __device__ __forceinline__ Tile<kQueries, kWidth> dout_tile(int stage) {
    return {q_tile(stage).data + kConfig.stage_bytes() / 2};
  }
  static __device__ __forceinline__ Slots exchange(int stage) {
    return {shared() + kConfig.exchange_at() + stage * kConfig.exchange_bytes()};
  }
  static __device__ __forceinline__ BackwardContext& context() {
    return *reinterpret_cast<BackwardContext*>(shared() + kConfig.context_at());
  }
  static __device__ __forceinline__ Note<kQueries>& note(int stage) {
    return reinterpret_cast<Note<kQueries>*>(shared() + kConfig.notes_at())[stage];
  }

  static __device__ __forceinline__ float of_query(const float* values, int at) {
    const float2 pair = reinterpret_cast<const float2*>(values + own_column())[at / 2];
    return at % 2 == 0 ? pair.x : pair.y;
  }

  // Both teams have finished a step, and the next one's tiles are in.
  static __device__ __forceinline__ void meet() {
    ptx::wait_for_copies();
    ptx::named_wait(kBlockBarrier, 2 * kTeamThreads);
  }

  // P is in the exchange. The first team waits too: its dV then runs beside its partner's dS. If it only arrived
  // here, racecheck would report hazards across the block's barrier.
  __device__ __forceinline__ void meet_partner() const { ptx::named_wait(kPairBarrier + warp_, 64); }

  __device__ __forceinline__ Turns turns() const { return {params_, context().work}; }

  // A step's head, counted from the block's first, and its block of queries.
  __device__ __forceinline__ uint32_t head_of(int step) const { return params_.sharing.heads.remainder(step); }
  __device__ __forceinline__ uint32_t block_of(int step) const { return params_.sharing.heads.quotient(step); }

  __device__ __forceinline__ Place place_of(int step) const {
    return {scoring_, context().sequence, context().first_head + static_cast<int>(head_of(step)),
            context().first_key + warp_ * kRows, static_cast<int>(block_of(step)) * kQueries};
  }

  __device__ __forceinline__ const uint16_t* bias_of(int step) const {
    return context().bias + head_of(step) * scoring_.bias.strides[1];
  }

  template <int kColumns>
  __device__ __forceinline__ void load_keys(Tile<kKeys, kColumns> tile, const Input& input, int first_column) const {
    const BackwardContext& own = context();
    const RowSpan<int> used = own.sequence.keys;
    tile.load(line_of(input, used.batch, own.kv_head).from_column(first_column), used.first + own.first_key,
              own.keys + used.first);
  }

  __device__ __forceinline__ Step load_next(Steps<kOptions>& steps, int stage) const {
    const Step step = steps.next([&](int index) {
      const Place place = place_of(index);
      return summary_flags<kQueries, kKeys>(scoring_, place.sequence, place.head, place.first_column,
                                            context().first_key);
    });
    const BackwardContext own = context();
    Note<kQueries>& target = note(stage);
    if (threadIdx.x == 0) target.step = step.index;
    if (!step) return step;

    const uint32_t head = head_of(step.index);
    const auto first = static_cast<int>(block_of(step.index)) * kQueries;
    const Range used{0, own.sequence.queries.length};
    const auto load = [&](Tile<kQueries, kWidth> tile, const std::byte* start, const Input& input) {
      tile.load({start + head * input.bytes.head_stride, input.bytes.row_stride, input.columns}, first, used);
    };
    load(q_tile(stage), own.q, params_.q);
    load(dout_tile(stage), own.dout, params_.dout);
    if (const int query = threadIdx.x; query < kQueries) {
      const int64_t index = own.sums + int64_t{head} * scoring_.sequences.queries.rows + (first + query);
      ptx::copy_async<4>(target.lse + query, params_.sums.lse + index, first + query < used.end);
      ptx::copy_async<4>(target.delta + query, params_.sums.delta + index, first + query < used.end);
    }
    return step;
  }

  // With a softcap, `slopes` becomes its derivative. A staged bias is on its way to the slot that P will take.
  __device__ __forceinline__ void apply_options(Scores& scores, Slopes& slopes, const Place& place, Slots slot,
                                                bool masked) const {
    place.scale(scores);
    if (scoring_.softcap != 0) {
      const float inverse = ptx::reciprocal(scoring_.softcap);
      Scores tanh = scores;
      tanh.for_each([&](float& value, int, int) { value = __saturatef(1 - (value * inverse) * (value * inverse)); });
      slopes.pack(tanh);
    }
    place.add_alibi(scores);
    if (scoring_.stages_bias) {
      ptx::commit_copies();
      ptx::wait_for_copy_groups<1>();
      __syncwarp();
      place.add_bias(scores, slot.data);
      __syncwarp();
    } else if (scoring_.bias.data != nullptr) {
      place.add_bias(scores);
    }
    if (masked) place.mask(scores);
  }

  // The partner gets P times the softcap's slope, and negative where it is dropped. Returns what dropout leaves of P.
  __device__ __forceinline__ Packed hand_over(Scores& weights, const Slopes& slopes, const Place& place,
                                              Slots slot) const {
    const bool drops = kOptions && scoring_.dropout.seed != nullptr;
    if (drops) place.draw(weights, [](float& weight, bool kept) { weight = kept ? weight : -weight; });
    Packed packed;
    packed.pack(weights);
    if (kOptions && scoring_.softcap != 0) {
      Scores factors;
      slopes.unpack(factors);
      weights.for_each([&](float& weight, int own, int at) { weight *= factors.at(own, at); });
      Packed sloped;
      sloped.pack(weights);
      slot.write(sloped);
    } else {
      slot.write(packed);
    }
    if (drops) packed.clear_negatives();
    return packed;
  }

  // Turns dP into dS.
  __device__ __forceinline__ void through_softmax(Scores& dp, const Packed& handed, const float* delta) const {
    Scores weights;
    handed.unpack(weights);
    if (kOptions && scoring_.dropout.seed != nullptr) {
      dp.for_each(
          [&](float& value, int own, int at) { value = weights.at(own, at) < 0 ? 0 : value * scoring_.dropout.gain; });
    }
    dp.for_each(
        [&](float& value, int own, int at) { value = fabsf(weights.at(own, at)) * (value - of_query(delta, at)); });
  }

  // dQ = dS^T K, a piece to each warp.
  __device__ __forceinline__ void add_dq(Slots ds, int step) const {
    constexpr int kColumns = std::bit_ceil<uint32_t>(kConfig.head_size);
    constexpr int kWarpsAcross = std::min(kTeamWarps, kColumns / DqSum::kPatchColumns);
    constexpr int kPieceRows = kQueries * kWarpsAcross / kTeamWarps;
    constexpr int kPieceColumns = kColumns / kWarpsAcross;
    const int row = static_cast<uint32_t>(warp_) / kWarpsAcross * kPieceRows;
    const int column = static_cast<uint32_t>(warp_) % kWarpsAcross * kPieceColumns;
    if (column >= params_.q.columns) return;
    const int tile = context().dq_tile + head_of(step) * params_.dq.tiling.tiles + block_of(step);
    WarpTile<kPieceRows, kPieceColumns> piece;
    piece.clear();
    multiply<T>(piece, ds.transposed(row), k_tile().right_transposed(column), 0, kKeys / 16);
    turns().await(step);
    add_patches<kQueries>(params_.dq, tile, row, column, piece);
  }

  // A bias that nothing is broadcast over has dS for its gradient.
  __device__ __forceinline__ void store_dbias(Slots slot, int step) const {
    const auto ds = slot.transposed(0);
    const Place place = place_of(step);
    const int keys = min(place.sequence.keys.length - place.first_row, kRows);
    T* const origin =
        reinterpret_cast<T*>(context().dbias) + head_of(step) * params_.dbias.strides[1] + place.first_row;
    __builtin_assume(__isGlobal(origin));
    __syncwarp();
#pragma unroll
    for (int strip = 0; strip < kQueries / 16; ++strip) {
      uint32_t blocks[2][4] = {};
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) ds.load(blocks[i], strip, i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = place.first_column + Scores::row(2 * strip + half);
        uint32_t pairs[4] = {blocks[0][half], blocks[0][half + 2], blocks[1][half], blocks[1][half + 2]};
        store_quad(origin + query * params_.dbias.strides[2], pairs, query < place.sequence.queries.length ? keys : 0);
      }
    }
  }

  __device__ __forceinline__ void store(const Rows& target, int size, const WarpTile<kRows, kWidth>& tile,
                                        float factor) const {
    const Work work = context().work;
    store_rows<T>(target, scoring_.sequences.keys.slot(work.sequence), work.first + warp_ * kRows, work.head, size,
                  tile, [&](int) { return factor; });
  }

  const BackwardParams& params_;
  const Scoring& scoring_;
  const int warp_;  // in its team
};

// At this size a word or two may not fit beside the tiles, and cost a load a step.
// MAY_SPILL d128
#define SF_KERNEL(NAME, T, ...)                                     \
  extern "C" __global__ void __launch_bounds__(2 * kTeamThreads, 1) \
      NAME(const __grid_constant__ BackwardParams params) {         \
    Backward<T, BackwardConfig{__VA_ARGS__}>::run(params);          \
  }
#define SF_KERNELS(NAME, ...)                                                  \
  SF_KERNEL(sf_attention_backward_portable_bf16_##NAME, BFloat16, __VA_ARGS__) \
  SF_KERNEL(sf_attention_backward_portable_f16_##NAME, Float16, __VA_ARGS__)
SF_PORTABLE_BACKWARD_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::attention::portable
