// dq, dk and the terms of the gates' gradients, for all chunks at once, from what the two sweeps kept.
//
//     H = (dO N^T) * G      F = -strict_lower(dV N^T) * G      X = H * Q K^T + F * K K^T
//     dQ = gamma dO S^T + (H beta) K      dK = e beta N D^T - gamma dV S^T + (H beta)^T Q + (F beta + (F beta)^T) K
//
// A block sums over the value heads of a key head, so there are no atomics. Each of its two warpgroups has a panel of
// keys, and half the columns of H and F. A log decay's gradient is a difference of X beta's row and column sums, which
// cancel exactly where they should because both add up the same floats. beta's is X's column sum.
#pragma once

#include "cuda/matrix_scan/gradient_loads.cuh"
#include "cuda/matrix_scan/precision.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, bool kSolves>
struct Gradients {
  using Loads = GradientLoads<T, kSolves>;
  using Stage = typename Loads::Stage;
  static constexpr int kHalf = kChunk / kGroups;
  using Half = Accumulator<kHalf>;

  // What a head sums over its panels of values.
  struct HeadSums {
    Half h, f;        // dO N^T and dV N^T
    Sums from_query;  // dO S^T
    Sums from_key;    // dV S^T
    Sums to_state;    // N D^T
    RowPair state_dots;

    __device__ __forceinline__ void finish_products() {
      finish<0>(h, from_query, to_state);
      if constexpr (kSolves) finish<0>(f, from_key);
    }
  };

  struct KeyDots {
    Half query_key, key_key;
  };

  const Params& params;
  Loads loads;
  int pass = 0;
  Sums dq, dk;

  static __device__ __forceinline__ auto& shared() { return Loads::shared(); }

  // Found anew at each use, so that no register holds what follows from it.
  static __device__ __forceinline__ int group() {
    return ptx::uniform(static_cast<int>(ptx::fresh_thread_index() / kGroupThreads));
  }

  // With one panel of keys, the second warpgroup repeats the first one's work on it, which does not count.
  __device__ __forceinline__ int own() const { return min(group(), Loads::panels(params.in) - 1); }

  __device__ __forceinline__ bool splits() const {
    return kSolves && ptx::uniform(loads.numbers().scalars.precision != Precision::kPlain);
  }

