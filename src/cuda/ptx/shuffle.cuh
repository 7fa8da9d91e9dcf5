// Lanes of a warp, in ways that C++ cannot say.
#pragma once

namespace sf::cuda::ptx {

// One round of a scan, which uses the shuffle's own word on whether its source lane exists:
// sum + factor * (the `value` of the lane `distance` below), or sum if there is no such lane.
__device__ __forceinline__ float add_from_below(float sum, float factor, float value, int distance) {
  asm volatile("{ .reg .pred p; .reg .f32 v; shfl.sync.up.b32 v|p, %2, %3, 0, -1; @p fma.rn.f32 %0, %1, v, %0; }"
               : "+f"(sum)
               : "f"(factor), "f"(value), "r"(distance));
  return sum;
}

__device__ __forceinline__ float add_from_above(float sum, float factor, float value, int distance) {
  asm volatile("{ .reg .pred p; .reg .f32 v; shfl.sync.down.b32 v|p, %2, %3, 31, -1; @p fma.rn.f32 %0, %1, v, %0; }"
               : "+f"(sum)
               : "f"(factor), "f"(value), "r"(distance));
  return sum;
}

}  // namespace sf::cuda::ptx
