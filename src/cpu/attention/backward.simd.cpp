// Attention's backward pass: a block of keys meets the rows block by block, and recomputes their weights.
//
// A task owns its keys' dk and dv, but every block of keys adds to a row's dq. They take turns in the order of the
// keys, so the sum has the same bits on every run. A task waits only for tasks that were handed out before it, which
// are running or done, and those nearly always are well ahead.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>
#include <vector>

#include "cpu/attention/gradients.hpp"
#include "cpu/attention/plan.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"
#include "ops/attention/faint.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

void wait_for(int64_t& counter, int64_t least) {
  while (std::atomic_ref(counter).load(std::memory_order_acquire) < least) std::this_thread::yield();
}

// What all tasks of one call share. A `head` is item * kv_heads + the key head.
struct Pass {
  const AttentionBackward& p;
  const AttentionBackwardPlan& plan;
  const Resources& resources;
  AttentionCall call{p, plan.matrix_unit};
  Numbering row_blocks = number_blocks(call, plan.rows, resources[plan.row_numbering],
                                       [](const AttentionSequence& sequence) { return sequence.rows(); });
  Numbering key_blocks = number_blocks(call, plan.keys, resources[plan.key_numbering],
                                       [](const AttentionSequence& sequence) { return sequence.keys.length; });

  float* sink_terms() const { return p.dsinks ? resources[plan.sink_terms] : nullptr; }
  int64_t* turns(int64_t head) const { return resources[plan.turns] + head * row_blocks.total(); }

  Matrix dq_sums(int64_t slot, const AttentionSequence& sequence) const {
    const int64_t query = is_packed(p) ? sequence.queries.batch * p.queries + sequence.queries.first : 0;
    return Matrix{resources[plan.dq_sums], plan.pitch}.from(slot * plan.item_rows + query * call.group);
  }

  // A split's share of dk, with that of dv under it.
  Matrix partials(int64_t head, int64_t split) const {
    return Matrix{resources[plan.partials], plan.pitch}.from((head * plan.splits + split) * 2 * p.keys);
  }
};

bool is_faint(const RowTerms& terms, const AttentionUnit& unit, UnitRow row) {
  return terms.lse < kFaintLse && unit.element(unit.problem().lse, row) != -kInfinity;
}

// Sums the weights of some rows over their blocks of keys, and gives the faint ones their factors.
void weigh_faint_rows(const Pass& pass, const AttentionUnit& unit, Range rows, Range blocks, float* scratch) {
  RowTerms* all_terms = pass.resources[pass.plan.row_terms];
  std::vector<double> sums(rows.size());
  for (int64_t index = blocks.begin; index < blocks.end; ++index) {
    const Range block = overlap(pass.plan.keys[index], {0, unit.sequence().keys.length});
    const Range keys = unit.keys_of(rows, block);
    ScoreGradients gradients(pass.p, pass.plan, unit, block, all_terms, scratch);
    if (keys.size() == 0 || !gradients.find(rows, keys)) continue;
    for (int64_t row = 0; row < rows.size(); ++row) {
      sums[row] = std::accumulate(gradients.weights[row], gradients.weights[row] + keys.size(), sums[row]);
    }
  }
  for (const UnitRow row : unit.each(rows)) {
    RowTerms& terms = all_terms[unit.number_of(row)];
    if (!is_faint(terms, unit, row) || sums[row.place] == 0) continue;
    const double sum = sums[row.place] + std::exp(sink_of(pass.p, row) - terms.lse);
    if (std::log(sum) < kLseRounding * terms.lse) continue;
    terms.factor = static_cast<float>(1 / sum);
    if (pass.p.dsinks) pass.sink_terms()[unit.number_of(row)] *= terms.factor;
  }
}

