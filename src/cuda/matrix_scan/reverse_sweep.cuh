// The way of the state's gradient D back through the chunks of a sequence. Written untransposed, a chunk does
//
//     Z = T^T (P^T dO + e K D)      dV = beta Z      D' = gamma_last D + Q^T (gamma dO) - K^T (gamma dV)
//
// and without the solve there is neither T nor the last term.
#pragma once

#include "cuda/matrix_scan/forward_sweep.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kPanels, bool kSolves>
struct ReverseSweep {
  using Buffers = Ring<T, kPanels, true>;  // the third tile is T, or SSD's x for the gradient of D
  using Stage = typename Buffers::Stage;

  static __device__ __forceinline__ void load(const Loader& loader, Stage& stage, const Params& params,
                                              const Share& share, const Place& place) {
    const Inputs& in = params.in;
    const int64_t record = share.record(in, place);
    const int key_head = share.head / in.group();
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      loader.panel(stage.k[panel], in.k, place, key_head, panel, in.key_size);
      loader.panel(stage.q[panel], in.q, place, key_head, panel, in.key_size);
    }
    loader.panel(stage.values, params.dout, place, share.head, share.panel, in.value_size);
    loader.whole(stage.weights, params.work.scalars[record].weights);
    loader.stored(stage.scores, params.work.scores[record]);
    if constexpr (kSolves) {
      loader.stored(stage.third, params.work.inverse[record]);
    } else {
      loader.panel(stage.third, in.v, place, share.head, share.panel, params.skip.data != nullptr ? in.value_size : 0);
    }
  }

  static __device__ __forceinline__ void run(const Params& params, const Share& share) {
    const Inputs& in = params.in;
    const Sequence sequence(in.sequences, share.sequence);
    const int chunks = ptx::uniform(sequence.chunks());
    Buffers ring{params.stages};
    if (ptx::warpgroup() > 0) {
      ring.fill(chunks, [&](const Loader& loader, Stage& stage, int item) {
        load(loader, stage, params, share, sequence.chunk(chunks - 1 - item));
      });
      return;
    }

    State<kPanels> gradient;
    gradient.load(params.dfinal_state, in, share.sequence, share.head, share.panel);
    const RowPair skip = kSolves ? RowPair{} : skip_of(params, share.head, share.panel);
    RowPair dskip;
    const auto decay_of = [&](int chunk) {
      return chunk >= 0 ? params.work.scalars[share.record(in, sequence.chunk(chunk))].decay : 0;
    };
    float coming = decay_of(chunks - 1);
#pragma unroll 1
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const float decay = coming;
      coming = decay_of(chunk - 1);
      Stage& stage = ring.next();
      const Place place = sequence.chunk(chunk);
      const int64_t index = share.record(in, place) * in.value_panels() + share.panel;

      Sums z;
      gradient.template read<T>([&](Rounded<T>& pairs, int panel) {
        store(params.work.state_gradients[index * kPanels + panel], pairs);
        start_panel_product(z, pairs, stage.k[panel].rows(), panel);
      });
      gradient.scale(decay);
      Rounded<T> dout;
      dout.load(stage.values.columns());
      finish<0>(z);
      z = scaled_by_token(z, stage.weights.key_out);
      start_adding_product(z, dout, stage.scores.columns());
      finish<0>(z);
      if constexpr (kSolves) start_product(z, rounded<T>(z), stage.third.columns());
      if constexpr (kPanels > 2) finish<0>(z);

      Sums wide_dout;
      dout.unpack(wide_dout);
      gradient.start_adding(rounded<T>(scaled_by_token(wide_dout, stage.weights.query_in)), stage.q);
      if constexpr (kSolves) {
        finish<(kPanels > 2 ? 0 : kPanels)>(z);
        gradient.start_adding(rounded<T>(scaled_by_token(z, stage.weights.key_in, -1)), stage.k);
      }

      if constexpr (kPanels > 2) finish<0>(gradient);
      store_transposed(params.work.write_gradients[index], rounded<T>(z));
      Sums dv = scaled_by_token(z, stage.weights.beta);
      if constexpr (!kSolves) {
        for_each_with<T>(dv, stage.values.columns(),
                         [&](float& sum, float value, int half, int) { sum += skip.of[half] * value; });
        dskip.add_tile_dots<T>(stage.values.columns(), stage.third.columns());
      }
      emit_rows(dv, stage.values, place, share.panel, in.value_size, [&](int64_t token, int column, uint4 elements) {
        *reinterpret_cast<uint4*>(address_of<T>(params.dv, place.batch, token, share.head) + column) = elements;
      });
      finish<0>(gradient);
    }

    gradient.store(params.dinitial_state, in, share.sequence, share.head, share.panel);
    if constexpr (!kSolves) {
      const int64_t index = (share.sequence * in.value_heads + share.head) * in.value_panels() + share.panel;
      dskip.store_totals(params.work.skip_terms + index * kChunk);
    }
  }

  // The two sweeps of a backward pass need nothing of each other, so they share a launch: the longer comes first.
  static __device__ __forceinline__ void with_rebuild(const Params& params) {
    const uint32_t half = gridDim.x / 2;
    const Share share(blockIdx.x % half, params.in, params.in.value_panels(), 1);
    if (blockIdx.x < half) {
      run(params, share);
    } else {
      ForwardSweep<T, kPanels, kSolves>::rebuild(params, share);
    }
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
