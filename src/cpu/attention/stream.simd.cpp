// Attention's forward pass for few rows, as in decoding: each key and value is read once, where it lies.
//
// A task takes several key heads through a block of keys before it goes on to the next, since the heads of a key often
// share a page of memory. Each product prefetches the rows that it will have for the next head or block.
#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "cpu/attention/plan.hpp"
#include "cpu/attention/results.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/attention/thin.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kBlockKeys = StreamPlan::kBlockKeys;

// Where a block of a sequence's keys lies in k or v. Rows that are not dense are read from a copy, to the same bits.
class BlockRows {
 public:
  BlockRows(const Tensor& tensor, Matrix copy) : tensor_(tensor), bytes_(size_of(tensor.dtype)), copy_(copy) {}

  void find(const AttentionSequence& sequence, Range keys) {
    keys_ = keys;
    if (!has_dense_rows(tensor_)) return;
    sequence.for_each_page(keys, [&](RowSpan<int64_t> span, int64_t place) {
      const int64_t step = tensor_.strides[1] * bytes_;
      int64_t offset = span.batch * tensor_.strides[0] * bytes_ + span.first * step;
      for (int64_t i = 0; i < span.length; ++i, offset += step) offsets_[place + i] = offset;
    });
  }

  // Only their places are of use, if they are not dense.
  ScatteredRows in_place(int64_t kv_head) const {
    return {.base = tensor_.at<const char>() + kv_head * tensor_.strides[2] * bytes_,
            .offsets = offsets_.data(),
            .count = keys_.size(),
            .size = tensor_.shape[3],
            .dtype = tensor_.dtype};
  }

  ScatteredRows read(const AttentionUnit& unit, int64_t kv_head) {
    if (has_dense_rows(tensor_)) return in_place(kv_head);
    unit.load_keys(tensor_, keys_, copy_);
    return scatter(copy_, keys_.size(), tensor_.shape[3], offsets_.data());
  }

 private:
  const Tensor& tensor_;
  int64_t bytes_;
  Matrix copy_;
  Range keys_;
  std::array<int64_t, kBlockKeys> offsets_{};
};

struct Block {
  void find(const AttentionSequence& sequence, Range keys) {
    k.find(sequence, keys);
    v.find(sequence, keys);
  }

  BlockRows k, v;
};

Range visible_keys(const AttentionSequence& sequence) {
  return overlap(sequence.keys_of({0, sequence.queries.length}), {0, sequence.keys.length});
}

int64_t splits_of(const AttentionSequence& sequence, const StreamPlan& plan) {
  if (sequence.rows() == 0 || !sequence.streamed()) return 0;
  return std::clamp<int64_t>(visible_keys(sequence).size() / plan.least_split_keys, 1, plan.splits);
}

Range keys_of_split(const AttentionSequence& sequence, int64_t split, int64_t splits) {
  const Range keys = visible_keys(sequence);
  constexpr int64_t kStep = StreamPlan::kSplitStep;
  const Range steps = part_of({0, ceil_div(keys.size(), kStep)}, split, splits);
  return overlap(keys, {keys.begin + steps.begin * kStep, keys.begin + steps.end * kStep});
}

// Leaves the running softmax of the units' rows in scratch, unit by unit.
void attend(const AttentionSequence& sequence, Range kv_heads, Range all_keys, const StreamPlan& plan, float* scratch) {
  const Attention& p = sequence.call.p;
  const Range rows{0, sequence.rows()};
  const Matrix q = plan.q.at(scratch);
  const Matrix scores = plan.scores.at(scratch);
  for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
    AttentionUnit(sequence, kv_head).load_rows(p.q, rows, q.from((kv_head - kv_heads.begin) * rows.end), p.scale);
  }

  const auto block_from = [&](int64_t first) { return overlap(all_keys, {first, first + kBlockKeys}); };
  const Matrix copy = plan.copy.at(scratch);
  Block one{{p.k, copy}, {p.v, copy}}, other = one;
  Block *block = &one, *next = &other;
  block->find(sequence, block_from(all_keys.begin));
  for (int64_t first = all_keys.begin; first < all_keys.end; first += kBlockKeys, std::swap(block, next)) {
    const Range keys = block_from(first);
    next->find(sequence, block_from(keys.end));
    for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
      const AttentionUnit unit(sequence, kv_head);
      if (is_hidden(unit, rows, keys)) continue;
      const int64_t first_row = (kv_head - kv_heads.begin) * rows.end;
      const RunningSoftmax state = running_softmax(plan, scratch).from(first_row);
      const bool turns = kv_head + 1 == kv_heads.end && keys.end < all_keys.end;
      const Block& ahead = turns ? *next : *block;
      const int64_t head_ahead = turns ? kv_heads.begin : std::min(kv_head + 1, kv_heads.end - 1);
      score_keys(q.from(first_row), rows.end, block->k.read(unit, kv_head), scores, ahead.k.in_place(head_ahead));
      finish_scores(unit, rows, keys, scores);
      advance_softmax<kMaxStreamedRows>(scores, rows.end, keys.size(), state, p.value_size);
      if (p.dropout_share > 0) apply_dropout(unit, rows, keys, scores);
      add_values(scores, rows.end, block->v.read(unit, kv_head), state.out, ahead.v.in_place(head_ahead));
    }
  }
}

void write_units(RunningSoftmax state, const AttentionSequence& sequence, Range kv_heads) {
  for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head, state = state.from(sequence.rows())) {
    write_rows(state, AttentionUnit(sequence, kv_head), {0, sequence.rows()});
  }
}

}  // namespace

void attention_stream(const AttentionCall& call, const StreamPlan& plan, int threads, const Resources& resources) {
  const Attention& p = call.p;
  const int64_t groups = plan.kv_heads.count();
  const Numbering splits(resources[plan.numbering], p.sequences,
                         [&](int64_t index) { return splits_of(AttentionSequence(call, index), plan); });
  int64_t* finished = resources[plan.finished];
  if (plan.splits > 1) std::fill_n(finished, p.sequences * groups, 0);
  const auto partials = [&](int64_t number, Range kv_heads) {
    return Matrix{resources[plan.partials], plan.partial_pitch}.from((number * p.kv_heads + kv_heads.begin) *
                                                                     plan.rows);
  };

  const auto run_task = [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const Numbering::Place place = splits.find(index / groups);
    const AttentionSequence sequence(call, place.sequence);
    const Range kv_heads = plan.kv_heads[index % groups];
    const int64_t rows = kv_heads.size() * sequence.rows();
    const Range numbers = splits[place.sequence];
    float* scratch = plan.scratch.of(worker, resources);
    const RunningSoftmax state = running_softmax(plan, scratch);
    start_rows(state, rows);
    attend(sequence, kv_heads, keys_of_split(sequence, place.piece, numbers.size()), plan, scratch);
    if (numbers.size() == 1) return write_units(state, sequence, kv_heads);
    save_rows(state, rows, p.value_size, partials(index / groups, kv_heads));

    // The last split to finish merges them all, in their own order.
    if (++std::atomic_ref(finished[place.sequence * groups + index % groups]) < numbers.size()) return;
    start_rows(state, rows);
    for (int64_t number = numbers.begin; number < numbers.end; ++number) {
      merge_rows(state, rows, p.value_size, partials(number, kv_heads));
    }
    write_units(state, sequence, kv_heads);
  };
  parallel_for(threads, splits.total() * groups, run_task, Order::kByHome);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
