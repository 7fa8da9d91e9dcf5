#include "cpu/simd/gemm.hpp"

#include <algorithm>

#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// A register tile holds its sums, one row of b and one element of a: 15 of 16 registers, or 29 of 32.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
static_assert((kTileRows + 1) * kTileVectors + 1 <= kRegisters);

constexpr int64_t kPrefetchLines = int64_t{4} * kTileVectors;

template <int kRows, int kVectors>
HWY_INLINE void multiply_tile(LeftFactor a, Matrix b, Matrix c, const Product& product) {
  Vec sums[kRows][kVectors];
  SF_UNROLL for (int i = 0; i < kRows; ++i) { SF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = zeros(); }
#if HWY_ARCH_X86 && !HWY_COMPILER_MSVC  // unrolled on Arm, clang spills
#pragma GCC unroll 4
#endif
  for (int64_t left = product.depth; left > 0; --left, a.data += a.depth_stride, b.data += b.pitch) {
    Vec row[kVectors];
    SF_UNROLL for (int64_t j = 0; j < kVectors; ++j) row[j] = load(b.data + j * kLanes);
    SF_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec element = splat(a.data[i * a.row_stride]);
      SF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = mul_add(element, row[j], sums[i][j]);
    }
  }
  if (product.accumulate) {
    const Vec decay = splat(product.decay);
    SF_UNROLL for (int i = 0; i < kRows; ++i) {
      SF_UNROLL for (int64_t j = 0; j < kVectors; ++j) sums[i][j] = mul_add(load(c[i] + j * kLanes), decay, sums[i][j]);
    }
  }
  SF_UNROLL for (int i = 0; i < kRows; ++i) {
    SF_UNROLL for (int64_t j = 0; j < kVectors; ++j) store(sums[i][j], c[i] + j * kLanes);
  }
}

// Covers kVectors columns of vectors with `tiles` tiles, one under another. That panel of b stays in the L1 cache.
template <int kRows, int kVectors>
HWY_NOINLINE void multiply_panel(LeftFactor a, Matrix b, Matrix c, const Product product, int64_t tiles) {
  for (; tiles > 0; --tiles, a.data += kRows * a.row_stride, c = c.from(kRows)) {
    if (product.prefetcher != nullptr) product.prefetcher->queue().fetch_for_later(kPrefetchLines);
    if (product.accumulate) {  // c is read last, so it has the whole tile's time to arrive
      SF_UNROLL for (int i = 0; i < kRows; ++i) {
        SF_UNROLL for (int j = 0; j < kVectors * kLanes; j += kLineFloats) prefetch_to_write(c[i] + j);
      }
    }
    multiply_tile<kRows, kVectors>(a, b, c, product);
  }
}

// Covers the columns with the widest panels that fit. Few rows get wider tiles, to keep enough sums in flight.
template <int kRows, int kVectors = (kRows <= 2 ? 8 / kRows : kTileVectors)>
void multiply_rows(LeftFactor a, Matrix b, Matrix c, const Product& product, int64_t tiles, int64_t column = 0) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  for (; column + kWidth - kLanes < product.columns; column += kWidth) {
    multiply_panel<kRows, kVectors>(a, b.from(0, column), c.from(0, column), product, tiles);
  }
  if constexpr (kVectors > 1) multiply_rows<kRows, kVectors / 2>(a, b, c, product, tiles, column);
}

template <int kRows = kTileRows - 1>
void multiply_remainder(LeftFactor a, Matrix b, Matrix c, const Product& product, int64_t rows) {
  if (rows == kRows) return multiply_rows<kRows>(a, b, c, product, 1);
  if constexpr (kRows > 1) multiply_remainder<kRows - 1>(a, b, c, product, rows);
}

}  // namespace

void multiply(LeftFactor a, Matrix b, Matrix c, const Product& product) {
  const int64_t tiles = product.rows / kTileRows;
  const int64_t done = tiles * kTileRows;
  if (tiles > 0) multiply_rows<kTileRows>(a, b, c, product, tiles);
  a.data += done * a.row_stride;
  multiply_remainder(a, b, c.from(done), product, product.rows - done);
}

void multiply_in_runs(LeftFactor a, Matrix b, Matrix c, Product product, int64_t run) {
  for (int64_t left = product.depth;; left -= run, a.data += run * a.depth_stride, b = b.from(run)) {
    product.depth = std::min(left, run);
    multiply(a, b, c, product);  // even of no depth, which may have to clear c
    if (left <= run) return;
    product.accumulate = true;
    product.decay = 1;
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
