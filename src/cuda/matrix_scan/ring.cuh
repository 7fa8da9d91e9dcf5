// How the rest of a block serves the warpgroup that carries the state, "the chain". The copiers load each chunk into a
// ring of stages and take the results away; they meet the chain between chunks. The scorers form
// P = Q K^T * G * beta, which needs no state; they meet the chain where it needs P. Hopper's path has a warpgroup for
// each duty, and its scorers work a chunk ahead. The portable path cannot move registers from one warpgroup to another,
// so it has one for both.
#pragma once

#include "cuda/matrix_scan/copies.cuh"
#include "cuda/matrix_scan/precision.cuh"

namespace sf::cuda::matrix_scan {

inline constexpr int kSweepThreads = sweep_threads(kHopperPath);
using Loader = Copier<kGroupThreads, 1>;

template <bool kCopiesHere, bool kScoresHere>
struct Duties {
  static constexpr bool kCopies = kCopiesHere;
  static constexpr bool kScores = kScoresHere;
};

// Calls chain() in the first warpgroup, and serve(its Duties) in each other.
template <class Chain, class Serve>
__device__ __forceinline__ void take_roles(const Chain& chain, const Serve& serve) {
  const int group = ptx::warpgroup();
  if (group == 0) {
    if constexpr (kHopperPath) ptx::grow_registers<256>();
    chain();
  } else if constexpr (!kHopperPath) {
    serve(Duties<true, true>{});
  } else if (group == 1) {
    serve(Duties<false, true>{});
  } else {
    ptx::shrink_registers<80>();
    serve(Duties<true, false>{});
  }
}

// result = or += left * right, by whether this is the first panel of keys.
__device__ __forceinline__ void start_panel_product(Sums& result, auto&& left, auto right, int panel) {
  if (panel == 0) {
    start_product(result, left, right);
  } else {
    start_adding_product(result, left, right);
  }
}

template <HalfWidth T, int kPanels, bool kSolves, bool kBackward>
class Ring {
 public:
  // Stages lie sweep_stage_bytes() apart, so the last tiles exist only where they are used.
  struct Stage {
    Scalars scalars;
    float query_in[kChunk];  // gamma * query_norm
    ptx::Barrier landed, untrimmed;
    Tile<T> k[kPanels], q[kPanels];
    Tile<T> values;  // v or dout, and then the results
    union {
      PlainTile<T> inverse[2];
      Tile<T> x;
    };
  };
  static_assert(sizeof(Stage) == sweep_stage_bytes(kPanels, true, kBackward, true));

  // What the chain has of a chunk.
  struct Item {
    Stage& stage;
    const PlainTile<T>* scores;  // high, low
    const StoredTile* inverse;   // in the workspace

    // sums = sums T^T, or with kTransposed sums T. The portable path has no room for T's low part.
    template <bool kTransposed, class Flag>
    __device__ __forceinline__ void start_solving(Sums& sums, Flag split) const {
      const auto high = stage.inverse[0].template operand<kTransposed>();
      const auto low = [&] {
        if constexpr (kHopperPath) {
          return stage.inverse[1].template operand<kTransposed>();
        } else {
          return SharedOperand<T, StoredInGlobal, kChunk, kChunk, kTransposed>{inverse + 1};
        }
      };
      if constexpr (AtRunTime<Flag>) {
        Rounded<T> pairs = rounded<T>(sums);
        if (split) {
          start_product(sums, rounded<T>(residual<T>(sums)), high);
          start_adding_product(sums, pairs, low());
          finish<0>(sums);
        } else {
          sums.clear();
        }
        start_adding_product(sums, pairs, high);
      } else {
        Parts<T, Flag::value>(sums).template start<false>(sums, high, low());
      }
    }

    __device__ __forceinline__ Precision precision() const {
      return static_cast<Precision>(ptx::uniform(static_cast<int>(stage.scalars.precision)));
    }

    // Leaves a tile of values by tokens for the copiers. A warp writes over columns that it alone has read.
    __device__ __forceinline__ void hand_over(const Sums& results) const {
      __syncwarp();
      cuda::store_transposed(stage.values, 0, rounded<T>(results));
    }
  };

