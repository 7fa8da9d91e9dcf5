// Attention in float32 arithmetic without tensor cores. A block owns a tile of one result and walks over the other side
// of the scores, so nothing is added atomically and every run gives the same bits.
//
// A few words of a tile's bookkeeping spill around the products. Room for them would halve the resident blocks.
// MAY_SPILL plain_forward
// MAY_SPILL plain_backward
#include "cuda/attention/plain/scores.cuh"
#include "ops/attention/faint.hpp"

namespace sf::cuda::attention::plain {
namespace {

struct TilePlace {
  int sequence;
  int first;  // may lie past the sequence's rows
};

// A packed sequence's tiles are numbered from its index plus the whole tiles before it, which leaves room for all.
__device__ __forceinline__ TilePlace find_tile(const Side<int>& side, int sequences, int number) {
  if (!side.bounds) {
    const int each = ceil_div(side.rows, kTile);
    return {number / each, number % each * kTile};
  }
  const auto first_of = [&](int sequence) { return side.bounds.read(0, side.rows, sequence) / kTile + sequence; };
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_of(middle) <= number ? low : high) = middle;
  }
  const int index = number - first_of(low);
  return {low, index < 0 || index > side.rows / kTile ? side.rows : index * kTile};
}

// The last queries see the most keys, so they go first.
__device__ __forceinline__ ScoreTile own_queries(const Params& p) {
  const TilePlace place = find_tile(p.sequences.queries, p.sequences.count, p.tiles - 1 - blockIdx.x % p.tiles);
  ScoreTile tile(p, place.sequence, blockIdx.x / p.tiles);
  tile.queries.first = place.first;
  return tile;
}

template <int kPanels>
__device__ __forceinline__ void forward(const Params& p, Shared& shared) {
  ScoreTile tile = own_queries(p);
  if (!tile.queries.has(0)) return;
  if (p.sequences.pages) tile.keys.paged_sequence = tile.sequence;
  const float sink = sink_of(p, tile.queries.head);
  float maximum = fmaxf(sink, kNoScore);
  float sum = expf(sink - maximum);
  ResultTile<kPanels> out;

  for (tile.keys.first = tile.key_begin(p); tile.keys.first < tile.key_end(p); tile.keys.first += kTile) {
    const uint32_t seen = tile.seen(p);
    if (__syncthreads_or(seen) == 0) continue;
    const Square products = dot_rows(p, shared, p.q, tile.queries, p.k, tile.keys, p.head_size);
    __syncthreads();
    put_dots(products, shared.a);
    __syncwarp();

    float highest = maximum;
#pragma unroll 2
    for (int i = 0; i < kOwnKeys; ++i) {
      float& place = shared.a[own_row()][own_column(i)];
      float cap_slope;
      place = (seen >> i & 1) != 0 ? tile.score(p, place, i, cap_slope) : -kInfinity;
      highest = fmaxf(highest, place);
    }
    highest = max_of_row(highest);
    const uint32_t kept = tile.kept(p);
    float added = 0;
#pragma unroll 4
    for (int i = 0; i < kOwnKeys; ++i) {
      float& place = shared.a[own_row()][own_column(i)];
      const float weight = expf(place - highest);
      added += weight;
      place = (kept >> i & 1) != 0 ? weight * p.dropout.gain : 0;
    }
    const float decay = expf(maximum - highest);
    sum = fmaf(sum, decay, sum_of_row(added));
    maximum = highest;
    if (own_column(0) == 0) shared.per_row[own_row()] = decay;
    out.template add<false, true>(p, shared, p.v, tile.keys);
  }

  __syncthreads();
  if (own_column(0) == 0 && tile.queries.has(own_row())) {
    shared.per_row[own_row()] = sum;
    // Rounded once: every gradient inherits its error.
    if (p.lse.data != nullptr) write(static_cast<float>(maximum + log(double{sum})), p.lse, tile.row_offset(p.lse));
  }
  out.store(p, shared, tile.queries,
            [&](int row, float x) { return shared.per_row[row] == 0 ? 0 : x / shared.per_row[row]; });
}

__device__ __forceinline__ RowTerms given_terms(const Params& p, const ScoreTile& tile) {
  RowTerms terms{.lse = kNoScore, .factor = 1, .mean_gradient = 0, .dlse = 0};
  double dot = 0;
  if (tile.queries.has(own_row())) {
    const float lse = read(p.lse, tile.row_offset(p.lse));
    if (lse != -kInfinity) terms.lse = lse;
    if (lse != -kInfinity && p.dlse.data != nullptr) terms.dlse = read(p.dlse, tile.row_offset(p.dlse));
    const int64_t out = tile.queries.offset(p, p.out, own_row());
    const int64_t dout = tile.queries.offset(p, p.dout, own_row());
#pragma unroll 2
    for (int channel = own_column(0); channel < p.value_size; channel += 4) {
      dot += double{read(p.out, out + channel * p.out.strides[3])} * read(p.dout, dout + channel * p.dout.strides[3]);
    }
  }
  terms.mean_gradient = static_cast<float>(sum_of_row(dot));
  return terms;
}

