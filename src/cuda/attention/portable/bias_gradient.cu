// The gradient of a bias, for any broadcast. A block owns a tile of the bias, works out dS anew for each tile of scores
// that it was added to, and sums them in a fixed order. The backward kernel writes the simplest case itself.
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"
#include "cuda/common/chunk.cuh"

namespace sf::cuda::attention::portable {

constexpr int kQuarter = kBiasTile / 2;  // the side of a warp's square
using Square = WarpTile<kQuarter, kQuarter>;

// A tile's rows of one tensor.
struct Source {
  Line line;
  int first;
  Range wanted;
};

template <HalfWidth T>
__device__ __forceinline__ void dot_tiles(Square& product, Source left, Source right, int warp) {
  const int size = left.line.columns;
  using Panel = Tile<kBiasTile, kPanelColumns>;
  const auto panel = [](int column, int which) {
    return Panel{&shared_memory<std::byte>() + (column / kPanelColumns % 2 * 2 + which) * Panel::Layout::kBytes};
  };
  const auto load = [&](int column) {
    panel(column, 0).load(left.line.from_column(column), left.first, left.wanted);
    panel(column, 1).load(right.line.from_column(column), right.first, right.wanted);
  };
  __syncthreads();
  load(0);
  product.clear();
#pragma unroll 1
  for (int column = 0; column < size; column += kPanelColumns) {
    ptx::wait_for_copies();
    __syncthreads();
    if (column + kPanelColumns < size) load(column + kPanelColumns);
    const auto rows = panel(column, 0).left(warp / 2 * kQuarter);
    multiply<T>(product, rows, panel(column, 1).right(warp % 2 * kQuarter), 0, kPanelColumns / 16);
  }
}

// Adds dS for a tile of one sequence's scores, which starts at these rows of q and k.
template <HalfWidth T>
__device__ __forceinline__ void add_term(Square& sum, const BiasGradientParams& params, const Sequence& sequence,
                                         int head, int query_row, int key_row, int warp) {
  const Scoring& scoring = params.scoring;
  const Sight<false> sight{sequence.band(scoring)};
  const int first_query = query_row - sequence.queries.first;
  const int first_key = key_row - sequence.keys.first;
  const Range keys = sight.of_any({first_query, first_query + kBiasTile}) & Range{first_key, first_key + kBiasTile};
  if (keys.empty()) return;
  const uint32_t flags = summary_flags<kBiasTile, kBiasTile>(scoring, sequence, head, first_query, first_key);
  if ((flags & Summary::kSomeSeen) == 0) return;

  const int batch = sequence.queries.batch;
  const auto of_queries = [&](const Input& input) {
    return Source{line_of(input, batch, head), query_row, range_of(sequence.queries)};
  };
  const auto of_keys = [&](const Input& input) {
    return Source{line_of(input, sequence.keys.batch, scoring.group.quotient(head)), key_row,
                  keys + sequence.keys.first};
  };
  const ScorePlace<T, kQuarter, kQuarter, false> place{scoring, sequence, head, first_query + warp / 2 * kQuarter,
                                                       first_key + warp % 2 * kQuarter};
  float lse[Square::kOwnRows];
  float delta[Square::kOwnRows];
#pragma unroll
  for (int own = 0; own < Square::kOwnRows; ++own) {
    const int query = place.first_row + Square::row(own);
    const int64_t index =
        int64_t{batch * scoring.heads + head} * scoring.sequences.queries.rows + sequence.queries.first + query;
    lse[own] = sight.rows().holds(query) ? params.sums.lse[index] : 0;
    delta[own] = sight.rows().holds(query) ? params.sums.delta[index] : 0;
  }

  Square scores;
  dot_tiles<T>(scores, of_queries(params.q), of_keys(params.k), warp);
  place.scale(scores);
  place.add_alibi(scores);
  place.add_bias(scores);
  if ((flags & Summary::kSomeMasked) != 0) place.mask(scores);
  place.hide(scores);

  Square dp;
  dot_tiles<T>(dp, of_queries(params.dout), of_keys(params.v), warp);
  if (scoring.dropout.seed != nullptr) {
    place.draw(dp, [&](float& value, bool kept) { value = kept ? value * scoring.dropout.gain : 0; });
  }
  sum.for_each([&](float& value, int own, int at) {
    value += ptx::exp2(log2_weight<true>(scores.at(own, at), lse[own], 0)) * (dp.at(own, at) - delta[own]);
  });
}

template <HalfWidth T>
__device__ __forceinline__ void bias_gradient(const BiasGradientParams& params) {
  const int warp = ptx::uniform(ptx::warp_in_group());
  int64_t share = blockIdx.x;
  const auto tile = params.tiles.take_from(share);

  Square sum;
  sum.clear();
  for (int64_t index = share; index < params.terms.count(); index += params.shares) {
    int64_t rest = index;
    const auto term = params.terms.take_from(rest);
    add_term<T>(sum, params, Sequence(params.scoring, tile[0] + term[0]), tile[1] + term[1],
                (tile[2] + term[2]) * kBiasTile, (tile[3] + term[3]) * kBiasTile, warp);
  }

  const Operand<4>& target = params.target;
  const int first_row = tile[2] * kBiasTile + warp / 2 * kQuarter;
  const int first_column = tile[3] * kBiasTile + warp % 2 * kQuarter + own_column();
  const int64_t origin = share * params.share_stride + tile[0] * target.strides[0] + tile[1] * target.strides[1];
  sum.for_each([&](float value, int own, int at) {
    const int row = first_row + Square::row(own);
    const int column = first_column + at;
    if (row >= params.rows || column >= params.columns) return;
    const int64_t offset = origin + row * target.strides[2] + column * target.strides[3];
    if (target.type == FloatType::kFloat32) {
      static_cast<float*>(target.data)[offset] = value;
    } else {
      static_cast<T*>(target.data)[offset] = ptx::from_float<T>(value);
    }
  });
}

#define SF_KERNEL(NAME, T)                                      \
  extern "C" __global__ void __launch_bounds__(kTeamThreads, 2) \
      NAME(const __grid_constant__ BiasGradientParams params) { \
    bias_gradient<T>(params);                                   \
  }
SF_KERNEL(sf_attention_bias_gradient_portable_bf16, BFloat16)
SF_KERNEL(sf_attention_bias_gradient_portable_f16, Float16)

extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    sf_attention_bias_sum_portable(const __grid_constant__ BiasSumParams params) {
  const int64_t thread = int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x;
  int64_t rest = thread / params.lanes;
  const auto at = params.sizes.take_from(rest);
  if (rest > 0) return;

  // Along a broadcast axis, the terms run over the tile.
  const int rows = params.rows / params.sizes.of[2];
  const int columns = params.columns / params.sizes.of[3];
  const int64_t line = int64_t{at[0]} * params.sizes.of[1] + at[1];
  const float* first = params.partial + (line * params.rows + at[2]) * params.columns + at[3];
  float sum = 0;
  for (int term = static_cast<int>(thread % params.lanes); term < params.shares * rows * columns;
       term += params.lanes) {
    sum += first[term / columns / rows * params.share_stride + int64_t{term / columns % rows} * params.columns +
                 term % columns];
  }
  for (int distance = params.lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);

  int64_t offset = 0;
#pragma unroll
  for (int axis = 0; axis < 4; ++axis) offset += at[axis] * params.dbias.strides[axis];
  if (thread % params.lanes == 0) AnyChunk<1>::store({sum}, params.dbias, offset);
}

}  // namespace sf::cuda::attention::portable
