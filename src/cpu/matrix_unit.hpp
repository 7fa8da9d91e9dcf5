// A core's unit for products of bfloat16 matrices, and the form in which it takes them.
//
// A *packed* factor is cut into tiles of 16 x 16 words. A tile covers 16 rows of a left factor, or 16 columns of a
// right one, and 32 steps of depth. A word holds the elements at depths i, in its low half, and i + 16:
//
//     left:  tile[row][i]          right:  tile[i][column]
//
// Any pairing of depths gives the same product, and this one is made from two vectors of floats without a shuffle.
// cpu/simd/pack.hpp does that.
#pragma once

#include <cstdint>

#include "core/integer.hpp"
#include "cpu/matrix.hpp"

namespace sf::cpu {

class Prefetcher;

struct Packed {
  static constexpr int64_t kSide = 16;
  static constexpr int64_t kDepth = 2 * kSide;
  static constexpr int64_t kWords = kSide * kSide;

  Matrix tiles;  // each row has those of 16 rows or columns, in order of depth

  // Both arguments are multiples of a tile's.
  float* tile(int64_t index, int64_t depth) const { return tiles[index / kSide] + depth / kDepth * kWords; }
  Packed from(int64_t index, int64_t depth = 0) const { return {{tile(index, depth), tiles.pitch}}; }
};

// Room for a packed factor in a thread's scratch.
struct PackedPart {
  PackedPart() = default;

  // `count` is the rows of a left factor, or the columns of a right one.
  PackedPart(ScratchLayout& layout, int64_t count, int64_t depth)
      : part(layout.add(ceil_div(count, Packed::kSide), ceil_div(depth, Packed::kDepth) * Packed::kWords)) {}

  Packed at(float* base) const { return {part.at(base)}; }

  ScratchLayout::Part part;
};

// Each size counts as a whole number of tiles.
struct PackedProduct {
  int64_t rows, columns, depth;
  bool accumulate = false;
  Prefetcher* prefetcher = nullptr;  // advanced a little with each step of depth
};

struct MatrixUnit {
  const char* name;
  void (*acquire)();
  void (*release)();

  // c = a b, or c += a b, summed in float32. A subnormal may count as zero.
  void (*multiply)(Packed a, Packed b, Matrix c, const PackedProduct& product);
};

// For its lifetime, this thread may use the unit, if there is one.
class MatrixUnitLease {
 public:
  explicit MatrixUnitLease(const MatrixUnit* unit) : unit_(unit) {
    if (unit_ != nullptr) unit_->acquire();
  }
  ~MatrixUnitLease() {
    if (unit_ != nullptr) unit_->release();
  }
  MatrixUnitLease(const MatrixUnitLease&) = delete;
  MatrixUnitLease& operator=(const MatrixUnitLease&) = delete;

 private:
  const MatrixUnit* unit_;
};

}  // namespace sf::cpu
