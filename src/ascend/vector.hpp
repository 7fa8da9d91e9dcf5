// Blocks of a 910B vector core's unified buffer, and the PTO instructions that the kernels apply to them.
//
// A core does not order two vector instructions that touch the same bytes, so each function here ends in a barrier.
// Transfers run on other pipes and are ordered by pipeline.hpp.
#pragma once

#include <cstdint>
#include <type_traits>

#include <pto/pto-inst.hpp>

namespace sf::ascend {

// The buffer has 192 KB, of which the library keeps the last 8 for its row broadcasts.
constexpr int kBufferBytes = pto::TMP_UB_OFFSET;
// The floats that one repeat of a vector instruction takes.
constexpr int kLanes = 64;

// A dense row-major matrix at a byte offset in the buffer.
template <class T, int kRows, int kCols>
struct Block {
  static_assert(kCols * sizeof(T) % 32 == 0, "rows start on the buffer's 32-byte lines");
  static_assert(kRows <= 255, "a broadcast repeats once per row, and its count has 8 bits");
  int offset;

  AICORE constexpr int end() const { return offset + kRows * kCols * int{sizeof(T)}; }

  template <int kCount>
  AICORE Block<T, kCount, kCols> rows(int first) const {
    return {offset + first * kCols * int{sizeof(T)}};
  }
  AICORE Block<T, 1, kCols> row(int index) const { return rows<1>(index); }
};

template <int kRows, int kCols>
using Floats = Block<float, kRows, kCols>;

template <class T, int R, int C>
AICORE inline auto tile_of(Block<T, R, C> block) {
  pto::Tile<pto::TileType::Vec, T, R, C> tile;
  TASSIGN(tile, block.offset);
  return tile;
}

// A row seen as a column: one value for each row of another block.
template <int R>
AICORE inline auto column_of(Floats<1, R> block) {
  pto::Tile<pto::TileType::Vec, float, R, 1, pto::BLayout::ColMajor> tile;
  TASSIGN(tile, block.offset);
  return tile;
}

#define SF_UNARY(name, INSTRUCTION)                           \
  template <int R, int C>                                     \
  AICORE inline void name(Floats<R, C> out, Floats<R, C> x) { \
    auto to = tile_of(out), from = tile_of(x);                \
    INSTRUCTION(to, from);                                    \
    pipe_barrier(PIPE_V);                                     \
  }
#define SF_WITH_SCALAR(name, INSTRUCTION)                              \
  template <int R, int C>                                              \
  AICORE inline void name(Floats<R, C> out, Floats<R, C> x, float y) { \
    auto to = tile_of(out), from = tile_of(x);                         \
    INSTRUCTION(to, from, y);                                          \
    pipe_barrier(PIPE_V);                                              \
  }
#define SF_BINARY(name, INSTRUCTION, rows, cols, view)                              \
  template <int R, int C>                                                           \
  AICORE inline void name(Floats<R, C> out, Floats<R, C> x, Floats<rows, cols> y) { \
    auto to = tile_of(out), left = tile_of(x);                                      \
    auto right = view(y);                                                           \
    INSTRUCTION(to, left, right);                                                   \
    pipe_barrier(PIPE_V);                                                           \
  }

// The result comes first, and may be one of the operands.
SF_UNARY(abs, TABS)
SF_UNARY(exp, TEXP)
SF_UNARY(log, TLOG)
SF_UNARY(sqrt, TSQRT)
SF_WITH_SCALAR(add, TADDS)
SF_WITH_SCALAR(mul, TMULS)
SF_WITH_SCALAR(max, TMAXS)
SF_BINARY(add, TADD, R, C, tile_of)
SF_BINARY(sub, TSUB, R, C, tile_of)
SF_BINARY(mul, TMUL, R, C, tile_of)
SF_BINARY(div, TDIV, R, C, tile_of)
SF_BINARY(add_by_column, TCOLEXPANDADD, 1, C, tile_of)  // out[r][c] = x[r][c] + y[c]
SF_BINARY(mul_by_column, TCOLEXPANDMUL, 1, C, tile_of)  // out[r][c] = x[r][c] y[c]
SF_BINARY(mul_by_row, TROWEXPANDMUL, 1, R, column_of)   // out[r][c] = x[r][c] y[r]
SF_BINARY(div_by_row, TROWEXPANDDIV, 1, R, column_of)   // out[r][c] = x[r][c] / y[r]

#undef SF_UNARY
#undef SF_WITH_SCALAR
#undef SF_BINARY

template <int R, int C>
AICORE inline void fill(Floats<R, C> out, float value) {
  auto to = tile_of(out);
  TEXPANDS(to, value);
  pipe_barrier(PIPE_V);
}

// Zeros of any dtype; the vector unit cannot fill with bfloat16.
template <class T, int R, int C>
AICORE inline void clear(Block<T, R, C> out) {
  fill(Floats<R, C * sizeof(T) / sizeof(float)>{out.offset}, 0.0f);
}

// Copies, widens or rounds to nearest even.
template <class To, class From, int R, int C>
AICORE inline void convert(Block<To, R, C> out, Block<From, R, C> x) {
  auto to = tile_of(out);
  auto from = tile_of(x);
  if constexpr (std::is_same_v<To, From>) {
    TMOV(to, from);
  } else {
    TCVT(to, from, sizeof(To) < sizeof(From) ? pto::RoundMode::CAST_RINT : pto::RoundMode::CAST_NONE);
  }
  pipe_barrier(PIPE_V);
}

// out[r][c] = x[r] y[c]. TCOLEXPAND would spread y with one instruction for each row.
template <int R, int C>
AICORE inline void outer(Floats<R, C> out, Floats<1, R> x, Floats<1, C> y) {
  fill(out, 1.0f);
  mul_by_column(out, out, y);
  mul_by_row(out, out, x);
}

// out[c] = sum over r of x[r][c], which is overwritten. Folding in halves takes log2(R) instructions, not R.
template <int R, int C>
AICORE inline void sum_columns(Floats<1, C> out, Floats<R, C> x) {
  static_assert(R >= 2 && (R & (R - 1)) == 0);
  const auto upper = x.template rows<R / 2>(0), lower = x.template rows<R / 2>(R / 2);
  if constexpr (R == 2) {
    add(out, upper, lower);
  } else {
    add(upper, upper, lower);
    sum_columns(out, upper);
  }
}

// out[r] = sum over c of x[r][c]
template <int R, int C>
AICORE inline void sum_rows(Floats<1, R> out, Floats<R, C> x, Floats<R, C> scratch) {
  auto to = column_of(out);
  auto from = tile_of(x), spare = tile_of(scratch);
  TROWSUM(to, from, spare);
  pipe_barrier(PIPE_V);
}

// x = x / (1 + exp(-x))
template <int R, int C>
AICORE inline void silu(Floats<R, C> x, Floats<R, C> scratch) {
  mul(scratch, x, -1.0f);
  exp(scratch, scratch);
  add(scratch, scratch, 1.0f);
  div(x, x, scratch);
}

// x = max(x, 0) + log1p(e) with e = exp(-|x|); the other blocks are scratch. There is no log1p instruction, and the
// usual steps of Mamba are small enough to be lost in w = 1 + e. So what that sum dropped is added back:
// log1p(e) = log(w) + (e - (w - 1)) / w.
template <int R, int C>
AICORE inline void softplus(Floats<R, C> x, Floats<R, C> e, Floats<R, C> w, Floats<R, C> kept) {
  abs(e, x);
  mul(e, e, -1.0f);
  exp(e, e);
  add(w, e, 1.0f);
  add(kept, w, -1.0f);
  sub(e, e, kept);
  div(e, e, w);
  log(w, w);
  add(e, e, w);
  max(x, x, 0.0f);
  add(x, x, e);
}

}  // namespace sf::ascend
