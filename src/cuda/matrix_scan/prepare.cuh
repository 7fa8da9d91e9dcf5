// What the sweeps need of a chunk and can have before they reach it: its Scalars and, for the delta rule, the inverse
// T = (I + strict_lower(K K^T * G) beta)^-1. A warp takes one chunk of one value head, and never meets another.
#pragma once

#include "cuda/matrix_scan/inverse.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::matrix_scan {

// The part of Scalars that does not need k. A lane has two neighbouring tokens.
__device__ __forceinline__ void read_gates(Scalars& scalars, const Gates& gates, const LaneGates& inputs,
                                           const Place& place) {
  // A token that leaves less than this counts as a reset, so that sums of log decays stay small and precise.
  constexpr float kLeastLog2Decay = -60;
  const int first = 2 * ptx::lane();
  float logs[2];
  int resets[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool real = first + i < place.tokens;
    const int64_t token = LaneGates::token(place, i);
    const Gate gate(gates, inputs.of[i]);
    bool resets_here = gate.log2_decay() < kLeastLog2Decay;
    if (gates.seq_idx.data != nullptr && !(place.opens && token == place.first)) {
      resets_here |= *address_of<int32_t>(gates.seq_idx, place.batch, token) !=
                     *address_of<int32_t>(gates.seq_idx, place.batch, token - 1);
    }
    logs[i] = real && !resets_here ? gate.log2_decay() : 0;
    resets[i] = real && resets_here ? first + i : -1;
    scalars.beta[first + i] = real ? gate.beta : 0;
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

// The rest, from the keys' norms.
__device__ __forceinline__ void weigh(Scalars& scalars) {
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kChunk; first += 32) {
    const int i = first + ptx::lane();
    const float from_start = decay_from_start(scalars, i);
    scalars.key_in[i] = from_start * scalars.key_norm[i];
    scalars.key_out[i] = decay_to_end(scalars, i) * scalars.key_norm[i] * scalars.beta[i];
    if (i == kChunk - 1) scalars.decay = from_start;
  }
  __syncwarp();
}

// K K^T, straight from global memory. A sum may take its terms in any order, so a lane's 16 bytes of a row serve as
// its share of two steps of the product.
template <HalfWidth T>
__device__ __forceinline__ UpperBlocks key_products(const Inputs& in, const Place& place, int key_head) {
  const int row = ptx::lane() / 4;
  const T* keys = address_of<const T>(in.k, place.batch, place.first + row, key_head);
  UpperBlocks products{};
#pragma unroll 1
  for (int first = 0; first < in.key_size; first += 32) {
    const int column = first + ptx::lane() % 4 * 8;
    const int rows = column < in.key_size ? place.tokens - row : 0;
    RegisterOperand<T, kBlockSize> steps[2][kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const uint4 words =
          8 * i < rows ? __ldg(reinterpret_cast<const uint4*>(keys + 8 * i * in.k.strides[1] + column)) : uint4{};
      steps[0][i / 2].pairs[0][i % 2] = words.x;
      steps[0][i / 2].pairs[0][i % 2 + 2] = words.y;
      steps[1][i / 2].pairs[0][i % 2] = words.z;
      steps[1][i / 2].pairs[0][i % 2 + 2] = words.w;
    }
#pragma unroll
    for (const auto& step : steps) {
      products.for_each([&](Block& block, int upper, int lower) { add_product(block, step[upper], step[lower]); });
    }
  }
  return products;
}

template <HalfWidth T>
__device__ __forceinline__ void prefetch_keys(const Inputs& in, const Place& place, int key_head) {
#pragma unroll
  for (int first = 0; first < kChunk; first += 32) {
    const int row = min(first + ptx::lane(), place.tokens - 1);
    const T* key = address_of<const T>(in.k, place.batch, place.first + row, key_head);
#pragma unroll 1
    for (int column = 0; column < in.key_size; column += kChunk) ptx::prefetch_to_l2(key + column);
  }
}

// How much a chunk's writes overwrite one another, from the entries beta_j k_i . k_j. Rounding errors grow with it.
// The decays are left out, since the gradient of a decay is hardest to get where the decay is strong.
struct Overlap {
  float squares = 0;
  float largest = 0;
  float largest_own = 0;  // of beta |k|^2

  __device__ __forceinline__ void add(float entry) {
    squares = fmaf(entry, entry, squares);
    largest = fmaxf(largest, fabsf(entry));
  }

  __device__ __forceinline__ void add_own(float entry) {
    squares = fmaf(entry, entry / 8, squares);
    largest_own = fmaxf(largest_own, entry);
  }

  // Under these limits, plain rounding uses at most about three quarters of the error bounds.
  __device__ __forceinline__ Precision precision(float decay, bool always_split) const {
    constexpr float kMostSquares = 16;
    constexpr float kMostEntry = 0.5F;
    constexpr float kReflecting = 1.25F;
    constexpr float kLastingDecay = 0.5F;
    const bool splits = __any_sync(kWholeWarp, warp_sum(squares) > kMostSquares || largest > kMostEntry);
    const bool lasts = __any_sync(kWholeWarp, largest_own > kReflecting && decay > kLastingDecay);
    return !splits && !always_split ? Precision::kPlain : lasts ? Precision::kFull : Precision::kSplit;
  }
};

// Fills in the keys' norms from the diagonal of K K^T.
__device__ __forceinline__ void find_norms(Scalars& scalars, const UpperBlocks& products, bool normalize,
                                           Overlap& overlap) {
  const int diagonal = ptx::lane() / 4 - own_column();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const float* pair = products.at[i / 2][i / 2].values + i % 2 * 6;
    const float square = diagonal == 0 ? pair[0] : pair[1];
    const float norm = normalize ? rsqrtf(square + kNormEpsilon) : 1;
    if (diagonal == 0 || diagonal == 1) {
      const int token = 8 * i + ptx::lane() / 4;
      scalars.key_norm[token] = norm;
      overlap.add_own(square * norm * norm * scalars.beta[token]);
    }
  }
}

