// What the host and the plain attention kernels agree on. docs/kernels/attention-plain.md describes them.
#pragma once

#include <cstdint>

#include "cuda/common/operand.hpp"
#include "ops/attention/band.hpp"
#include "ops/attention/dropout.hpp"
#include "ops/attention/sequences.hpp"

namespace sf::cuda::attention::plain {

inline constexpr int kThreads = 256;
inline constexpr int kTile = 64;         // queries, keys and channels alike
inline constexpr int kNarrowSize = 128;  // a result with more channels takes a kernel named _wide

// What the backward pass needs to know of a whole row. A weight is factor * e^(score - lse).
struct alignas(16) RowTerms {
  float lse;
  float factor;
  float mean_gradient;  // dout . out
  float dlse;
};

struct Params {
  Operand<4> q, k, v, out, dout;
  Operand<4> result;  // what this launch writes
  Operand<4> mask, bias;
  Operand<3> lse, dlse;
  Operand<2> alibi_slopes;
  Operand<1> sinks;
  RowTerms* terms;  // (batch, heads, queries)

  Sequences<int> sequences;
  Reach<int> reach;
  Dropout dropout;
  int shape[4];  // of the result
  int heads;
  int group;
  int head_size;
  int value_size;
  int tiles;  // of one head, in all sequences together
  float scale;
  float softcap;
  float fill;
  bool chunked;  // the inputs' rows may be read four elements at a time
  bool is_dk;    // the keys' kernel writes dk, and not dv
};

}  // namespace sf::cuda::attention::plain
