// Moves tokens between global memory and the unified buffer, and orders the three pipes of a vector core: MTE2 loads,
// V computes and MTE3 stores. Each runs its own queue, and nothing but flags and barriers holds one back for another.
#pragma once

#include <cstdint>

#include "ascend/vector.hpp"

namespace sf::ascend {

// A matrix in global memory with stride 1 along its rows. An optional one is absent when data is null.
template <class T>
struct Matrix {
  __gm__ T* data;
  int64_t stride;

  AICORE Matrix from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

struct Span {
  int64_t begin, end;
};

// Which rows of the token matrices each sequence has.
struct Sequences {
  int64_t count;
  int64_t length;              // of each, without cu_seqlens
  __gm__ int32_t* cu_seqlens;  // optional; (count + 1)

  AICORE Span operator[](int64_t i) const {
    return cu_seqlens ? Span{cu_seqlens[i], cu_seqlens[i + 1]} : Span{i * length, (i + 1) * length};
  }
};

// One of the vector cores that share a call. It takes every count-th work item, and never waits for another core.
struct Core {
  int64_t index, count;
};

AICORE constexpr int64_t pieces(int64_t total, int64_t piece) { return (total + piece - 1) / piece; }
AICORE constexpr int64_t at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }

// The two sides of a transfer of rows x cols elements.
template <class T, int R, int C>
struct Transfer {
  using Shape = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
  using Stride = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;

  pto::Tile<pto::TileType::Vec, T, R, C, pto::BLayout::RowMajor, pto::DYNAMIC, pto::DYNAMIC, pto::SLayout::NoneBox,
            pto::TileConfig::fractalABSize, pto::PadValue::Zero>
      local;
  pto::GlobalTensor<T, Shape, Stride> global;

  AICORE Transfer(Block<T, R, C> block, Matrix<T> matrix, int rows, int cols)
      : local(rows, cols), global(matrix.data, Shape(rows, cols), Stride(matrix.stride)) {
    TASSIGN(local, block.offset);
  }
};

// The chip pads each row with zeros to a multiple of 32 bytes and leaves the rest of the block as it was, so a block
// whose padding enters a sum must be cleared first.
template <class T, int R, int C>
AICORE inline void load(Block<T, R, C> to, Matrix<T> from, int rows, int cols) {
  Transfer<T, R, C> transfer(to, from, rows, cols);
  TLOAD(transfer.local, transfer.global);
}

template <class T, int R, int C>
AICORE inline void store(Matrix<T> to, Block<T, R, C> from, int rows, int cols) {
  Transfer<T, R, C> transfer(from, to, rows, cols);
  TSTORE(transfer.global, transfer.local);
}

// Waits for all pipes. It is for the few transfers at either end of a work item.
AICORE inline void drain() { pipe_barrier(PIPE_ALL); }

// Takes tokens through a kernel, Kernel::kTokens at a time:
//
//     fetch(first, count)   MTE2   global memory -> input blocks
//     widen()               V      input blocks  -> float32 working blocks
//     compute(count)        V      working blocks only
//     narrow()              V      working blocks -> output block
//     emit(first, count)    MTE3   output block  -> global memory
//
// compute touches no block that a transfer does, so the next chunk's loads and the last one's store run beside it.
// Each flag is set again only after an answer from the pipe that waited for it, so one event id is enough. All pipes
// are idle, and all flags clear, at the end.
template <class Kernel>
AICORE inline void stream(const Kernel& kernel, Span span) {
  constexpr int kTokens = Kernel::kTokens;
  drain();
  if (span.begin >= span.end) return;

  kernel.fetch(span.begin, at_most(span.end - span.begin, kTokens));
  set_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);
  set_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);
  for (int64_t first = span.begin; first < span.end; first += kTokens) {
    const int count = at_most(span.end - first, kTokens);
    wait_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);  // the inputs have arrived
    kernel.widen();
    if (const int64_t next = first + kTokens; next < span.end) {
      set_flag(PIPE_V, PIPE_MTE2, EVENT_ID0);
      wait_flag(PIPE_V, PIPE_MTE2, EVENT_ID0);  // the input blocks are free
      kernel.fetch(next, at_most(span.end - next, kTokens));
      set_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);
    }
    kernel.compute(count);
    wait_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);  // the output block is free
    kernel.narrow();
    set_flag(PIPE_V, PIPE_MTE3, EVENT_ID0);
    wait_flag(PIPE_V, PIPE_MTE3, EVENT_ID0);  // the output is ready
    kernel.emit(first, count);
    set_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);
  }
  wait_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);
  drain();
}

}  // namespace sf::ascend
