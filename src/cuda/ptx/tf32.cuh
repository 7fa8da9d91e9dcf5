// The warp-wide tensor-core product of tf32 values: floats of which only the top 10 bits of the fraction count.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// d += a b for a of 16 x 8 and b of 8 x 8. With g = lane / 4 and q = lane % 4, a lane holds
//
//     a: (g, q), (g + 8, q), (g, q + 4), (g + 8, q + 4)
//     b: (q, g), (q + 4, g)
//     d: (g, 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1)
__device__ __forceinline__ void mma_tf32(float4& d, float4 a, float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)), "r"(__float_as_uint(a.w)),
        "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

}  // namespace sf::cuda::ptx
