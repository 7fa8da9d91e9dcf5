// Brings a kernel's next inputs into the cache while it computes on the present ones.
//
// Rows of one head lie a page or so apart, which is further than hardware prefetchers follow. Asking for all of them
// at once would stall on the core's miss buffers, so a long computation asks for a few lines at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/cache_line.hpp"

namespace sf::cpu {

// Evenly spaced runs of bytes.
struct Region {
  const void* first = nullptr;
  int64_t runs = 0;
  int64_t run_bytes = 0;
  int64_t stride_bytes = 0;
};

class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(Region a, Region b, Region c = {}) : regions_{c, b, a}, left_(3) {}

  // Asks for the next `bytes` or so.
  void advance(int64_t bytes) {
    while (left_ > 0 && bytes > 0) {
      Region& region = regions_[left_ - 1];
      if (run_ == region.runs) {
        run_ = 0;
        --left_;
        continue;
      }
      const char* start = static_cast<const char*>(region.first) + run_ * region.stride_bytes;
      const int64_t end = std::min(region.run_bytes, offset_ + bytes);
      for (; offset_ < end; offset_ += kLineBytes, bytes -= kLineBytes) prefetch_for_later(start + offset_);
      if (offset_ < region.run_bytes) return;
      prefetch_for_later(start + region.run_bytes - 1);  // a run that starts inside a line touches one more
      offset_ = 0;
      ++run_;
    }
  }

  // Asks for all the rest, which still overlaps more misses than reading it would.
  void finish() { advance(int64_t{1} << 40); }

 private:
  std::array<Region, 3> regions_;
  int left_ = 0;
  int64_t run_ = 0;
  int64_t offset_ = 0;
};

}  // namespace sf::cpu
