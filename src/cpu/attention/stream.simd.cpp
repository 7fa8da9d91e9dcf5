// Attention's forward pass for few rows, as in decoding: each key and value is read once, where it lies.
//
// A task takes several key heads through a block of keys before it goes on to the next, since the heads of a key often
// share a page of memory. Each product prefetches the rows of the one after it.
#include <algorithm>
#include <array>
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

  // None, if they are not dense.
  ScatteredRows in_place(int64_t kv_head) const {
    return {.base = tensor_.at<const char>() + kv_head * tensor_.strides[2] * bytes_,
            .offsets = offsets_.data(),
            .count = has_dense_rows(tensor_) ? keys_.size() : 0,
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

Range visible_keys(const AttentionSequence& sequence) {
  return overlap(sequence.keys_of({0, sequence.queries.length}), {0, sequence.keys.length});
}

int64_t splits_of(const AttentionSequence& sequence, const StreamPlan& plan) {
  if (sequence.rows() == 0 || !sequence.streamed()) return 0;
  return std::clamp<int64_t>(visible_keys(sequence).size() / plan.least_split_keys, 1, plan.splits);
}

Range keys_of_split(const AttentionSequence& sequence, int64_t split, int64_t splits) {
  const Range keys = visible_keys(sequence);
  const Range blocks = part_of({0, ceil_div(keys.size(), kBlockKeys)}, split, splits);
  return overlap(keys, {keys.begin + blocks.begin * kBlockKeys, keys.begin + blocks.end * kBlockKeys});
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
  // One float32 row has so little arithmetic that the core's own loads run far enough ahead.
  const bool prefetches = rows.end > 1 || p.k.dtype != DType::kFloat32;
  const auto ahead = [&](const BlockRows& next, int64_t kv_head) {
    return prefetches ? next.in_place(kv_head) : ScatteredRows{};
  };
  const Matrix copy = plan.copy.at(scratch);
  BlockRows one(p.k, copy), other(p.k, copy), v(p.v, copy);
  BlockRows *k = &one, *next_k = &other;
  k->find(sequence, block_from(all_keys.begin));
  for (int64_t first = all_keys.begin; first < all_keys.end; first += kBlockKeys, std::swap(k, next_k)) {
    const Range keys = block_from(first);
    v.find(sequence, keys);
    next_k->find(sequence, block_from(first + kBlockKeys));
    for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
      const AttentionUnit unit(sequence, kv_head);
      if (is_hidden(unit, rows, keys)) continue;
      const int64_t first_row = (kv_head - kv_heads.begin) * rows.end;
      const RunningSoftmax state = running_softmax(plan, scratch).from(first_row);
      score_keys(q.from(first_row), rows.end, k->read(unit, kv_head), scores, ahead(v, kv_head));
      finish_scores(unit, rows, keys, scores);
      advance_softmax<kMaxStreamedRows>(scores, rows.end, keys.size(), state, p.value_size);
      if (p.dropout_share > 0) apply_dropout(unit, rows, keys, scores);
      add_values(scores, rows.end, v.read(unit, kv_head), state.out,
                 kv_head + 1 < kv_heads.end ? ahead(*k, kv_head + 1) : ahead(*next_k, kv_heads.begin));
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
  bool any_split = false;
  const Numbering splits(resources[plan.numbering], p.sequences, [&](int64_t index) {
    const int64_t count = splits_of(AttentionSequence(call, index), plan);
    any_split |= count > 1;
    return count;
  });
  const auto partials = [&](int64_t number, Range kv_heads) {
    return Matrix{resources[plan.partials], plan.partial_pitch}.from((number * p.kv_heads + kv_heads.begin) *
                                                                     plan.rows);
  };

  parallel_for(threads, splits.total() * groups, [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const Numbering::Place place = splits.find(index / groups);
    const AttentionSequence sequence(call, place.sequence);
    const Range kv_heads = plan.kv_heads[index % groups];
    const int64_t rows = kv_heads.size() * sequence.rows();
    const int64_t count = splits[place.sequence].size();
    float* scratch = plan.scratch.of(worker, resources);
    const RunningSoftmax state = running_softmax(plan, scratch);
    start_rows(state, rows);
    attend(sequence, kv_heads, keys_of_split(sequence, place.piece, count), plan, scratch);
    if (count == 1) return write_units(state, sequence, kv_heads);
    save_rows(state, rows, p.value_size, partials(index / groups, kv_heads));
  });
  if (!any_split) return;

  parallel_for(threads, p.sequences * groups, [&](int64_t index, int worker) {
    const Range numbers = splits[index / groups];
    if (numbers.size() <= 1) return;
    const FlushSubnormals flush;
    const AttentionSequence sequence(call, index / groups);
    const Range kv_heads = plan.kv_heads[index % groups];
    const int64_t rows = kv_heads.size() * sequence.rows();
    const RunningSoftmax state = running_softmax(plan, plan.scratch.of(worker, resources));
    start_rows(state, rows);
    for (int64_t number = numbers.begin; number < numbers.end; ++number) {
      merge_rows(state, rows, p.value_size, partials(number, kv_heads));
    }
    write_units(state, sequence, kv_heads);
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
