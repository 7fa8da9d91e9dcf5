// From a tile's products to its scores, weights and their gradients. Here four neighbouring threads share a query, and
// each takes every fourth key in a loop, which keeps the code of the options small.
#pragma once

#include <cfloat>

#include "cuda/attention/plain/panels.cuh"
#include "cuda/ptx/math.cuh"

namespace sf::cuda::attention::plain {

// The maximum of a row that has seen no key. It is finite, so that a hidden score minus it is not NaN.
inline constexpr float kNoScore = -FLT_MAX;
inline constexpr int kOwnKeys = kTile / 4;

__device__ __forceinline__ int own_row() { return threadIdx.x / 4; }
__device__ __forceinline__ int own_column(int index) { return threadIdx.x % 4 + 4 * index; }

template <class Real>
__device__ __forceinline__ Real sum_of_row(Real x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

__device__ __forceinline__ float max_of_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ __forceinline__ float sink_of(const Params& p, int head) {
  return p.sinks.data != nullptr ? read(p.sinks, offset_of(p.sinks, head)) : -kInfinity;
}

// 64 queries of one head, and 64 keys of their sequence.
struct ScoreTile {
  int sequence;
  TileRows queries, keys;

  __device__ __forceinline__ ScoreTile(const Params& p, int index, int head)
      : sequence(index),
        queries{p.sequences.queries.used(index), 0, head},
        keys{p.sequences.keys.used(index), 0, head / p.group} {}

  __device__ __forceinline__ Band<int> band(const Params& p) const {
    return {p.reach, queries.used.length, keys.used.length};
  }

  __device__ __forceinline__ int key_begin(const Params& p) const { return band(p).key_begin(queries.first); }
  __device__ __forceinline__ int key_end(const Params& p) const {
    return band(p).key_end(min(queries.first + kTile, queries.used.length) - 1);
  }

  // This thread's query, in a tensor like lse, a mask or a bias.
  __device__ __forceinline__ int64_t row_offset(const auto& tensor) const {
    const int row = ptx::fresh_thread_index() / 4;  // own_row(), but no address outlives its loop
    return offset_of(tensor, queries.used.batch, queries.head, queries.used.first + queries.first + row);
  }

  __device__ __forceinline__ RowTerms& terms(const Params& p) const {
    const int64_t head = int64_t{queries.used.batch} * p.heads + queries.head;
    return p.terms[head * p.sequences.queries.rows + queries.used.first + queries.first + own_row()];
  }

  __device__ __forceinline__ int64_t score_offset(const Operand<4>& tensor, int index) const {
    return row_offset(tensor) + (keys.used.first + keys.first + own_column(index)) * tensor.strides[3];
  }

  // A bit for each of this thread's keys that its query sees.
  __device__ __forceinline__ uint32_t seen(const Params& p) const {
    if (!queries.has(own_row())) return 0;
    const auto owned_before = [&](int key) {
      return ceil_div(min(max(key - keys.first - own_column(0), 0), kTile), 4);
    };
    const int begin = owned_before(band(p).key_begin(queries.first + own_row()));
    const int end = owned_before(band(p).key_end(queries.first + own_row()));
    uint32_t bits = ((1U << end) - 1) & ~((1U << begin) - 1);
    if (p.mask.data == nullptr && p.bias.data == nullptr) return bits;
#pragma unroll 2
    for (int i = begin; i < end; ++i) {
      if (p.mask.data != nullptr && static_cast<const uint8_t*>(p.mask.data)[score_offset(p.mask, i)] == 0)
        bits &= ~(1U << i);
      if (p.bias.data != nullptr && read(p.bias, score_offset(p.bias, i)) == -kInfinity) bits &= ~(1U << i);
    }
    return bits;
  }

  // A bit for each that dropout keeps.
  __device__ __forceinline__ uint32_t kept(const Params& p) const {
    if (p.dropout.seed == nullptr) return ~0U;
    const DropoutDraw draw(p.dropout, int64_t{sequence} * p.heads + queries.head);
    const uint32_t of_query = draw.query_word(queries.first + own_row());
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < kOwnKeys; ++i)
      bits |= uint32_t{draw.keeps(of_query, draw.key_word(keys.first + own_column(i)))} << i;
    return bits;
  }

  // For a key that is seen. No step may be fused with the next, so that every kernel gets the same bits.
  __device__ __forceinline__ float score(const Params& p, float product, int index, float& cap_slope) const {
    float s = __fmul_rn(product, p.scale);
    if (p.softcap > 0) {
      const float t = tanhf(s / p.softcap);
      s = __fmul_rn(t, p.softcap);
      cap_slope = fmaf(-t, t, 1);
    }
    if (p.bias.data != nullptr) s += read(p.bias, score_offset(p.bias, index));
    if (p.alibi_slopes.data != nullptr) {
      const int distance = abs(band(p).position(queries.first + own_row()) - keys.first - own_column(index));
      s = fmaf(-read(p.alibi_slopes, offset_of(p.alibi_slopes, sequence, queries.head)), static_cast<float>(distance),
               s);
    }
    return s;
  }
};

// What the backward pass knows of one score. All is zero for a key that is not seen.
struct ScoreGradient {
  float weight = 0;
  float dweight = 0;  // through dropout
  float dscore = 0;
  float keep = 0;  // dropout's factor
  float cap_slope = 1;
};

// Recomputes a tile and leaves value(ScoreGradient) for each score in panel a, unless no query sees any key. Without
// `needs_dweights` only the weights and dropout's factors are right.
template <class Value>
__device__ __forceinline__ bool differentiate(const Params& p, Shared& shared, const ScoreTile& tile,
                                              const RowTerms& terms, bool needs_dweights, const Value& value) {
  const uint32_t seen = tile.seen(p);
  if (__syncthreads_or(seen) == 0) return false;
  const Square products = dot_rows(p, shared, p.q, tile.queries, p.k, tile.keys, p.head_size);
  const Square dweights = dot_rows(p, shared, p.dout, tile.queries, p.v, tile.keys, needs_dweights ? p.value_size : 0);
  __syncthreads();
  put_dots(products, shared.a);
  put_dots(dweights, shared.b);
  __syncwarp();  // a warp has the same eight rows in both layouts

  const uint32_t kept = tile.kept(p);
#pragma unroll 2
  for (int i = 0; i < kOwnKeys; ++i) {
    float& place = shared.a[own_row()][own_column(i)];
    ScoreGradient g;
    if ((seen >> i & 1) != 0) {
      g.weight = expf(tile.score(p, place, i, g.cap_slope) - terms.lse) * terms.factor;
      g.keep = (kept >> i & 1) != 0 ? p.dropout.gain : 0;
      g.dweight = __fmul_rn(shared.b[own_row()][own_column(i)], g.keep);
      g.dscore = g.weight * (g.dweight - terms.mean_gradient + terms.dlse);
    }
    place = value(g);
  }
  return true;
}

}  // namespace sf::cuda::attention::plain
