// Moves the rows of tensors that are dense along time, a few to a warp, without making it wait for global memory.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/selective_scan/tile.cuh"

namespace sf::cuda::scan {

// A lane's place in every tensor whose access is kStepVectors.
template <class T>
class Spot {
 public:
  // The patch begins at `first_row` and `first_step`, and has so many `rows` and `steps`.
  __device__ __forceinline__ Spot(int row, int step, int first_row, int64_t first_step, int rows, int steps)
      : row_(first_row + row), offset_((first_step + step) * int{sizeof(T)}), rows_(rows - row), steps_(steps - step) {}

  __device__ __forceinline__ char* in(const Window& window, int row = 0, int step = 0) const {
    char* address = window.data + offset_ + (row_ + row) * window.row + step * int{sizeof(T)};
    __builtin_assume(__isGlobal(address));
    return address;
  }

  __device__ __forceinline__ bool has(int row, int step) const { return row < rows_ && step < steps_; }

 private:
  uint32_t row_;
  int64_t offset_;
  int rows_, steps_;
};

// A warp's vectors of kRowCount rows of such tensors. Eight lanes lie side by side.
template <class T, class Shared, int kRowCount>
class StepVectors {
 public:
  // `row` is the warp's first in the tile.
  __device__ __forceinline__ StepVectors(unsigned lane, int row)
      : row_(row + lane / kLanes), step_(lane % kLanes * kVectorElements<T>) {}

  __device__ __forceinline__ Spot<T> spot(int first_row, int64_t first_step, int rows, int steps) const {
    return {row_, step_, first_row, first_step, rows, steps};
  }

  // Starts copying them, as they are.
  __device__ __forceinline__ void request(Shared& tile, const Window window, const Spot<T>& spot) const {
    each(tile, [&](int row, int step, char* target) {
      ptx::copy_async<16>(target, spot.in(window, row, step), spot.has(row, step));
    });
  }

  // Once they have arrived in a tile of floats, widens each where it lies.
  __device__ __forceinline__ void widen(Shared& tile) const {
    if constexpr (Shared::kBytes > sizeof(T)) {
      Chunk<T, kVectorElements<T>> vectors[kRowCount * Shared::kSteps / (32 * kVectorElements<T>)];
      int read = 0, written = 0;
      each(tile, [&](int, int, const char* place) { vectors[read++].load(place, 0); });
      each(tile, [&](int, int, char* place) {
        Chunk<float, kVectorElements<T>>::store(vectors[written++].floats(), place, 0);
      });
    }
  }

 private:
  static constexpr int kLanes = 8;

  __device__ __forceinline__ void each(Shared& tile, const auto& visit) const {
#pragma unroll
    for (int row = 0; row < kRowCount; row += 32 / kLanes) {
#pragma unroll
      for (int step = 0; step < Shared::kSteps; step += kLanes * kVectorElements<T>) {
        visit(row, step, tile.bytes + Shared::offset(row_, step_) + Shared::offset(row, step));
      }
    }
  }

  int row_, step_;
};

// kWarpChannels rows that are unaligned or reversed. The aligned vectors that cover each are copied to the start of its
// row of the tile, and moved into place once they have arrived. Eight lanes share a row.
template <class T, class Shared>
class ShiftedRows {
 public:
  __device__ __forceinline__ ShiftedRows(Shared& tile, const Patch& patch, int first_row) {
    const unsigned lane = ptx::fresh_thread_index() % 32;
    const unsigned row = first_row + lane / kLanes;
    lane_ = lane % kLanes;
    row_ = tile.bytes + Shared::offset(row, 0);
    mirrored_ = patch.window.step < 0;
    const char* lowest = patch.window.data + row * patch.window.row - (mirrored_ ? kRowBytes - kSize : 0);
    shift_ = reinterpret_cast<uintptr_t>(lowest) % 16;
    cover_ = lowest - shift_;
    const int bytes = static_cast<int>(row) < patch.rows ? patch.steps * kSize : 0;
    begin_ = mirrored_ ? shift_ + kRowBytes - bytes : 0;
    end_ = bytes == 0 ? 0 : shift_ + (mirrored_ ? kRowBytes : bytes);
    const int last = (end_ - 1) & ~15;
    overrun_ = end_ > 0 && cover_ + last + 16 > patch.window.end ? last : -1;
  }

