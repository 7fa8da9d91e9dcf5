#include "cpu/attention/thin.hpp"

#include <algorithm>
#include <cstdint>

#include "cpu/cache_line.hpp"
#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// A register tile has up to this many rows, and enough sums to keep the multiply-add units busy.
constexpr int kTileRows = 4;
constexpr int kTileSums = kRegisters / 2;

constexpr int tile_width(int rows, int most) { return std::min(kTileSums / rows, most); }

template <class T>
HWY_INLINE const T* row_of(const ScatteredRows& rows, int64_t index) {
  return reinterpret_cast<const T*>(static_cast<const char*>(rows.base) + rows.offsets[index]);
}

// Asks for some channels of a row, by the last byte of each line's worth. If the row starts inside a line, that line
// also holds the end of the row before it in memory, and comes with that.
template <class T>
HWY_INLINE void prefetch_channels(const T* first, int64_t channels) {
  const auto bytes = static_cast<int64_t>(channels * sizeof(T));
  for (int64_t end = bytes; end > 0; end -= kLineBytes)
    prefetch_to_read(reinterpret_cast<const char*>(first) + end - 1);
}

// Lane i of the result is the sum of the lanes of vector i, taken in the same order for every i.
HWY_INLINE Vec sum_each(const Vec (&vectors)[kLanes]) {
  Vec sums[kLanes];
  if constexpr (kLanes == 8) {  // AVX2 is slow to cross the middle of a vector, so that comes last
    const auto fold = [](Vec a, Vec b)
                          HWY_ATTR { return hn::InterleaveLower(kF32, a, b) + hn::InterleaveUpper(kF32, a, b); };
    SF_UNROLL for (int i = 0; i < kLanes; i += 4) {
      sums[i / 4] = fold(fold(vectors[i], vectors[i + 2]), fold(vectors[i + 1], vectors[i + 3]));
    }
    return hn::ConcatLowerLower(kF32, sums[1], sums[0]) + hn::ConcatUpperUpper(kF32, sums[1], sums[0]);
  } else {
    SF_UNROLL for (int i = 0; i < kLanes; ++i) sums[i] = vectors[i];
    SF_UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
      SF_UNROLL for (int64_t i = 0; i < count; ++i) {
        sums[i] =
            hn::ConcatEven(kF32, sums[2 * i + 1], sums[2 * i]) + hn::ConcatOdd(kF32, sums[2 * i + 1], sums[2 * i]);
      }
    }
    return sums[0];
  }
}

// Adds one vector of channels to the products of kRows rows and kKeys keys.
template <int kRows, int kKeys, class Load>
HWY_INLINE void add_channels(Matrix q, const Load& load_key, Vec (&sums)[kRows][kKeys]) {
  Vec queries[kRows];
  SF_UNROLL for (int i = 0; i < kRows; ++i) queries[i] = load(q[i]);
  SF_UNROLL for (int j = 0; j < kKeys; ++j) {
    const Vec key = load_key(j);
    SF_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = mul_add(queries[i], key, sums[i][j]);
  }
}

// Channels lie along the lanes, which are summed for a vector of keys at a time.
template <class T, int kRows>
HWY_NOINLINE void score_rows(Matrix q, const ScatteredRows k, Matrix scores, const ScatteredRows next) {
  constexpr int kKeys = tile_width(kRows, std::min(kLanes, 8));
  const int64_t whole = k.size / kLanes * kLanes;
  for (int64_t first = 0; first < k.count; first += kLanes) {
    Vec products[kRows][kLanes];
    for (int lane = 0; lane < kLanes; lane += kKeys) {
      const T* keys[kKeys];
      Vec sums[kRows][kKeys];
      SF_UNROLL for (int j = 0; j < kKeys; ++j) {
        const int64_t key = std::min(first + lane + j, k.count - 1);
        keys[j] = row_of<T>(k, key);
        prefetch_channels(row_of<T>(next, key), k.size);
        SF_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = zeros();
      }
      for (int64_t channel = 0; channel < whole; channel += kLanes) {
        add_channels(q.from(0, channel), [&](int j) HWY_ATTR { return load(keys[j] + channel); }, sums);
      }
      SF_UNROLL for (int i = 0; i < kRows; ++i) {
        SF_UNROLL for (int j = 0; j < kKeys; ++j) products[i][lane + j] = sums[i][j];
      }
    }
    for (int lane = 0; whole < k.size && lane < kLanes && first + lane < k.count; ++lane) {
      const Vec rest = load(row_of<T>(k, first + lane) + whole, k.size - whole);
      for (int i = 0; i < kRows; ++i) products[i][lane] = mul_add(load(q[i] + whole), rest, products[i][lane]);
    }
    for (int i = 0; i < kRows; ++i) store(sum_each(products[i]), scores[i] + first);
  }
}

