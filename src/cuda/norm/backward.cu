// The norm's backward pass. With n the normalised input and g the gradient at n,
//
//     dinput = scale (g - mean(g) - n mean(g n))        mean(g) only for layer norm
//
// so one sweep gathers the variance and both means, and a second writes. The grid fills the GPU once and each team
// strides through the rows. It adds the gradients of weight and bias into sums of its own, in which each thread has
// its own columns; the block then totals its teams, and sf_norm_total the blocks, all in a fixed order.
#include "cuda/norm/team.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::norm {
namespace {

// A thread's share of a piece, as it lies in memory.
template <class Tile>
struct Piece {
  using Values = Floats<Tile::kWidth>;
  using Packed = Chunk<typename Tile::T, Tile::kWidth>;
  using Any = AnyChunk<Tile::kWidth>;

  Any sum[Tile::kChunks], dsum[Tile::kChunks];
  Packed gate[Tile::kChunks], dout[Tile::kChunks];

  __device__ __forceinline__ void read(const BackwardParams& p, const Team<Tile>& team, int64_t row, int start,
                                       bool is_last) {
    team.for_each_chunk(start, [&](int chunk, int column) {
      sum[chunk].load(p.sum, team.offset(p.sum, row, column));
      dout[chunk].load(p.dout.data, team.offset(p.dout, row, column));
      if (p.gated()) gate[chunk].load(p.gate.data, team.offset(p.gate, row, column));
      if (is_last && p.dsum.data != nullptr) dsum[chunk].load(p.dsum, team.offset(p.dsum, row, column));
    });
  }

  // The input of the norm itself.
  __device__ __forceinline__ Values input(const BackwardParams& p, int chunk) const {
    Values values = sum[chunk].floats(p.sum);
    if (p.gate_before) apply_gate(p, gate[chunk].floats(), values);
    return values;
  }

  // The gradient at n weight + bias.
  __device__ __forceinline__ Values upstream(const BackwardParams& p, int chunk) const {
    Values values = dout[chunk].floats();
    if (p.gate_after) apply_gate(p, gate[chunk].floats(), values);
    return values;
  }
};

// A thread's share of a piece's weights. Those of a held group serve all its rows.
template <class Tile>
struct Weights {
  Floats<Tile::kWidth> of_chunk[Tile::kChunks] = {};

  __device__ __forceinline__ void read(const BackwardParams& p, const Team<Tile>& team, int start) {
    team.for_each_chunk(start,
                        [&](int chunk, int column) { of_chunk[chunk] = team.parameter(p.weight, column, 1.0F); });
  }
};

// A team's running sums of one parameter's gradient, one for each column of the group. They lie in shared memory if
// the group is held; otherwise the block is one team, which adds straight into its part.
template <class Tile>
class Gradient {
 public:
  using Sums = Chunk<float, Tile::kWidth>;

  __device__ __forceinline__ Gradient(const BackwardParams& p, const Team<Tile>& team, float* parts, float* shared)
      : p_(p), team_(team), parts_(parts), shared_(shared) {
    if (parts == nullptr) return;
    team.for_each_piece([&](int start) {
      team.for_each_chunk(start, [&](int /*chunk*/, int column) { Sums::store({}, sums(), column); });
    });
  }

  __device__ __forceinline__ void add(int column, const auto& term) const {
    if (parts_ == nullptr) return;
    Sums chunk;
    chunk.load(sums(), column);
    auto values = chunk.floats();
#pragma unroll
    for (int i = 0; i < Tile::kWidth; ++i) values[i] += term(i);
    Sums::store(values, sums(), column);
  }

  // Every thread of the block must call it.
  __device__ __forceinline__ void write_part() const {
    if (!Tile::kHeld || parts_ == nullptr) return;
    __syncthreads();
    for (int column = threadIdx.x; column < p_.group_size; column += blockDim.x) {
      float total = 0;
#pragma unroll 4
      for (int each = 0; each < p_.teams; ++each) total += shared_[each * p_.group_size + column];
      part()[column] = total;
    }
  }

 private:
  __device__ __forceinline__ float* part() const {
    return parts_ + int64_t{team_.part()} * p_.groups.value * p_.group_size + team_.first_feature();
  }

  __device__ __forceinline__ float* sums() const {
    return Tile::kHeld ? shared_ + team_.index() * p_.group_size : part();
  }