  __device__ __forceinline__ void request() const {
#pragma unroll
    for (int i = 0; i <= kVectors; ++i) {
      const int at = 16 * (i * kLanes + lane_);
      const int bytes = at + 16 > begin_ ? min(max(end_ - at, 0), 16) : 0;
      if ((i < kVectors || lane_ == 0) && at != overrun_) ptx::copy_part_async(row_ + at, cover_ + at, bytes);
    }
    if (const int at = overrun_ + lane_ * kSize; overrun_ >= 0 && lane_ < kWidth) {
      *reinterpret_cast<T*>(row_ + at) = at < end_ ? *reinterpret_cast<const T*>(cover_ + at) : T{};
    }
  }

  // The warp has seen its copies arrive. A tile of floats is widened as well.
  __device__ __forceinline__ void settle() const {
    if (mirrored_) {
      // The vector that holds the last step also holds what lies before it in memory.
      if (const int at = begin_ - (lane_ + 1) * kSize; at >= 0) *reinterpret_cast<T*>(row_ + at) = {};
      __syncwarp();
    }
    Chunk<T, kWidth> vectors[kVectors];
    const uint32_t halves = (mirrored_ ? 0x1032 : 0x3210) + (shift_ & 2) * 0x1111;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = 16 * (i * kLanes + lane_);
      const auto* words =
          reinterpret_cast<const uint32_t*>(row_ + (shift_ & ~3) + (mirrored_ ? kRowBytes - 16 - at : at));
      uint32_t rising[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) rising[j] = HalfWidth<T> ? __byte_perm(words[j], words[j + 1], halves) : words[j];
#pragma unroll
      for (int j = 0; j < 4; ++j) vectors[i].words[j] = mirrored_ ? rising[3 - j] : rising[j];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      char* place = row_ + Shared::offset(0, lane_ * kWidth) + Shared::offset(0, i * kLanes * kWidth);
      if constexpr (Shared::kBytes > kSize) {
        Chunk<float, kWidth>::store(vectors[i].floats(), place, 0);
      } else {
        const uint32_t* words = vectors[i].words;
        *reinterpret_cast<uint4*>(place) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

 private:
  static constexpr int kLanes = 32 / kWarpChannels;
  static constexpr int kSize = sizeof(T);
  static constexpr int kWidth = kVectorElements<T>;
  static constexpr int kRowBytes = Shared::kSteps * kSize;
  static constexpr int kVectors = kRowBytes / 16 / kLanes;  // of a lane
  static_assert(kRowBytes + 16 <= Shared::kPitch);

  char* row_;
  const char* cover_;
  int lane_, shift_;
  int begin_, end_;  // of the bytes that are wanted, from cover_
  int overrun_;      // where a vector would pass the tensor's end, and so comes element by element; else -1
  bool mirrored_;
};

// Stores such rows, an element to a lane. Addresses rise with the lane in either direction.
template <class T, class Shared>
__device__ __forceinline__ void store_shifted_rows(const Shared& tile, const Patch& patch, int first_row) {
  constexpr int kRepeats = Shared::kSteps / 32;
  const int lane = ptx::fresh_thread_index() % 32;
  const int mirror = patch.window.step < 0 ? Shared::kSteps - 1 : 0;
  T values[kWarpChannels][kRepeats];
#pragma unroll
  for (int i = 0; i < kWarpChannels * kRepeats; ++i) {
    const unsigned at = Shared::offset(first_row + i / kRepeats, (lane + i % kRepeats * 32) ^ mirror);
    values[i / kRepeats][i % kRepeats] = *reinterpret_cast<const T*>(tile.bytes + at);
  }
  char* row = patch.window.data + first_row * patch.window.row + (lane - mirror) * int{sizeof(T)};
#pragma unroll
  for (int i = 0; i < kWarpChannels; ++i, row += patch.window.row) {
    __builtin_assume(__isGlobal(row));
    const int steps = first_row + i < patch.rows ? patch.steps : 0;
#pragma unroll
    for (int j = 0; j < kRepeats; ++j) {
      if (((lane + 32 * j) ^ mirror) < steps) reinterpret_cast<T*>(row)[32 * j] = values[i][j];
    }
  }
}

}  // namespace sf::cuda::scan