// Finds the terms of a block of rows and whose turn is first, and writes its dq if no block of keys will.
void prepare_rows(const Pass& pass, int64_t head, int64_t number, float* scratch) {
  const AttentionBackward& p = pass.p;
  const Numbering::Place place = pass.row_blocks.find(number);
  const AttentionSequence sequence(pass.call, head / p.kv_heads + place.sequence);
  const AttentionUnit unit(sequence, head % p.kv_heads);
  const Range rows = overlap(pass.plan.rows[place.piece], {0, sequence.rows()});
  if (rows.size() == 0) return;

  const Matrix out = pass.plan.q.at(scratch);
  const Matrix dout = pass.plan.dout.at(scratch);
  unit.load_rows(p.out, rows, out);
  unit.load_rows(p.dout, rows, dout);
  bool has_faint = false;  // that any gradient reaches, which a padded row's seldom does
  for (const UnitRow row : unit.each(rows)) {
    const RowTerms terms{.lse = std::max(unit.element(p.lse, row), kNoScore),
                         .mean_gradient = dot(out[row.place], dout[row.place], p.value_size) - dlse_of(p, unit, row)};
    pass.resources[pass.plan.row_terms][unit.number_of(row)] = terms;
    if (p.bias && is_faint(terms, unit, row)) {
      has_faint |= terms.mean_gradient != 0 || dot(dout[row.place], dout[row.place], p.value_size) != 0;
    }
    if (!p.dsinks) continue;
    // A sink is a score whose value is zero.
    pass.sink_terms()[unit.number_of(row)] = -std::exp(sink_of(p, row) - terms.lse) * terms.mean_gradient;
  }

  const Range blocks = blocks_holding(unit.keys_of(rows), pass.plan.keys.size);
  pass.turns(head)[number] = blocks.begin;
  if (has_faint && blocks.size() > 1) weigh_faint_rows(pass, unit, rows, blocks, scratch);
  if (blocks.size() > 0) return;
  std::fill(out[0], out[rows.size()], 0.0F);
  unit.store_rows(out, rows, p.dq);
}

void write_dsink(const Pass& pass, int64_t head) {
  double sum = 0;
  for (int64_t index = 0; index < pass.p.sequences; ++index) {
    const AttentionSequence sequence(pass.call, index);
    const AttentionUnit unit(sequence, head / pass.call.group, {head, head + 1});
    for (const UnitRow row : unit.each({0, sequence.queries.length})) sum += pass.sink_terms()[unit.number_of(row)];
  }
  *pass.p.dsinks.at<float>(head) = static_cast<float>(sum);
}

// One block of a unit's keys, in one thread's scratch. It is empty if it lies past its sequence's last key.
class KeyBlock {
 public:
  KeyBlock(const Pass& pass, int64_t head, Numbering::Place place, float* scratch)
      : pass_(pass),
        p_(pass.p),
        plan_(pass.plan),
        sequence_(pass.call, head / p_.kv_heads + place.sequence),
        unit_(sequence_, head % p_.kv_heads),
        index_(place.piece),
        keys_(overlap(plan_.keys[index_], {0, sequence_.keys.length})),
        turns_(pass.turns(head) + pass.row_blocks[place.sequence].begin),
        gradients_(p_, plan_, unit_, keys_, pass.resources[plan_.row_terms], scratch),
        dk_(plan_.dk.at(scratch)),
        dv_(plan_.dv.at(scratch)) {}

  // From the last rows up: under a causal mask those are the ones that every block of keys starts with.
  void differentiate(int64_t split, int64_t slot) {
    if (keys_.size() == 0) return;
    gradients_.products.start_dk_and_dv();
    const Blocks row_blocks{sequence_.rows(), plan_.rows.size};
    const Range queries = sequence_.queries_of(keys_);
    const int64_t group = pass_.call.group;
    // A block of rows whose keys merely lie on both sides of these has to be given its turn too.
    const Range seeing{queries.begin * group / row_blocks.size, ceil_div(queries.end * group, row_blocks.size)};
    const Range blocks = overlap(part_of({0, row_blocks.count()}, split, plan_.splits), seeing);
    for (int64_t block = blocks.end - 1; block >= blocks.begin; --block) {
      const Range rows = row_blocks[block];
      const Range keys = unit_.keys_of(rows, keys_);
      if (keys.size() == 0) continue;
      const bool is_seen = gradients_.find(rows, keys, pass_.sink_terms());
      if (is_seen) {
        gradients_.products.expect_dq(dq_sums(slot, rows), rows.size());
        gradients_.unwind(rows.size(), keys.size());
        gradients_.products.add_to_dk_and_dv(gradients_.weights, gradients_.dscores, rows.size(), keys);
      }
      add_to_dq(rows, is_seen ? keys : Range{keys.begin, keys.begin}, turns_[block], slot);
    }
    gradients_.products.finish_dk_and_dv();
  }

