// Moves tiles between global and shared memory, one warp to a tile, for any strides and alignment.
#pragma once

#include <concepts>

#include "cuda/common/chunk.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/selective_scan/params.hpp"

namespace sf::cuda::scan {

// The part of a tensor that one tile mirrors. Past `rows` and `steps`, loads give zeros and stores do nothing.
struct Patch {
  Window window;
  int rows, steps;

  __device__ __forceinline__ Patch(const Window& whole, uint32_t first_row, int64_t first_step, int row_count,
                                   int step_count)
      : window(whole), rows(row_count), steps(step_count) {
    window.data += first_row * window.row + first_step * window.step;
  }
};

// The patch that will be loaded after this one. If it is whole and aligned, it is prefetched into L2.
struct Next {
  int distance;  // in steps
  int steps;
};

template <class T>
__device__ __forceinline__ Access fastest_access(const Window& window) {
  constexpr int64_t kSize = sizeof(T);
  const auto address = reinterpret_cast<int64_t>(window.data);
  if (window.step == kSize && ((address | window.row) & 15) == 0) return Access::kStepVectors;
  if (window.step == kSize || window.step == -kSize) return Access::kSteps;
  if (window.row == kSize && ((address | window.step) & 15) == 0) return Access::kRowVectors;
  return Access::kAny;
}

namespace detail {

// Deals a tile out to a warp. Lanes lie side by side along the inner axis, which is the one that is dense in global
// memory, and take kWidth elements each, kRepeats times if they do not span it. Then all move along the outer axis.
template <class T, class Shared, Access kAccess>
class Walk {
 public:
  static constexpr bool kAlongSteps = kAccess == Access::kStepVectors || kAccess == Access::kSteps;
  static constexpr int kWidth = kAccess == Access::kStepVectors || kAccess == Access::kRowVectors ? 16 / sizeof(T) : 1;
  static constexpr int kInner = kAlongSteps ? Shared::kSteps : Shared::kRows;
  static constexpr int kOuter = kAlongSteps ? Shared::kRows : Shared::kSteps;
  static constexpr int kLanes = kInner / kWidth < 32 ? kInner / kWidth : 32;
  static constexpr int kRepeats = kInner / (kLanes * kWidth);
  static constexpr int kStride = 32 / kLanes;  // along the outer axis
  static constexpr int kMoves = kOuter / kStride;

  // A batch's loads are all in flight before the first is used.
  static constexpr int kBatches = ceil_div(kMoves * kRepeats, kAlongSteps ? 32 : 16);
  static constexpr int kBatchMoves = kMoves / kBatches;
  static constexpr int kBatch = kBatchMoves * kRepeats;

  __device__ __forceinline__ explicit Walk(const Patch& patch) : steps_(patch.steps) {
    const unsigned lane = ptx::fresh_thread_index() % 32;
    const unsigned inner = lane % kLanes * kWidth;
    const Window& window = patch.window;
    outer_ = lane / kLanes;
    stride_ = kStride * (kAlongSteps ? window.row : window.step);
    if constexpr (kAlongSteps) {
      // Addresses rise with the lane in either direction; a reversed tile is mirrored in shared memory.
      const bool mirrored = kAccess == Access::kSteps && window.step < 0;
      global_ = window.data + outer_ * window.row + (int(inner) - (mirrored ? kInner - 1 : 0)) * int{sizeof(T)};
#pragma unroll
      for (int j = 0; j < kRepeats; ++j) {
        const unsigned step = (inner + 32 * j) ^ (mirrored ? kInner - 1 : 0);
        shared_[j] = Shared::offset(outer_, step);
        inside_[j] = step < patch.steps;
      }
    } else {
      global_ = window.data + inner * window.row + outer_ * window.step;
      shared_[0] = Shared::offset(inner, outer_);
      if (inner >= patch.rows) steps_ = 0;
    }
  }

  // Calls visit(i, global address, offset in the tile, is inside the patch) for each access i of a batch.
  __device__ __forceinline__ void each(int batch, const auto& visit) const {
    const int first = batch * kBatchMoves * kStride;
    char* global = global_ + batch * kBatchMoves * stride_;
    __builtin_assume(__isGlobal(global));
#pragma unroll
    for (int move = 0; move < kBatchMoves; ++move, global += stride_) {
#pragma unroll
      for (int j = 0; j < kRepeats; ++j) {
        visit(move * kRepeats + j, reinterpret_cast<T*>(global) + 32 * j,
              shared_[j] + outer_offset(first) + outer_offset(move * kStride),
              kAlongSteps ? inside_[j] : move * kStride < steps_ - outer_ - first);
      }
    }
  }

 private:
  static __device__ __forceinline__ unsigned outer_offset(int outer) {
    return kAlongSteps ? Shared::offset(outer, 0) : Shared::offset(0, outer);
  }

