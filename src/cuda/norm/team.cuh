// What the norm's two passes share: how threads divide a group, how they sum over it, and the gate.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/chunk.cuh"
#include "cuda/norm/params.hpp"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::norm {

// A kernel variant. A thread takes kChunks chunks of kWidth elements at a time, and that many from each thread of a
// team make a piece.
template <class Element, Variant kVariant>
struct Tiling {
  using T = Element;
  static constexpr int kWidth = kVariant != Variant::kUnaligned ? kChunkBytes / sizeof(T) : 1;
  static constexpr int kChunks = kVariant != Variant::kUnaligned ? kAlignedChunks : kUnalignedChunks;
  static constexpr bool kHeld = is_held(kVariant);

  // The passes are written for any call, and asking about every tensor would cost them half their instructions. These
  // overwrite parameters with what the variant knows them to be, so that the compiler drops the questions.
  static __device__ __forceinline__ void pin_gate(Shared& p) {
    if (!kHeld) return;
    p.gate_before = kVariant == Variant::kGateFirst;
    p.gate_after = kVariant == Variant::kGateLast;
    p.gate.type = kFloatType<T>;
  }

  static __device__ __forceinline__ void pin_sum_type(Rows& tensor) {
    if (kHeld) tensor.type = kVariant == Variant::kFloatSum ? FloatType::kFloat32 : kFloatType<T>;
  }

  // A tensor of the residual stream, which the gated variants lack.
  static __device__ __forceinline__ void pin_stream(Rows& tensor) {
    pin_sum_type(tensor);
    if (kVariant == Variant::kGateFirst || kVariant == Variant::kGateLast) tensor.data = nullptr;
  }
};

// The threads that work on one group of one row.
template <class Tile>
class Team {
 public:
  __device__ __forceinline__ explicit Team(const Shared& p)
      : p_(p),
        index_(p.by_team_size.quotient(threadIdx.x)),
        rank_(p.by_team_size.remainder(threadIdx.x)),
        part_(p.groups.quotient(blockIdx.x)),
        first_feature_(int64_t{p.groups.remainder(blockIdx.x)} * p.group_size) {}

  __device__ __forceinline__ int index() const { return index_; }
  __device__ __forceinline__ uint32_t part() const { return part_; }  // its block's place among those of the group
  __device__ __forceinline__ int64_t first_feature() const { return first_feature_; }

  __device__ __forceinline__ int64_t offset(const Rows& tensor, int64_t row, int column) const {
    return row * tensor.strides[0] + first_feature_ + column;
  }

  // Calls visit(start) with the first column of each piece.
  __device__ __forceinline__ void for_each_piece(const auto& visit) const {
    if constexpr (Tile::kHeld) {
      visit(0);
    } else {
      for (int start = 0; start < p_.group_size; start += p_.team_size * Tile::kChunks * Tile::kWidth) visit(start);
    }
  }

