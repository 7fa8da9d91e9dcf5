// Brings a kernel's next inputs into the cache while it computes on the present ones.
//
// A tile of a tensor is a few cache lines from each of many rows, which no hardware prefetcher follows. Asking for all
// of them at once would stall on the core's miss buffers, so they are listed, and the kernel asks for a few at each
// step.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "cpu/cache_line.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu {

struct Region {
  Strided tile;
  int64_t rows = 0;
  int64_t columns = 0;
};

// Calls visit(address) for each cache line of a region that is dense along either axis, and for none of any other.
template <class Visit>
void for_each_line(Region region, const Visit& visit) {
  if (region.tile.column_stride != 1) region = {region.tile.transposed(), region.columns, region.rows};
  if (region.tile.column_stride != 1 || region.columns == 0) return;
  const int64_t size = size_of(region.tile.dtype);
  for (int64_t row = 0; row < region.rows; ++row) {
    const char* start = static_cast<const char*>(region.tile.data) + row * region.tile.row_stride * size;
    visit(start);
    const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes);
    for (int64_t i = kLineBytes - into_line; i < region.columns * size; i += kLineBytes) visit(start + i);
  }
}

class Prefetcher {
 public:
  // The lines that are yet to be asked for. An inner loop takes a copy, which lives in registers, and hands it back.
  struct Queue {
    const char* const* next;
    const char* const* end;

    void fetch_one() {
      if (next != end) prefetch_to_read(*next++);
    }

    void fetch_for_later(int64_t lines) {
      for (; lines > 0 && next != end; --lines) prefetch_for_later(*next++);
    }
  };

  Prefetcher() = default;
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  Queue& queue() { return queue_; }

  // Starts a new list.
  void list(std::initializer_list<Region> regions) {
    queue_ = {lines_, lines_};
    for (const Region& region : regions) add(region);
  }

  // Asks for whatever the kernel did not get to, and empties the list.
  void finish() {
    while (queue_.next != queue_.end) queue_.fetch_one();
    list({});
  }

  // Lines that the list has no room for are left to the loads that need them.
  void add(const Region& region) {
    int64_t count = queue_.end - lines_;
    for_each_line(region, [&](const char* line) {
      if (count < kMostLines) lines_[count++] = line;
    });
    queue_.end = lines_ + count;
  }

 private:
  static constexpr int64_t kMostLines = 2048;

  const char* lines_[kMostLines];
  Queue queue_{lines_, lines_};
};

}  // namespace sf::cpu
