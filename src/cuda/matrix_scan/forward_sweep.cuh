// The state's way forward through the chunks of a sequence. Written untransposed, a chunk does
//
//     N = T (V - gamma K S)      O = gamma Q S + P N      S' = gamma_last S + K^T (e beta N)
//
// and without the solve N = V.
#pragma once

#include "cuda/matrix_scan/prepare.cuh"
#include "cuda/matrix_scan/sweep.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kPanels, bool kSolves, bool kBackward = false>
struct ForwardSweep {
  using Buffers = Ring<T, kPanels, kSolves, kBackward>;
  using Stage = typename Buffers::Stage;
  using Item = typename Buffers::Item;
  static constexpr bool kSerial = State<kPanels>::kSerial;
  static constexpr bool kCatchesUp = can_catch_up(kPanels, kHopperPath);
  static constexpr bool kCanPrepare = can_prepare(kPanels, kHopperPath);

  // Turns S^T K^T, which is complete but for kPending later products, into N^T, which is then under way.
  template <int kPending>
  static __device__ __forceinline__ void start_writes(Sums& writes, const Item& item, auto split) {
    if constexpr (kSerial) finish<0>(writes);
    const ColumnNumbers key_in(item.stage.scalars.key_in);
    Rounded<T> pairs;
    pairs.load(item.stage.values.columns());
    if constexpr (!kSerial) finish<kPending>(writes);
    Sums values;
    pairs.unpack(values);
    writes.for_each(values, [&](float& sum, float value, int, int column) { sum = fmaf(-key_in[column], sum, value); });
    item.template start_solving<false>(writes, split);
  }

  template <class Step>
  static __device__ __forceinline__ void solve(State<kPanels>& state, const Item& item, const Step& step) {
    const Stage& stage = item.stage;
    state.solve(item.precision(), stage.k, stage.scalars.key_in, stage.inverse[0].rows(), stage.scalars.key_out, step);
  }