  void save(Matrix partials) const {
    for (int64_t key = 0; key < keys_.size(); ++key) {
      copy_row(dk_[key], p_.head_size, 1, partials[keys_.begin + key]);
      copy_row(dv_[key], p_.value_size, 1, partials[p_.keys + keys_.begin + key]);
    }
  }

  // Sums what save() left from each split.
  void merge(int64_t head) {
    for (const Matrix sums : {dk_, dv_}) std::fill(sums[0], sums[keys_.size()], 0.0F);
    for (int64_t split = 0; split < plan_.splits; ++split) {
      const Matrix partials = pass_.partials(head, split);
      for (int64_t key = 0; key < keys_.size(); ++key) {
        add_row(partials[keys_.begin + key], p_.head_size, 1, dk_[key]);
        add_row(partials[p_.keys + keys_.begin + key], p_.value_size, 1, dv_[key]);
      }
    }
  }

  void write() const {
    unit_.store_keys(dk_, keys_, p_.dk);
    unit_.store_keys(dv_, keys_, p_.dv);
  }

 private:
  Matrix dq_sums(int64_t slot, Range rows) const { return pass_.dq_sums(slot, sequence_).from(rows.begin); }

  // The first block of keys starts the sum, with zeros if it brings no keys, and the last writes it out.
  void add_to_dq(Range rows, Range keys, int64_t& turn, int64_t slot) {
    const Matrix sums = dq_sums(slot, rows);
    const Range seen = unit_.keys_of(rows);
    const bool is_first = keys_.begin <= seen.begin;
    wait_for(turn, index_);
    if (is_first || keys.size() > 0)
      gradients_.products.add_to_dq(gradients_.dscores, rows.size(), keys, sums, !is_first);
    if (keys_.end >= seen.end) unit_.store_rows(sums, rows, p_.dq, p_.scale);
    std::atomic_ref(turn).store(index_ + 1, std::memory_order_release);
  }

  const Pass& pass_;
  const AttentionBackward& p_;
  const AttentionBackwardPlan& plan_;
  AttentionSequence sequence_;
  AttentionUnit unit_;
  int64_t index_;
  Range keys_;
  int64_t* turns_;
  ScoreGradients gradients_;
  Matrix dk_, dv_;
};

}  // namespace

void attention_backward(const AttentionBackward& p, const AttentionBackwardPlan& plan, const Resources& resources) {
  const Pass pass{p, plan, resources};
  const int64_t heads = plan.heads.length;
  parallel_for(plan.threads, heads * pass.row_blocks.total(), [&](int64_t index, int worker) {
    prepare_rows(pass, index % heads, index / heads, plan.scratch.of(worker, resources));
  });

  // Waves take the two halves of dq_sums in turn, so the one that had a slot before is long done with it.
  int64_t* finished = resources[plan.finished];
  std::fill_n(finished, plan.slots, 0);
  const Waves waves{plan.heads, pass.key_blocks.total() * plan.splits};
  parallel_for(plan.threads, waves.tasks(), [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const Waves::Task task = waves[index];
    const int64_t split = task.step % plan.splits;
    const int64_t slot = task.wave % 2 * plan.heads.size + task.slot;
    KeyBlock block(pass, task.head, pass.key_blocks.find(task.step / plan.splits), plan.scratch.of(worker, resources));
    wait_for(finished[slot], task.wave / 2 * waves.steps);
    block.differentiate(split, slot);
    std::atomic_ref(finished[slot]).fetch_add(1, std::memory_order_release);
    plan.splits == 1 ? block.write() : block.save(pass.partials(task.head, split));
  });
  parallel_for(plan.threads, p.dsinks.elements(), [&](int64_t head, int /*worker*/) { write_dsink(pass, head); });
  if (plan.splits == 1) return;

  parallel_for(plan.threads, heads * pass.key_blocks.total(), [&](int64_t index, int worker) {
    KeyBlock block(pass, index % heads, pass.key_blocks.find(index / heads), plan.scratch.of(worker, resources));
    block.merge(index % heads);
    block.write();
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
