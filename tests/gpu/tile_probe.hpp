// The arguments of the kernels that exercise the tile layer.
#pragma once

#include <cstdint>

#include "cuda/driver/tensor_map.hpp"

namespace sf::cuda {

inline constexpr int kProbeDepth = 128;

// a is 64 x kProbeDepth and b is N x kProbeDepth; s stands for a b^T.
struct TileProbe {
  TensorMap a, b;
  void* s;            // written: 64 x N rounded to 16 bits, in rows of 256
  float* sb;          // added to twice: s b, 64 x kProbeDepth, as four WarpFragments
  float* ats;         // added to once: (columns 64 to 127 of a)^T s, 64 x N, likewise
  int32_t first_row;  // of a's tile in its tensor, which may lie outside
};

}  // namespace sf::cuda
