// dq, dk and the terms of the gates' gradients, for all chunks at once, from what the two sweeps kept.
//
//     H = (dO N^T) * G      E = -strict_lower(Z N^T) * G      F = beta E
//     dQ = gamma dO S^T + H K      dK = (F K - gamma beta Z S^T) + e N D^T + (H^T Q + F^T K)
//
// A block takes one chunk of one key head and sums over its value heads, so there are no atomics. Each of its two
// warpgroups has a panel of keys; the first also forms H, and the second F. The gates' terms are dot products of the
// bracketed parts with q and k. They cancel in pairs, which is exact because both sides use the same rounded H and F.
#pragma once

#include "cuda/matrix_scan/tiles.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, bool kSolves>
struct Gradients {
  static constexpr int kGroups = 2;

  // One panel of values of one head.
  struct Stage {
    Tile<T> dout, z, writes, values, states[kGroups], state_gradients[kGroups];
    Scalars scalars;
  };
  // A stage whose products are done lends its tiles to these.
  struct Exchange {
    Tile<T> h, f;
    float diagonal[kChunk];  // of H, which is kept out of the tile: its large terms cancel in the gates' gradients
  };
  struct Shared {
    float query_dots[kGroups][kChunk], key_dots[kGroups][kChunk];  // rowsum(dq * q) and rowsum(dk * k) so far
    Tile<T> q[kGroups], k[kGroups];
    Stage stages[2];  // or only the first
  };
  static_assert(sizeof(Stage) == kGradientStageBytes && sizeof(Shared) == kGradientFixedBytes + 2 * sizeof(Stage));

  // What a head sums over its panels of values.
  struct HeadSums {
    Sums pairs;       // dO N^T, or Z N^T in the second warpgroup
    Sums from_query;  // dO S^T
    Sums from_key;    // Z S^T
    Sums to_state;    // N D^T
    RowPair state_dots, value_dots;
  };

  const Params& params;
  Shared& shared;
  Place place;
  int key_head, group;
  int first_panel = 0;  // of the two panels of keys in hand
  Sums dq, dk;
  RowPair diagonal;

  // With one panel of keys, the second warpgroup repeats the first one's work on it and writes nothing.
  __device__ __forceinline__ int panels() const { return min(params.in.key_panels(), kGroups); }
  __device__ __forceinline__ int own() const { return min(group, panels() - 1); }

  __device__ __forceinline__ void load(Stage& stage, int item) const {
    const Inputs& in = params.in;
    const Workspace& work = params.work;
    const Copier<kGradientThreads> copy{static_cast<int>(ptx::fresh_thread_index())};
    const int head = key_head * in.group() + item / in.value_panels();
    const int panel = item % in.value_panels();
    const int64_t record = place.slot * in.value_heads + head;
    const int64_t index = record * in.value_panels() + panel;
    copy.panel(stage.dout, params.dout, place, head, panel, in.value_size);
    copy.panel(stage.values, in.v, place, head, panel, in.value_size);
    copy.stored(stage.z, work.write_gradients[index]);
    copy.stored(stage.writes, work.writes[index]);
    copy.whole(stage.scalars, work.scalars[record]);
#pragma unroll 1
    for (int i = 0; i < panels(); ++i) {
      copy.stored(stage.states[i], work.states[index * in.key_panels() + first_panel + i]);
      copy.stored(stage.state_gradients[i], work.state_gradients[index * in.key_panels() + first_panel + i]);
    }
  }

  __device__ __forceinline__ Stage& stage_of(int item) const { return shared.stages[item & (params.stages - 1)]; }

  // Waits for an item, and with two stages starts on the next.
  __device__ __forceinline__ Stage& fetch(int item, int items) const {
    const auto land = [] {
      ptx::wait_for_copies();
      fence_for_products();
      __syncthreads();
    };
    const int ahead = params.stages - 1;
    land();
    if (item + ahead < items) load(stage_of(item + ahead), item + ahead);
    if (ahead == 0) land();
    return stage_of(item);
  }

  __device__ __forceinline__ void add_panel(HeadSums& sums, const Stage& stage) const {
    const Tile<T>& state = stage.states[own()];
    const Tile<T>& state_gradient = stage.state_gradients[own()];
    start_adding_product(sums.pairs, (kSolves && group == 1 ? stage.z : stage.dout).rows(), stage.writes.columns());
    start_adding_product(sums.from_query, stage.dout.rows(), state.columns());
    if constexpr (kSolves) start_adding_product(sums.from_key, stage.z.rows(), state.columns());
    start_adding_product(sums.to_state, stage.writes.columns(), state_gradient.columns());
    sums.state_dots.template add_tile_dots<T>(state.rows(), state_gradient.rows());
    sums.value_dots.template add_tile_dots<T>(stage.z.rows(), stage.values.rows());
    finish<0>(sums.pairs, sums.from_query, sums.to_state);
    if constexpr (kSolves) finish<0>(sums.from_key);
  }

