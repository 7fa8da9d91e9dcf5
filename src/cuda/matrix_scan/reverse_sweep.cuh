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
  static __device__ __forceinline__ void step(State<kPanels>& gradient, const Item& item, const Buffers& ring,
                                              const Params& params, uint32_t index, const RowPair& skip, auto split) {
    using Weighted = Parts<T, !kSolves>;  // split for SSD's sums over all tokens, as in the forward sweep
    constexpr int kUpdates = kSerial ? 0 : kPanels * Weighted::kCount;
    constexpr bool kQueriesLast = kSerial && !kSolves;  // both parts fit the registers only once dv has left
    const Stage& stage = item.stage;
    const Workspace& work = params.work;
    const bool keeps = State<kPanels>::keeps(params);
    Sums dv;
    gradient.start_reading(dv, stage.k, [&](const Rounded<T>& pairs, int panel) {
      if (keeps) store((work.state_gradients + index * kPanels)[panel], pairs);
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
    if (split) {
      start_adding_product(dv, dout, item.scores[1].columns());
      if constexpr (kSerial) finish<0>(dv);
    }
    finish<0>(dv, gradient);

    if constexpr (kSolves) {
      item.template start_solving<true>(dv, split);
      if constexpr (kSerial) finish<0>(dv);
      const auto start_adding_keys = [&]() SF_INLINE {
        const ColumnNumbers key_in(stage.scalars.key_in);
        finish<0>(dv);
        gradient.start_adding(key_in.times(dv, -1), stage.k, split);
      };
      if constexpr (!kSerial) start_adding_keys();
      item.hand_over(dv);
      if (split && keeps) store_residuals<T>(work.write_residuals[2 * index + 1], dv);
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

  // Serves either direction. The way back has scorers, which also keep the queries' norms, or sum the gradient of SSD's
  // skip term.
  template <class Duties>
  static __device__ __forceinline__ void serve(Duties duties, const Params& params, const Share& share,
                                               const Range& range, Buffers& ring) {
    const Inputs& in = params.in;
    Feed<T, kPanels, kSolves> feed(params, share, range, share.reverses ? 0 : range.count);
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
    const bool has_results = share.reverses && State<kPanels>::keeps(params);
    const auto take = [&](Stage& stage, int item) {
      return ring.take_results(stage, params.dv, range[has_results ? item : -1], share.head, share.panel, in.value_size,
                               false, [](int64_t, int, uint4 elements) { return elements; });
    };
    ring.serve(
        duties, range.count, share.reverses, [&](Stage& stage, int item) { feed.load(stage, item); }, ready, take);
    if (!kSolves && Duties::kScores && has_results) {
      const int64_t index =
          (share.stream(in) * params.split.segments + share.segment) * in.value_panels() + share.panel;
      dskip.store_totals(params.work.skip_terms + index * kChunk);
    }
  }

  static __device__ __forceinline__ void go_back(State<kPanels>& gradient, const Params& params, const Share& share,
                                                 const Range& range, Buffers& ring) {
    const Workspace& work = params.work;
    const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
#pragma unroll 1
    for (int done = 0; done < range.count; ++done) {
      const uint32_t index = range.record(done) * params.in.value_panels() + share.panel;
      if (State<kPanels>::keeps(params) && work.state_residuals != nullptr) {
        gradient.template keep_residuals<T>(work.state_residuals + int64_t{index} * 2 * kPanels + 1);
      }
      const Item item = ring.next(work.inverse + 2 * range.record(done));
      const auto step_with = [&](auto split) SF_INLINE { step(gradient, item, ring, params, index, skip, split); };
      if constexpr (kSolves) {
        const Stage& stage = item.stage;
        gradient.solve(item.precision(), stage.k, stage.scalars.key_out, stage.inverse[0].columns(),
                       stage.scalars.key_in, step_with);
      } else {
        step_with(std::false_type{});
      }
    }
  }

  // A summary's panels of v start from zero, and give S0 or D0. The delta rule's has kPanels more, which start from the
  // identity with v = 0, and give M. This is the first column of M that a block has; it is negative for the others.
  static __device__ __forceinline__ int map_column(const Params& params, const Share& share) {
    return kSolves && !State<kPanels>::kWide ? (share.panel - params.in.value_panels()) * kChunk : -kChunk;
  }

  // Where a block's last state goes. M goes to each direction, the way round that the link kernel reads it.
  static __device__ __forceinline__ StatePlace end(const Params& params, const Share& share, int direction) {
    const Inputs& in = params.in;
    if (const int first = map_column(params, share); first >= 0) {
      const int size = in.key_size;
      const int value_stride = direction == 0 ? size : 1;
      float* map =
          params.work.segment_maps + params.split.summary(share.stream(in), share.segment, direction) * size * size;
      return {map + first * value_stride, direction == 0 ? 1 : size, value_stride, size, size - first};
    }
    if (!State<kPanels>::keeps(params)) return share.in_summary(params);
    return share.reverses && share.segment == 0 ? share.in_tensor(params.dinitial_state, in) : StatePlace{};
  }

  static __device__ __forceinline__ void chain(const Params& params, const Share& share, const Range& range,
                                               Buffers& ring) {
    const int first = map_column(params, share);
    State<kPanels> state{};
    if (State<kPanels>::keeps(params)) {
      state.load(share.start(params));
    } else if (first >= 0) {
      state.for_each([&](float& element, int row, int key) { element = key == first + row ? 1 : 0; });
    }
    if (share.reverses) {
      go_back(state, params, share, range, ring);
    } else {
      Forward::rebuild(state, params, share, range, ring);
    }
    ring.close();
#pragma unroll 1
    for (int direction = first >= 0 ? params.split.directions - 1 : 0; direction >= 0; --direction) {
      state.store(end(params, share, direction));
    }
  }

  // The two directions need nothing of each other, so they share a launch: the longer comes first. A forward pass's
  // summary has only one.
  static __device__ __forceinline__ void sweeps(const Params& params) {
    const Inputs& in = params.in;
    const Split& split = params.split;
    const bool summarizes = !State<kPanels>::keeps(params);
    const uint32_t ways_back = (split.directions - 1) * static_cast<uint32_t>(in.sequences.count) * in.value_heads *
                               split.segments * in.value_panels();
    const bool reverses = blockIdx.x < ways_back;
    const Share share(blockIdx.x - (reverses ? 0 : ways_back), params,
                      in.value_panels() + (kSolves && summarizes && !reverses ? kPanels : 0), reverses);
    // No segment starts from a direction's last, but the way back needs the M of the other's.
    const bool is_last = share.segment == (reverses ? 0 : split.segments - 1);
    if (summarizes && is_last && (ways_back == 0 || map_column(params, share) < 0)) return;
    const Range range(params, share);
    Buffers ring(params.sweep.stages);
    take_roles([&]() SF_INLINE { chain(params, share, range, ring); },
               [&](auto duties) SF_INLINE { serve(duties, params, share, range, ring); });
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_SWEEPS_KERNEL(NAME, PATH, T, PANELS, SOLVES) \
  SF_CHUNK_KERNEL(NAME, PATH, kSweepThreads, 1, ReverseSweep<T, PANELS, SOLVES>::sweeps)

// clang-format off
#define SF_REVERSE_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH)          \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k64, PATH, T, 1, SOLVES)  \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k128, PATH, T, 2, SOLVES) \
  SF_SWEEPS_KERNEL(OP##_sweeps_##DTYPE##_k256, PATH, T, 4, SOLVES)
// clang-format on
