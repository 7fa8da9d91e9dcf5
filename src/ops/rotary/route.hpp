// Where a token goes and at which position it is turned, for host and device code alike. Whatever the index tensors
// hold, every answer lies inside the tensors.
#pragma once

#include <cstdint>

#include "ops/attention/sequences.hpp"

namespace sf {

// Index values are brought within this, so that sums of a few cannot overflow.
inline constexpr int64_t kFarIndex = int64_t{1} << 60;

struct Destination {
  enum Kind : uint8_t { kNowhere, kZeros, kCopied, kTurned };

  Kind kind = kNowhere;
  int64_t item = 0;
  int64_t row = 0;
  int64_t position = 0;
};

// The tokens of one tensor.
struct TokenRun {
  IndexTable bounds;  // cu_seqlens
  int64_t length;     // of a batch item
  bool turns;
  bool stays;  // at the position of its sequence's first token
  bool cached;
};

struct Route {
  IndexTable offsets, cache_lengths, cache_rows, page_table;
  int64_t offset;
  int64_t positions;  // the rows of cos and sin
  int64_t sequences;
  int64_t items, rows;  // of the cache
  int64_t capacity;     // of a slot

  SF_HOST_DEVICE int64_t tokens_of(const TokenRun& run, int64_t sequence) const {
    if (!run.bounds) return run.length;
    const int64_t first = bound(run, sequence);
    return run.bounds.read(first, run.length, sequence + 1) - first;
  }

  SF_HOST_DEVICE int64_t length_after(const TokenRun& run, int64_t sequence) const {
    const int64_t length = value(cache_lengths, sequence) + tokens_of(run, sequence);
    return length < 0 ? 0 : length < capacity ? length : capacity;
  }

  SF_HOST_DEVICE Destination of(const TokenRun& run, int64_t batch, int64_t token) const {
    const int64_t sequence = run.bounds ? sequence_of(run, token) : batch;
    if (sequence == sequences) return {run.cached ? Destination::kNowhere : Destination::kZeros, batch, token};
    const int64_t step = run.bounds ? token - bound(run, sequence) : token;
    const int64_t position = offset + (offsets ? value(offsets, sequence) : 0) + (run.stays ? 0 : step);
    const bool turned = run.turns && position >= 0 && position < positions;
    Destination to{turned ? Destination::kTurned : Destination::kCopied, batch, token, position};
    if (!run.cached) return to;

    to.row = value(cache_lengths, sequence) + step;
    to.item = cache_rows ? value(cache_rows, sequence) : sequence;
    if (to.row < 0 || to.row >= capacity) return {};
    if (page_table) {
      to.item = value(page_table, sequence, to.row / rows);
      to.row %= rows;
    }
    return to.item >= 0 && to.item < items ? to : Destination{};
  }

 private:
  static SF_HOST_DEVICE int64_t value(const IndexTable& table, int64_t row, int64_t column = 0) {
    return table.read(-kFarIndex, kFarIndex, row, column);
  }

  static SF_HOST_DEVICE int64_t bound(const TokenRun& run, int64_t index) {
    return run.bounds.read(int64_t{0}, run.length, index);
  }

  // `sequences` for a token past the last.
  SF_HOST_DEVICE int64_t sequence_of(const TokenRun& run, int64_t token) const {
    int64_t low = 0;
    for (int64_t high = sequences + 1; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (bound(run, middle) <= token ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace sf