  // Calls visit(chunk, column) for this thread's chunks of a piece, as far as they lie in the group.
  __device__ __forceinline__ void for_each_chunk(int start, const auto& visit) const {
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const int column = start + (chunk * p_.team_size + rank_) * Tile::kWidth;
      if (column < p_.group_size) visit(chunk, column);
    }
  }

  // Asks a row that some team will read later into L2. Unlike a load, that takes no registers.
  __device__ __forceinline__ void prefetch(const Rows& tensor, int64_t row) const {
    const int size = tensor.type == FloatType::kFloat32 ? 4 : 2;
    for_each_piece([&](int start) {
      for_each_chunk(start, [&](int /*chunk*/, int column) {
        ptx::prefetch_to_l2(static_cast<const char*>(tensor.data) + offset(tensor, row, column) * size);
      });
    });
  }

  // A chunk of the weight or the bias, or `absent` throughout.
  __device__ __forceinline__ Floats<Tile::kWidth> parameter(const Rows& tensor, int column, float absent) const {
    Floats<Tile::kWidth> values;
    if (tensor.data != nullptr) {
      AnyChunk<Tile::kWidth> chunk;
      chunk.load(tensor, first_feature_ + column);
      values = chunk.floats(tensor);
    } else {
#pragma unroll
      for (float& value : values) value = absent;
    }
    return values;
  }

  // Turns each thread's sums into means over the group. Every thread of the block must call it.
  template <size_t kCount>
  __device__ __forceinline__ std::array<float, kCount> mean(std::array<float, kCount> sums) {
    sum_over_lanes(sums, p_.team_size);
    if (p_.team_size > 32) {
      // Calls take turns between two buffers, so one barrier also keeps a call from overtaking the one before last.
      __shared__ std::array<float, kCount> of_warp[2][kMaxThreads / 32];
      const int lane = threadIdx.x % 32;
      const int warps = p_.team_size / 32;
      turn_ ^= 1 << kCount;
      auto* buffer = of_warp[turn_ >> kCount & 1];
      if (lane == 0) buffer[threadIdx.x / 32] = sums;
      __syncthreads();
      sums = {};
      if (lane < warps) sums = buffer[index_ * warps + lane];
      sum_over_lanes(sums, 32);
    }
#pragma unroll
    for (float& sum : sums) sum *= p_.inverse_group_size;
    return sums;
  }

 private:
  static __device__ __forceinline__ void sum_over_lanes(auto& sums, int lanes) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= lanes) break;
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    }
  }

  const Shared& p_;
  int index_;
  int rank_;
  uint32_t part_;
  int64_t first_feature_;
  int turn_ = 0;  // a bit for each kCount
};

// The gate's activation at z.
struct Gate {
  float value, slope;

  __device__ __forceinline__ Gate(const Shared& p, float z) {
    const float logistic = sigmoid(z);
    value = p.sigmoid_gate ? logistic : z * logistic;
    slope = fmaf(value, 1.0F - logistic, p.sigmoid_gate ? 0.0F : logistic);
  }
};

template <size_t kCount>
__device__ __forceinline__ void apply_gate(const Shared& p, const std::array<float, kCount>& z,
                                           std::array<float, kCount>& values) {
#pragma unroll
  for (size_t i = 0; i < kCount; ++i) values[i] *= Gate(p, z[i]).value;
}

}  // namespace sf::cuda::norm

#define SF_NORM_KERNEL(pass, Params, name, T, variant)                                             \
  extern "C" __global__ __launch_bounds__(                                                         \
      kMaxThreads, blocks_wanted(Variant::variant)) void sf_norm_##pass##_##name(const Params p) { \
    pass<Tiling<T, Variant::variant>>(p);                                                          \
  }

#define SF_NORM_KERNELS_OF(pass, Params, dtype, T)                \
  SF_NORM_KERNEL(pass, Params, dtype##_plain, T, kPlain)          \
  SF_NORM_KERNEL(pass, Params, dtype##_gate_first, T, kGateFirst) \
  SF_NORM_KERNEL(pass, Params, dtype##_gate_last, T, kGateLast)   \
  SF_NORM_KERNEL(pass, Params, dtype##_general, T, kGeneral)      \
  SF_NORM_KERNEL(pass, Params, dtype##_unaligned, T, kUnaligned)

// Defines every kernel of a pass. Its blocks_wanted(variant) of the largest blocks must fit a multiprocessor's
// registers.
#define SF_NORM_KERNELS(pass, Params)                             \
  SF_NORM_KERNELS_OF(pass, Params, f32, float)                    \
  SF_NORM_KERNELS_OF(pass, Params, f16, Float16)                  \
  SF_NORM_KERNELS_OF(pass, Params, bf16, BFloat16)                \
  SF_NORM_KERNEL(pass, Params, f16_float_sum, Float16, kFloatSum) \
  SF_NORM_KERNEL(pass, Params, bf16_float_sum, BFloat16, kFloatSum)
