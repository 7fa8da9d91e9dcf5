#include "cpu/simd/pack.hpp"

#include <algorithm>

#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kSide = Packed::kSide;

// The bfloat16 is the high half of the result. A NaN is left alone, since a carry could turn it into zero.
template <Floats kFloats>
HWY_INLINE BitsVec narrow(Vec x) {
  if constexpr (kFloats == Floats::kExact) return to_bits(x);
  return to_bits(hn::IfThenElse(x == x, from_bits(to_bits(x) + hn::Set(kU32, 0x8000)), x));
}

template <Floats kFloats>
HWY_INLINE Vec join(Vec low, Vec high) {
  return from_bits(hn::OrAnd(hn::ShiftRight<16>(narrow<kFloats>(low)), narrow<kFloats>(high), hn::Set(kU32, ~0xffffU)));
}

// Fills a tile from two squares of `source`: the first, and that at (down, across). `source` ends at rows x columns.
template <Floats kFloats, int64_t kDown, int64_t kAcross>
HWY_INLINE void pack_tile(Matrix source, int64_t rows, int64_t columns, float* tile) {
  const auto fill = [&](const auto& element) HWY_ATTR {
    for (int64_t row = 0; row < kSide; ++row) {
      SF_UNROLL for (int64_t i = 0; i < kSide; i += kLanes) {
        store(join<kFloats>(element(row, i), element(row + kDown, i + kAcross)), tile + row * kSide + i);
      }
    }
  };
  if (rows >= kSide + kDown && columns >= kSide + kAcross) {
    return fill([&](int64_t row, int64_t i) HWY_ATTR { return load(source[row] + i); });
  }
  fill([&](int64_t row, int64_t i) HWY_ATTR {
    if (row >= rows || i >= columns) return zeros();
    return hn::IfThenElseZero(hn::FirstN(kF32, std::min(columns - i, kSide)), load(source[row] + i));
  });
}

template <Floats kFloats>
void pack_left(Matrix source, int64_t rows, int64_t depth, Packed target) {
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t step = 0; step < depth; step += Packed::kDepth) {
      pack_tile<kFloats, 0, kSide>(source.from(row, step), rows - row, depth - step, target.tile(row, step));
    }
  }
}

template <Floats kFloats>
void pack_right(Matrix source, int64_t depth, int64_t columns, Packed target) {
  for (int64_t step = 0; step < depth; step += Packed::kDepth) {
    for (int64_t column = 0; column < columns; column += kSide) {
      pack_tile<kFloats, kSide, 0>(source.from(step, column), depth - step, columns - column,
                                   target.tile(column, step));
    }
  }
}

HWY_INLINE void load_transposed(const float* first, Vec (&square)[kLanes]) {
  SF_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(first + i * kSide);
  transpose(square);
}

HWY_INLINE void store_square(const Vec (&square)[kLanes], float* first) {
  SF_UNROLL for (int i = 0; i < kLanes; ++i) store(square[i], first + i * kSide);
}

void transpose_tile(float* tile) {
  Vec square[kLanes], opposite[kLanes];
  for (int64_t row = 0; row < kSide; row += kLanes) {
    for (int64_t column = 0; column <= row; column += kLanes) {
      load_transposed(tile + row * kSide + column, square);
      if (column < row) {
        load_transposed(tile + column * kSide + row, opposite);
        store_square(opposite, tile + row * kSide + column);
      }
      store_square(square, tile + column * kSide + row);
    }
  }
}

}  // namespace

void pack_left(Matrix source, int64_t rows, int64_t depth, Floats floats, Packed target) {
  if (floats == Floats::kExact) return pack_left<Floats::kExact>(source, rows, depth, target);
  pack_left<Floats::kRounded>(source, rows, depth, target);
}

void pack_right(Matrix source, int64_t depth, int64_t columns, Floats floats, Packed target) {
  if (floats == Floats::kExact) return pack_right<Floats::kExact>(source, depth, columns, target);
  pack_right<Floats::kRounded>(source, depth, columns, target);
}

void transpose_tiles(Packed factor, int64_t count, int64_t depth) {
  for (int64_t index = 0; index < count; index += kSide) {
    for (int64_t step = 0; step < depth; step += Packed::kDepth) transpose_tile(factor.tile(index, step));
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
