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
#include "cuda/attention/portable/dq.cuh"
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"

namespace sf::cuda::attention::portable {

// What the first team tells the second about a step.
template <int kQueries>
struct alignas(16) Note {
  int32_t dq_tile;  // -1: there are no more steps
  uint32_t turn;
  int32_t queries;  // that are left of the sequence
  uint16_t* dbias;  // at the step's first query and the tile's first key
  alignas(16) float lse[kQueries];
  float delta[kQueries];
};

// A (keys x queries) tile of P or dS, as a run of 16 x 16 blocks in the order of the registers.
template <HalfWidth T, int kRows, int kQueries>
struct Exchange {
  static constexpr int kBlockBytes = 16 * 16 * kElementBytes;

  std::byte* data;

  __device__ __forceinline__ Exchange of_warp(int warp) const { return {data + offset(warp * kRows / 16, 0)}; }

  __device__ __forceinline__ void write(PackedTile<T, kRows, kQueries>& tile) const {
    tile.for_each_block([&](const uint32_t(&pairs)[4], int strip, int step) {
      auto* words = reinterpret_cast<uint32_t*>(data + offset(strip, step)) + ptx::lane();
#pragma unroll
      for (int i = 0; i < 4; ++i) words[32 * i] = pairs[i];
    });
  }

  __device__ __forceinline__ void read(PackedTile<T, kRows, kQueries>& tile) const {
    tile.for_each_block([&](uint32_t(&pairs)[4], int strip, int step) {
      ptx::load_matrices<false>(pairs, ptx::shared_address(data) + 16 * ptx::lane() + offset(strip, step));
    });
  }

  // As a left operand whose rows are the queries from `first`.
  struct Transposed {
    uint32_t address;

    __device__ __forceinline__ void load(uint32_t (&pairs)[4], int strip, int step) const {
      ptx::load_matrices<true>(pairs, address + offset(step, strip));
    }
  };

  __device__ __forceinline__ Transposed transposed(int first) const {
    const int matrix = ptx::lane() / 8 % 2 * 2 + ptx::lane() / 16;
    return {ptx::shared_address(data) + offset(0, first / 16) + 16 * (8 * matrix + ptx::lane() % 8)};
  }

  static __device__ __forceinline__ constexpr int offset(int keys, int queries) {
    return (keys * (kQueries / 16) + queries) * kBlockBytes;
  }
};

template <HalfWidth T, BackwardConfig kConfig>
class Backward {
 public:
  __device__ __forceinline__ Backward(const BackwardParams& params, const Work& work)
      : params_(params),
        scoring_(params.scoring),
        work_(work),
        sequence_(scoring_, work.sequence),
        warp_(ptx::uniform(ptx::warp_in_group())) {
    first_key_ = side().slot(work.sequence).first + work.first - sequence_.keys.first;
    const Sight<false> from_queries{sequence_.band(scoring_)};
    keys_ = from_queries.of_any(from_queries.rows()) & Range{first_key_, first_key_ + kKeys};
    const Range queries = sight().of_any(keys_);
    blocks_ = queries.empty() ? Range{} : Range{queries.begin / kQueries, ceil_div(queries.end, kQueries)};
  }