// With few keys, the rounding of lse and of dout . out would outweigh all other errors, as it would in float32 dsinks,
// whose terms cancel, and in a faint row. A first sweep then sums the weights and their gradients afresh. Weights that
// fall short of one by more than rounding belong to a caller who gave the lse of more keys, and the given terms stand.
template <int kPanels>
__device__ __forceinline__ void backward_queries(const Params& p, Shared& shared) {
  constexpr int kFewKeys = 4 * kTile;
  ScoreTile tile = own_queries(p);
  if (!tile.queries.has(0)) return;
  RowTerms terms = given_terms(p, tile);
  ResultTile<kPanels> dq;
  const bool is_faint = p.bias.data != nullptr && tile.queries.has(own_row()) && terms.lse < kFaintLse;
  const bool afresh = __syncthreads_or(is_faint) != 0 || tile.key_end(p) - tile.key_begin(p) <= kFewKeys ||
                      (p.sinks.data != nullptr && p.q.type == FloatType::kFloat32);

#pragma unroll 1
  for (int sweeps = afresh ? 2 : 1; sweeps > 0; --sweeps) {
    const bool is_last = sweeps == 1;
    double sum = 0;
    double dot = 0;
    for (tile.keys.first = tile.key_begin(p); tile.keys.first < tile.key_end(p); tile.keys.first += kTile) {
      const bool any = differentiate(p, shared, tile, terms, true, [&](const ScoreGradient& g) {
        if (!is_last) {
          sum += g.weight;
          dot = fma(double{g.weight}, double{g.dweight}, dot);
        }
        return g.dscore * g.cap_slope;
      });
      if (any && is_last) dq.template add<false>(p, shared, p.k, tile.keys);
    }

    sum = sum_of_row(sum) + expf(sink_of(p, tile.queries.head) - terms.lse);
    dot = sum_of_row(dot);
    if (!is_last && sum > 0 && 1 - sum <= FLT_EPSILON * (fabsf(terms.lse) + 4)) {
      terms.factor = static_cast<float>(1 / sum);
      terms.mean_gradient = static_cast<float>(dot / sum);
    }
  }
  if (own_column(0) == 0 && tile.queries.has(own_row())) tile.terms(p) = terms;
  dq.store(p, shared, tile.queries, [&](int /*row*/, float x) { return x * p.scale; });
}

__device__ __forceinline__ RowTerms saved_terms(const Params& p, const ScoreTile& tile) {
  return tile.queries.has(own_row()) ? tile.terms(p) : RowTerms{};
}

template <int kPanels>
__device__ __forceinline__ void backward_keys(const Params& p, Shared& shared) {
  const TilePlace place = find_tile(p.sequences.keys, p.sequences.count, blockIdx.x % p.tiles);
  ScoreTile tile(p, place.sequence, blockIdx.x / p.tiles * p.group);
  tile.keys.first = place.first;
  if (!tile.keys.has(0)) return;
  const int begin = tile.band(p).query_begin(place.first);
  const int end = tile.band(p).query_end(min(place.first + kTile, tile.keys.used.length) - 1);
  ResultTile<kPanels> result;

  for (; tile.queries.head < (tile.keys.head + 1) * p.group; ++tile.queries.head) {
    for (tile.queries.first = begin; tile.queries.first < end; tile.queries.first += kTile) {
      const bool any = differentiate(p, shared, tile, saved_terms(p, tile), p.is_dk, [&](const ScoreGradient& g) {
        return p.is_dk ? g.dscore * g.cap_slope : g.weight * g.keep;
      });
      if (any) result.template add<true>(p, shared, p.is_dk ? p.q : p.dout, tile.queries);
    }
  }
  result.store(p, shared, tile.keys, [&](int /*row*/, float x) { return p.is_dk ? x * p.scale : x; });
}

// The indices along one axis of the scores that a block of dbias stands for.
struct Cover {
  int own;
  int begin;
  int end;
};

// Takes the block's place along an axis out of `index`.
__device__ __forceinline__ Cover next_cover(unsigned& index, int size, int step, int length) {
  const int count = ceil_div(size, step);
  const int own = index % count * step;
  index /= count;
  return {own, own, size == 1 ? length : own + step};
}

