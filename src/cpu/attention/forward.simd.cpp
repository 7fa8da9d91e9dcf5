// Attention's forward pass for many rows: a block of them meets copies of the keys block by block, under a running
// softmax.
#include <utility>

#include "cpu/attention/plan.hpp"
#include "cpu/attention/products.hpp"
#include "cpu/attention/results.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// One block of a unit's rows, in one thread's scratch.
class RowBlock {
 public:
  RowBlock(const AttentionUnit& unit, const TiledPlan& plan, Range rows, float* scratch)
      : p_(unit.problem()),
        plan_(plan),
        unit_(unit),
        rows_(rows),
        products_(unit, plan, rows, scratch),
        scores_(plan.scores.at(scratch)),
        state_(running_softmax(plan, scratch)) {}

  void attend(int64_t split) {
    const AttentionSequence& sequence = unit_.sequence();
    const Range all_blocks = blocks_holding(sequence.keys_of({0, sequence.queries.length}), plan_.keys.size);
    const Range blocks =
        overlap(part_of(all_blocks, split, plan_.splits), blocks_holding(unit_.keys_of(rows_), plan_.keys.size));
    const auto keys_in = [&](int64_t block) {
      return block < blocks.end ? unit_.keys_of(rows_, plan_.keys[block]) : Range{};
    };
    for (int64_t block = blocks.begin; block < blocks.end; ++block) attend_block(keys_in(block), keys_in(block + 1));
  }

 private:
  // The keys are copied when the first strip turns out to see any.
  void attend_block(Range block, Range next) {
    bool loaded = false;
    for (int64_t first = rows_.begin; first < rows_.end; first += plan_.strip_rows) {
      const Range rows = overlap(rows_, {first, first + plan_.strip_rows});
      const Range keys = unit_.keys_of(rows, block);
      if (keys.size() == 0 || is_hidden(unit_, rows, keys)) continue;
      if (!std::exchange(loaded, true)) products_.load_keys(block, next);
      attend_strip(rows, keys);
    }
  }

  void attend_strip(Range rows, Range keys) {
    const RunningSoftmax state = state_.from(rows.begin - rows_.begin);
    products_.score(rows, keys, scores_);
    finish_scores(unit_, rows, keys, scores_);
    advance_softmax<TiledPlan::kMostStripRows>(scores_, rows.size(), keys.size(), state, p_.value_size);
    if (p_.dropout_share > 0) apply_dropout(unit_, rows, keys, scores_);
    products_.add_values(scores_, rows.size(), keys, state.out);
  }

  const Attention& p_;
  const TiledPlan& plan_;
  const AttentionUnit& unit_;
  Range rows_;
  ForwardProducts products_;
  Matrix scores_;
  RunningSoftmax state_;
};

}  // namespace

void attention_tiled(const AttentionCall& call, const TiledPlan& plan, int threads, const Resources& resources) {
  const Attention& p = call.p;
  const auto tiled_rows = [](const AttentionSequence& sequence) { return sequence.streamed() ? 0 : sequence.rows(); };
  const Numbering blocks = number_blocks(call, plan.rows, resources[plan.numbering], tiled_rows);
  const auto partials = [&](int64_t head, int64_t split, Range rows) {
    const int64_t first = (head * plan.splits + split) * plan.rows.length + rows.begin;
    return Matrix{resources[plan.partials], plan.partial_pitch}.from(first);
  };
  const auto with_block = [&](int64_t head, int64_t number, int worker, const auto& visit) {
    const Numbering::Place place = blocks.find(number);
    const AttentionSequence sequence(call, head / p.kv_heads + place.sequence);
    const Range rows = overlap(plan.rows[place.piece], {0, tiled_rows(sequence)});
    if (rows.size() == 0) return;
    const FlushSubnormals flush;
    float* scratch = plan.scratch.of(worker, resources);
    start_rows(running_softmax(plan, scratch), rows.size());
    visit(AttentionUnit(sequence, head % p.kv_heads), rows, scratch);
  };

  const Waves waves{plan.heads, blocks.total() * plan.splits};
  parallel_for(threads, waves.tasks(), [&](int64_t index, int worker) {
    const Waves::Task task = waves[index];
    const int64_t split = task.step % plan.splits;
    const int64_t number = blocks.total() - 1 - task.step / plan.splits;  // the last rows see the most keys
    with_block(task.head, number, worker, [&](const AttentionUnit& unit, Range rows, float* scratch) {
      RowBlock(unit, plan, rows, scratch).attend(split);
      const RunningSoftmax state = running_softmax(plan, scratch);
      if (plan.splits == 1) return write_rows(state, unit, rows);
      save_rows(state, rows.size(), p.value_size, partials(task.head, split, rows));
    });
  });
  if (plan.splits == 1) return;

  parallel_for(threads, plan.heads.length * blocks.total(), [&](int64_t index, int worker) {
    const int64_t head = index / blocks.total();
    with_block(head, index % blocks.total(), worker, [&](const AttentionUnit& unit, Range rows, float* scratch) {
      const RunningSoftmax state = running_softmax(plan, scratch);
      for (int64_t split = 0; split < plan.splits; ++split) {
        merge_rows(state, rows.size(), p.value_size, partials(head, split, rows));
      }
      write_rows(state, unit, rows);
    });
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
