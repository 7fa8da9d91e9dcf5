// The arguments and workspace of the token-by-token kernels, which run the delta rule and SSD in float32 arithmetic on
// any dtype, size and strides. docs/kernels/plain-scan-cuda.md has the maths.
#pragma once

#include "cuda/matrix_scan/params.hpp"

namespace sf::cuda::plain_scan {

using matrix_scan::kChunk;

inline constexpr int kThreads = 128;
inline constexpr int kLaneElements = 16;  // of each line of a state that a lane of a sweep holds
inline constexpr int kLaneLines = 4;

// The lanes that share a line of `size` elements.
SF_HOST_DEVICE constexpr int lanes_for(int size) {
  int lanes = 1;
  while (lanes * kLaneElements < size) lanes *= 2;
  return lanes;
}

// The warps of a sweep over one state, which has `lines` lines of `size` elements.
SF_HOST_DEVICE constexpr int warps_for(int lines, int size) {
  return ceil_div(lines, 32 / lanes_for(size) * kLaneLines);
}

// Of one token and value head. The decay is in two parts, so that one near 1 keeps its digits.
struct alignas(16) Scalars {
  float decay, decay_rest;
  float beta;
  float overlap;  // q . k
};

// A dense array of float32 rows, which are padded with zeros to whole groups of four.
struct Rows {
  float* data;
  int64_t width;

  SF_HOST_DEVICE float* operator[](int64_t row) const { return data + row * width; }
};

// Over [token][value head], unless they say otherwise. P is the state after a token's decay, and D the gradient that
// later tokens give to the state after it.
struct Workspace {
  Scalars* scalars;
  Rows q, k;  // normalised and scaled, over [token][key head]
  Rows r;     // v, which the first sweep of the delta rule turns into v - P'k
  Rows y;     // the output, before SSD's skip and gate

  // The backward pass alone:
  Rows dy;
  Rows z;               // the gradient of beta r
  Rows p_dy, p_z, d_r;  // the products P dy, P z and D r
  float* r_dy;          // beta r . dy
  Rows states;          // at each chunk's end, over [slot][value head][value]
  Rows anchors;         // the column sums of that state times D, over [slot][value head]
  Rows skip_terms;      // over [slot][value head]
  float* rate_terms;    // over [slot][value head][rate, bias]
};

struct Params {
  matrix_scan::Params call;  // its tensors; not its workspace
  Workspace work;
  int32_t solves;  // the delta rule, and not SSD
};

}  // namespace sf::cuda::plain_scan
