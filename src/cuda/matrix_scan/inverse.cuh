// T = (I + L)^-1 for a strictly lower triangular L of a chunk's size, by one warp, in blocks of 16 x 16.
//
// The diagonal blocks come from substitution in float32, and the others from T_ij = -(sum_k T_ik L_kj) T_jj on the
// tensor cores. Powers of L would be cheaper, but overflow on repeated keys. The products' operands are two float16
// parts each, 22 bits: in the stable range no entry is large.
#pragma once

#include "cuda/matrix_scan/precision.cuh"

namespace sf::cuda::matrix_scan {

inline constexpr int kBlockSize = 16;
inline constexpr int kBlocks = kChunk / kBlockSize;

// A warp's 16 rows of 16 columns.
using Block = Accumulator<kBlockSize>;

// result += left right^T
template <HalfWidth T>
__device__ __forceinline__ void add_product(Block& result, const RegisterOperand<T, kBlockSize>& left,
                                            const RegisterOperand<T, kBlockSize>& right) {
  ptx::mma<T>(result.values, left.pairs[0], right.pairs[0][0], right.pairs[0][2]);
  ptx::mma<T>(result.values + 4, left.pairs[0], right.pairs[0][1], right.pairs[0][3]);
}

// The blocks of a matrix on and above its diagonal; the others are never touched, and take no registers.
struct UpperBlocks {
  Block at[kBlocks][kBlocks];

  // visit(block, its row of blocks, its column of blocks)
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kBlocks * kBlocks; ++i) {
      const int row = i % kBlocks;
      const int column = i / kBlocks;
      if (row <= column) visit(at[row][column], row, column);
    }
  }
};

// A warp's shared memory.
class alignas(16) Inverter {
 public:
  // Takes L^T, whose blocks are right operands as they lie, and calls emit(block of T, row, column) for column <= row.
  template <class Emit>
  __device__ __forceinline__ void invert(UpperBlocks& transposed, const Emit& emit) {
    Operand lower[kBlocks][kBlocks];
    transposed.for_each([&](Block& block, int row, int column) {
      if (row < column) lower[column][row] = Operand(block);
      if (row == column) block.for_each([&](float value, int half, int at) { element(row, half, at) = value; });
    });
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kBlocks; first += 2) substitute(diagonal_[first + ptx::lane() / kBlockSize]);

    Operand pivots[kBlocks];  // -T_jj^T
#pragma unroll
    for (int row = 0; row < kBlocks; ++row) {
      Operand found[kBlocks];
      Block block;
      block.for_each([&](float& value, int half, int at) { value = element(row, half, at); });
      emit(block, row, row);
      found[row] = Operand(block);
#pragma unroll
      for (int column = kBlocks - 1; column >= 0; --column) {
        if (column >= row) continue;
        Block sum{};
#pragma unroll
        for (int k = 0; k < kBlocks; ++k) {
          if (column < k && k <= row) add(sum, found[k], lower[k][column]);
        }
        block.clear();
        add(block, Operand(sum), pivots[column]);
        emit(block, row, column);
        found[column] = Operand(block);
      }
      block.for_each([&](float& value, int half, int at) {
        value = -diagonal_[row][own_column() + at][ptx::lane() / 4 + 8 * half];
      });
      pivots[row] = Operand(block);
    }
  }

 private:
  using Operand = Parts<Float16, true, kBlockSize>;
  using Square = float[kBlockSize][kBlockSize + 4];  // padded, so that lanes with a row each use all the banks

  static __device__ __forceinline__ void add(Block& sum, const Operand& left, const Operand& right) {
    add_product(sum, left.low, right.high);
    add_product(sum, left.high, right.low);
    add_product(sum, left.high, right.high);
  }

  __device__ __forceinline__ float& element(int block, int half, int column) {
    return diagonal_[block][ptx::lane() / 4 + 8 * half][own_column() + column];
  }

  // Replaces a block of L^T by that of T. Half a warp does it, with a lane to a row.
  static __device__ __forceinline__ void substitute(Square& square) {
    const int own = ptx::lane() % kBlockSize;
    float solved[kBlockSize];
#pragma unroll
    for (int column = kBlockSize - 1; column >= 0; --column) {
      solved[column] = column == own ? 1 : 0;
#pragma unroll
      for (int first = kBlockSize - 4; first >= 0; first -= 4) {
        if (first + 3 <= column) continue;
        const float4 four = *reinterpret_cast<const float4*>(&square[column][first]);
        const float factors[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 3; i >= 0; --i) {
          if (first + i > column) solved[column] -= solved[first + i] * factors[i];
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBlockSize; i += 4) {
      *reinterpret_cast<float4*>(&square[own][i]) = {solved[i], solved[i + 1], solved[i + 2], solved[i + 3]};
    }
    __syncwarp();
  }

  Square diagonal_[kBlocks];
};

}  // namespace sf::cuda::matrix_scan
