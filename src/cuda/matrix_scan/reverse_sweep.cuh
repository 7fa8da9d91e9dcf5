// The way of the state's gradient D back through the chunks of a sequence. Written untransposed, a chunk does
//
//     dV = T^T (P^T dO + e beta K D)      D' = gamma_last D + Q^T (gamma dO) - K^T (gamma dV)
//
// and without the solve there is neither T nor the last term.
#pragma once

#include "cuda/matrix_scan/forward_sweep.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kPanels, bool kSolves>
struct ReverseSweep {
  using Forward = ForwardSweep<T, kPanels, kSolves, true>;
  using Buffers = typename Forward::Buffers;
  using Stage = typename Buffers::Stage;
  using Item = typename Buffers::Item;
  static constexpr bool kSerial = State<kPanels>::kSerial;

  // `index` is the chunk's, the head's and the panel's, in the workspace.
  template <bool kSplit>
  static __device__ __forceinline__ void step(State<kPanels>& gradient, const Item& item, const Buffers& ring,
                                              const Workspace& work, uint32_t index, const RowPair& skip) {
    using Weighted = Parts<T, !kSolves>;  // split for SSD's sums over all tokens, as in the forward sweep
    constexpr int kUpdates = kSerial ? 0 : kPanels * Weighted::kCount;
    constexpr bool kQueriesLast = kSerial && !kSolves;  // both parts fit the registers only once dv has left
    const Stage& stage = item.stage;
    Sums dv;
    gradient.start_reading(dv, stage.k, [&](const Rounded<T>& pairs, int panel) {
      store((work.state_gradients + index * kPanels)[panel], pairs);
    });
    gradient.scale(stage.scalars.decay);
    if constexpr (kSerial) finish<0>(dv);
    Rounded<T> dout;
    dout.load(stage.values.columns());
    const auto start_adding_queries = [&]() SF_INLINE {
      Sums values;
      dout.unpack(values);
      gradient.start_adding(Weighted(ColumnNumbers(stage.query_in).times(values)), stage.q);
    };
    ring.wait_for_scores();
    if constexpr (!kQueriesLast) start_adding_queries();
    if constexpr (kSerial) finish<0>(gradient);

    const ColumnNumbers key_out(stage.scalars.key_out);
    finish<kUpdates>(dv);
    dv = key_out.times(dv);
    if constexpr (!kSolves) {
      Sums values;
      dout.unpack(values);
      dv.for_each(values, [&](float& sum, float value, int half, int) { sum = fmaf(skip.of[half], value, sum); });
    }
    start_adding_product(dv, dout, item.scores[0].columns());
    if constexpr (kSplit) start_adding_product(dv, dout, item.scores[1].columns());
    finish<0>(dv, gradient);

    if constexpr (kSolves) {
      item.template start_solving<true, kSplit>(dv);
      if constexpr (kSerial) finish<0>(dv);
      const auto start_adding_keys = [&]() SF_INLINE {
        const ColumnNumbers key_in(stage.scalars.key_in);
        finish<0>(dv);
        gradient.start_adding(Parts<T, kSplit>(key_in.times(dv, -1)), stage.k);
      };
      if constexpr (!kSerial) start_adding_keys();
      item.hand_over(dv);
      if constexpr (kSplit) store_residuals<T>(work.write_residuals[2 * index + 1], dv);
      if constexpr (kSerial) start_adding_keys();
      finish<0>(gradient);
    } else {
      item.hand_over(dv);
    }
    if constexpr (kQueriesLast) {
      dout.pin();
      start_adding_queries();
      finish<0>(gradient);
    }
  }

  // The scorers also keep the queries' norms, or sum the gradient of SSD's skip term.
  template <class Duties>
  static __device__ __forceinline__ void serve(Duties duties, const Params& params, const Share& share, Buffers& ring) {
    const Inputs& in = params.in;
    const Range<true> range(params, share);
    Feed<T, kPanels, kSolves, true, true> feed(params, share, range);
    RowPair dskip;
    const auto ready = [&](Stage& stage, int item) SF_INLINE {
      feed.wait_for_trim(item);
      if (!kSolves && params.skip.data != nullptr) dskip.add_tile_dots<T>(stage.values.columns(), stage.x.columns());
      const RowPair norms = ring.score(stage, in);
      if (const int half = ptx::lane() % 4; kSolves && share.panel == 0 && half < 2) {
        params.work.query_norms[range.record(item)].of[own_row(half)] = half == 0 ? norms.of[0] : norms.of[1];
      }
      __syncwarp();
    };
    const auto take = [&](Stage& stage, int item) {
      return ring.take_results(stage, params.dv, range[item], share.head, share.panel, in.value_size,
                               [](int64_t, int, uint4 elements) { return elements; });
    };
    ring.serve(duties, range.count, [&](Stage& stage, int item) { feed.load(stage, item); }, ready, take);
    if constexpr (!kSolves && Duties::kScores) {
      const int64_t index = (share.sequence * in.value_heads + share.head) * in.value_panels() + share.panel;
      dskip.store_totals(params.work.skip_terms + index * kChunk);
    }
  }

  static __device__ __forceinline__ void chain(const Params& params, const Share& share, Buffers& ring) {
    const Inputs& in = params.in;
    const Workspace& work = params.work;
    const Range<true> range(params, share);
    State<kPanels> gradient;
    gradient.load(params.dfinal_state, in, share.sequence, share.head, share.panel);
    const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
#pragma unroll 1
    for (int done = 0; done < range.count; ++done) {
      const uint32_t index = range.record(done) * in.value_panels() + share.panel;
      if (work.state_residuals != nullptr) {
        gradient.template keep_residuals<T>(work.state_residuals + int64_t{index} * 2 * kPanels + 1);
      }
      const Item item = ring.next(work.inverse + 2 * range.record(done));
      const auto step_with = [&]<bool kSplit>(std::bool_constant<kSplit>)
                                 SF_INLINE { step<kSplit>(gradient, item, ring, work, index, skip); };
      if constexpr (kSolves) {
        const Stage& stage = item.stage;
        gradient.solve(item.precision(), stage.k, stage.scalars.key_out, stage.inverse[0].columns(),
                       stage.scalars.key_in, step_with);
      } else {
        step_with(std::false_type{});
      }
    }
    ring.close();
    gradient.store(params.dinitial_state, in, share.sequence, share.head, share.panel);
  }

  // The two sweeps of a backward pass need nothing of each other, so they share a launch: the longer comes first.
  static __device__ __forceinline__ void with_rebuild(const Params& params) {
    const uint32_t half = gridDim.x / 2;
    const Share share(blockIdx.x % half, params.in, params.in.value_panels(), 1);
    Buffers ring(params.stages);
    const bool reverses = blockIdx.x < half;
    take_roles([&]() SF_INLINE { reverses ? chain(params, share, ring) : Forward::rebuild(params, share, ring); },
               [&](auto duties) SF_INLINE {
                 if (reverses) return serve(duties, params, share, ring);
                 Forward::serve_without_outputs(duties, params, share, Range<false>(params, share), ring);
               });
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_SWEEPS_KERNEL(NAME, PATH, T, PANELS, SOLVES) \
  SF_CHUNK_KERNEL(NAME, PATH, kSweepThreads, 1, ReverseSweep<T, PANELS, SOLVES>::with_rebuild)

// clang-format off
#define SF_REVERSE_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH)          \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k64, PATH, T, 1, SOLVES)  \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k128, PATH, T, 2, SOLVES) \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k256, PATH, T, 4, SOLVES)
// clang-format on