  const BackwardParams& p_;
  const Team<Tile>& team_;
  float* parts_;
  float* shared_;
};

template <class Tile>
__device__ __forceinline__ void backward_row(const BackwardParams& p, Team<Tile>& team, int64_t row, int64_t next_row,
                                             Weights<Tile>& weights, const Gradient<Tile>& dweight,
                                             const Gradient<Tile>& dbias) {
  using Values = Floats<Tile::kWidth>;
  Piece<Tile> piece;
  if (Tile::kHeld && row < p.rows) piece.read(p, team, row, 0, true);
  if (Tile::kHeld && p.prefetch && next_row < p.rows) {
    team.prefetch(p.sum, next_row);
    team.prefetch(p.dout, next_row);
    if (p.gated()) team.prefetch(p.gate, next_row);
    if (p.dsum.data != nullptr) team.prefetch(p.dsum, next_row);
  }
  const auto sweep = [&](bool is_last, const auto& visit) {
    if (row >= p.rows) return;
    team.for_each_piece([&](int start) {
      if (!Tile::kHeld) {
        piece.read(p, team, row, start, is_last);
        weights.read(p, team, start);
      }
      team.for_each_chunk(start, visit);
    });
  };

  float mean = 0;
  if (p.centred) {
    sweep(false, [&](int chunk, int /*column*/) {
#pragma unroll
      for (const float value : piece.input(p, chunk)) mean += value;
    });
    mean = team.mean(Floats<1>{mean})[0];
  }

  Floats<3> sums = {};
  sweep(false, [&](int chunk, int /*column*/) {
    const Values& weight = weights.of_chunk[chunk];
    const Values input = piece.input(p, chunk);
    const Values upstream = piece.upstream(p, chunk);
#pragma unroll
    for (int i = 0; i < Tile::kWidth; ++i) {
      const float centred = input[i] - mean;
      const float g = upstream[i] * weight[i];
      sums = {fmaf(centred, centred, sums[0]), fmaf(g, centred, sums[1]), sums[2] + g};
    }
  });
  const Floats<3> means = team.mean(sums);
  const float scale = rsqrtf(means[0] + p.eps);
  const float mean_gn = means[1] * scale;
  const float mean_g = p.centred ? means[2] : 0.0F;

  sweep(true, [&](int chunk, int column) {
    const Values& weight = weights.of_chunk[chunk];
    const Values upstream = piece.upstream(p, chunk);
    Values n = piece.input(p, chunk);
    Values dx;
#pragma unroll
    for (int i = 0; i < Tile::kWidth; ++i) {
      n[i] = (n[i] - mean) * scale;
      dx[i] = scale * fmaf(-n[i], mean_gn, fmaf(upstream[i], weight[i], -mean_g));
    }
    dweight.add(column, [&](int i) { return upstream[i] * n[i]; });
    dbias.add(column, [&](int i) { return upstream[i]; });

    if (p.gated()) {
      const Values z = piece.gate[chunk].floats();
      Values dgate;
      if (p.gate_before) {
        const Values sum = piece.sum[chunk].floats(p.sum);
#pragma unroll
        for (int i = 0; i < Tile::kWidth; ++i) {
          const Gate gate(p, z[i]);
          dgate[i] = dx[i] * sum[i] * gate.slope;
          dx[i] *= gate.value;
        }
      } else {
        const Values bias = team.parameter(p.bias, column, 0.0F);
        const Values dout = piece.dout[chunk].floats();
#pragma unroll
        for (int i = 0; i < Tile::kWidth; ++i)
          dgate[i] = dout[i] * fmaf(n[i], weight[i], bias[i]) * Gate(p, z[i]).slope;
      }
      Piece<Tile>::Packed::store(dgate, p.dgate.data, team.offset(p.dgate, row, column));
    }

    if (p.dsum.data != nullptr) {
      const Values dsum = piece.dsum[chunk].floats(p.dsum);
#pragma unroll
      for (int i = 0; i < Tile::kWidth; ++i) dx[i] += dsum[i];
    }
    Piece<Tile>::Packed::store(dx, p.dx.data, team.offset(p.dx, row, column));
    if (p.dresidual.data != nullptr) Piece<Tile>::Any::store(dx, p.dresidual, team.offset(p.dresidual, row, column));
  });
}

template <class Tile>
__device__ __forceinline__ void backward(BackwardParams p) {
  extern __shared__ __align__(16) float shared[];
  p.dout.type = kFloatType<typename Tile::T>;
  Tile::pin_gate(p);
  Tile::pin_sum_type(p.sum);
  Tile::pin_stream(p.dsum);
  Tile::pin_stream(p.dresidual);
  Team<Tile> team(p);
  ptx::wait_for_prior_grid();

  const Gradient dweight(p, team, p.dweight_parts, shared);
  const Gradient dbias(p, team, p.dbias_parts, shared + (p.dweight_parts != nullptr ? p.teams * p.group_size : 0));
  Weights<Tile> weights;
  if (Tile::kHeld) weights.read(p, team, 0);
  const int64_t step = int64_t{p.parts} * p.teams;
  for (int64_t first_row = int64_t{team.part()} * p.teams; first_row < p.rows; first_row += step) {
    const int64_t row = first_row + team.index();
    backward_row(p, team, row, row + step, weights, dweight, dbias);
  }
  ptx::allow_next_grid();
  dweight.write_part();
  dbias.write_part();
}

constexpr int blocks_wanted(Variant /*variant*/) { return 1; }

}  // namespace

SF_NORM_KERNELS(backward, BackwardParams)

// Each lane takes a column and each warp a share of the parts.
extern "C" __global__ __launch_bounds__(kMaxThreads) void sf_norm_total(const __grid_constant__ TotalParams p) {
  constexpr int kWarps = kMaxThreads / kTotalColumns;
  __shared__ float of_warp[kWarps][kTotalColumns];
  const uint32_t which = blockIdx.x / p.blocks_per_total;
  const int lane = threadIdx.x % kTotalColumns;
  const int warp = threadIdx.x / kTotalColumns;
  const int64_t feature = int64_t{blockIdx.x % p.blocks_per_total} * kTotalColumns + lane;
  ptx::wait_for_prior_grid();

  float total = 0;
  if (feature < p.features) {
#pragma unroll 8
    for (uint32_t part = warp; part < p.part_count; part += kWarps)
      total += p.parts[which][part * p.features + feature];
  }
  of_warp[warp][lane] = total;
  __syncthreads();
  if (warp != 0 || feature >= p.features) return;
#pragma unroll
  for (int each = 1; each < kWarps; ++each) total += of_warp[each][lane];
  AnyChunk<1>::store({total}, p.totals[which], feature);
}

}  // namespace sf::cuda::norm
