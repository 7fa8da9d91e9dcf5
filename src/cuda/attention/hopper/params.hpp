// The kernels' arguments: flat structs of fixed-width fields, shared by host and device.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/geometry.hpp"
#include "cuda/attention/rows.hpp"
#include "cuda/driver/framed_map.hpp"

namespace sf::cuda::attention::hopper {

// A float for each query head.
struct PerHead {
  float* data;  // null: left out
  int64_t stride;

  SF_HOST_DEVICE float& operator[](int head) const { return data[head * stride]; }
};

struct ForwardParams {
  FramedMap q, k, v;
  Rows out, lse;
  PerHead sinks;
  Schedule schedule;
  Shape shape;
  float log2_scale;  // scale * log2(e), and above zero
};

// The backward pass's workspace. Each array is (batch, heads, padded_queries), with whole query blocks.
struct RowSums {
  float* log2_sum;  // lse * log2(e); +inf, which makes every probability 0, for padding and rows without keys
  float* delta;     // rowsum(dout * out) - dlse
  float* dq;        // with `dq_width` floats a query, in the key kernel's own order; null if that does not sum dq
  int32_t block_queries;
  int32_t dq_width;
};

struct BackwardParams {
  FramedMap q, k, v, dout;
  Rows dq, dk, dv;
  RowSums sums;
  Schedule schedule;
  Shape shape;    // in the pass over keys, its group is one part of a group
  Divisor parts;  // the heads of dk and dv for each of k
  float scale;
  float log2_scale;
};

inline constexpr int kRowKernelThreads = 256;
inline constexpr int kWarpRows = 8;  // in the kernels around the main ones
inline constexpr int kRowKernelRows = kRowKernelThreads / 32 * kWarpRows;
inline constexpr int kMaxPasses = 2;

// What the kernels that go over the workspace's rows share.
struct SumRows {
  RowSums sums;
  Side<int> queries;
  Shape shape;
  int32_t sequences;
};

struct PrepareParams {
  SumRows rows;
  Rows out, dout, lse, dlse;
  int32_t* counters;  // kMaxPasses, to clear
};

struct RoundParams {
  SumRows rows;
  Rows dq;
  int32_t piece_queries;  // the columns of the key kernel's dq accumulator
  float scale;
};

// Adds up the parts of dk or dv.
struct PartSum {
  const void* parts;  // dense (batch, rows, heads, parts, size)
  Rows total;
  int32_t size;
};

struct PartParams {
  PartSum sums[2];
  int32_t batch, rows, heads, parts;
};

struct SinkParams {
  RowSums sums;
  Shape shape;
  PerHead sinks, dsinks;
  int32_t batch;
};

// The list of one pass's tiles.
struct Listing {
  Entry* entries;
  int32_t* counter;  // to clear
  Tiling tiling;
  int32_t capacity;
  int32_t of_keys;  // nonzero: tiles are of keys, not of queries
};

// A result that has rows outside every sequence.
struct Clearing {
  Rows zeros, lse;
  int32_t heads, size;
  int32_t of_keys;
  int32_t blocks;
};

// The first blocks make a list each, and the rest clear.
struct SurveyParams {
  Sequences<int> sequences;
  Listing lists[kMaxPasses];
  Clearing clearings[3];
  int32_t list_count;
  int32_t block_queries;  // of RowSums
};

}  // namespace sf::cuda::attention::hopper