  static __device__ __forceinline__ void scale_rows(Sums& sums, RowPair factors) {
    sums.for_each([&](float& value, int half, int) { value *= factors.of[half]; });
  }

  static __device__ __forceinline__ void add(Sums& sums, const Sums& more) {
    sums.for_each(more, [](float& value, float other, int, int) { value += other; });
  }

  // Turns `pairs` into H or F and hands it over. Returns rowsum(E * K K^T) from the second warpgroup.
  __device__ __forceinline__ RowPair exchange_pairs(Sums& pairs, const Scalars& scalars, Exchange& exchange) const {
    const bool makes_f = kSolves && group == 1;
    const RowPair norms = RowPair::at(makes_f ? scalars.key_norm : scalars.query_norm);
    const Diagonal crossing;
    RowPair on;
    pairs.for_each(decays_between(scalars), [&](float& value, float decay, int half, int column) {
      value *= decay * (makes_f ? -norms.of[half] : norms.of[half]);
      on.of[half] += column == crossing[half] ? value : 0;
      value = column == crossing[half] ? 0 : value;
    });
    RowPair dbeta;
    if (makes_f) {
      Sums key_key;
      key_key.clear();
#pragma unroll 1
      for (int i = 0; i < panels(); ++i) {
        start_adding_product(key_key, shared.k[i].rows(), shared.k[i].rows());
        finish<0>(key_key);
      }
      dbeta.add_dots(pairs, key_key);
      scale_rows(pairs, RowPair::at(scalars.weights.beta));
    }
    __syncthreads();
    cuda::store(group == 1 ? exchange.f : exchange.h, rounded<T>(pairs));
    if (group == 0) on.store_totals(exchange.diagonal);
    fence_for_products();
    __syncthreads();
    return dbeta;
  }

  __device__ __forceinline__ void finish_head(HeadSums& sums, Stage& stage, int head) {
    const Scalars& scalars = stage.scalars;
    auto& exchange = reinterpret_cast<Exchange&>(stage);
    const Tile<T>& q = shared.q[own()];
    const Tile<T>& k = shared.k[own()];
    const int64_t record = place.slot * params.in.value_heads + head;
    GateTerms& terms = params.work.gate_terms[record * params.in.key_panels() + first_panel + own()];
    const auto keep = [&](const RowPair& dots, float* target) {
      if (group == own()) dots.store_totals(target);
    };

    RowPair dots;
    scale_rows(sums.to_state, RowPair::at(scalars.weights.key_out));
    dots.add_dots<T>(sums.to_state, k.rows());
    keep(dots, terms.after_here);
    add(dk, sums.to_state);
    keep({{sums.state_dots.of[0] * scalars.decay, sums.state_dots.of[1] * scalars.decay}}, terms.everywhere);

    RowPair dbeta = exchange_pairs(sums.pairs, scalars, exchange);
    if (group == 0 && first_panel == 0) dbeta = sums.value_dots;
    const RowPair own_diagonal = RowPair::at(exchange.diagonal);
    diagonal = {{diagonal.of[0] + own_diagonal.of[0], diagonal.of[1] + own_diagonal.of[1]}};

    Sums& as_source = sums.to_state;
    scale_rows(sums.from_query, RowPair::at(scalars.weights.query_in));
    if constexpr (kSolves) {
      RowPair recalled;
      recalled.add_dots<T>(sums.from_key, k.rows());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = own_row(half);
        const bool counts = scalars.reset[row] < 0 && group == own();
        dbeta.of[half] -= counts ? recalled.of[half] * ptx::exp2(scalars.log2_decay[row]) * scalars.key_norm[row] : 0;
      }
      const RowPair key_in = RowPair::at(scalars.weights.key_in);
      scale_rows(sums.from_key, {{-key_in.of[0], -key_in.of[1]}});
    }
    start_adding_product(sums.from_query, exchange.h.rows(), k.columns());
    start_product(as_source, exchange.h.columns(), q.columns());
    if constexpr (kSolves) {
      start_adding_product(sums.from_key, exchange.f.rows(), k.columns());
      start_adding_product(as_source, exchange.f.columns(), k.columns());
      finish<0>(sums.from_key);
    }
    finish<0>(sums.from_query, as_source);

