// The state's way forward through the chunks of a sequence. Written untransposed, a chunk does
//
//     N = T (beta V - beta gamma K S)      O = gamma Q S + P N      S' = gamma_last S + K^T (e N)
//
// and without the solve N = beta V.
#pragma once

#include "cuda/matrix_scan/sweep.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kPanels, bool kSolves>
struct ForwardSweep {
  using Buffers = Ring<T, kPanels, kSolves>;
  using Stage = typename Buffers::Stage;
  static constexpr int kSegmentFloats = kPanels * kChunk * kChunk;

  // A block's chunks. A sequence is cut into equal segments; late ones may be empty.
  struct Range {
    Sequence sequence;
    int first, count;

    __device__ __forceinline__ Range(const Params& params, const Share& share)
        : sequence(params.in.sequences, share.sequence) {
      const int each = ceil_div(sequence.chunks(), params.segments);
      first = share.segment * each;
      count = ptx::uniform(min(each, sequence.chunks() - first));
    }
  };

  // Panels past the last of v load as zeros.
  template <bool kOutputs>
  static __device__ __forceinline__ void load(const Loader& loader, Stage& stage, const Params& params,
                                              const Share& share, const Place& place) {
    const Inputs& in = params.in;
    const int64_t record = share.record(in, place);
    const int key_head = share.head / in.group();
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      loader.panel(stage.k[panel], in.k, place, key_head, panel, in.key_size);
      if constexpr (kOutputs) loader.panel(stage.q[panel], in.q, place, key_head, panel, in.key_size);
    }
    loader.panel(stage.values, in.v, place, share.head, share.panel, in.value_size);
    loader.whole(stage.weights, params.work.scalars[record].weights);
    if constexpr (kSolves) loader.stored(stage.third, params.work.inverse[record]);
    if constexpr (kOutputs) loader.stored(stage.scores, params.work.scores[record]);
  }

  // Calls visit(stage, place, decay) for each chunk. The decay is fetched one chunk ahead.
  template <class Visit>
  static __device__ __forceinline__ void for_each_chunk(Buffers& ring, const Params& params, const Share& share,
                                                        const Range& range, const Visit& visit) {
    const auto decay_of = [&](int index) {
      const int64_t record = share.record(params.in, range.sequence.chunk(range.first + index));
      return index < range.count ? params.work.scalars[record].decay : 0;
    };
    float coming = decay_of(0);
#pragma unroll 1
    for (int index = 0; index < range.count; ++index) {
      const float decay = coming;
      coming = decay_of(index + 1);
      visit(ring.next(), range.sequence.chunk(range.first + index), decay);
    }
  }

  // Turns S^T K^T into N^T; with the solve, that is a product still under way.
  static __device__ __forceinline__ void start_writes(Sums& writes, const Stage& stage) {
    for_each_with<T>(writes, stage.values.columns(), [&](float& write, float value, int, int column) {
      const float recalled = kSolves ? write * of_column(stage.weights.key_in, column) : 0;
      write = fmaf(value, of_column(stage.weights.beta, column), -recalled);
    });
    if constexpr (kSolves) start_product(writes, rounded<T>(writes), stage.third.rows());
  }

  // A chunk without its outputs. keep(rounded, panel) sees S^T, and then N^T as panel -1.
  template <class Keep>
  static __device__ __forceinline__ void carry(State<kPanels>& state, const Stage& stage, float decay,
                                               const Keep& keep) {
    Sums writes;
    state.template read<T>([&](Rounded<T>& pairs, int panel) {
      keep(pairs, panel);
      if constexpr (kSolves) start_panel_product(writes, pairs, stage.k[panel].rows(), panel);
    });
    state.scale(decay);
    if constexpr (kSolves) finish<0>(writes);
    start_writes(writes, stage);
    if constexpr (kSolves) finish<0>(writes);
    state.start_adding(rounded<T>(scaled_by_token(writes, stage.weights.key_out)), stage.k);
    keep(rounded<T>(writes), -1);
    finish<0>(state);
  }

  // Eight outputs on their way out, through SSD's gate. A backward pass comes here only for that gate: it gets dz, and
  // in `out` the gradient of the ungated output.
  static __device__ __forceinline__ void emit(const Params& params, int64_t batch, int64_t token, int head, int column,
                                              uint4 elements) {
    const auto at = [&](const Operand<4>& tensor) { return offset_of(tensor, batch, token, head) + column; };
    if (kSolves || params.z.data == nullptr) {
      *reinterpret_cast<uint4*>(static_cast<T*>(params.out.data) + at(params.out)) = elements;
      return;
    }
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
    chunk.store(gated, params.out.data, at(params.out));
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

  // The forward pass. A later segment first takes the initial state through the summaries of those before it.
  static __device__ __forceinline__ void outputs(const Params& params) {
    const Inputs& in = params.in;
    const Share share(blockIdx.x, in, in.value_panels(), params.segments);
    const Range range(params, share);
    if (range.count <= 0 && share.segment > 0) return;
    Buffers ring{params.stages};

    if (ptx::warpgroup() > 0) {
      ring.fill(share.segment + range.count, [&](const Loader& loader, Stage& stage, int item) {
        if (kPanels <= 2 && item < share.segment) {
          const StoredTile* map = params.work.segment_maps + segment_index(params, share, item) * kPanels * kPanels;
#pragma unroll 1
          for (int i = 0; i < kPanels * kPanels; ++i)
            loader.stored((i < kPanels ? stage.k : stage.q)[i % kPanels], map[i]);
        } else {
          load<true>(loader, stage, params, share, range.sequence.chunk(range.first + item - share.segment));
        }
      });
      return;
    }

    State<kPanels> state;
    state.load(params.initial_state, in, share.sequence, share.head, share.panel);
    if constexpr (kPanels <= 2) {
#pragma unroll 1
      for (int segment = 0; segment < share.segment; ++segment) {
        Rounded<T> before[kPanels];
        state.template read<T>([&](Rounded<T>& pairs, int panel) { before[panel] = pairs; });
        for_each_of_segment(state, params, share, segment,
                            [](float& element, const float& stored) { element = stored; });
        const Stage& stage = ring.next();
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) state.start_adding(before[panel], panel == 0 ? stage.k : stage.q);
        finish<0>(state);
      }
    }

    const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
    for_each_chunk(ring, params, share, range, [&](Stage& stage, const Place& place, float decay) {
      Sums writes;
      Sums output;
      state.template read<T>([&](Rounded<T>& pairs, int panel) {
        if constexpr (kSolves) start_panel_product(writes, pairs, stage.k[panel].rows(), panel);
        start_panel_product(output, pairs, stage.q[panel].rows(), panel);
      });
      state.scale(decay);
      if constexpr (kSolves) {
        finish<(kPanels > 2 ? 0 : 1)>(writes);
        start_writes(writes, stage);
        finish<1>(output);
        output = scaled_by_token(output, stage.weights.query_in);
        finish<0>(writes);
      } else {
        finish<0>(output);
        for_each_with<T>(output, stage.values.columns(), [&](float& sum, float value, int half, int column) {
          sum = sum * of_column(stage.weights.query_in, column) + skip.of[half] * value;
        });
        start_writes(writes, stage);
      }
      Rounded<T> as_read = rounded<T>(writes);
      Rounded<T> as_kept = rounded<T>(scaled_by_token(writes, stage.weights.key_out));
      if constexpr (!kSolves) as_kept.pin();
      start_adding_product(output, as_read, stage.scores.rows());
      state.start_adding(as_kept, stage.k);
      finish<(kSolves ? kPanels : 0)>(output);
      emit_rows(output, stage.values, place, share.panel, in.value_size,
                [&](int64_t token, int column, uint4 elements) {
                  emit(params, place.batch, token, share.head, column, elements);
                });
      finish<0>(state);
    });
    if (range.first + range.count == range.sequence.chunks()) {
      state.store(params.final_state, in, share.sequence, share.head, share.panel);
    }
  }

  // What a segment does to any state. Panels of v start from zero and give S0; kPanels more start from the identity,
  // with v = 0, and give M.
  static __device__ __forceinline__ void summarize(const Params& params) {
    const Inputs& in = params.in;
    const Share share(blockIdx.x, in, in.value_panels() + kPanels, params.segments - 1);
    const Range range(params, share);
    if (range.first + range.count >= range.sequence.chunks()) return;
    Buffers ring{params.stages};
    if (ptx::warpgroup() > 0) return fill_without_outputs(ring, params, share, range);

    const int map_panel = share.panel - in.value_panels();
    State<kPanels> state;
    state.for_each([&](float& element, int row, int key) { element = key == map_panel * kChunk + row ? 1 : 0; });
    for_each_chunk(ring, params, share, range, [&](const Stage& stage, const Place&, float decay) {
      carry(state, stage, decay, [](const Rounded<T>&, int) {});
    });
    if (map_panel < 0) {
      for_each_of_segment(state, params, share, share.segment,
                          [](const float& element, float& stored) { stored = element; });
    } else {
      StoredTile* row =
          params.work.segment_maps + (segment_index(params, share, share.segment) * kPanels + map_panel) * kPanels;
      state.template read<T>([&](Rounded<T>& pairs, int panel) { store(row[panel], pairs); });
    }
  }

  // For the backward pass: keeps each chunk's S^T and N^T.
  static __device__ __forceinline__ void rebuild(const Params& params, const Share& share) {
    const Inputs& in = params.in;
    const Range range(params, share);
    Buffers ring{params.stages};
    if (ptx::warpgroup() > 0) return fill_without_outputs(ring, params, share, range);

    State<kPanels> state;
    state.load(params.initial_state, in, share.sequence, share.head, share.panel);
    for_each_chunk(ring, params, share, range, [&](const Stage& stage, const Place& place, float decay) {
      const int64_t index = share.record(in, place) * in.value_panels() + share.panel;
      carry(state, stage, decay, [&](const Rounded<T>& pairs, int panel) {
        store(panel < 0 ? params.work.writes[index] : params.work.states[index * kPanels + panel], pairs);
      });
    });
  }

  static __device__ __forceinline__ void fill_without_outputs(Buffers& ring, const Params& params, const Share& share,
                                                              const Range& range) {
    ring.fill(range.count, [&](const Loader& loader, Stage& stage, int item) {
      load<false>(loader, stage, params, share, range.sequence.chunk(range.first + item));
    });
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_OUTPUT_KERNEL(NAME, PATH, T, PANELS, SOLVES)                                         \
  SF_CHUNK_KERNEL(NAME, PATH, kSweepThreads, kHopperPath && !(SOLVES) && (PANELS) <= 2 ? 2 : 1, \
                  ForwardSweep<T, PANELS, SOLVES>::outputs)
#define SF_SUMMARY_KERNEL(NAME, PATH, T, PANELS, SOLVES) \
  SF_CHUNK_KERNEL(NAME, PATH, kSweepThreads, 2, ForwardSweep<T, PANELS, SOLVES>::summarize)

// clang-format off
#define SF_FORWARD_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH)            \
  SF_OUTPUT_KERNEL(OP##_outputs_##DTYPE##_k64, PATH, T, 1, SOLVES)   \
  SF_OUTPUT_KERNEL(OP##_outputs_##DTYPE##_k128, PATH, T, 2, SOLVES)  \
  SF_OUTPUT_KERNEL(OP##_outputs_##DTYPE##_k256, PATH, T, 4, SOLVES)  \
  SF_SUMMARY_KERNEL(OP##_summary_##DTYPE##_k64, PATH, T, 1, SOLVES)  \
  SF_SUMMARY_KERNEL(OP##_summary_##DTYPE##_k128, PATH, T, 2, SOLVES)
// clang-format on
