// Everything about a chunk that does not depend on the state, for all chunks at once: its Scalars, the scores
// P = Q K^T * G and, for the delta rule, the inverse T = (I + strict_lower(beta K K^T * G))^-1.
//
// A block is one warpgroup. It takes one chunk of one key head, and up to kPreparedHeads of that head's value heads.
#pragma once

#include "cuda/matrix_scan/tiles.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, bool kSolves>
struct Prepare {
  static constexpr int kBlock = 16;  // the diagonal blocks, one for each warp

  struct alignas(kSwizzleBytes) Shared {
    Scalars scalars[kPreparedHeads];
    float diagonal[kWarpgroupWarps][kBlock][kBlock];
    float query_squares[kChunk], key_squares[kChunk];

    // Panels of q and k by turns. The inverse works in the first two, once the products are done with them.
    template <HalfWidth Element = T>
    __device__ __forceinline__ Tile<Element>* tiles() {
      return reinterpret_cast<Tile<Element>*>(this + 1);
    }
  };
  static_assert(sizeof(Shared) <= prepare_bytes(0));

  // A warp's part of Scalars that needs neither q nor k. A lane has two neighbouring tokens.
  static __device__ __forceinline__ void read_gates(Scalars& scalars, const Gates& gates, const Place& place,
                                                    int head) {
    // A token that leaves less than this counts as a reset, so that sums of log decays stay small and precise.
    constexpr float kLeastLog2Decay = -60;
    const int first = 2 * ptx::lane();
    float logs[2];
    int resets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool real = first + i < place.tokens;
      const int64_t token = place.first + min(first + i, place.tokens - 1);
      const Gate gate(gates, place.batch, token, head);
      bool resets_here = gate.log2_decay() < kLeastLog2Decay;
      if (gates.seq_idx.data != nullptr && !(place.opens && token == place.first)) {
        resets_here |= *address_of<int32_t>(gates.seq_idx, place.batch, token) !=
                       *address_of<int32_t>(gates.seq_idx, place.batch, token - 1);
      }
      logs[i] = real && !resets_here ? gate.log2_decay() : 0;
      resets[i] = real && resets_here ? first + i : -1;
      scalars.weights.beta[first + i] = real ? gate.beta : 0;
    }
    const float sum = scan_lanes(logs[0] + logs[1], [](float a, float b) { return a + b; });
    const int reset = scan_lanes(max(resets[0], resets[1]), [](int a, int b) { return max(a, b); });
    const float sum_before = __shfl_up_sync(kWholeWarp, sum, 1);
    const int reset_before = __shfl_up_sync(kWholeWarp, reset, 1);
    scalars.log2_decay[first] = logs[0] + (first > 0 ? sum_before : 0);
    scalars.log2_decay[first + 1] = sum;
    scalars.reset[first] = static_cast<int8_t>(max(resets[0], first > 0 ? reset_before : -1));
    scalars.reset[first + 1] = static_cast<int8_t>(reset);
  }

  // The rest of it.
  static __device__ __forceinline__ void weigh(Scalars& scalars, const Shared& shared, const Inputs& in) {
    for (int i = ptx::lane(); i < kChunk; i += 32) {
      const float query_norm = in.scale * (in.normalize ? rsqrtf(shared.query_squares[i] + kNormEpsilon) : 1);
      const float key_norm = in.normalize ? rsqrtf(shared.key_squares[i] + kNormEpsilon) : 1;
      const float from_start = scalars.reset[i] < 0 ? ptx::exp2(scalars.log2_decay[i]) : 0;
      const float to_end =
          i >= scalars.reset[kChunk - 1] ? ptx::exp2(scalars.log2_decay[kChunk - 1] - scalars.log2_decay[i]) : 0;
      scalars.query_norm[i] = query_norm;
      scalars.key_norm[i] = key_norm;
      scalars.weights.query_in[i] = from_start * query_norm;
      scalars.weights.key_in[i] = from_start * key_norm * scalars.weights.beta[i];
      scalars.weights.key_out[i] = to_end * key_norm;
      if (i == kChunk - 1) scalars.decay = from_start;
    }
  }

  // Replaces the strictly lower triangular `matrix`, L, by the inverse of I + L within the diagonal blocks, and zeros
  // elsewhere. This is forward substitution in float32, with a lane to a column.
  static __device__ __forceinline__ void invert_diagonal(Sums& matrix, Shared& shared) {
    const int warp = ptx::warp_in_group();
    auto& block = shared.diagonal[warp];
    const auto element = [&](int half, int column) -> float& {
      return block[own_row(half) % kBlock][own_column() + column % kBlock];
    };
    matrix.for_each([&](float value, int half, int column) {
      if (column / kBlock == warp) element(half, column) = value;
    });
    __syncwarp();
    const int own = ptx::lane() % kBlock;
    float solved[kBlock];
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      solved[row] = row == own ? 1 : 0;
#pragma unroll
      for (int earlier = 0; earlier < row; ++earlier) solved[row] -= block[row][earlier] * solved[earlier];
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kBlock; ++row) {
      if (ptx::lane() < kBlock) block[row][own] = solved[row];
    }
    __syncwarp();
    matrix.for_each(
        [&](float& value, int half, int column) { value = column / kBlock == warp ? element(half, column) : 0; });
  }

  // Replaces L by (I + L)^-1. Diagonal blocks merge in pairs, twice: the corner of [A 0; C B]^-1 is -B^-1 C A^-1.
  // Powers of L would be cheaper, but overflow on repeated keys. The merges use float16 for its three extra bits; in
  // the stable range no entry is large.
  static __device__ __forceinline__ void invert(Sums& matrix, Shared& shared) {
    Tile<Float16>& lower = shared.template tiles<Float16>()[0];
    Tile<Float16>& inverse = shared.template tiles<Float16>()[1];
    __syncthreads();
    cuda::store(lower, rounded<Float16>(matrix));
    invert_diagonal(matrix, shared);
#pragma unroll
    for (int size = kBlock; size < kChunk; size *= 2) {
      Rounded<Float16> so_far = rounded<Float16>(matrix);
      if (size > kBlock) __syncthreads();
      cuda::store(inverse, so_far);
      fence_for_products();
      __syncthreads();

      Sums corner;
      start_product(corner, so_far, lower.columns());
      finish<0>(corner);
      const int own_block = own_row(0) / size;
      corner.for_each([&](float& value, int, int column) {
        value = own_block % 2 == 1 && column / size == own_block - 1 ? -value : 0;
      });
      start_adding_product(matrix, rounded<Float16>(corner), inverse.columns());
      finish<0>(matrix);
    }
  }

  static __device__ __forceinline__ void run(const Params& params) {
    const Inputs& in = params.in;
    Shared& shared = shared_memory<Shared>();
    const uint32_t parts = ceil_div(in.group(), kPreparedHeads);
    const int head = static_cast<int>(blockIdx.x / parts % in.heads);
    const int first_head = head * in.group() + static_cast<int>(blockIdx.x % parts) * kPreparedHeads;
    const int count = min(kPreparedHeads, (head + 1) * in.group() - first_head);
    const Place place = place_of_slot(in.sequences, blockIdx.x / parts / in.heads);
    if (place.tokens <= 0) return;

    const Copier<kGroupThreads> copy{static_cast<int>(threadIdx.x)};
    const int panels = ceil_div(in.key_size, kChunk);
    for (int panel = 0; panel < panels; ++panel) {
      copy.panel(shared.tiles()[2 * panel], in.q, place, head, panel, in.key_size);
      copy.panel(shared.tiles()[2 * panel + 1], in.k, place, head, panel, in.key_size);
    }
    const int warp = ptx::warp_in_group();
    if (warp < count) read_gates(shared.scalars[warp], in.gates, place, first_head + warp);
    ptx::wait_for_copies();
    fence_for_products();
    __syncthreads();

    Sums query_key;
    Sums key_key;
    RowPair query_squares;
    RowPair key_squares;
    query_key.clear();
    key_key.clear();
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const Tile<T>& q = shared.tiles()[2 * panel];
      const Tile<T>& k = shared.tiles()[2 * panel + 1];
      start_adding_product(query_key, q.rows(), k.rows());
      if constexpr (kSolves) {
        start_adding_product(key_key, k.rows(), k.rows());
        query_squares.add_tile_dots<T>(q.rows(), q.rows());
        key_squares.add_tile_dots<T>(k.rows(), k.rows());
      }
      finish<0>(query_key, key_key);
    }
    query_squares.store_totals(shared.query_squares);
    key_squares.store_totals(shared.key_squares);
    __syncthreads();
    if (warp < count) weigh(shared.scalars[warp], shared, in);
    __syncthreads();