// Covers the channels from `channel` on with the widest tiles that fit.
template <class T, int kRows, int kVectors = tile_width(kRows, 8)>
HWY_NOINLINE void add_to_rows(Matrix weights, const ScatteredRows v, Matrix out, const ScatteredRows next,
                              int64_t channel = 0) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  for (; channel + kWidth <= v.size; channel += kWidth) {
    Vec sums[kRows][kVectors];
    SF_UNROLL for (int i = 0; i < kRows; ++i) { SF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = zeros(); }
    for (int64_t key = 0; key < v.count; ++key) {
      const T* row = row_of<T>(v, key) + channel;
      prefetch_channels(row_of<T>(next, key) + channel, kWidth);
      Vec factors[kRows];
      SF_UNROLL for (int i = 0; i < kRows; ++i) factors[i] = splat(weights[i][key]);
      SF_UNROLL for (int64_t j = 0; j < kVectors; ++j) {
        const Vec value = load(row + j * kLanes);
        SF_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = mul_add(factors[i], value, sums[i][j]);
      }
    }
    SF_UNROLL for (int i = 0; i < kRows; ++i) {
      float* target = out[i] + channel;
      SF_UNROLL for (int64_t j = 0; j < kVectors; ++j)
          store(load(target + j * kLanes) + sums[i][j], target + j * kLanes);
    }
  }
  if (channel == v.size) return;
  if constexpr (kVectors > 1) {
    add_to_rows<T, kRows, kVectors / 2>(weights, v, out, next, channel);
  } else {
    Vec sums[kRows];
    for (Vec& sum : sums) sum = zeros();
    for (int64_t key = 0; key < v.count; ++key) {
      const Vec rest = load(row_of<T>(v, key) + channel, v.size - channel);
      for (int i = 0; i < kRows; ++i) sums[i] = mul_add(splat(weights[i][key]), rest, sums[i]);
    }
    for (int i = 0; i < kRows; ++i) store(load(out[i] + channel) + sums[i], out[i] + channel);
  }
}

// Calls visit.operator()<kRows>(row) for the tallest tiles that cover the rows.
template <int kRows = kTileRows, class Visit>
void cover_rows(int64_t rows, const Visit& visit, int64_t row = 0) {
  for (; row + kRows <= rows; row += kRows) visit.template operator()<kRows>(row);
  if constexpr (kRows > 1) cover_rows<kRows / 2>(rows, visit, row);
}

}  // namespace

void score_keys(Matrix q, int64_t rows, const ScatteredRows& k, Matrix scores, const ScatteredRows& next) {
  with_element(k.dtype, [&]<class T>(T) {
    cover_rows(rows, [&]<int kRows>(int64_t row) {
      score_rows<T, kRows>(q.from(row), k, scores.from(row), row == 0 ? next : k);
    });
  });
}

void add_values(Matrix weights, int64_t rows, const ScatteredRows& v, Matrix out, const ScatteredRows& next) {
  with_element(v.dtype, [&]<class T>(T) {
    cover_rows(rows, [&]<int kRows>(int64_t row) {
      add_to_rows<T, kRows>(weights.from(row), v, out.from(row), row == 0 ? next : v);
    });
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