    dots = {};
    dots.add_dots<T>(sums.from_query, q.rows());
    add(dq, sums.from_query);
    add(dk, as_source);
    if constexpr (kSolves) {
      add(dk, sums.from_key);
      as_source.for_each(sums.from_key, [](float& value, float other, int, int) { value -= other; });
    }
    dots.add_dots<T>(as_source, k.rows(), -1);
    keep(dots, terms.from_here);
    dbeta.store_totals(params.work.beta_terms + (record * params.in.beta_parts() + first_panel + group) * kChunk);
  }

  // Sums dq and dk over the value heads, for two panels of keys and with the norms held fixed. Returns the last stage.
  __device__ __forceinline__ Stage& sum_heads() {
    const Inputs& in = params.in;
    const Copier<kGradientThreads> copy{static_cast<int>(ptx::fresh_thread_index())};
    const int items = in.group() * in.value_panels();
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < panels(); ++i) {
      copy.panel(shared.q[i], in.q, place, key_head, first_panel + i, in.key_size);
      copy.panel(shared.k[i], in.k, place, key_head, first_panel + i, in.key_size);
    }
    if (params.stages == 2) load(stage_of(0), 0);
    dq.clear();
    dk.clear();
    diagonal = {};
    int item = 0;
#pragma unroll 1
    for (int head = key_head * in.group(); item < items; ++head) {
      HeadSums sums{};
#pragma unroll 1
      for (int panel = 0; panel < in.value_panels(); ++panel) add_panel(sums, fetch(item++, items));
      finish_head(sums, stage_of(item - 1), head);
      __syncwarp();
    }
    const auto add_diagonal = [&](float& sum, float value, int half, int) { sum += diagonal.of[half] * value; };
    for_each_with<T>(dq, shared.k[own()].rows(), add_diagonal);
    for_each_with<T>(dk, shared.q[own()].rows(), add_diagonal);
    return stage_of(items - 1);
  }

  // Takes out the part of `gradient` that a normalised x does not feel, and stores it.
  __device__ __forceinline__ void store_gradient(Sums& gradient, const Tile<T>& x, const float (&dots)[kGroups][kChunk],
                                                 const float* norms, float scale, const Operand<4>& target) const {
    if (kSolves && params.in.normalize && scale != 0) {
      const RowPair norm = RowPair::at(norms);
      const auto factor = [&](int half) {
        const float dot = dots[0][own_row(half)] + (panels() > 1 ? dots[1][own_row(half)] : 0);
        const float inverse_length = __fdividef(norm.of[half], scale);
        return dot * inverse_length * inverse_length;
      };
      const float factors[2] = {factor(0), factor(1)};
      for_each_with<T>(gradient, x.rows(),
                       [&](float& sum, float value, int half, int) { sum -= factors[half] * value; });
    }
    const int column = (first_panel + group) * kChunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* row = address_of<T>(target, place.batch, place.first + own_row(half), key_head) + column;
      store_row(row, gradient, half, 1, own_row(half) < place.tokens ? params.in.key_size - column : 0);
    }
  }

  // Four panels of keys take two passes. The norms' gradients need dots over all four, so then the first pair comes
  // round again.
  __device__ __forceinline__ void run_passes() {
    const Inputs& in = params.in;
    const int pairs = ceil_div(in.key_panels(), kGroups);
    const int first_stored = in.normalize ? pairs - 1 : 0;
#pragma unroll 1
    for (int pass = 0; pass < first_stored + pairs; ++pass) {
      first_panel = pass % 2 * kGroups;
      Stage& stage = sum_heads();
      if (kSolves && in.normalize && pass < pairs) {
        const auto add_dots = [&](float* totals, const Sums& gradient, const Tile<T>& x) {
          RowPair dots = pass > 0 && ptx::lane() % 4 == 0 ? RowPair::at(totals) : RowPair{};
          dots.add_dots<T>(gradient, x.rows());
          __syncwarp();
          dots.store_totals(totals);
        };
        add_dots(shared.query_dots[group], dq, shared.q[own()]);
        add_dots(shared.key_dots[group], dk, shared.k[own()]);
        __syncthreads();
      }
      if (pass < first_stored) continue;
      store_gradient(dq, shared.q[own()], shared.query_dots, stage.scalars.query_norm, in.scale, params.dq);
      store_gradient(dk, shared.k[own()], shared.key_dots, stage.scalars.key_norm, 1, params.dk);
      __syncwarp();
    }
  }

  static __device__ __forceinline__ void run(const Params& params) {
    const Place place = place_of_slot(params.in.sequences, blockIdx.x / params.in.heads);
    if (ptx::uniform(place.tokens) <= 0) return;
    Gradients block{params, shared_memory<Shared>(), place, static_cast<int>(blockIdx.x % params.in.heads),
                    ptx::warpgroup()};
    block.run_passes();
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_GRADIENT_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH) \
  SF_CHUNK_KERNEL(OP##_gradients_##DTYPE, PATH, kGradientThreads, 1, Gradients<T, SOLVES>::run)