#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const Scalars& scalars = shared.scalars[index];
      const int64_t record = place.slot * in.value_heads + first_head + index;
      if (threadIdx.x < sizeof(Scalars) / 16) {
        reinterpret_cast<uint4*>(params.work.scalars + record)[threadIdx.x] =
            reinterpret_cast<const uint4*>(&scalars)[threadIdx.x];
      }
      __syncwarp();
      Sums scores = decays_between(scalars);
      const RowPair query_norm = RowPair::at(scalars.query_norm);
      scores.for_each(query_key, [&](float& value, float dot, int half, int) { value *= dot * query_norm.of[half]; });
      store(params.work.scores[record], rounded<T>(scores));
    }

    // A loop of its own forms the decays again, but needs 32 registers less.
    if constexpr (kSolves) {
#pragma unroll 1
      for (int index = 0; index < count; ++index) {
        const Scalars& scalars = shared.scalars[index];
        const int64_t record = place.slot * in.value_heads + first_head + index;
        Sums decays = decays_between(scalars);
        const RowPair key_norm = RowPair::at(scalars.key_norm);
        const RowPair beta = RowPair::at(scalars.weights.beta);
        const Diagonal diagonal;
        decays.for_each(key_key, [&](float& value, float dot, int half, int column) {
          value = column == diagonal[half] ? 0 : value * dot * (key_norm.of[half] * beta.of[half]);
        });
        invert(decays, shared);
        store(params.work.inverse[record], rounded<T>(decays));
      }
    }
  }
};

}  // namespace sf::cuda::matrix_scan

#define SF_PREPARE_KERNELS_OF(OP, SOLVES, DTYPE, T, PATH) \
  SF_CHUNK_KERNEL(OP##_prepare_##DTYPE, PATH, kGroupThreads, (SOLVES) ? 3 : 4, Prepare<T, SOLVES>::run)
