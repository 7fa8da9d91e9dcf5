// The kernels' arguments: flat structs of fixed-width fields, shared by host and device.
#pragma once

#include <cstdint>

#include "core/integer.hpp"
#include "cuda/attention/hopper/geometry.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace sf::cuda::attention::hopper {

struct ForwardParams {
  TensorMap q, k, v;
  Rows out, lse;  // lse.data may be null
  Schedule schedule;
  Shape shape;
  float log2_scale;  // scale * log2(e), and above zero
};

// The backward pass's workspace. Each array is (batch, heads, padded_queries), with whole query blocks.
struct RowSums {
  float* log2_sum;  // lse * log2(e); +inf, which makes every probability 0, for padding and rows without keys
  float* delta;     // rowsum(dout * out)
  float* dq;        // with `dq_width` floats a query, in the key kernel's own order; null if that does not sum dq
  int32_t padded_queries;
  int32_t dq_width;

  SF_HOST_DEVICE int64_t index(const Shape& shape, int64_t batch, int head, int row) const {
    return (batch * shape.heads + head) * padded_queries + row;
  }
};

struct BackwardParams {
  TensorMap q, k, v, dout;
  Rows dq, dk, dv;
  RowSums sums;
  Schedule schedule;
  Shape shape;
  float scale;
  float log2_scale;
};

inline constexpr int kRowKernelThreads = 256;
inline constexpr int kRowKernelQueries = 64;  // a block's share of one head, in the kernels around the backward pass
inline constexpr int kScheduleCounters = 2;

struct PrepareParams {
  Rows out, dout, lse;
  RowSums sums;
  int32_t* counters;  // kScheduleCounters, to clear
  Shape shape;
};

struct RoundParams {
  Rows dq;
  RowSums sums;
  Shape shape;
  int32_t piece_queries;  // the columns of the key kernel's dq accumulator
  float scale;
};

struct FillParams {
  Rows zeros, lse;  // lse.data may be null
  int64_t rows;     // batch * length * heads
  int32_t length, heads, head_size;
};

static_assert(sizeof(ForwardParams) == 512 && sizeof(BackwardParams) == 704);

}  // namespace sf::cuda::attention::hopper
