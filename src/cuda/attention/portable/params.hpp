// The portable kernels' arguments: flat structs of fixed-width fields, shared by host and device.
#pragma once

#include <cstdint>

#include "cuda/attention/portable/geometry.hpp"
#include "cuda/attention/rows.hpp"
#include "cuda/common/divisor.hpp"
#include "cuda/common/operand.hpp"
#include "ops/attention/band.hpp"
#include "ops/attention/dropout.hpp"

namespace sf::cuda::attention::portable {

// q, k, v or dout.
struct Input {
  Rows bytes;  // with its strides in bytes
  int32_t columns;
};

// What says which scores there are and what they are worth.
struct Scoring {
  Sequences<int32_t> sequences;
  Reach<int32_t> reach;
  int32_t heads;
  Divisor group;  // query heads per key head
  float scale;
  float log2_scale;  // scale * log2(e), and above zero

  // Only kernels with options read the rest.
  float softcap;
  float softcap_rate;  // scale / softcap
  Operand<2> slopes;
  Operand<4> mask;
  Operand<4> bias;
  int32_t stages_bias;  // nonzero: it has 16 bits, and every 8 keys of a tile are an aligned run
  Summary summary;
  Dropout dropout;
};

struct ForwardParams {
  Input q, k, v;
  Rows out, lse;  // lse.data may be null
  Scoring scoring;
  Tiling tiling;
  Divisor page_size;
  Operand<1> sinks;
};

// What the backward pass needs of each query: dense (batch, heads, queries).
struct RowSums {
  float* lse;  // +inf, which makes every probability 0, for a row without keys; in base 2 for a kernel without options
  float* delta;  // rowsum(dout * out) - dlse
};

// The float32 sum of dq. It is cut into the tiles of `tiling`, each of them into patches of 16 x 32, and a patch lies
// in the order in which a warp holds it.
struct DqSum {
  static constexpr int kPatchColumns = 32;
  static constexpr int kPatchFloats = 16 * kPatchColumns;

  float* data;
  Tiling tiling;
  int32_t patches;  // across a row

  // A tile has `strips` of 16 rows.
  SF_HOST_DEVICE float* patch(uint32_t tile, int strips, int strip, int across) const {
    return data + (across * strips + strip) * kPatchFloats +
           uint64_t{tile} * static_cast<uint32_t>(patches * strips * kPatchFloats);
  }
};

// When there are few tiles of keys, several blocks share the steps of each, by heads and then by queries. Each counts
// as a key head of its own, and a last kernel adds up their dk and dv.
struct Sharing {
  Divisor parts;  // of a key head
  Divisor query_parts;
  Divisor heads;  // query heads of a part
};

struct BackwardParams {
  Input q, k, v, dout;
  Rows dk, dv;       // with a head for each part
  Operand<4> dbias;  // data is null unless this kernel writes it
  Scoring scoring;
  Tiling tiling;
  Sharing sharing;
  RowSums sums;
  DqSum dq;
  uint32_t* turns;  // null unless dq is summed in a fixed order: a ticket counter, then a word for each tile and warp
};

// A block sums the gradient of one tile of the bias over a share of its terms.
struct BiasGradientParams {
  Input q, k, v, dout;
  Scoring scoring;
  RowSums sums;
  Operand<4> target;  // dbias, or its partial sums, in which a broadcast axis of queries or keys is a tile long
  int64_t share_stride;
  Extents tiles;  // of target: batch items, heads, tiles of queries, tiles of keys
  Extents terms;  // of a tile: sequences, heads, tiles of queries, tiles of keys
  int32_t shares;
  int32_t rows, columns;  // of target
};

inline constexpr int kRowKernelThreads = 256;
inline constexpr int kSinkThreads = 1024;
inline constexpr int kPrepareLanes = 8;  // that share a row

struct PrepareParams {
  Rows out, dout, lse, dlse;  // dlse.data may be null
  RowSums sums;
  void* zeros;  // the sum of dq and the turns
  int64_t zero_bytes;
  int32_t batch, queries, heads, value_size;
  int32_t blocks;  // for one head of one batch item
  float lse_factor;
};

struct RoundParams {
  Rows dq;
  DqSum sum;
  Side<int32_t> side;
  int32_t sequences, head_size;
  float scale;
};

// dk and dv from the parts that Sharing leaves, which are dense: (batch, keys, kv_heads, parts, size).
struct PartSumParams {
  struct Gradient {
    Rows target;
    const void* parts;
    int32_t size;
  };

  Gradient gradients[2];
  Extents chunks;  // batch, keys, kv_heads, and a key's runs of 8 elements in both gradients
  int32_t parts;
};

struct SinkGradientParams {
  Operand<1> sinks, dsinks;
  Rows lse;
  const float* delta;
  int32_t batch, heads, queries;
};

struct SummaryParams {
  enum Source : int32_t { kMask, kMaskInChunks, kBias };

  Operand<4> tensor;
  uint8_t* flags;
  Extents cells;
  int32_t queries, keys;  // the tensor's own sizes
  int32_t cell_queries, cell_keys;
  Source source;
};

// dbias from its partial sums, which are dense: (shares, batch, heads, rows, columns).
struct BiasSumParams {
  Operand<4> dbias;
  const float* partial;
  int64_t share_stride;
  Extents sizes;  // of dbias
  int32_t shares, rows, columns;
  int32_t lanes;  // that share an element: 1 or 32
};

}  // namespace sf::cuda::attention::portable
