// Products of 64 x 64 float panels in shared memory, by a block whose threads each hold a 4 x 4 square of the result.
// Longer rows go through a panel at a time, so one kernel takes every size.
#pragma once

#include "cuda/attention/plain/params.hpp"
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/warpgroup.cuh"

namespace sf::cuda::attention::plain {

// With this pitch, eight rows' vectors lie in different banks.
using Panel = float[kTile][kTile + 4];

struct alignas(16) Shared {
  Panel a, b;
  float per_row[kTile];
};

struct Square {
  float at[4][4] = {};
};

// A square holds four rows from this one.
__device__ __forceinline__ int square_row() { return threadIdx.x / 16 * 4; }
__device__ __forceinline__ int square_column() { return threadIdx.x % 16; }

__device__ __forceinline__ Floats<4> four_at(const float& first) {
  const float4 x = reinterpret_cast<const float4&>(first);
  return {x.x, x.y, x.z, x.w};
}

template <int kRank, class... Index>
__device__ __forceinline__ int64_t offset_of(const Operand<kRank>& tensor, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += index * tensor.strides[axis++]), ...);
  return offset;
}

__device__ __forceinline__ float read(const auto& tensor, int64_t offset) {
  AnyChunk<1> element;
  element.load(tensor, offset);
  return element.floats(tensor)[0];
}

__device__ __forceinline__ void write(float value, const auto& tensor, int64_t offset) {
  AnyChunk<1>::store({value}, tensor, offset);
}

// 64 rows of one head of a sequence. Those that the sequence does not use read as zeros, and are not written.
struct TileRows {
  RowSpan<int> used;
  int first;  // counts from the first used row, and may lie before it
  int head;
  int paged_sequence = -1;

  __device__ __forceinline__ bool has(int row) const { return first + row >= 0 && first + row < used.length; }

  __device__ __forceinline__ int64_t offset(const Params& p, const Operand<4>& tensor, int row) const {
    const int place = used.first + first + row;
    if (paged_sequence < 0) return offset_of(tensor, used.batch, place, head);
    const Pages<int>& pages = p.sequences.pages;
    return offset_of(tensor, pages.page(paged_sequence, place / pages.size), place % pages.size, head);
  }
};

// One panel of a tensor on its way to shared memory. The constructor starts the loads, if they can be wide.
class Fetch {
 public:
  __device__ __forceinline__ Fetch(const Params& p, const Operand<4>& tensor, const TileRows& rows, int first_channel,
                                   int size)
      : p_(p),
        tensor_(tensor),
        rows_(rows),
        row_(static_cast<int>(ptx::fresh_thread_index()) / 16 * 4),
        channel_(first_channel + 4 * square_column()),
        size_(size) {
    if (!p.chunked || channel_ >= size) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows.has(row_ + i)) chunks_[i].load(tensor, rows.offset(p, tensor, row_ + i) + channel_);
    }
  }

  __device__ __forceinline__ void put(Panel& panel) const {
    if (p_.chunked) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Floats<4> x = chunks_[i].floats(tensor_);
        reinterpret_cast<float4&>(panel[row_ + i][4 * square_column()]) = {x[0], x[1], x[2], x[3]};
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const int row = row_ + i / 4;
      const int channel = channel_ + i % 4;
      const bool present = rows_.has(row) && channel < size_;
      panel[row][4 * square_column() + i % 4] =
          present ? read(tensor_, rows_.offset(p_, tensor_, row) + channel * tensor_.strides[3]) : 0;
    }
  }

 private:
  const Params& p_;
  const Operand<4>& tensor_;
  const TileRows& rows_;
  int row_;  // found afresh, or the addresses of all tensors would stay in registers throughout
  int channel_;
  int size_;
  AnyChunk<4> chunks_[4];
};