  // A chunk without its outputs. keep_state(rounded, panel) sees S^T, and keep_writes(N^T, whether split).
  template <class KeepState, class KeepWrites>
  static __device__ __forceinline__ void carry(State<kPanels>& state, const Item& item, const KeepState& keep_state,
                                               const KeepWrites& keep_writes) {
    const Stage& stage = item.stage;
    Sums writes;
    if constexpr (kSolves) {
      solve(state, item, [&](auto split) SF_INLINE {
        state.start_reading(writes, stage.k, keep_state);
        state.scale(stage.scalars.decay);
        start_writes<0>(writes, item, split);
        if constexpr (kSerial) {
          finish<0>(writes);
          keep_writes(writes, split);
        }
        const ColumnNumbers key_out(stage.scalars.key_out);
        finish<0>(writes);
        state.start_adding(key_out.times(writes), stage.k, split);
        if constexpr (!kSerial) keep_writes(writes, split);
        finish<0>(state);
      });
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) keep_state(rounded<T>(state.panels[panel]), panel);
      state.scale(stage.scalars.decay);
      Rounded<T> values;
      values.load(stage.values.columns());
      values.unpack(writes);
      // SSD's dA and ddt_bias are sums over all tokens, which can cancel to a small part of their terms.
      state.start_adding(Parts<T, kBackward>(ColumnNumbers(stage.scalars.key_out).times(writes)), stage.k);
      finish<0>(state);
    }
  }

  template <class Flag>
  static __device__ __forceinline__ void delta_outputs(State<kPanels>& state, const Item& item, const Buffers& ring,
                                                       Flag split) {
    using Left = Parts<T, std::same_as<Flag, std::true_type>>;
    const Stage& stage = item.stage;
    Sums writes;
    Sums output;
    if constexpr (kSerial) {
      state.start_reading(writes, stage.k, [&](Rounded<T>& pairs, int panel) {
        start_panel_product(output, pairs, stage.q[panel].rows(), panel);
      });
    } else {
      state.start_reading(writes, stage.k);
      state.start_reading(output, stage.q);
    }
    state.scale(stage.scalars.decay);
    start_writes<kPanels>(writes, item, split);
    ring.wait_for_scores();
    if constexpr (kSerial) finish<0>(output, writes);
    const ColumnNumbers query_in(stage.query_in);
    if constexpr (!kSerial) finish<Left::kPairCount>(output);
    output = query_in.times(output);

    if constexpr (kSerial) {
      Rounded<T> high = rounded<T>(writes);
      start_adding_product(output, high, item.scores[0].rows());
      if (split) {
        start_adding_product(output, high, item.scores[1].rows());
        finish<0>(output, writes);
        start_adding_product(output, rounded<T>(residual<T>(writes)), item.scores[0].rows());
        finish<0>(output);
      }
      finish<0>(output);
      item.hand_over(output);
      state.start_adding(ColumnNumbers(stage.scalars.key_out).times(writes), stage.k, split);
    } else {
      const ColumnNumbers key_out(stage.scalars.key_out);
      finish<0>(writes);
      Left(writes).template start<true>(output, item.scores[0].rows(), item.scores[1].rows());
      state.start_adding(Left(key_out.times(writes)), stage.k);
      finish<kPanels * Left::kCount>(output);
      item.hand_over(output);
    }
    finish<0>(state);
  }

  static __device__ __forceinline__ void ssd_outputs(State<kPanels>& state, const Item& item, const Buffers& ring,
                                                     const RowPair& skip) {
    const Stage& stage = item.stage;
    Sums output;
    state.start_reading(output, stage.q);
    state.scale(stage.scalars.decay);
    if constexpr (kSerial) finish<0>(output);
    Rounded<T> pairs;
    Sums values;
    pairs.load(stage.values.columns());
    pairs.unpack(values);
    const Parts<T, false> kept(ColumnNumbers(stage.scalars.key_out).times(values));
    if constexpr (!kSerial) state.start_adding(kept, stage.k);
    ring.wait_for_scores();
    const ColumnNumbers query_in(stage.query_in);
    if constexpr (!kSerial) finish<kPanels>(output);
    output.for_each(values, [&](float& sum, float value, int half, int column) {
      sum = fmaf(sum, query_in[column], skip.of[half] * value);
    });
    start_adding_product(output, pairs, item.scores[0].rows());
    if constexpr (kSerial) state.start_adding(kept, stage.k);
    finish<0>(output, state);
    item.hand_over(output);
  }

  // Eight outputs on their way out, through SSD's gate. A backward pass comes here only for that gate: it gets dz, and
  // in `out` the gradient of the ungated output.
  static __device__ __forceinline__ uint4 gate(const Params& params, int64_t batch, int64_t token, int head, int column,
                                               uint4 elements) {
    const auto at = [&](const Operand<4>& tensor) { return offset_of(tensor, batch, token, head) + column; };
    Chunk<T, 8> chunk{{elements.x, elements.y, elements.z, elements.w}};
    Floats<8> gated = chunk.floats();
    chunk.load(params.z.data, at(params.z));
    const Floats<8> z = chunk.floats();
    if (params.dz.data != nullptr) {
      chunk.load(params.dout.data, at(params.dout));
      Floats<8> dz = gated;
      gated = chunk.floats();
#pragma unroll
      for (int i = 0; i < 8; ++i) dz[i] *= gated[i] * sigmoid(z[i]) * (1 + z[i] * sigmoid(-z[i]));
      chunk.store(dz, params.dz.data, at(params.dz));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) gated[i] *= z[i] * sigmoid(z[i]);
    const auto pair = [&](int i) { return ptx::pack<T>(gated[i], gated[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  // The scorers do the prepare kernel's work for a short sequence.
  static __device__ __forceinline__ void prepare(const Params& params, const Share& share, const Range& range,
                                                 const Buffers& ring) {
    ring.template fill_stages<Inverter>(range.count, [&](Stage& stage, int item, Inverter* inverter) SF_INLINE {
      Place place = range[item];
      place.opens = item == 0;
      if constexpr (kSolves) {
        prepare_delta_chunk<T>(params, place, share.head, stage.scalars, stage.inverse, *inverter);
      } else {
        prepare_ssd_chunk(params.in.gates, place, share.head, stage.scalars);
      }
    });
  }

  template <class Duties>
  static __device__ __forceinline__ void serve_outputs(Duties duties, const Params& params, const Share& share,
                                                       const Range& range, Buffers& ring) {
    if constexpr (kCanPrepare && Duties::kScores) {
      if (params.sweep.prepares) prepare(params, share, range, ring);
    }
    const int silent = kCatchesUp ? range.silent : 0;
    Feed<T, kPanels, kSolves> feed(params, share, range, silent);
    const auto ready = [&](Stage& stage, int item) SF_INLINE {
      if (item < silent) return;
      feed.wait_for_trim(item);
      ring.score(stage, params.in);
    };
    const auto take = [&](Stage& stage, int item) {
      return ring.take_results(stage, params.out, range[item < silent ? -1 : item], share.head, share.panel,
                               params.in.value_size, !kSolves && params.z.data != nullptr,
                               [&](int64_t token, int column, uint4 elements) {
                                 return gate(params, range[0].batch, token, share.head, column, elements);
                               });
    };
    ring.serve(duties, range.count, true, [&](Stage& stage, int item) { feed.load(stage, item); }, ready, take);
  }

  // The forward pass.
  static __device__ __forceinline__ void outputs(const Params& params) {
    const Share share(blockIdx.x, params, params.in.value_panels(), false);
    const Range range(params, share);
    if (range.count == 0 && share.segment > 0) return;
    Buffers ring(params.sweep.stages);
    const auto chain = [&]() SF_INLINE {
      State<kPanels> state{};
      state.load(share.start(params));
      if (kCanPrepare && params.sweep.prepares) ring.wait_for_scores();
      int index = 0;
      if constexpr (kCatchesUp) {
#pragma unroll 1
        for (; index < range.silent; ++index) {
          carry(state, ring.next(), [](const Rounded<T>&, int) {}, [](const Sums&, bool) {});
          ring.wait_for_scores();
        }
      }
      const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
#pragma unroll 1
      for (; index < range.count; ++index) {
        const Item item = ring.next(params.work.inverse + 2 * range.record(index));
        if constexpr (kSolves) {
          solve(state, item, [&](auto split) SF_INLINE { delta_outputs(state, item, ring, split); });
        } else {
          ssd_outputs(state, item, ring, skip);
        }
      }
      ring.close();
      if (range.closes) state.store(share.in_tensor(params.final_state, params.in));
    };
    take_roles(chain, [&](auto duties) SF_INLINE { serve_outputs(duties, params, share, range, ring); });
  }

  // The chain of a backward pass's first sweep, which keeps each chunk's S^T and N^T, or of a summary.
  static __device__ __forceinline__ void rebuild(State<kPanels>& state, const Params& params, const Share& share,
                                                 const Range& range, Buffers& ring) {
    const Workspace& work = params.work;
    const bool keeps = State<kPanels>::keeps(params);
#pragma unroll 1
    for (int item = 0; item < range.count; ++item) {
      const uint32_t index = range.record(item) * params.in.value_panels() + share.panel;
      if (keeps && work.state_residuals != nullptr) {
        state.template keep_residuals<T>(work.state_residuals + int64_t{index} * 2 * kPanels);
      }
      carry(
          state, ring.next(work.inverse + 2 * range.record(item)),
          [&](const Rounded<T>& pairs, int panel) {
            if (keeps) store((work.states + index * kPanels)[panel], pairs);
          },
          [&](const Sums& writes, bool split) {
            if (!keeps) return;
            store(work.writes[index], rounded<T>(writes));
            if (split) store_residuals<T>(work.write_residuals[2 * index], writes);
          });
    }
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_OUTPUTS_KERNEL(NAME, PATH, T, PANELS, SOLVES) \
  SF_CHUNK_KERNEL(NAME, PATH, kSweepThreads, 1, ForwardSweep<T, PANELS, SOLVES>::outputs)

// clang-format off
#define SF_FORWARD_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH)            \
  SF_OUTPUTS_KERNEL(OP##_outputs_##DTYPE##_k64, PATH, T, 1, SOLVES)  \
  SF_OUTPUTS_KERNEL(OP##_outputs_##DTYPE##_k128, PATH, T, 2, SOLVES) \
  SF_OUTPUTS_KERNEL(OP##_outputs_##DTYPE##_k256, PATH, T, 4, SOLVES)
// clang-format on
