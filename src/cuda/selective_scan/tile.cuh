// Moves whole tiles between global and shared memory, for any strides and alignment.
#pragma once

#include <concepts>

#include "cuda/common/chunk.cuh"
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

template <class T>
inline constexpr int kVectorElements = 16 / sizeof(T);

template <class T>
__device__ __forceinline__ Access fastest_access(const Window& window, int64_t steps) {
  constexpr int64_t kSize = sizeof(T);
  const auto address = reinterpret_cast<int64_t>(window.data);
  if (window.step == kSize && ((address | window.row | steps * kSize) & 15) == 0) return Access::kStepVectors;
  if (window.step == kSize || window.step == -kSize) return Access::kSteps;
  if (window.row == kSize && ((address | window.step) & 15) == 0) return Access::kRowVectors;
  return Access::kAny;
}

namespace detail {

// Deals a tile out to a warp. Lanes lie side by side along the rows and take kWidth of them each, and all move along
// the steps.
template <class T, class Shared, Access kAccess>
class Walk {
 public:
  static constexpr int kWidth = kAccess == Access::kRowVectors ? kVectorElements<T> : 1;
  static constexpr int kLanes = Shared::kRows / kWidth;
  static constexpr int kStride = 32 / kLanes;  // in steps
  static constexpr int kMoves = Shared::kSteps / kStride;

  // A batch's loads are all in flight before the first is used.
  static constexpr int kBatches = ceil_div(kMoves, 16);
  static constexpr int kBatch = kMoves / kBatches;

  __device__ __forceinline__ explicit Walk(const Patch& patch) : stride_(kStride * patch.window.step) {
    const int lane = ptx::fresh_thread_index() % 32;
    const int row = lane % kLanes * kWidth, step = lane / kLanes;
    global_ = patch.window.data + row * patch.window.row + step * patch.window.step;
    shared_ = Shared::offset(row, step);
    steps_ = row < patch.rows ? patch.steps - step : 0;
  }

  // Calls visit(i, global address, offset in the tile, is inside the patch) for each access i of a batch.
  __device__ __forceinline__ void each(int batch, const auto& visit) const {
    const int first = batch * kBatch * kStride;
    char* global = global_ + batch * kBatch * stride_;
    __builtin_assume(__isGlobal(global));
#pragma unroll
    for (int i = 0; i < kBatch; ++i, global += stride_) {
      visit(i, reinterpret_cast<T*>(global), shared_ + Shared::offset(0, first) + Shared::offset(0, i * kStride),
            i * kStride < steps_ - first);
    }
  }

 private:
  char* global_;
  int64_t stride_;
  int steps_;
  unsigned shared_;
};

template <class T, Access kAccess, class Shared>
__device__ __forceinline__ void load_by(Shared& tile, const Patch& patch) {
  using Steps = Walk<T, Shared, kAccess>;
  const Steps walk(patch);
#pragma unroll 1
  for (int batch = 0; batch < Steps::kBatches; ++batch) {
    Chunk<T, Steps::kWidth> loaded[Steps::kBatch];
    walk.each(batch, [&](int i, T* global, unsigned, bool inside) {
      if (inside) loaded[i].load(global, 0);
    });
    walk.each(batch, [&](int i, T*, unsigned at, bool) {
#pragma unroll
      for (int row = 0; row < Steps::kWidth; ++row) {
        char* target = tile.bytes + at + Shared::offset(row, 0);
        if constexpr (Shared::kBytes == 4) {
          *reinterpret_cast<float*>(target) = loaded[i].floats()[row];
        } else {
          *reinterpret_cast<uint16_t*>(target) = loaded[i].words[row / 2] >> (row % 2 * 16);
        }
      }
    });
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
        if (inside) *reinterpret_cast<uint4*>(global) = {word(0), word(1), word(2), word(3)};
      }
    });
  }
}

// Calls move.operator()<access>() with the fastest access that suits this patch. Only kAny copes with missing rows.
// Without kTuned it is the only one compiled.
template <class Shared, bool kTuned>
__device__ __forceinline__ void choose_access(const Patch& patch, const auto& move) {
  if constexpr (kTuned) {
    const Access access = patch.rows < Shared::kRows ? Access::kAny : patch.window.access;
    if (access == Access::kRowVectors) return move.template operator()<Access::kRowVectors>();
  }
  move.template operator()<Access::kAny>();
}

}  // namespace detail

// One warp fills a tile of T or of floats, through its registers.
template <class T, bool kTuned, class Shared>
__device__ __forceinline__ void load_tile(Shared& tile, const Patch& patch) {
  detail::choose_access<Shared, kTuned>(patch, [&]<Access kAccess>() { detail::load_by<T, kAccess>(tile, patch); });
}

template <class T, bool kTuned, class Shared>
__device__ __forceinline__ void store_tile(const Shared& tile, const Patch& patch) {
  detail::choose_access<Shared, kTuned>(patch, [&]<Access kAccess>() { detail::store_by<T, kAccess>(tile, patch); });
}

// One warp asks for what load_tile will read later, a step to a lane.
__device__ __forceinline__ void prefetch_tile(const Patch& patch) {
#pragma unroll 1
  for (int step = ptx::fresh_thread_index() % 32; step < patch.steps; step += 32) {
    ptx::prefetch_to_l2(patch.window.data + step * patch.window.step);
  }
}

}  // namespace sf::cuda::scan
