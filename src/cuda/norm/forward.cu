// The norm's forward pass: a sweep over the group for its mean (layer norm only), one for its variance, and one that
// writes. Each team takes one row.
#include "cuda/norm/team.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::norm {
namespace {

// A thread's share of a piece.
template <class Tile>
struct Piece {
  using Packed = Chunk<typename Tile::T, Tile::kWidth>;
  using Any = AnyChunk<Tile::kWidth>;

  Floats<Tile::kWidth> input[Tile::kChunks] = {};  // of the norm itself: after the residual, and a gate that is first
  Packed gate[Tile::kChunks];

  // The sum may overwrite the residual, so only a piece's last reading writes it.
  __device__ __forceinline__ void read(const ForwardParams& p, const Team<Tile>& team, int64_t row, int start,
                                       bool is_last) {
    Packed x[Tile::kChunks];
    Any residual[Tile::kChunks];
    team.for_each_chunk(start, [&](int chunk, int column) {
      x[chunk].load(p.x.data, team.offset(p.x, row, column));
      if (p.gated()) gate[chunk].load(p.gate.data, team.offset(p.gate, row, column));
      if (p.residual.data != nullptr) residual[chunk].load(p.residual, team.offset(p.residual, row, column));
    });
    team.for_each_chunk(start, [&](int chunk, int column) {
      input[chunk] = x[chunk].floats();
      if (p.residual.data != nullptr) {
        const auto addend = residual[chunk].floats(p.residual);
#pragma unroll
        for (int i = 0; i < Tile::kWidth; ++i) input[chunk][i] += addend[i];
      }
      if (is_last && p.sum.data != nullptr) Any::store(input[chunk], p.sum, team.offset(p.sum, row, column));
      if (p.gate_before) apply_gate(p, gate[chunk].floats(), input[chunk]);
    });
  }
};

template <class Tile>
__device__ __forceinline__ void forward(ForwardParams p) {
  p.x.type = kFloatType<typename Tile::T>;
  Tile::pin_gate(p);
  Tile::pin_stream(p.residual);
  Tile::pin_stream(p.sum);
  Team<Tile> team(p);
  const int64_t row = int64_t{team.part()} * p.teams + team.index();
  ptx::allow_next_grid();
  ptx::wait_for_prior_grid();

  Piece<Tile> piece;
  if (Tile::kHeld && row < p.rows) piece.read(p, team, row, 0, true);
  if (p.prefetch_distance > 0 && row + p.prefetch_distance < p.rows) team.prefetch(p.x, row + p.prefetch_distance);
  const auto sweep = [&](bool is_last, const auto& visit) {
    if (row >= p.rows) return;
    team.for_each_piece([&](int start) {
      if (!Tile::kHeld) piece.read(p, team, row, start, is_last);
      team.for_each_chunk(start, visit);
    });
  };

  float mean = 0;
  if (p.centred) {
    sweep(false, [&](int chunk, int /*column*/) {
#pragma unroll
      for (const float value : piece.input[chunk]) mean += value;
    });
    mean = team.mean(Floats<1>{mean})[0];
  }

  float squares = 0;
  sweep(false, [&](int chunk, int /*column*/) {
#pragma unroll
    for (const float value : piece.input[chunk]) squares = fmaf(value - mean, value - mean, squares);
  });
  const float scale = rsqrtf(team.mean(Floats<1>{squares})[0] + p.eps);

  sweep(true, [&](int chunk, int column) {
    const auto weight = team.parameter(p.weight, column, 1.0F);
    auto out = team.parameter(p.bias, column, 0.0F);
#pragma unroll
    for (int i = 0; i < Tile::kWidth; ++i) out[i] = fmaf((piece.input[chunk][i] - mean) * scale, weight[i], out[i]);
    if (p.gate_after) apply_gate(p, piece.gate[chunk].floats(), out);
    Piece<Tile>::Packed::store(out, p.out.data, team.offset(p.out, row, column));
  });
}

// Each thread has little in flight, so it takes many threads to keep the memory busy.
constexpr int blocks_wanted(Variant variant) { return is_held(variant) ? 2 : 1; }

}  // namespace

SF_NORM_KERNELS(forward, ForwardParams)

}  // namespace sf::cuda::norm