  // The whole block calls this.
  __device__ __forceinline__ explicit Ring(int stages) : stages_(stages) {
    if constexpr (kHopperPath) {
      if (threadIdx.x < stages) {
        stage(static_cast<int>(threadIdx.x)).landed.init(1);
        stage(static_cast<int>(threadIdx.x)).untrimmed.init(1);
      }
      ptx::publish_barriers();
    }
  }

  // The chain gives up an item for the next...
  __device__ __forceinline__ Item next(const StoredTile* inverse = nullptr) {
    const Item item{stage(index_), scores(), inverse};
    meet();
    if constexpr (kHopperPath) {
      item.stage.landed.wait(parity_);
    } else if (stages_ == 1) {
      meet();
    }
    advance();
    return item;
  }

  // ...calls this before it reads the item's scores or query_in, and for every item if they are scored...
  __device__ __forceinline__ void wait_for_scores() const { pair_up(kScoresBarrier); }

  // ...and gives up the last. On the portable path it stays until the copiers have read that one's results.
  __device__ __forceinline__ void close() const {
    meet();
    if constexpr (!kHopperPath) meet();
  }

  // For each item in turn the copiers call load(stage, item) and, when that has landed, the scorers call
  // ready(stage, item), if the items are `scored`. Once the chain has given an item up, take(stage, item) copies out
  // what it wants and returns the rest of its work, which the copiers do after they have started the stage's next
  // loads.
  template <class Duties, class Load, class Ready, class Take>
  __device__ __forceinline__ void serve(Duties, int items, bool scored, const Load& load, const Ready& ready,
                                        const Take& take) {
    if constexpr (Duties::kCopies) {
      int target = 0;
#pragma unroll 1
      for (int item = 1 - stages_; item <= items; ++item) {
        if constexpr (!kHopperPath) ptx::wait_for_copies();
        if (item >= 0) meet();
        Stage& free = stage(target);
        target = target + 1 == stages_ ? 0 : target + 1;
        const auto rest = take(free, item - 1);
        if (const int coming = item + stages_ - 1; coming < items) load(free, coming);
        rest();
        if (kHopperPath || item < 0 || item == items) continue;
        if (stages_ == 1) {
          ptx::wait_for_copies();
          meet();
        }
        if (Duties::kScores && scored) {
          ready(stage(index_), item);
          wait_for_scores();
          advance();
        }
      }
      if constexpr (!kHopperPath) meet();
    } else if (scored) {
#pragma unroll 1
      for (int item = 0; item < items; ++item) {
        stage(index_).landed.wait(parity_);
        ready(stage(index_), item);
        wait_for_scores();
        advance();
      }
    }
  }

  // Where there are no more items than stages, the scorers may first call fill(stage, item, scratch), a warp for each
  // item. The chain then starts with a wait_for_scores().
  template <class Scratch, class Fill>
  __device__ __forceinline__ void fill_stages(int items, const Fill& fill) const {
    static_assert(kWarpgroupWarps * sizeof(Scratch) <= sweep_score_bytes(true, kHopperPath));
    const int item = ptx::uniform(ptx::warp_in_group());
    if (item < items) fill(stage(item), item, reinterpret_cast<Scratch*>(scores()) + item);
    __syncwarp();
    fence_for_products();
    wait_for_scores();
  }

