// The sequences of a call, as the kernels find them once they may read its index tensors.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/blocks.hpp"
#include "cpu/matrix_unit.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cpu {

// A sequence with up to this many rows for each key head is *streamed*: its keys are read where they lie.
inline constexpr int64_t kMaxStreamedRows = 16;

inline bool has_dense_rows(const Tensor& tensor) { return tensor.strides[3] == 1 || tensor.shape[3] == 1; }

inline bool is_packed(const Attention& p) { return p.cu_seqlens_q || p.cu_seqlens_k; }

// The indices in both ranges. An empty result ends where it begins.
inline Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// The blocks of `size` that hold any of these indices.
inline Range blocks_holding(Range range, int64_t size) {
  return range.size() > 0 ? Range{range.begin / size, ceil_div(range.end, size)} : Range{};
}

// One of `count` nearly equal parts of a range.
inline Range part_of(Range range, int64_t index, int64_t count) {
  return {range.begin + range.size() * index / count, range.begin + range.size() * (index + 1) / count};
}

struct AttentionCall {
  AttentionCall(const Attention& problem, const MatrixUnit* matrix_unit)
      : p(problem),
        placement(p.placement<int64_t>()),
        reach(p.reach<int64_t>()),
        dropout(p.dropout()),
        key_step(matrix_unit != nullptr ? Packed::kDepth : kLineFloats) {}

  const Attention& p;
  Sequences<int64_t> placement;
  Reach<int64_t> reach;
  Dropout dropout;
  int64_t key_step;  // a product starts a multiple of this many keys into a block
  int64_t group = p.group();
};

// Queries and keys count from the first that the sequence uses.
struct AttentionSequence {
  AttentionSequence(const AttentionCall& whole, int64_t number)
      : call(whole),
        index(number),
        queries(call.placement.queries.used(index)),
        keys(call.placement.keys.used(index)),
        band{call.reach, queries.length, keys.length} {}

  int64_t rows() const { return queries.length * call.group; }
  bool streamed() const { return rows() <= kMaxStreamedRows; }

  // From the first key that any of these queries sees to the last, and the reverse.
  Range keys_of(Range some) const { return {band.key_begin(some.begin), band.key_end(some.end - 1)}; }
  Range queries_of(Range some) const { return {band.query_begin(some.begin), band.query_end(some.end - 1)}; }

  // Calls visit(span, place) for each run of these keys that lies in one batch item of k; place counts from the first.
  template <class Visit>
  void for_each_page(Range some, const Visit& visit) const {
    const Pages<int64_t>& pages = call.placement.pages;
    if (!pages) return visit(RowSpan<int64_t>{keys.batch, keys.first + some.begin, some.size()}, int64_t{0});
    for (int64_t place = 0; place < some.size();) {
      const int64_t row = keys.first + some.begin + place;
      const int64_t count = std::min(pages.size - row % pages.size, some.size() - place);
      visit(RowSpan<int64_t>{pages.page(index, row / pages.size), row % pages.size, count}, place);
      place += count;
    }
  }

  const AttentionCall& call;
  int64_t index;
  RowSpan<int64_t> queries, keys;
  Band<int64_t> band;
};

// Gives consecutive numbers to the pieces of work of several sequences, which may each have any number of them.
class Numbering {
 public:
  struct Place {
    int64_t sequence, piece;
  };

  // `firsts` has room for sequences + 1 values.
  template <class Count>
  Numbering(int64_t* firsts, int64_t sequences, const Count& count_of) : firsts_(firsts), sequences_(sequences) {
    firsts[0] = 0;
    for (int64_t i = 0; i < sequences; ++i) firsts[i + 1] = firsts[i] + count_of(i);
  }

  int64_t total() const { return firsts_[sequences_]; }
  Range operator[](int64_t sequence) const { return {firsts_[sequence], firsts_[sequence + 1]}; }

  Place find(int64_t number) const {
    const int64_t sequence = std::upper_bound(firsts_, firsts_ + sequences_, number) - firsts_ - 1;
    return {sequence, number - firsts_[sequence]};
  }

 private:
  const int64_t* firsts_;
  int64_t sequences_;
};

// Numbers the blocks of an item: those of every packed sequence, or else those of one whole slot. Either way, an item's
// index plus a Place's sequence is that of the sequence in the call.
template <class Length>
Numbering number_blocks(const AttentionCall& call, const Blocks& slot, int64_t* firsts, const Length& length_of) {
  if (!is_packed(call.p)) return {firsts, 1, [&](int64_t /*sequence*/) { return slot.count(); }};
  return {firsts, call.p.sequences,
          [&](int64_t index) { return ceil_div(length_of(AttentionSequence(call, index)), slot.size); }};
}

}  // namespace sf::cpu