  // The first team: dv.
  __device__ __forceinline__ void weigh() const {
    const int first_key = first_key_ + warp_ * kRows;
    const Range seen_by_all = sight().of_all({first_key, first_key + kRows});
    const int first_dq_tile = params_.dq.tiling.number(scoring_.sequences.queries, work_.sequence, 0);
    Steps<kOptions> steps((blocks_.end - blocks_.begin) * scoring_.group.value);
    const auto place_of = [&](int index) {
      const int block = blocks_.end - 1 - scoring_.group.quotient(index);
      const int head = work_.head * scoring_.group.value + scoring_.group.remainder(index);
      return Place{scoring_, sequence_, head, first_key, block * kQueries};
    };
    const auto load_next = [&](int stage) {
      const auto step = steps.next([&](int index) {
        const Place place = place_of(index);
        return summary_flags<kQueries, kKeys>(scoring_, sequence_, place.head, place.first_column, first_key_);
      });
      if (step) {
        load_step(stage, place_of(step.index), first_dq_tile, first_turn() + step.index);
      } else if (threadIdx.x == 0) {
        note(stage).dq_tile = -1;
      }
      return step;
    };

    load_keys(k_tile(), params_.k, 0);
    auto step = load_next(0);
    meet();
    const Resident<kRows, kKeys, kConfig.held_k> k(
        k_tile().left(warp_ * kRows), k_tile().template columns_from<kConfig.held_k>().left(warp_ * kRows));
    WarpTile<kRows, kWidth> dv;
    dv.clear();
    for (int stage = 0;; stage ^= 1) {
      meet();
      if (!step) break;
      const Place place = place_of(step.index);
      const auto slot = exchange(stage).of_warp(warp_);
      if (kOptions && scoring_.stages_bias) {
        place.request_bias(slot.data);
        ptx::commit_copies();
      }
      const auto next = load_next(stage ^ 1);

      Scores scores;
      dot_rows<T>(scores, k, q_tile(stage), params_.q.columns);
      [[maybe_unused]] PackedTile<Float16, kRows, kQueries> softcap_slopes;
      if constexpr (kOptions) {
        place.scale(scores);
        if (scoring_.softcap != 0) softcap_slopes = slopes_at(scores);
        place.add_alibi(scores);
        add_bias(scores, place, slot.data);
        if (step.masked) place.mask(scores);
      }
      if (!seen_by_all.holds({place.first_column, place.first_column + kQueries})) place.hide(scores);
      scores.for_each([&](float& score, int, int at) {
        score = ptx::exp2(log2_weight<kOptions>(score, of_query(note(stage).lse, at), scoring_.log2_scale));
      });

      // The partner gets P times the softcap's slope, and negative where it is dropped.
      Packed weights;
      if (kOptions && (scoring_.softcap != 0 || scoring_.dropout.seed != nullptr)) {
        if (scoring_.dropout.seed != nullptr) {
          place.draw(scores, [](float& weight, bool kept) { weight = kept ? weight : -weight; });
        }
        Scores kept = scores;
        kept.for_each([](float& weight, int, int) { weight = weight < 0 ? 0 : weight; });
        weights.pack(kept);
        if (scoring_.softcap != 0) {
          Scores slopes;
          softcap_slopes.unpack(slopes);
          scores.for_each([&](float& weight, int own, int at) { weight *= slopes.at(own, at); });
        }
        Packed passed;
        passed.pack(scores);
        slot.write(passed);
      } else {
        weights.pack(scores);
        slot.write(weights);
      }
      ptx::named_arrive(kPairBarrier + warp_, 64);
      add_weighted_rows(dv, weights, dout_tile(stage), params_.v.columns);
      step = next;
    }
    store(params_.dv, params_.v.columns, dv, kOptions ? scoring_.dropout.gain : 1);
  }

  // The second team: dk and dq.
  __device__ __forceinline__ void differentiate(const Turns& turns) const {
    // The columns of v that stay in registers come through the second stage.
    const Tile<kKeys, kConfig.held_v> v_held{q_tile(1).data};
    const Tile<kKeys, kWidth - kConfig.held_v> v_rest{shared() + kConfig.v_at()};
    load_keys(v_held, params_.v, 0);
    load_keys(v_rest, params_.v, kConfig.held_v);
    turns.pass(first_turn());
    meet();
    const Resident<kRows, kKeys, kConfig.held_v> v(v_held.left(warp_ * kRows), v_rest.left(warp_ * kRows));

    WarpTile<kRows, kWidth> dk;
    dk.clear();
    int dq_tile = -1;
    uint32_t turn = 0;
    for (int stage = 0;; stage ^= 1) {
      ptx::named_wait(kBlockBarrier, 2 * kTeamThreads);
      const bool adds = dq_tile >= 0;
      const uint32_t after = turn + 1;
      if (adds) add_dq(exchange(stage ^ 1), dq_tile, turns, after);
      dq_tile = note(stage).dq_tile;
      turn = note(stage).turn;
      if (dq_tile < 0) break;

      Scores ds;
      dot_rows<T>(ds, v, dout_tile(stage), params_.v.columns);
      if (adds) turns.pass(after);
      const auto slot = exchange(stage).of_warp(warp_);
      Packed packed;
      Scores weights;
      ptx::named_wait(kPairBarrier + warp_, 64);
      slot.read(packed);
      packed.unpack(weights);
      if (kOptions && scoring_.dropout.seed != nullptr) {
        ds.for_each([&](float& value, int own, int at) {
          value = weights.at(own, at) < 0 ? 0 : value * scoring_.dropout.gain;
        });
      }
      ds.for_each([&](float& value, int own, int at) {
        value = fabsf(weights.at(own, at)) * (value - of_query(note(stage).delta, at));
      });
      packed.pack(ds);
      __syncwarp();
      slot.write(packed);
      add_weighted_rows(dk, packed, q_tile(stage), params_.q.columns);
      if (kOptions && params_.dbias.data != nullptr) store_dbias(slot, note(stage));
    }
    if (!blocks_.empty()) turns.await(first_turn() + (blocks_.end - blocks_.begin) * scoring_.group.value);
    turns.pass(Turns::kAll);
    store(params_.dk, params_.q.columns, dk, scoring_.scale);
  }

