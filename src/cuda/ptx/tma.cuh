// Hopper's bulk copy engine. One thread issues a copy; a load counts its bytes on a barrier as they land.
#pragma once

#include <cstdint>

#include "cuda/driver/tensor_map.hpp"
#include "cuda/ptx/barrier.cuh"

namespace sf::cuda::ptx {

// The corner of a box, innermost axis first. What lies outside the tensor, on either side, loads as zero.
struct Corner {
  int column, row, head, batch;
};

__device__ __forceinline__ void load_box(void* target, const TensorMap& map, Corner at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(barrier.address())
      : "memory");
}

// Addresses and size are multiples of 16 bytes, here and below.
__device__ __forceinline__ void load_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(barrier.address())
               : "memory");
}

// Atomically adds floats in shared memory to floats in global memory.
__device__ __forceinline__ void add_floats(float* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Returns once this thread's add_floats() calls have read their sources.
__device__ __forceinline__ void wait_for_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace sf::cuda::ptx
