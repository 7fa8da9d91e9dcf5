// The rows and keys of one unit, and their copies between the caller's tensors and scratch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/attention/sequence.hpp"
#include "cpu/matrix.hpp"
#include "cpu/prefetcher.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu::SF_ISA {

struct UnitRow {
  int64_t place;  // counts from the first row that was asked for
  int64_t query;
  int64_t head;
};

// Some rows of a unit, for a range-based loop. It is its own iterator.
class UnitRows {
 public:
  UnitRows(Range rows, Range heads)
      : row_{0, rows.begin / heads.size(), heads.begin + rows.begin % heads.size()},
        count_(rows.size()),
        heads_(heads) {}

  UnitRows begin() const { return *this; }
  int64_t end() const { return count_; }
  bool operator!=(int64_t end) const { return row_.place != end; }
  UnitRow operator*() const { return row_; }

  void operator++() {
    ++row_.place;
    if (++row_.head < heads_.end) return;
    row_.head = heads_.begin;
    ++row_.query;
  }

 private:
  UnitRow row_;
  int64_t count_;
  Range heads_;
};

class AttentionUnit {
 public:
  AttentionUnit(const AttentionSequence& sequence, int64_t kv_head)
      : AttentionUnit(sequence, kv_head, {kv_head * sequence.call.group, (kv_head + 1) * sequence.call.group}) {}

  // With the rows of just some of the heads that read kv_head.
  AttentionUnit(const AttentionSequence& sequence, int64_t kv_head, Range heads)
      : sequence_(sequence), kv_head_(kv_head), heads_(heads) {}

  const AttentionSequence& sequence() const { return sequence_; }
  const Attention& problem() const { return sequence_.call.p; }

  UnitRows each(Range rows) const { return {rows, heads_}; }
  Range queries_of(Range rows) const { return blocks_holding(rows, heads_.size()); }

  // From the first key that any of these rows sees to the last.
  Range keys_of(Range rows) const { return sequence_.keys_of(queries_of(rows)); }

  // The same within one block of keys, from a whole number of steps into it. A score then keeps its vector lane, and
  // its place in a tile, whatever rows it goes with.
  Range keys_of(Range rows, Range block) const {
    const Range keys = overlap(keys_of(rows), block);
    return keys.size() > 0 ? Range{keys.begin - (keys.begin - block.begin) % sequence_.call.key_step, keys.end} : keys;
  }

  // For tensors like q.
  void load_rows(const Tensor& tensor, Range rows, Matrix target, float factor = 1) const {
    for_each_run(tensor, rows, [&](const Strided& run, int64_t first, int64_t count) {
      load_tile(run, count, tensor.shape[3], target[first], target.pitch, factor);
    });
  }

  void store_rows(Matrix source, Range rows, const Tensor& tensor, float factor = 1) const {
    for_each_run(tensor, rows, [&](const Strided& run, int64_t first, int64_t count) {
      store_tile(source[first], source.pitch, count, tensor.shape[3], run, factor);
    });
  }

  // For tensors like lse.
  float& element(const Tensor& tensor, UnitRow row) const {
    return *tensor.at<float>(sequence_.queries.batch, row.head, sequence_.queries.first + row.query);
  }

  // The row's place in a dense array of that shape.
  int64_t number_of(UnitRow row) const {
    return (sequence_.queries.batch * problem().heads + row.head) * problem().queries + sequence_.queries.first +
           row.query;
  }

  // For tensors like k.
  void load_keys(const Tensor& tensor, Range keys, Matrix target) const {
    sequence_.for_each_page(keys, [&](RowSpan<int64_t> span, int64_t place) {
      load_tile(from(tensor, span), span.length, tensor.shape[3], target[place], target.pitch);
    });
  }

  void load_keys_transposed(const Tensor& tensor, Range keys, Matrix target) const {
    sequence_.for_each_page(keys, [&](RowSpan<int64_t> span, int64_t place) {
      load_tile(from(tensor, span).transposed(), tensor.shape[3], span.length, target.data + place, target.pitch);
    });
  }

  void store_keys(Matrix source, Range keys, const Tensor& tensor) const {
    sequence_.for_each_page(keys, [&](RowSpan<int64_t> span, int64_t place) {
      store_tile(source[place], source.pitch, span.length, tensor.shape[3], from(tensor, span));
    });
  }

  // These call visit(region) for where some rows of a tensor like q lie, and some keys of k and v.
  template <class Visit>
  void locate_rows(const Tensor& tensor, Range rows, const Visit& visit) const {
    for_each_run(tensor, rows, [&](const Strided& run, int64_t /*first*/, int64_t count) {
      visit(Region{run, count, tensor.shape[3]});
    });
  }

  template <class Visit>
  void locate_keys(Range keys, const Visit& visit) const {
    sequence_.for_each_page(keys, [&](RowSpan<int64_t> span, int64_t /*place*/) {
      for (const Tensor* tensor : {&problem().k, &problem().v}) {
        visit(Region{from(*tensor, span), span.length, tensor->shape[3]});
      }
    });
  }

 private:
  Strided from(const Tensor& tensor, RowSpan<int64_t> keys) const {
    return strided(tensor, 1, 3, keys.batch, keys.first, kv_head_);
  }

  // Rows are evenly spaced along the queries of a lone head, and otherwise along the heads of each query.
  template <class Visit>
  void for_each_run(const Tensor& tensor, Range rows, const Visit& visit) const {
    const auto [batch, first, length] = sequence_.queries;
    const int64_t group = heads_.size();
    if (group == 1) return visit(strided(tensor, 1, 3, batch, first + rows.begin, heads_.begin), 0, rows.size());
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t member = row % group;
      const int64_t count = std::min(group - member, rows.end - row);
      visit(strided(tensor, 2, 3, batch, first + row / group, heads_.begin + member), row - rows.begin, count);
      row += count;
    }
  }

  const AttentionSequence& sequence_;
  int64_t kv_head_;
  Range heads_;
};

}  // namespace sf::cpu::SF_ISA
