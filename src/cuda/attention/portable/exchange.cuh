// How the backward pass's two teams hand each other P and dS.
#pragma once

#include "cuda/attention/portable/tiles.cuh"

namespace sf::cuda::attention::portable {

// A (keys x queries) tile of P or dS, as a run of 16 x 16 blocks in the order of the registers.
template <HalfWidth T, int kRows, int kQueries>
struct Exchange {
  static constexpr int kBlockBytes = 16 * 16 * kElementBytes;

  std::byte* data;

  __device__ __forceinline__ Exchange of_warp(int warp) const { return {data + offset(warp * kRows / 16, 0)}; }

  __device__ __forceinline__ void write(PackedTile<T, kRows, kQueries>& tile) const {
    tile.for_each_block([&](const uint32_t(&pairs)[4], int strip, int step) {
      auto* words = reinterpret_cast<uint32_t*>(data + offset(strip, step)) + ptx::lane();
#pragma unroll
      for (int i = 0; i < 4; ++i) words[32 * i] = pairs[i];
    });
  }

  __device__ __forceinline__ void read(PackedTile<T, kRows, kQueries>& tile) const {
    tile.for_each_block([&](uint32_t(&pairs)[4], int strip, int step) {
      ptx::load_matrices<false>(pairs, ptx::shared_address(data) + 16 * ptx::lane() + offset(strip, step));
    });
  }

  // As a left operand whose rows are the queries from `first`.
  struct Transposed {
    uint32_t address;

    __device__ __forceinline__ void load(uint32_t (&pairs)[4], int strip, int step) const {
      ptx::load_matrices<true>(pairs, address + offset(step, strip));
    }
  };

  __device__ __forceinline__ Transposed transposed(int first) const {
    const int matrix = ptx::lane() / 8 % 2 * 2 + ptx::lane() / 16;
    return {ptx::shared_address(data) + offset(0, first / 16) + 16 * (8 * matrix + ptx::lane() % 8)};
  }

  static __device__ __forceinline__ constexpr int offset(int keys, int queries) {
    return (keys * (kQueries / 16) + queries) * kBlockBytes;
  }
};

}  // namespace sf::cuda::attention::portable
