// The state's way forward through the chunks of a sequence. Written untransposed, a chunk does
//
//     N = T (V - gamma K S)      O = gamma Q S + P N      S' = gamma_last S + K^T (e beta N)
//
// and without the solve N = V.
#pragma once

#include "cuda/matrix_scan/sweep.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kPanels, bool kSolves, bool kBackward = false>
struct ForwardSweep {
  using Buffers = Ring<T, kPanels, kSolves, kBackward>;
  using Stage = typename Buffers::Stage;
  using Item = typename Buffers::Item;
  static constexpr bool kSerial = State<kPanels>::kSerial;
  static constexpr int kSegmentFloats = kPanels * kChunk * kChunk;
  static constexpr int kMapTiles = kPanels * kPanels;

  // Turns S^T K^T, which is complete but for kPending later products, into N^T, which is then under way.
  template <bool kSplit, int kPending>
  static __device__ __forceinline__ void start_writes(Sums& writes, const Item& item) {
    if constexpr (kSerial) finish<0>(writes);
    const ColumnNumbers key_in(item.stage.scalars.key_in);
    Rounded<T> pairs;
    pairs.load(item.stage.values.columns());
    if constexpr (!kSerial) finish<kPending>(writes);
    Sums values;
    pairs.unpack(values);
    writes.for_each(values, [&](float& sum, float value, int, int column) { sum = fmaf(-key_in[column], sum, value); });
    item.template start_solving<false, kSplit>(writes);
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
      solve(state, item, [&]<bool kSplit>(std::bool_constant<kSplit>) SF_INLINE {
        state.start_reading(writes, stage.k, keep_state);
        state.scale(stage.scalars.decay);
        start_writes<kSplit, 0>(writes, item);
        if constexpr (kSerial) {
          finish<0>(writes);
          keep_writes(writes, kSplit);
        }
        const ColumnNumbers key_out(stage.scalars.key_out);
        finish<0>(writes);
        state.start_adding(Parts<T, kSplit>(key_out.times(writes)), stage.k);
        if constexpr (!kSerial) keep_writes(writes, kSplit);
        finish<0>(state);
      });
    } else {
      // SSD's dA and ddt_bias are sums over all tokens, which can cancel to a small part of their terms.
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) keep_state(rounded<T>(state.panels[panel]), panel);
      state.scale(stage.scalars.decay);
      Rounded<T> values;
      values.load(stage.values.columns());
      values.unpack(writes);
      state.start_adding(Parts<T, true>(ColumnNumbers(stage.scalars.key_out).times(writes)), stage.k);
      finish<0>(state);
    }
  }

  template <bool kSplit>
  static __device__ __forceinline__ void delta_outputs(State<kPanels>& state, const Item& item, const Buffers& ring) {
    using Left = Parts<T, kSplit>;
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
    start_writes<kSplit, kPanels>(writes, item);
    ring.wait_for_scores();
    if constexpr (kSerial) finish<0>(output, writes);
    const ColumnNumbers query_in(stage.query_in);
    if constexpr (!kSerial) finish<Left::kPairCount>(output);
    output = query_in.times(output);

    if constexpr (kSerial) {
      Rounded<T> high = rounded<T>(writes);
      start_adding_product(output, high, item.scores[0].rows());
      if constexpr (kSplit) {
        start_adding_product(output, high, item.scores[1].rows());
        finish<0>(output, writes);
        start_adding_product(output, rounded<T>(residual<T>(writes)), item.scores[0].rows());
      }
      finish<0>(output);
      item.hand_over(output);
      state.start_adding(Left(ColumnNumbers(stage.scalars.key_out).times(writes)), stage.k);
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
    if (kSolves || params.z.data == nullptr) return elements;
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

  static __device__ __forceinline__ int64_t segment_index(const Params& params, const Share& share, int segment) {
    return (share.sequence * params.in.value_heads + share.head) * (params.segments - 1) + segment;
  }

  // visit(element, its place among the segments' states).
  template <class Visit>
  static __device__ __forceinline__ void for_each_of_segment(State<kPanels>& state, const Params& params,
                                                             const Share& share, int segment, const Visit& visit) {
    const int64_t index = segment_index(params, share, segment) * params.in.value_panels() + share.panel;
    float* stored = params.work.segment_states + index * kSegmentFloats + threadIdx.x;
    int count = 0;
    state.for_each([&](float& element, int, int) { visit(element, stored[kGroupThreads * count++]); });
  }

  // A later segment first takes the initial state through the summaries of those before it, whose maps come through the
  // ring, in two parts each.
  static __device__ __forceinline__ void enter_segment(State<kPanels>& state, const Params& params, const Share& share,
                                                       Buffers& ring) {
#pragma unroll 1
    for (int segment = 0; segment < share.segment; ++segment) {
      Parts<T, true> before[kPanels];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) before[panel] = Parts<T, true>(state.panels[panel]);
      for_each_of_segment(state, params, share, segment, [](float& element, const float& stored) { element = stored; });
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        const auto* map = reinterpret_cast<const PlainTile<T>*>(ring.next().stage.k);
        ring.wait_for_scores();
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) state.start_adding(before[panel], map + kPanels * panel);
        finish<0>(state);
      }
    }
  }

  static __device__ __forceinline__ void serve_outputs(auto duties, const Params& params, const Share& share,
                                                       const Range<false>& range, Buffers& ring) {
    const int maps = State<kPanels>::kWide ? 0 : 2 * share.segment;
    Feed<T, kPanels, kSolves, false, true> feed(params, share, range);
    const auto load = [&](Stage& stage, int item) {
      if (item >= maps) return feed.load(stage, item - maps);
      Loader::start(stage.landed, [&](Loader& loader) {
        loader.whole(stage.k, params.work.segment_maps + (2 * segment_index(params, share, 0) + item) * kMapTiles,
                     kMapTiles);
      });
    };
    const auto ready = [&](Stage& stage, int item) SF_INLINE {
      if (item < maps) return;
      feed.wait_for_trim(item - maps);
      ring.score(stage, params.in);
    };
    const auto take = [&](Stage& stage, int item) {
      return ring.take_results(stage, params.out, range[item - maps], share.head, share.panel, params.in.value_size,
                               [&](int64_t token, int column, uint4 elements) {
                                 return gate(params, range[0].batch, token, share.head, column, elements);
                               });
    };
    ring.serve(duties, maps + range.count, load, ready, take);
  }

  static __device__ __forceinline__ void serve_without_outputs(auto duties, const Params& params, const Share& share,
                                                               const Range<false>& range, Buffers& ring) {
    Feed<T, kPanels, kSolves, false, false> feed(params, share, range);
    ring.serve(
        duties, range.count, [&](Stage& stage, int item) { feed.load(stage, item); }, nullptr,
        [](const Stage&, int) { return [] {}; });
  }

  // The forward pass.
  static __device__ __forceinline__ void outputs(const Params& params) {
    const Inputs& in = params.in;
    const Share share(blockIdx.x, in, in.value_panels(), params.segments);
    const Range<false> range(params, share);
    if (range.count <= 0 && share.segment > 0) return;
    Buffers ring(params.stages);
    const auto chain = [&]() SF_INLINE {
      State<kPanels> state;
      state.load(params.initial_state, in, share.sequence, share.head, share.panel);
      if constexpr (!State<kPanels>::kWide) enter_segment(state, params, share, ring);
      const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
#pragma unroll 1
      for (int index = 0; index < range.count; ++index) {
        const Item item = ring.next(params.work.inverse + 2 * range.record(index));
        if constexpr (kSolves) {
          solve(state, item,
                [&]<bool kSplit>(std::bool_constant<kSplit>) SF_INLINE { delta_outputs<kSplit>(state, item, ring); });
        } else {
          ssd_outputs(state, item, ring, skip);
        }
      }
      ring.close();
      if (range.closes) state.store(params.final_state, in, share.sequence, share.head, share.panel);
    };
    take_roles(chain, [&](auto duties) SF_INLINE { serve_outputs(duties, params, share, range, ring); });
  }

  // What a segment does to any state. Panels of v start from zero and give S0; kPanels more start from the identity,
  // with v = 0, and give M.
  static __device__ __forceinline__ void summarize(const Params& params) {
    const Inputs& in = params.in;
    const Share share(blockIdx.x, in, in.value_panels() + kPanels, params.segments - 1);
    const Range<false> range(params, share);
    if (range.closes) return;
    Buffers ring(params.stages);
    const auto chain = [&]() SF_INLINE {
      const int map_panel = share.panel - in.value_panels();
      State<kPanels> state;
      state.for_each([&](float& element, int row, int key) { element = key == map_panel * kChunk + row ? 1 : 0; });
#pragma unroll 1
      for (int index = 0; index < range.count; ++index) {
        const Item item = ring.next(params.work.inverse + 2 * range.record(index));
        carry(state, item, [](const Rounded<T>&, int) {}, [](const Sums&, bool) {});
      }
      ring.close();
      if (map_panel < 0) {
        for_each_of_segment(state, params, share, share.segment,
                            [](const float& element, float& stored) { stored = element; });
        return;
      }
      StoredTile* row =
          params.work.segment_maps + 2 * segment_index(params, share, share.segment) * kMapTiles + map_panel * kPanels;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Parts<T, true> parts(state.panels[panel]);
        store(row[panel], parts.high);
        store(row[kMapTiles + panel], parts.low);
      }
    };
    take_roles(chain, [&](auto duties) SF_INLINE { serve_without_outputs(duties, params, share, range, ring); });
  }

  // The chain of a backward pass's first sweep: keeps each chunk's S^T and N^T.
  static __device__ __forceinline__ void rebuild(const Params& params, const Share& share, Buffers& ring) {
    const Inputs& in = params.in;
    const Workspace& work = params.work;
    const Range<false> range(params, share);
    State<kPanels> state;
    state.load(params.initial_state, in, share.sequence, share.head, share.panel);
#pragma unroll 1
    for (int item = 0; item < range.count; ++item) {
      const uint32_t index = range.record(item) * in.value_panels() + share.panel;
      if (work.state_residuals != nullptr) {
        state.template keep_residuals<T>(work.state_residuals + int64_t{index} * 2 * kPanels);
      }
      carry(
          state, ring.next(work.inverse + 2 * range.record(item)),
          [&](const Rounded<T>& pairs, int panel) { store((work.states + index * kPanels)[panel], pairs); },
          [&](const Sums& writes, bool split) {
            store(work.writes[index], rounded<T>(writes));
            if (split) store_residuals<T>(work.write_residuals[2 * index], writes);
          });
    }
    ring.close();
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_FORWARD_KERNEL(OP, NAME, FUNCTION, DTYPE, KEYS, PATH, T, SOLVES) \
  SF_CHUNK_KERNEL(OP##_##NAME##_##DTYPE##_k##KEYS, PATH, kSweepThreads, 1,  \
                  ForwardSweep<T, (KEYS) / kChunk, SOLVES>::FUNCTION)

// clang-format off
#define SF_FORWARD_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH)                \
  SF_FORWARD_KERNEL(OP, outputs, outputs, DTYPE, 64, PATH, T, SOLVES)    \
  SF_FORWARD_KERNEL(OP, outputs, outputs, DTYPE, 128, PATH, T, SOLVES)   \
  SF_FORWARD_KERNEL(OP, outputs, outputs, DTYPE, 256, PATH, T, SOLVES)   \
  SF_FORWARD_KERNEL(OP, summary, summarize, DTYPE, 64, PATH, T, SOLVES)  \
  SF_FORWARD_KERNEL(OP, summary, summarize, DTYPE, 128, PATH, T, SOLVES)
// clang-format on