  // Each warpgroup turns half of a tile's residuals into its low part.
  __device__ __forceinline__ void expand(StoredTile& low, const ResidualBlock (&blocks)[2]) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) store(low, rounded<T>(blocks[i].floats()), kHalf * group() + kMmaDepth * i);
    fence_for_products();
    __syncthreads();
  }

  // What the low parts of N and dV add. The latter takes the place of its high part.
  __device__ __forceinline__ void add_low_parts(HeadSums& sums, Stage& stage, int64_t index) const {
    const Residuals* residuals = params.work.write_residuals + 2 * index;
    const ResidualBlock of_writes[2] = {{residuals[0], 2 * group()}, {residuals[0], 2 * group() + 1}};
    const ResidualBlock of_dv[2] = {{residuals[1], 2 * group()}, {residuals[1], 2 * group() + 1}};
    PlainTile<T>& writes = shared().low_writes;
    expand(writes, of_writes);
    start_adding_product(sums.h, stage.dout.rows(), writes.template columns<kHalf>(kHalf * group()));
    start_adding_product(sums.f, stage.dv.rows(), writes.template columns<kHalf>(kHalf * group()));
    start_adding_product(sums.to_state, writes.columns(), stage.state_gradients[own()].columns());
    sums.finish_products();
    auto& dv = reinterpret_cast<PlainTile<T>&>(stage.dv);
    expand(dv, of_dv);
    start_adding_product(sums.f, dv.columns(), stage.template writes_of<kHalf>(kHalf * group()));
    start_adding_product(sums.from_key, dv.columns(), stage.states[own()].columns());
    sums.finish_products();
  }

  // A call's own S and D can outweigh all else in sum(S * D), which then decides every decay's gradient alone.
  __device__ __forceinline__ void add_state_residuals(RowPair& dots, const Stage& stage, int64_t index) const {
    const Residuals* residuals =
        params.work.state_residuals + 2 * (index * params.in.key_panels() + Loads::first_panel(pass) + own());
#pragma unroll 2
    for (int i = 0; i < 2 * kChunk / kMmaDepth; ++i) {
      RegisterOperand<T, kMmaDepth> pairs;
      Accumulator<kMmaDepth> other;
      (i % 2 == 0 ? stage.state_gradients : stage.states)[own()].rows().load_block(pairs.pairs[0],
                                                                                   16 * ptx::warp_in_group(), i / 2);
      pairs.unpack(other);
      other.for_each(ResidualBlock(residuals[i % 2], i / 2).floats(),
                     [&](float a, float b, int half, int) { dots.of[half] = fmaf(a, b, dots.of[half]); });
    }
  }

  __device__ __forceinline__ void add_panel(HeadSums& sums, int member, int panel) {
    Stage& stage = loads.next();
    const int first = kHalf * group();
    const int key_panel = own();
    const PlainTile<T>& state = stage.states[key_panel];
    const PlainTile<T>& state_gradient = stage.state_gradients[key_panel];
    start_adding_product(sums.h, stage.dout.rows(), stage.template writes_of<kHalf>(first));
    start_adding_product(sums.from_query, stage.dout.rows(), state.columns());
    start_adding_product(sums.to_state, stage.template writes_of<kChunk>(0), state_gradient.columns());
    if constexpr (kSolves) {
      start_adding_product(sums.f, stage.dv.rows(), stage.template writes_of<kHalf>(first));
      start_adding_product(sums.from_key, stage.dv.rows(), state.columns());
    }
    sums.state_dots.template add_tile_dots<T>(state.rows(), state_gradient.rows());
    loads.look_ahead();
    sums.finish_products();
    const auto index = [&] { return (loads.unit().first_record + member) * params.in.value_panels() + panel; };
    if (params.work.state_residuals != nullptr) add_state_residuals(sums.state_dots, stage, index());
    if constexpr (kSolves) {
      if (splits()) add_low_parts(sums, stage, index());
    }
    loads.release();
  }

  // Starts this warpgroup's columns of left K^T, over the panels in hand.
  __device__ __forceinline__ void start_times_keys(Half& result, const Tile<T>* left) const {
    start_product(result, left[0].rows(), shared().k[0].template rows<kHalf>(kHalf * group()));
    start_adding_product(result, left[1].rows(), shared().k[1].template rows<kHalf>(kHalf * group()));
  }

  // Adds part * factors to `gradient`, and returns this thread's share of rowsum(part * x).
  static __device__ __forceinline__ RowPair absorb(Sums& gradient, const Sums& part, const RowPair& factors,
                                                   const Tile<T>& x) {
    RowPair dots;
    Sums copy = part;
    for_each_with<T>(copy, x.rows(),
                     [&](float a, float b, int half, int) { dots.of[half] = fmaf(a, b, dots.of[half]); });
    gradient.for_each(part, [&](float& sum, float value, int half, int) { sum = fmaf(value, factors.of[half], sum); });
    return dots;
  }

  // What comes through the states: into dq and dk, and into the terms. Returns the share of the row sums. The delta
  // rule starts the keys' products as soon as there are registers for them.
  __device__ __forceinline__ RowPair add_state_parts(const HeadSums& sums, int member, const RowPair& query_norm,
                                                     KeyDots& dots) {
    const Scalars& scalars = loads.numbers().scalars;
    const float counts = group() == own() ? 1 : 0;
    const auto by_row = [](const auto& value) { return RowPair{{value(0), value(1)}}; };
    const RowPair query_in = by_row([&](int i) { return decay_from_start(scalars, own_row(i)) * query_norm.of[i]; });
    const RowPair read = absorb(dq, sums.from_query, query_in, shared().q[own()]);
    RowPair rows = by_row([&](int i) { return read.of[i] * query_in.of[i] * counts; });
    if (Loads::kParks && member > 0) add_parked(dq);

    const RowPair written = absorb(dk, sums.to_state, RowPair::at(scalars.key_out), shared().k[own()]);
    by_row([&](int i) {
      return written.of[i] * decay_to_end(scalars, own_row(i)) * scalars.key_norm[own_row(i)] * counts;
    }).store_totals(shared().terms.written[group()]);
    by_row([&](int i) {
      return sums.state_dots.of[i] * scalars.decay * counts;
    }).store_totals(shared().terms.everywhere[group()]);

    if constexpr (kSolves) {
      dk.pin();
      start_times_keys(dots.query_key, shared().q);
      start_times_keys(dots.key_key, shared().k);
      const RowPair key_in = by_row([&](int i) { return -scalars.key_in[own_row(i)]; });
      const RowPair recalled = absorb(dk, sums.from_key, key_in, shared().k[own()]);
      rows = by_row([&](int i) { return fmaf(recalled.of[i] * key_in.of[i], counts, rows.of[i]); });
    }
    return rows;
  }

  // Sums a warp's columns over its rows. Each exchange between lanes halves the columns that a lane has.
  static __device__ __forceinline__ void store_column_totals(float (&columns)[kHalf / 4], float* target) {
#pragma unroll
    for (int count = kHalf / 8; count > 0; count /= 2) {
      const bool upper = (ptx::lane() & 4 * count) != 0;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float given = upper ? columns[i] : columns[i + count];
        columns[i] = (upper ? columns[i + count] : columns[i]) + __shfl_xor_sync(kWholeWarp, given, 4 * count);
      }
    }
    target[ptx::lane() / 8 * 8 + own_column() + ptx::lane() / 4 % 2] = columns[0];
  }

  // Turns h and f into H beta and F beta, and X's sums into terms. The diagonal stays out of those: its large terms
  // would only cancel.
  __device__ __forceinline__ void weigh_pairs(HeadSums& sums, KeyDots& dots, const RowPair& query_norm,
                                              RowPair rows) const {
    const Scalars& scalars = loads.numbers().scalars;
    const int first = kHalf * group();
    const Half decays = decays_between<kHalf>(scalars, first);
    const ColumnNumbers<kHalf> beta(scalars.beta + first);
    const ColumnNumbers<kHalf> writer_norm(scalars.key_norm + first);
    const RowPair key_norm = RowPair::at(scalars.key_norm);
    const Diagonal crossing(first);
    if constexpr (kSolves) finish<0>(dots.query_key, dots.key_key);
    RowPair diagonal;
    float columns[kHalf / 4] = {};
#pragma unroll
    for (int i = 0; i < Half::kCount; ++i) {
      const int half = Half::half(i);
      const int column = Half::column(i);
      const float decay = kSolves ? decays.values[i] * writer_norm[column] : decays.values[i];
      const float h = sums.h.values[i] * decay * query_norm.of[half];
      float x = h * dots.query_key.values[i];
      float f = 0;
      if constexpr (kSolves) f = -sums.f.values[i] * decay * key_norm.of[half];
      if (column == crossing[half]) {
        diagonal.of[half] = x;
        x = f = 0;
      }
      if constexpr (kSolves) x = fmaf(f, dots.key_key.values[i], x);
      columns[i / 4 * 2 + i % 2] += x;
      rows.of[half] = fmaf(x, beta[column], rows.of[half]);
      sums.h.values[i] = h * beta[column];
      sums.f.values[i] = f * beta[column];
    }
    rows.store_totals(shared().terms.rows[group()]);
    diagonal.store_totals(shared().terms.diagonal[group()]);
    store_column_totals(columns, shared().terms.columns[ptx::warp_in_group()] + first);
  }

  // After a barrier, a thread puts one token's terms together.
  __device__ __forceinline__ void store_terms(int64_t record) const {
    const int token = static_cast<int>(ptx::fresh_thread_index());
    if (token < kChunk) {
      const auto& terms = shared().terms;
      const auto sum = [&](const float(*shares)[kChunk]) { return shares[0][token] + shares[1][token]; };
      const float beta = loads.numbers().scalars.beta[token];
      const float column = sum(terms.columns) + sum(terms.columns + 2);
      GateTerms& target = params.work.gate_terms[record * params.in.key_pairs() + pass % 2];
      target.from_here[token] = fmaf(-beta, column, sum(terms.rows)) + sum(terms.everywhere);
      target.after_here[token] = fmaf(beta, sum(terms.written), sum(terms.everywhere));
      target.beta[token] = column + sum(terms.written) + sum(terms.diagonal);
    }
    __syncwarp();
  }

  // The products of H beta and F beta. The barrier in here also completes the terms.
  __device__ __forceinline__ void add_pairs(const Half& h, const Half& f, bool split) {
    auto& exchange = Loads::exchange();
    store(exchange.h[0], rounded<T>(h), kHalf * group());
    if constexpr (kSolves) {
      store(exchange.f[0], rounded<T>(f), kHalf * group());
      if (split) {
        store(exchange.h[1], rounded<T>(residual<T>(h)), kHalf * group());
        store(exchange.f[1], rounded<T>(residual<T>(f)), kHalf * group());
      }
    }
    fence_for_products();
    __syncthreads();
    const Tile<T>& k = shared().k[own()];
#pragma unroll 1
    for (int part = 0; part < (split ? 2 : 1); ++part) {
      start_adding_product(dq, exchange.h[part].rows(), k.columns());
      start_adding_product(dk, exchange.h[part].columns(), shared().q[own()].columns());
      if constexpr (kSolves) {
        start_adding_product(dk, exchange.f[part].rows(), k.columns());
        start_adding_product(dk, exchange.f[part].columns(), k.columns());
      }
      finish<0>(dq, dk);
    }
  }

  static __device__ __forceinline__ void park(const Sums& sums) {
    const unsigned thread = ptx::fresh_thread_index();
#pragma unroll
    for (int i = 0; i < Sums::kCount; i += 4) {
      Loads::parked()[i / 4][thread] = {sums.values[i], sums.values[i + 1], sums.values[i + 2], sums.values[i + 3]};
    }
  }

  static __device__ __forceinline__ void add_parked(Sums& sums) {
    const unsigned thread = ptx::fresh_thread_index();
#pragma unroll
    for (int i = 0; i < Sums::kCount; i += 4) {
      const float4 four = Loads::parked()[i / 4][thread];
      sums.values[i] += four.x;
      sums.values[i + 1] += four.y;
      sums.values[i + 2] += four.z;
      sums.values[i + 3] += four.w;
    }
  }

  // Sums dq and dk over the value heads, for two panels of keys and with the norms held fixed. SSD has many heads to a
  // key head, and registers to spare: it keeps Q K^T, and sums H before its products.
  __device__ __forceinline__ void sum_heads() {
    const Inputs& in = params.in;
    dq.clear();
    dk.clear();
    KeyDots dots;
    Half all_h{};
    if constexpr (!kSolves) {
      loads.wait_for_keys(pass);
      start_times_keys(dots.query_key, shared().q);
      finish<0>(dots.query_key);
    }
#pragma unroll 1
    for (int member = 0; member < params.group; ++member) {
      if (Loads::kParks && member > 0) park(dq);
      HeadSums sums{};
#pragma unroll 1
      for (int panel = 0; panel < in.value_panels(); ++panel) add_panel(sums, member, panel);
      if (kSolves && member == 0) loads.wait_for_keys(pass);
      if constexpr (Loads::kParks) dq.clear();
      const RowPair query_norm = kSolves ? RowPair::at(loads.numbers().query_norms.of) : RowPair{{1, 1}};
      const RowPair rows = add_state_parts(sums, member, query_norm, dots);
      weigh_pairs(sums, dots, query_norm, rows);
      if constexpr (kSolves) {
        add_pairs(sums.h, sums.f, splits());
      } else {
        all_h.for_each(sums.h, [](float& sum, float value, int, int) { sum += value; });
        __syncthreads();
      }
      store_terms(loads.unit().first_record + member);
    }
    if constexpr (!kSolves) add_pairs(all_h, all_h, false);
  }

  __device__ __forceinline__ void add_dots(float* totals, Sums gradient, const Tile<T>& x) const {
    RowPair dots = pass > 0 && ptx::lane() % 4 == 0 ? RowPair::at(totals) : RowPair{};
    for_each_with<T>(gradient, x.rows(),
                     [&](float a, float b, int half, int) { dots.of[half] = fmaf(a, b, dots.of[half]); });
    __syncwarp();
    dots.store_totals(totals);
  }

  // Takes out the part of `gradient` that a normalised x does not feel, and stores it.
  __device__ __forceinline__ void store_gradient(Sums& gradient, const Tile<T>& x, const float (&dots)[kGroups][kChunk],
                                                 const float* norms, float scale, const Operand<4>& target) const {
    const auto [place, first_record, key_head] = loads.unit();
    const Inputs& in = params.in;
    if (kSolves && in.normalize && scale != 0) {
      const RowPair norm = RowPair::at(norms);
      const auto factor = [&](int half) {
        const float dot = dots[0][own_row(half)] + (Loads::panels(in) > 1 ? dots[1][own_row(half)] : 0);
        const float inverse_length = __fdividef(norm.of[half], scale);
        return dot * inverse_length * inverse_length;
      };
      const float factors[2] = {factor(0), factor(1)};
      for_each_with<T>(gradient, x.rows(),
                       [&](float& sum, float value, int half, int) { sum -= factors[half] * value; });
    }
    const int column = (Loads::first_panel(pass) + group()) * kChunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* row = address_of<T>(target, place.batch, place.first + own_row(half), key_head) + column;
      store_row(row, gradient, half, 1, own_row(half) < place.tokens ? in.key_size - column : 0);
    }
  }

  __device__ __forceinline__ void run_unit() {
    const Inputs& in = params.in;
#pragma unroll 1
    for (pass = 0; pass < Loads::passes(in); ++pass) {
      loads.load_keys(pass);
      sum_heads();
      if (kSolves && in.normalize && pass < in.key_pairs()) {
        add_dots(shared().query_dots[group()], dq, shared().q[own()]);
        add_dots(shared().key_dots[group()], dk, shared().k[own()]);
        __syncthreads();
      }
      if (pass < Loads::passes(in) - in.key_pairs()) continue;
      const auto& numbers = loads.numbers();
      store_gradient(dq, shared().q[own()], shared().query_dots, numbers.query_norms.of, in.scale, params.dq);
      store_gradient(dk, shared().k[own()], shared().key_dots, numbers.scalars.key_norm, 1, params.dk);
      __syncwarp();
    }
  }

  static __device__ __forceinline__ void run(const Params& params) {
    Gradients block{params, Loads(params)};
#pragma unroll 1
    for (; block.loads.tokens() > 0; block.loads.end_unit()) block.run_unit();
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_GRADIENT_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH) \
  SF_CHUNK_KERNEL(OP##_gradients_##DTYPE, PATH, kGradientThreads, 1, Gradients<T, SOLVES>::run)
