// The gradient of a bias, for any broadcast. A block owns a tile of the bias, works out dS anew for each tile of scores
// that it was added to, and sums them in a fixed order. The backward kernel writes the simplest case itself.
#include "cuda/attention/portable/scores.cuh"
#include "cuda/attention/portable/softmax.cuh"
#include "cuda/common/chunk.cuh"

namespace sf::cuda::attention::portable {

constexpr int kQuarter = kBiasTile / 2;  // the side of a warp's square
using Square = WarpTile<kQuarter, kQuarter>;

// A tile's rows of q and dout, or of k and v.
struct Source {
  Line of_scores;
  Line of_dp;
  int first;
  Range wanted;
};

// The operands of a term's two products, a panel of each side at a time, through a ring in shared memory.
class Panels {
 public:
  __device__ __forceinline__ Panels(Source queries, Source keys) : sides_{queries, keys} {
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < kBiasStages - 1; ++index) load(index);
  }

  // The next product: first the scores, then dP.
  template <HalfWidth T>
  __device__ __forceinline__ void multiply_next(Square& product, int size, int warp) {
    product.clear();
#pragma unroll 1
    for (int column = 0; column < size; column += kPanelColumns, ++used_) {
      ptx::wait_for_copy_groups<kBiasStages - 2>();
      __syncthreads();
      load(used_ + kBiasStages - 1);
      multiply<T>(product, panel(used_, 0).left(warp / 2 * kQuarter), panel(used_, 1).right(warp % 2 * kQuarter), 0,
                  kPanelColumns / 16);
    }
  }

 private:
  using Panel = Tile<kBiasTile, kPanelColumns>;

  static __device__ __forceinline__ Panel panel(int index, int side) {
    return {&shared_memory<std::byte>() + (index % kBiasStages * 2 + side) * Panel::Layout::kBytes};
  }

  __device__ __forceinline__ void load(int index) const {
    const int of_scores = ceil_div(sides_[0].of_scores.columns, kPanelColumns);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Source& source = sides_[side];
      const Line line = index < of_scores ? source.of_scores.from_column(index * kPanelColumns)
                                          : source.of_dp.from_column((index - of_scores) * kPanelColumns);
      if (line.columns > 0) panel(index, side).load(line, source.first, source.wanted);
    }
    ptx::commit_copies();
  }

  Source sides_[2];
  int used_ = 0;
};

// Adds dS for a tile of one sequence's scores, which starts at these rows of q and k.
template <HalfWidth T>
__device__ __forceinline__ void add_term(Square& sum, Square& bias, const BiasGradientParams& params,
                                         const Sequence& sequence, int head, int query_row, int key_row, int warp) {
  const Scoring& scoring = params.scoring;
  const Sight<false> sight{sequence.band(scoring)};
  const int first_query = query_row - sequence.queries.first;
  const int first_key = key_row - sequence.keys.first;
  const Range keys = sight.of_any({first_query, first_query + kBiasTile}) & Range{first_key, first_key + kBiasTile};
  if (keys.empty()) return;
  const uint32_t flags = summary_flags<kBiasTile, kBiasTile>(scoring, sequence, head, first_query, first_key);
  if ((flags & Summary::kSomeSeen) == 0) return;

  const int batch = sequence.queries.batch;
  const auto of_keys = [&](const Input& input) {
    return line_of(input, sequence.keys.batch, scoring.group.quotient(head));
  };
  Panels panels(
      {line_of(params.q, batch, head), line_of(params.dout, batch, head), query_row, range_of(sequence.queries)},
      {of_keys(params.k), of_keys(params.v), key_row, keys + sequence.keys.first});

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
  panels.multiply_next<T>(scores, params.q.columns, warp);
  place.scale(scores);
  place.add_alibi(scores);
  scores.for_each([&](float& score, int own, int at) { score += bias.at(own, at); });
  if ((flags & Summary::kSomeMasked) != 0) place.mask(scores);
  const Range own_queries{place.first_row, place.first_row + kQuarter};
  if (!sight.of_all(own_queries).holds({place.first_column, place.first_column + kQuarter})) place.hide(scores);

  Square dp;
  panels.multiply_next<T>(dp, params.v.columns, warp);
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

  const int first_row = tile[2] * kBiasTile + warp / 2 * kQuarter;
  const int first_column = tile[3] * kBiasTile + warp % 2 * kQuarter + own_column();
  const auto for_each_element = [&](Square& square, const Operand<4>& tensor, int64_t origin, const auto& visit) {
    origin += tile[0] * tensor.strides[0] + tile[1] * tensor.strides[1];
    square.for_each([&](float& value, int own, int at) {
      const int row = first_row + Square::row(own);
      const int column = first_column + at;
      if (row < params.rows && column < params.columns)
        visit(value, origin + row * tensor.strides[2] + column * tensor.strides[3]);
    });
  };

  // All terms have the same bias.
  Square bias;
  bias.clear();
  const Operand<4>& given = params.scoring.bias;
  if (given.type == FloatType::kFloat32) {
    for_each_element(bias, given, 0,
                     [&](float& value, int64_t at) { value = static_cast<const float*>(given.data)[at]; });
  } else {
    for_each_element(bias, given, 0,
                     [&](float& value, int64_t at) { value = ptx::to_float(static_cast<const T*>(given.data)[at]); });
  }

  Square sum;
  sum.clear();
  for (int64_t index = share; index < params.terms.count(); index += params.shares) {
    int64_t rest = index;
    const auto term = params.terms.take_from(rest);
    add_term<T>(sum, bias, params, Sequence(params.scoring, tile[0] + term[0]), tile[1] + term[1],
                (tile[2] + term[2]) * kBiasTile, (tile[3] + term[3]) * kBiasTile, warp);
  }

  const Operand<4>& target = params.target;
  for_each_element(sum, target, share * params.share_stride, [&](float value, int64_t at) {
    if (target.type == FloatType::kFloat32) {
      static_cast<float*>(target.data)[at] = value;
    } else {
      static_cast<T*>(target.data)[at] = ptx::from_float<T>(value);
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