  char* global_;
  int64_t stride_;
  int outer_, steps_;
  unsigned shared_[kRepeats];
  bool inside_[kRepeats];
};

template <class T, Access kAccess, class Shared>
__device__ __forceinline__ void load_by(Shared& tile, const Patch& patch, const Next& next) {
  using Steps = Walk<T, Shared, kAccess>;
  constexpr bool kWidens = Shared::kBytes > sizeof(T);
  const Steps walk(patch);
#pragma unroll 1
  for (int batch = 0; batch < Steps::kBatches; ++batch) {
    if constexpr (kAccess == Access::kStepVectors && !kWidens) {
      walk.each(batch, [&](int, T* global, unsigned at, bool inside) {
        ptx::copy_async<16>(tile.bytes + at, global, inside);
      });
    } else {
      Chunk<T, Steps::kWidth> loaded[Steps::kBatch];
      walk.each(batch, [&](int i, T* global, unsigned, bool inside) {
        if (inside) loaded[i].load(global, 0);
      });
      walk.each(batch, [&](int i, T*, unsigned at, bool) {
        if constexpr (kAccess == Access::kStepVectors) {
          Chunk<float, Steps::kWidth>::store(loaded[i].floats(), tile.bytes + at, 0);
        } else {
#pragma unroll
          for (int row = 0; row < Steps::kWidth; ++row) {
            char* target = tile.bytes + at + Shared::offset(row, 0);
            if constexpr (Shared::kBytes == 4) {
              *reinterpret_cast<float*>(target) = loaded[i].floats()[row];
            } else {
              *reinterpret_cast<uint16_t*>(target) = loaded[i].words[row / 2] >> (row % 2 * 16);
            }
          }
        }
      });
    }
    if constexpr (kAccess == Access::kStepVectors) {
      walk.each(batch, [&](int, T* global, unsigned, bool) {
        if (next.steps == Shared::kSteps) ptx::prefetch_to_l2(global + next.distance);
      });
    }
  }
}

template <class T, Access kAccess, class Shared>
__device__ __forceinline__ void store_by(const Shared& tile, const Patch& patch) {
  using Steps = Walk<T, Shared, kAccess>;
  const Steps walk(patch);
#pragma unroll 1
  for (int batch = 0; batch < Steps::kBatches; ++batch) {
    walk.each(batch, [&](int, T* global, unsigned at, bool inside) {
      const auto row = [&](int index) {
        return *reinterpret_cast<const T*>(tile.bytes + at + Shared::offset(index, 0));
      };
      if constexpr (Steps::kWidth == 1) {
        const T value = row(0);
        if (inside) *global = value;
      } else {
        const auto word = [&](int index) -> uint32_t {
          if constexpr (HalfWidth<T>) {
            return __byte_perm(row(2 * index).bits, row(2 * index + 1).bits, 0x5410);
          } else {
            return __float_as_uint(row(index));
          }
        };
        const uint4 vector = Steps::kAlongSteps ? *reinterpret_cast<const uint4*>(tile.bytes + at)
                                                : uint4{word(0), word(1), word(2), word(3)};
        if (inside) *reinterpret_cast<uint4*>(global) = vector;
      }
    });
  }
}

// Calls move.operator()<access>() with the fastest access that suits this patch. Only kAny copes with missing rows.
// Without kTuned it is the only one compiled.
template <class T, class Shared, bool kTuned>
__device__ __forceinline__ void choose_access(const Patch& patch, const auto& move) {
  if constexpr (kTuned) {
    const Access access = patch.rows < Shared::kRows ? Access::kAny : patch.window.access;
    if (access == Access::kStepVectors && patch.steps % (16 / sizeof(T)) == 0) {
      return move.template operator()<Access::kStepVectors>();
    }
    if (access <= Access::kSteps) return move.template operator()<Access::kSteps>();
    if (access == Access::kRowVectors) return move.template operator()<Access::kRowVectors>();
  }
  move.template operator()<Access::kAny>();
}

}  // namespace detail

// Fills a tile of T or of floats. It is whole after ptx::wait_for_copies() and a barrier.
template <class T, bool kTuned, class Shared>
__device__ __forceinline__ void load_tile(Shared& tile, const Patch& patch, const Next& next) {
  detail::choose_access<T, Shared, kTuned>(patch,
                                           [&]<Access kAccess>() { detail::load_by<T, kAccess>(tile, patch, next); });
}

template <class T, bool kTuned, class Shared>
__device__ __forceinline__ void store_tile(const Shared& tile, const Patch& patch) {
  detail::choose_access<T, Shared, kTuned>(patch, [&]<Access kAccess>() { detail::store_by<T, kAccess>(tile, patch); });
}

// One lane's steps of one row.
template <class T, class Shared>
__device__ __forceinline__ auto read_segment(const Shared& tile, int row, int segment) {
  constexpr int kRun = Shared::kSteps / kSegments;
  Chunk<T, kRun> chunk;
  chunk.load(tile.bytes + Shared::offset(row, segment * kRun), 0);
  return chunk.floats();
}

template <class T, class Shared>
__device__ __forceinline__ void write_segment(Shared& tile, int row, int segment,
                                              const Floats<Shared::kSteps / kSegments>& values) {
  constexpr int kRun = Shared::kSteps / kSegments;
  Chunk<T, kRun>::store(values, tile.bytes + Shared::offset(row, segment * kRun), 0);
}

}  // namespace sf::cuda::scan