// Turns K K^T into L^T: a row is a token that writes, and a column a later one that recalls it.
__device__ __forceinline__ void apply_gates(UpperBlocks& products, const Scalars& scalars, Overlap& overlap) {
  const int own_line = ptx::lane() / 4;
  products.for_each([&](Block& block, int upper, int lower) {
    const ColumnNumbers<kBlockSize> there(scalars.log2_decay + kBlockSize * lower);
    const ColumnNumbers<kBlockSize> norms(scalars.key_norm + kBlockSize * lower);
    block.for_each([&](float& value, int half, int column) {
      if (upper == lower && column < 8 * half) {
        value = 0;
        return;
      }
      const int writer = kBlockSize * upper + 8 * half + own_line;
      const int reader = kBlockSize * lower + column + own_column();
      const bool later = upper < lower || column >= 8 * half + 8 || reader > writer;
      const float entry = later ? value * (scalars.key_norm[writer] * scalars.beta[writer]) * norms[column] : 0;
      const float decay = ptx::exp2(there[column] - scalars.log2_decay[writer]);
      overlap.add(entry);
      value = later && writer >= scalars.reset[reader] ? entry * decay : 0;
    });
  });
}

template <HalfWidth T>
__device__ __forceinline__ void store_block(StoredTile& tile, const Block& block, int row, int column) {
  const RegisterOperand<T, kBlockSize> pairs = rounded<T>(block);
  uint32_t* own = tile.pairs[2 * column][kBlockSize * row] + ptx::lane();
#pragma unroll
  for (int i = 0; i < 4; ++i) own[256 * (i / 2) + 32 * (i % 2)] = pairs.pairs[0][i];
}

// `parts` are T's high and low part, in shared or global memory. `scalars` and `inverter` are in shared memory.
template <HalfWidth T>
__device__ __forceinline__ void prepare_delta_chunk(const Params& params, const Place& place, int head,
                                                    Scalars& scalars, StoredTile* parts, Inverter& inverter) {
  const Inputs& in = params.in;
  const int key_head = head / params.group;
  const LaneGates gates(in.gates, place, head);
  prefetch_keys<T>(in, place, key_head);
  UpperBlocks matrix = key_products<T>(in, place, key_head);
  read_gates(scalars, in.gates, gates, place);
  Overlap overlap;
  find_norms(scalars, matrix, in.normalize, overlap);
  weigh(scalars);
  apply_gates(matrix, scalars, overlap);
  // The gradients of A_log and dt_bias are sums over all tokens, which can cancel to a small part of their terms.
  const Precision precision = overlap.precision(scalars.decay, params.drate.data != nullptr);
  if (ptx::lane() == 0) scalars.precision = precision;

  inverter.invert(matrix, [&](const Block& block, int row, int column) {
    store_block<T>(parts[0], block, row, column);
    if (column < row) store_block<T>(parts[0], Block{}, column, row);
    if (precision == Precision::kPlain) return;
    store_block<T>(parts[1], residual<T>(block), row, column);
    if (column < row) store_block<T>(parts[1], Block{}, column, row);
  });
}

__device__ __forceinline__ void prepare_ssd_chunk(const Gates& gates, const Place& place, int head, Scalars& scalars) {
  read_gates(scalars, gates, LaneGates(gates, place, head), place);
  scalars.key_norm[ptx::lane()] = scalars.key_norm[32 + ptx::lane()] = 1;
  if (ptx::lane() == 0) scalars.precision = Precision::kPlain;
  weigh(scalars);
}

}  // namespace sf::cuda::matrix_scan