 private:
  static constexpr int kQueries = kConfig.queries;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kWidth = kConfig.head_size;
  static constexpr int kRows = kKeys / kTeamWarps;
  static constexpr bool kOptions = kConfig.options;
  static constexpr int kBlockBarrier = 1;
  static constexpr int kPairBarrier = 2;  // and the next three
  static_assert(kConfig.shared_bytes() <= kSharedBudget);
  static_assert(kConfig.notes_at() + 2 * sizeof(Note<kQueries>) == kConfig.shared_bytes());
  static_assert(kKeys * kConfig.held_v * kElementBytes <= kConfig.stage_bytes());

  using Scores = WarpTile<kRows, kQueries>;
  using Packed = PackedTile<T, kRows, kQueries>;
  using Place = ScorePlace<T, kRows, kQueries, true>;
  using Slots = Exchange<T, kRows, kQueries>;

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

  __device__ __forceinline__ const Side<int>& side() const { return scoring_.sequences.keys; }
  __device__ __forceinline__ Sight<true> sight() const { return {sequence_.band(scoring_)}; }

  // Steps are numbered alike in all tiles of a sequence, from its last queries on.
  __device__ __forceinline__ uint32_t first_turn() const {
    return (ceil_div(sequence_.queries.length, kQueries) - blocks_.end) * scoring_.group.value;
  }

  // Keys that no query sees may hold anything, and load as zeros.
  template <int kColumns>
  __device__ __forceinline__ void load_keys(Tile<kKeys, kColumns> tile, const Input& input, int first_column) const {
    const Line line = line_of(input, sequence_.keys.batch, work_.head).from_column(first_column);
    tile.load(line, sequence_.keys.first + first_key_, keys_ + sequence_.keys.first);
  }

  __device__ __forceinline__ void load_step(int stage, const Place& place, int first_dq_tile, uint32_t turn) const {
    const int batch = sequence_.queries.batch;
    const int row = sequence_.queries.first + place.first_column;
    const Range used{0, sequence_.queries.end()};
    q_tile(stage).load(line_of(params_.q, batch, place.head), row, used);
    dout_tile(stage).load(line_of(params_.dout, batch, place.head), row, used);

    Note<kQueries>& target = note(stage);
    if (const int own = threadIdx.x % kQueries; threadIdx.x < 2 * kQueries) {
      const int64_t index = int64_t{batch * scoring_.heads + place.head} * scoring_.sequences.queries.rows + row + own;
      const bool is_lse = threadIdx.x < kQueries;
      ptx::copy_async<4>((is_lse ? target.lse : target.delta) + own,
                         (is_lse ? params_.sums.lse : params_.sums.delta) + index, row + own < used.end);
    }
    if (threadIdx.x == kTeamThreads - 1) {
      target.dq_tile = first_dq_tile + place.head * params_.dq.tiling.tiles + place.first_column / kQueries;
      target.turn = turn;
      if constexpr (kOptions) {
        target.queries = used.end - row;
        target.dbias = params_.dbias.at<uint16_t>(batch, row, place.head) + first_key_;
      }
    }
    if (kOptions && scoring_.stages_bias) place.prefetch_bias();
  }

  __device__ __forceinline__ void add_bias(Scores& scores, const Place& place, const std::byte* slot) const {
    if (scoring_.stages_bias) {
      ptx::commit_copies();
      ptx::wait_for_copy_groups<1>();
      __syncwarp();
      place.add_bias(scores, slot);
      __syncwarp();
    } else if (scoring_.bias.data != nullptr) {
      place.add_bias(scores);
    }
  }