  // For take(): moves the results that lie inside `tensor` there. If `finishes`, they go through
  // finish(token, column, eight elements).
  template <class Finish>
  static __device__ __forceinline__ auto take_results(Stage& stage, const Operand<4>& tensor, const Place& place,
                                                      int head, int panel, int value_size, bool finishes,
                                                      const Finish& finish) {
    constexpr int kRows = kGroupThreads / 8;
    const int row = static_cast<int>(threadIdx.x % kGroupThreads / 8);
    const int within = static_cast<int>(threadIdx.x % 8 * 8);
    struct {
      uint4 of[kChunk / kRows];
    } rows;
    if (place.tokens > 0) {
#pragma unroll
      for (int i = 0; i < kChunk / kRows; ++i) rows.of[i] = stage.values.template at<uint4>(row + kRows * i, within);
    }
    // With cp.async a thread loads over just what it has read here. Even with no results, racecheck needs this meeting
    // to see that the next load follows the chain's reads.
    if constexpr (kHopperPath) Loader::meet();
    return [=, &tensor] {
      const int column = panel * kChunk + within;
      const int left = column < value_size ? place.tokens - row : 0;
      T* target = address_of<T>(tensor, place.batch, row, head) + column + place.first * tensor.strides[1];
      if (finishes) {
        auto queue = rows;
#pragma unroll 1
        for (int i = 0; i < left; i += kRows, target += kRows * tensor.strides[1]) {
          *reinterpret_cast<uint4*>(target) = finish(place.first + row + i, column, queue.of[0]);
          queue = {{queue.of[1], queue.of[2], queue.of[3]}};
        }
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; i += kRows, target += kRows * tensor.strides[1]) {
          if (i < left) *reinterpret_cast<uint4*>(target) = rows.of[i / kRows];
        }
      }
      __syncwarp();
    };
  }

  // For ready(): forms the scores and query_in. Returns the queries' norms.
  __device__ __forceinline__ RowPair score(Stage& stage, const Inputs& in) const {
    const Scalars& scalars = stage.scalars;
    const bool splits = kSolves && scalars.precision != Precision::kPlain;
    Sums dots;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      start_panel_product(dots, stage.q[panel].rows(), stage.k[panel].rows(), panel);
    }
    RowPair norms{{1, 1}};
    if constexpr (kSolves) {
      RowPair squares;
#pragma unroll
      for (const Tile<T>& q : stage.q) squares.add_squares(q);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float square = quad_sum(squares.of[half]);
        norms.of[half] = in.scale * (in.normalize ? rsqrtf(square + kNormEpsilon) : 1);
      }
    }
    Sums sums = decays_between<kChunk>(scalars, 0);
    const ColumnNumbers beta(scalars.beta);
    const ColumnNumbers key_norm(scalars.key_norm);
    sums.for_each([&](float& value, int half, int column) {
      value *= kSolves ? beta[column] * key_norm[column] * norms.of[half] : beta[column];
    });
    const int own_half = ptx::lane() % 2;
    const float query_in = decay_from_start(scalars, own_row(own_half)) * (own_half == 0 ? norms.of[0] : norms.of[1]);
    if (ptx::lane() % 4 < 2) stage.query_in[own_row(own_half)] = query_in;
    __syncwarp();
    sums.pin();
    finish<0>(dots);

    sums.for_each(dots, [](float& value, float dot, int, int) { value *= dot; });
    store(scores()[0], rounded<T>(sums));
    if (splits) store(scores()[1], rounded<T>(residual<T>(sums)));
    fence_for_products();
    return norms;
  }

 private:
  static constexpr int kStageBytes = sweep_stage_bytes(kPanels, kSolves, kBackward, kHopperPath);

  static constexpr int kScoresBarrier = 2;
  static constexpr int kStagesBarrier = 3;

  // The chain and one other warpgroup. On the portable path they are the whole block, and use its own barrier, since
  // racecheck reports hazards across named ones there.
  static __device__ __forceinline__ void pair_up(int barrier) {
    if constexpr (kHopperPath) {
      ptx::named_wait(barrier, 2 * kGroupThreads);
    } else {
      __barrier_sync(0);
    }
  }

  static __device__ __forceinline__ void meet() { pair_up(kStagesBarrier); }

  __device__ __forceinline__ Stage& stage(int index) const {
    return *reinterpret_cast<Stage*>(&shared_memory<char>() + index * kStageBytes);
  }

  __device__ __forceinline__ PlainTile<T>* scores() const {
    return reinterpret_cast<PlainTile<T>*>(&stage(stages_)) + (kSolves ? 2 : 1) * buffer_;
  }

  __device__ __forceinline__ void advance() {
    if (++index_ == stages_) {
      index_ = 0;
      parity_ ^= 1;
    }
    buffer_ ^= kHopperPath ? 1 : 0;
  }

  int stages_;
  int index_ = 0;  // of the stage, its barrier's phase and the buffer of scores that come next
  uint32_t parity_ = 0;
  int buffer_ = 0;
};

}  // namespace sf::cuda::matrix_scan
