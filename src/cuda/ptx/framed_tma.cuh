// The copy engine's loads through a FramedMap.
#pragma once

#include "cuda/driver/tensor_map.hpp"
#include "cuda/ptx/barrier.cuh"

namespace sf::cuda::ptx {

// The corner of a box, innermost axis first.
struct FramedCorner {
  int column, row, head, offset, back;
};

// What L2 should do with the lines of a load.
enum class Reuse : uint8_t { kLikely, kNone };

template <Reuse kReuse>
__device__ __forceinline__ void load_box(void* target, const TensorMap& map, FramedCorner at, Barrier& barrier) {
  if constexpr (kReuse == Reuse::kNone) {
    asm volatile(
        "{ .reg .b64 policy;\n"
        "createpolicy.fractional.L2::evict_first.b64 policy;\n"
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], policy; }" ::"r"(shared_address(target)),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.offset), "r"(at.back), "r"(barrier.address())
        : "memory");
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.offset), "r"(at.back), "r"(barrier.address())
      : "memory");
}

// Brings a box into L2.
__device__ __forceinline__ void prefetch_box(const TensorMap& map, FramedCorner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.head), "r"(at.offset), "r"(at.back)
               : "memory");
}

}  // namespace sf::cuda::ptx
