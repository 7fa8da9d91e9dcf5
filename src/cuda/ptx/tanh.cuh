// The hyperbolic tangent in one instruction.
#pragma once

namespace sf::cuda::ptx {

// Relative error at most 2^-11, near zero too.
__device__ __forceinline__ float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace sf::cuda::ptx
