// A tile is a few cache lines from each of many rows, which no hardware prefetcher follows, and waiting for them takes
// as long as the sweeps do. So the next tile's lines are listed, and the sweeps ask for one at each step.
#pragma once

#include <hwy/cache_control.h>

#include <cstdint>

#include "cpu/cache_line.hpp"
#include "cpu/selective_scan/plan.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu {

class Lookahead {
 public:
  // The lines that are yet to be asked for. Small enough to live in registers.
  struct Queue {
    const char* const* next;
    const char* const* end;

    void fetch_one() {
      if (next != end) hwy::Prefetch(*next++);
    }
  };

  Lookahead() = default;
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  Queue& queue() { return queue_; }

  // Asks for whatever the sweeps did not get to, and empties the list.
  void finish() {
    while (queue_.next != queue_.end) queue_.fetch_one();
    queue_ = {lines_, lines_};
  }

  // Lists a tile of at most kScanTile rows and 16 columns, if it is dense along either.
  void add(const Strided& tile, int64_t rows, int64_t columns) {
    const int64_t size = size_of(tile.dtype);
    if (tile.column_stride == 1) {
      add_runs(tile.data, rows, tile.row_stride * size, columns * size);
    } else if (tile.row_stride == 1) {
      add_runs(tile.data, columns, tile.column_stride * size, rows * size);
    }
  }

 private:
  static constexpr int64_t kTensors = 8;

  void add_runs(const void* first, int64_t runs, int64_t pitch, int64_t bytes) {
    const char** line = lines_ + (queue_.end - lines_);
    for (int64_t run = 0; run < runs; ++run) {
      const char* start = static_cast<const char*>(first) + run * pitch;
      *line++ = start;
      const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes);
      for (int64_t offset = kLineBytes - into_line; offset < bytes; offset += kLineBytes) *line++ = start + offset;
    }
    queue_.end = line;
  }

  const char* lines_[kTensors * 2 * kScanTile];
  Queue queue_{lines_, lines_};
};

}  // namespace sf::cpu