  __device__ __forceinline__ PackedTile<Float16, kRows, kQueries> slopes_at(Scores capped) const {
    const float inverse = ptx::reciprocal(scoring_.softcap);
    capped.for_each([&](float& value, int, int) { value = __saturatef(1 - (value * inverse) * (value * inverse)); });
    PackedTile<Float16, kRows, kQueries> slopes;
    slopes.pack(capped);
    return slopes;
  }

  // dQ = dS^T K, a piece to each warp.
  __device__ __forceinline__ void add_dq(Slots ds, int tile, const Turns& turns, uint32_t after) const {
    constexpr int kWarpsAcross = std::min(kTeamWarps, kWidth / DqSum::kPatchColumns);
    constexpr int kPieceRows = kQueries * kWarpsAcross / kTeamWarps;
    constexpr int kPieceColumns = kWidth / kWarpsAcross;
    const int row = warp_ / kWarpsAcross * kPieceRows;
    const int column = warp_ % kWarpsAcross * kPieceColumns;
    WarpTile<kPieceRows, kPieceColumns> piece;
    piece.clear();
    if (column >= params_.q.columns) return;
    multiply<T>(piece, ds.transposed(row), k_tile().right_transposed(column), 0, kKeys / 16);
    turns.await(after);
    add_patches(params_.dq, tile, row, column, piece);
  }

  // A bias that nothing is broadcast over has dS for its gradient.
  __device__ __forceinline__ void store_dbias(Slots slot, const Note<kQueries>& step) const {
    const auto ds = slot.transposed(0);
    const int keys = min(sequence_.keys.length - first_key_ - warp_ * kRows, kRows);
    T* const origin = reinterpret_cast<T*>(step.dbias) + warp_ * kRows;
    __syncwarp();
#pragma unroll
    for (int strip = 0; strip < kQueries / 16; ++strip) {
      uint32_t blocks[2][4] = {};
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) ds.load(blocks[i], strip, i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = Scores::row(2 * strip + half);
        uint32_t pairs[4] = {blocks[0][half], blocks[0][half + 2], blocks[1][half], blocks[1][half + 2]};
        store_quad(origin + query * params_.dbias.row_stride, pairs, query < step.queries ? keys : 0);
      }
    }
  }

  __device__ __forceinline__ void store(const Rows& target, int size, const WarpTile<kRows, kWidth>& tile,
                                        float factor) const {
    store_rows<T>(target, side().slot(work_.sequence), work_.first + warp_ * kRows, work_.head, size, tile,
                  [&](int) { return factor; });
  }

  const BackwardParams& params_;
  const Scoring& scoring_;
  const Work work_;
  const Sequence sequence_;
  const int warp_;  // in its team
  int first_key_;   // counted from the sequence's first used one, and so maybe negative
  Range keys_;      // of the tile, that some query sees
  Range blocks_;    // of queries, that see them
};

template <HalfWidth T, BackwardConfig kConfig>
__device__ __forceinline__ void backward(const BackwardParams& params) {
  const Sequences<int>& sequences = params.scoring.sequences;
  const Work work = params.tiling.locate(sequences.keys, sequences.count, Turns::ticket(params.turns));
  for_each_spare_row(sequences.keys, sequences.count, kConfig.keys, work.place, [&](int64_t row) {
    clear_row(params.dk, row, work.head, params.q.columns);
    clear_row(params.dv, row, work.head, params.v.columns);
  });
  const Turns turns(params, work);
  if (work.first < 0) return turns.pass(Turns::kAll);

  const Backward<T, kConfig> block(params, work);
  if (ptx::warpgroup() == 0) {
    block.weigh();
  } else {
    block.differentiate(turns);
  }
}

// A few words that the loops seldom read do not fit the registers.
// MAY_SPILL portable
#define SF_KERNEL(NAME, T, ...)                                     \
  extern "C" __global__ void __launch_bounds__(2 * kTeamThreads, 1) \
      NAME(const __grid_constant__ BackwardParams params) {         \
    backward<T, BackwardConfig{__VA_ARGS__}>(params);               \
  }
#define SF_KERNELS(NAME, ...)                                                  \
  SF_KERNEL(sf_attention_backward_portable_bf16_##NAME, BFloat16, __VA_ARGS__) \
  SF_KERNEL(sf_attention_backward_portable_f16_##NAME, Float16, __VA_ARGS__)
SF_PORTABLE_BACKWARD_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::attention::portable
