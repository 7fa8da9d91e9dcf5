// Activations that several operators share, to nearly the accuracy of a float.
#pragma once

#include "cuda/ptx/math.cuh"

namespace sf::cuda {

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

__device__ __forceinline__ float softplus(float x) {
  // log(1 + e) / e on [0, 1], within 3.3e-8 of its size. The hardware's logarithm has an absolute error, which would
  // swamp the small steps that are the usual ones.
  constexpr float kTerms[] = {0.0053648185F, -0.0300657693F, 0.0792044997F, -0.137537986F, 0.191536531F,
                              -0.248571634F, 0.33321324F,    -0.499996483F, 1.0F};
  const float e = ptx::exp2(-kLog2E * fabsf(x));
  float ratio = kTerms[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) ratio = fmaf(ratio, e, kTerms[i]);
  return fmaf(ratio, e, fmaxf(x, 0.0F));
}

}  // namespace sf::cuda
