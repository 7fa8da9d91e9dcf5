// Moves of 8x8 matrices of 16-bit elements. In registers, lane l holds row l / 4, columns 2 (l % 4) and the next.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// Stores the transposes of four matrices. Lane l gives the shared address of row l % 8 of result l / 8.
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
