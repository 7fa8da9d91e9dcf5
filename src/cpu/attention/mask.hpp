// Which keys each row of a unit sees.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cpu/attention/plan.hpp"

namespace sf::cpu {

class AttentionMask {
 public:
  explicit AttentionMask(const Attention& p)
      : keys_(p.keys), group_(p.group()), seen_by_first_(p.causal ? p.keys - p.queries + 1 : p.keys) {}

  // The keys that any of these rows sees. It is empty if they see none.
  Range keys_of(Range rows) const { return {0, end_of(rows.end - 1)}; }

  // The same within one block of keys.
  Range keys_of(Range rows, Range block) const {
    return {block.begin, std::clamp(end_of(rows.end - 1), block.begin, block.end)};
  }

  // Sets to minus infinity the scores that rows do not see. The columns may run past the last key.
  void apply(Matrix scores, Range rows, Range columns) const {
    for (int64_t row = rows.begin; row < rows.end && end_of(row) < columns.end; ++row) {
      float* first = scores[row - rows.begin];
      const int64_t seen = std::max<int64_t>(end_of(row) - columns.begin, 0);
      std::fill(first + seen, first + columns.size(), -std::numeric_limits<float>::infinity());
    }
  }

 private:
  int64_t end_of(int64_t row) const { return std::clamp<int64_t>(seen_by_first_ + row / group_, 0, keys_); }

  int64_t keys_;
  int64_t group_;
  int64_t seen_by_first_;
};

}  // namespace sf::cpu