// x y^T, of which a square holds every 16th column. Short runs of products are summed on their own, and each
// starts from what the total lost of the one before: a score's absolute error is every weight's relative one.
__device__ __forceinline__ Square dot_rows(const Params& p, Shared& shared, const Operand<4>& x, const TileRows& x_rows,
                                           const Operand<4>& y, const TileRows& y_rows, int size) {
  constexpr int kRun = 16;
  Square total, run;
#pragma unroll 1
  for (int first = 0; first < size; first += kTile) {
    const Fetch a(p, x, x_rows, first, size);
    const Fetch b(p, y, y_rows, first, size);
    __syncthreads();
    a.put(shared.a);
    b.put(shared.b);
    __syncthreads();
#pragma unroll 1
    for (int start = 0; start < min(size - first, kTile); start += kRun) {
#pragma unroll
      for (int step = 0; step < kRun; step += 4) {
        Floats<4> left[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) left[i] = four_at(shared.a[square_row() + i][start + step]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Floats<4> right = four_at(shared.b[square_column() + 16 * j][start + step]);
#pragma unroll
          for (int n = 0; n < 16; ++n) run.at[n % 4][j] = fmaf(left[n % 4][n / 4], right[n / 4], run.at[n % 4][j]);
        }
      }
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const float before = total.at[n / 4][n % 4];
        total.at[n / 4][n % 4] += run.at[n / 4][n % 4];
        run.at[n / 4][n % 4] -= total.at[n / 4][n % 4] - before;
      }
    }
  }
  return total;
}

// Stores what dot_rows() returned.
__device__ __forceinline__ void put_dots(const Square& dots, Panel& panel) {
#pragma unroll
  for (int n = 0; n < 16; ++n) panel[square_row() + n / 4][square_column() + 16 * (n % 4)] = dots.at[n / 4][n % 4];
}

// a b or a^T b, of which a square holds four columns in a row.
template <bool kTransposed>
__device__ __forceinline__ Square multiply(const Panel& a, const Panel& b) {
  Square sums;
#pragma unroll 2
  for (int depth = 0; depth < kTile; depth += 4) {
    Floats<4> left[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      left[i] = four_at(kTransposed ? a[depth + i][square_row()] : a[square_row() + i][depth]);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const Floats<4> right = four_at(b[depth + step][4 * square_column()]);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const float factor = kTransposed ? left[step][n / 4] : left[n / 4][step];
        sums.at[n / 4][n % 4] = fmaf(factor, right[n % 4], sums.at[n / 4][n % 4]);
      }
    }
  }
  return sums;
}

// 64 rows of the launch's result, with up to kPanels * 64 channels.
template <int kPanels>
class ResultTile {
 public:
  // Adds panel a, or its transpose, times rows of x. With kDecays, each row is first multiplied by its per_row.
  template <bool kTransposed, bool kDecays = false>
  __device__ __forceinline__ void add(const Params& p, Shared& shared, const Operand<4>& x, const TileRows& rows) {
#pragma unroll 1
    for (int panel = 0; panel * kTile < p.shape[3]; ++panel) {
      const Fetch b(p, x, rows, panel * kTile, p.shape[3]);
      __syncthreads();
      b.put(shared.b);
      __syncthreads();
      const Square product = multiply<kTransposed>(shared.a, shared.b);
      const Floats<4> decays = kDecays ? four_at(shared.per_row[square_row()]) : Floats<4>{1, 1, 1, 1};
#pragma unroll
      for (int index = 0; index < kPanels; ++index) {  // registers cannot be indexed
        if (index != panel) continue;
#pragma unroll
        for (int n = 0; n < 16; ++n) {
          float& sum = sums_[index].at[n / 4][n % 4];
          sum = fmaf(sum, decays[n / 4], product.at[n / 4][n % 4]);
        }
      }
    }
  }

  // Writes finish(row, sum) for each element, by way of panel b, so that a warp writes along a row.
  template <class Finish>
  __device__ __forceinline__ void store(const Params& p, Shared& shared, const TileRows& rows, const Finish& finish) {
#pragma unroll 1
    for (int panel = 0; panel * kTile < p.shape[3]; ++panel) {
      __syncthreads();
#pragma unroll
      for (int index = 0; index < kPanels; ++index) {
        if (index != panel) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto& x = sums_[index].at[i];
          reinterpret_cast<float4&>(shared.b[square_row() + i][4 * square_column()]) = {x[0], x[1], x[2], x[3]};
        }
      }
      __syncthreads();
      const int column = threadIdx.x % kTile;
      const int channel = panel * kTile + column;
#pragma unroll 1
      for (int row = threadIdx.x / kTile; rows.has(row) && row < kTile && channel < p.shape[3];
           row += kThreads / kTile) {
        write(finish(row, shared.b[row][column]), p.result,
              rows.offset(p, p.result, row) + channel * p.result.strides[3]);
      }
    }
  }

 private:
  Square sums_[kPanels];
};

}  // namespace sf::cuda::attention::plain
