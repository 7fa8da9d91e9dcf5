// Moves of 8x8 matrices of 16-bit elements. In registers, lane l holds row l / 4, columns 2 (l % 4) and the next.
#pragma once

#include <cstdint>

#include "cuda/ptx/convert.cuh"

namespace sf::cuda::ptx {

// Loads four matrices, or their transposes. Lane l gives the shared address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

// A warp's d (16 x 8, four floats a lane) += a (16 x 16) b (8 x 16)^T.
template <HalfWidth T>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
#define SF_MMA(TYPE)                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
  if constexpr (std::same_as<T, BFloat16>) {
    SF_MMA("bf16");
  } else {
    SF_MMA("f16");
  }
#undef SF_MMA
}

// Hopper only. Stores the transposes of four matrices. Lane l gives the shared address of row l % 8 of result l / 8.
__device__ __forceinline__ void store_transposed(uint32_t address, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

__device__ __forceinline__ uint32_t transpose(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

}  // namespace sf::cuda::ptx