// A block owns a tile of dbias, and recomputes every score that it is broadcast to.
__device__ __forceinline__ void dbias(const Params& p, Shared& shared) {
  unsigned index = blockIdx.x;
  const Cover keys = next_cover(index, p.shape[3], kTile, p.sequences.keys.rows);
  const Cover queries = next_cover(index, p.shape[2], kTile, p.sequences.queries.rows);
  const Cover heads = next_cover(index, p.shape[1], 1, p.heads);
  const Cover batch = next_cover(index, p.shape[0], 1, p.sequences.count);
  // A tile keeps its place along an axis that is not broadcast, so it may start before a sequence does.
  const auto first_of = [&](const Cover& cover, const TileRows& rows, int axis) {
    return p.shape[axis] == 1 ? 0 : cover.begin - rows.used.first;
  };
  const auto end_of = [](const Cover& cover, const TileRows& rows) {
    return min(cover.end - rows.used.first, rows.used.length);
  };

  float sums[kOwnKeys] = {};
  for (int sequence = batch.begin; sequence < batch.end; ++sequence) {
    for (int head = heads.begin; head < heads.end; ++head) {
      ScoreTile tile(p, sequence, head);
      TileRows &q = tile.queries, &k = tile.keys;
      if (end_of(queries, q) <= 0 || end_of(keys, k) <= 0) break;
      for (q.first = first_of(queries, q, 2); q.first < end_of(queries, q); q.first += kTile) {
        for (k.first = first_of(keys, k, 3); k.first < end_of(keys, k); k.first += kTile) {
          if (!differentiate(p, shared, tile, saved_terms(p, tile), true,
                             [](const ScoreGradient& g) { return g.dscore; }))
            continue;
#pragma unroll
          for (int i = 0; i < kOwnKeys; ++i) sums[i] += shared.a[own_row()][own_column(i)];
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) shared.a[own_row()][own_column(i)] = sums[i];
  __syncthreads();
  const int height = p.shape[2] == 1 ? kTile : 1;
  const int width = p.shape[3] == 1 ? kTile : 1;
#pragma unroll 1
  for (int place = threadIdx.x; place < kTile * kTile; place += kThreads) {
    const int row = place / kTile;
    const int column = place % kTile;
    if (queries.own + row >= p.shape[2] || keys.own + column >= p.shape[3]) continue;
    double sum = 0;
#pragma unroll 1
    for (int i = 0; i < height * width; ++i) sum += shared.a[row + i / width][column + i % width];
    write(static_cast<float>(sum), p.result,
          offset_of(p.result, batch.own, heads.own, queries.own + row, keys.own + column));
  }
}

}  // namespace

#define SF_KERNEL(name, blocks, ...)                                \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks)    \
      sf_attention_plain_##name(const __grid_constant__ Params p) { \
    __shared__ Shared shared;                                       \
    __VA_ARGS__(p, shared);                                         \
  }

SF_KERNEL(forward, 2, forward<kNarrowSize / kTile>)
SF_KERNEL(forward_wide, 1, forward<8>)
SF_KERNEL(backward_queries, 2, backward_queries<kNarrowSize / kTile>)
SF_KERNEL(backward_queries_wide, 1, backward_queries<8>)
SF_KERNEL(backward_keys, 2, backward_keys<kNarrowSize / kTile>)
SF_KERNEL(backward_keys_wide, 1, backward_keys<8>)
SF_KERNEL(dbias, 1, dbias)

// A sink is a score whose value is zero. A block takes one head.
extern "C" __global__ void __launch_bounds__(kThreads) sf_attention_plain_dsinks(const __grid_constant__ Params p) {
  __shared__ double sums[kThreads];
  const float sink = sink_of(p, blockIdx.x);
  double sum = 0;
  for (int sequence = 0; sequence < p.sequences.count; ++sequence) {
    const RowSpan<int> used = p.sequences.queries.used(sequence);
    const RowTerms* terms = p.terms + (int64_t{used.batch} * p.heads + blockIdx.x) * p.sequences.queries.rows;
#pragma unroll 1
    for (int row = used.first + threadIdx.x; row < used.end(); row += kThreads) {
      sum += expf(sink - terms[row].lse) * terms[row].factor * (terms[row].dlse - terms[row].mean_gradient);
    }
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int i = 1; i < kThreads; ++i) sum += sums[i];
  write(static_cast<float>(sum), p.result, offset_of(p.result, blockIdx.x));
}

// For the rows that no sequence uses, which is simplest to do for all.
extern "C" __global__ void __launch_bounds__(kThreads) sf_attention_plain_fill(const __grid_constant__ Params p) {
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x;; index += gridDim.x * kThreads) {
    int64_t rest = index;
    int64_t offset = 0;
#pragma unroll
    for (int axis = 3; axis >= 0; rest /= p.shape[axis--]) offset += rest % p.shape[axis] * p.result.strides[axis];
    if (rest != 0) return;
    write(p.fill, p.result, offset);
  }
}

}  // namespace sf::cuda::attention::plain
