// What the host and the norm's kernels agree on.
#pragma once

#include <cstdint>

#include "cuda/common/divisor.hpp"
#include "cuda/common/operand.hpp"

namespace sf::cuda::norm {

inline constexpr int kMaxThreads = 512;
inline constexpr int kChunkBytes = 16;      // of x, in one access of the aligned kernels
inline constexpr int kAlignedChunks = 2;    // that a thread takes at a time
inline constexpr int kUnalignedChunks = 4;  // the same, where a chunk is one element
inline constexpr int kTotalColumns = 32;    // that a block of sf_norm_total takes

enum class Variant : uint8_t {
  // These read a group once and hold it in registers.
  kPlain,      // no gate; the residual and the sum, if any, have the dtype of x
  kFloatSum,   // no gate; they are float32
  kGateFirst,  // no residual
  kGateLast,   // no residual
  // These take any call, and read the group again, from cache, for each sweep over it.
  kGeneral,
  kUnaligned,
};

constexpr bool is_held(Variant variant) { return variant < Variant::kGeneral; }

// Each tensor is (rows, features) with only the row stride kept.
using Rows = Operand<1>;

// A block works on one group. Each of its teams of threads takes one row at a time.
struct Shared {
  Rows weight, bias, gate, sum;
  int64_t rows;
  Divisor groups;
  int group_size;
  int team_size;  // a power of two up to 32, or a multiple of 32
  int teams;      // in a block
  Divisor by_team_size;
  float eps;
  float inverse_group_size;
  bool centred, sigmoid_gate, gate_before, gate_after;

  constexpr bool gated() const { return gate_before || gate_after; }
};

struct ForwardParams : Shared {
  Rows x, residual, out;
  int prefetch_distance;  // in rows; 0 for none
};

struct BackwardParams : Shared {
  Rows dout, dsum, dx, dresidual, dgate;
  float* dweight_parts;  // (parts, features), or null if the gradient is not wanted
  float* dbias_parts;
  uint32_t parts;  // blocks for each group
  bool prefetch;   // of each team's next row, if groups are held
};

// Sums the parts of one or two gradients.
struct TotalParams {
  const float* parts[2];
  Rows totals[2];
  int64_t features;
  uint32_t part_count;
  uint32_t blocks_per_total;
};

}  // namespace sf::cuda::norm
