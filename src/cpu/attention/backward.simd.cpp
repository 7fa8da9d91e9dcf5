// Attention's backward pass: a block of keys meets the rows block by block, and recomputes their weights.
//
// A task owns its keys' dk and dv, but every block of keys adds to a row's dq. They take turns in the order of the
// keys, so the sum has the same bits on every run. A task waits only for tasks that were handed out before it, which
// are running or done, and those nearly always are well ahead.
#include <algorithm>
#include <atomic>
#include <thread>

#include "cpu/attention/mask.hpp"
#include "cpu/attention/plan.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/attention/unit.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// What all tasks of one call share.
struct Call {
  const AttentionBackward& p;
  const AttentionBackwardPlan& plan;
  const Resources& resources;

  RowTerms* row_terms(int64_t unit) const { return resources[plan.row_terms] + unit * plan.rows.length; }
  Matrix dq_sums(int64_t slot) const {
    return Matrix{resources[plan.dq_sums], plan.pitch}.from(slot * plan.rows.length);
  }
  int64_t* turns(int64_t slot) const { return resources[plan.turns] + slot * plan.rows.count(); }

  // A split's share of dk, with that of dv under it.
  Matrix partials(int64_t unit, int64_t split) const {
    return Matrix{resources[plan.partials], plan.pitch}.from((unit * plan.splits.count() + split) * 2 * p.keys);
  }
};

// Finds the terms of a block of rows, and writes its dq if no block of keys will.
void prepare_rows(const Call& call, int64_t unit_index, Range rows, float* scratch) {
  const AttentionBackward& p = call.p;
  const AttentionUnit unit(p, unit_index);
  const Matrix out = call.plan.q.at(scratch);
  const Matrix dout = call.plan.dout.at(scratch);
  if (AttentionMask(p).keys_of(rows).size() == 0) {
    std::fill(out[0], out[rows.size()], 0.0F);
    unit.store_rows(out, rows, p.dq);
    return;
  }
  unit.load_rows(p.out, rows, out);
  unit.load_rows(p.dout, rows, dout);
  RowTerms* terms = call.row_terms(unit_index) + rows.begin;
  for (int64_t row = 0; row < rows.size(); ++row) {
    Vec dot = zeros();
    for (int64_t i = 0; i < p.head_size; i += kLanes) dot = mul_add(load(out[row] + i), load(dout[row] + i), dot);
    terms[row] = {.lse = std::max(unit.lse(p.lse, rows.begin + row), kNoScore), .dout_dot_out = sum_of_lanes(dot)};
  }
}

// One block of a unit's keys, in one thread's scratch.
class KeyBlock {
 public:
  KeyBlock(const Call& call, const Waves::Task& task, int64_t index, float* scratch)
      : call_(call),
        p_(call.p),
        plan_(call.plan),
        task_(task),
        unit_(p_, task.unit),
        mask_(p_),
        index_(index),
        keys_(plan_.keys[index]),
        k_(plan_.k.at(scratch)),
        k_transposed_(plan_.k_transposed.at(scratch)),
        v_transposed_(plan_.v_transposed.at(scratch)),
        dk_(plan_.dk.at(scratch)),
        dv_(plan_.dv.at(scratch)),
        q_(plan_.q.at(scratch)),
        dout_(plan_.dout.at(scratch)),
        weights_(plan_.weights.at(scratch)),
        dscores_(plan_.dscores.at(scratch)) {
    for (const Matrix sums : {dk_, dv_}) std::fill(sums[0], sums[keys_.size()], 0.0F);
  }

  // From the last rows up: under a causal mask those are the ones that every block of keys starts with.
  void differentiate(Range row_blocks) {
    unit_.load_keys(p_.k, keys_, k_);
    unit_.load_keys_transposed(p_.k, keys_, k_transposed_);
    unit_.load_keys_transposed(p_.v, keys_, v_transposed_);
    for (int64_t block = std::min(row_blocks.end, plan_.rows.count()) - 1; block >= row_blocks.begin; --block) {
      const Range rows = plan_.rows[block];
      const int64_t keys = mask_.keys_of(rows, keys_).size();
      if (keys == 0) continue;
      unit_.load_rows(p_.q, rows, q_, p_.scale);
      unit_.load_rows(p_.dout, rows, dout_);
      find_dscores(rows, keys);
      const Product per_key{.rows = keys, .columns = p_.head_size, .depth = rows.size(), .accumulate = true};
      multiply(transposed(weights_), dout_, dv_, per_key);
      multiply(transposed(dscores_), q_, dk_, per_key);
      add_to_dq(block, keys);
    }
  }

  void save(Matrix partials) const {
    for (int64_t key = 0; key < keys_.size(); ++key) {
      std::copy_n(dk_[key], plan_.pitch, partials[keys_.begin + key]);
      std::copy_n(dv_[key], plan_.pitch, partials[p_.keys + keys_.begin + key]);
    }
  }

  // Takes in what save() left from other rows.
  void merge(Matrix partials) {
    for (int64_t key = 0; key < keys_.size(); ++key) {
      add_row(partials[keys_.begin + key], p_.head_size, 1, dk_[key]);
      add_row(partials[p_.keys + keys_.begin + key], p_.head_size, 1, dv_[key]);
    }
  }

  void write() const {
    unit_.store_keys(dk_, keys_, p_.dk);
    unit_.store_keys(dv_, keys_, p_.dv);
  }

 private:
  // The scores have the very bits that they had in the forward pass. q_ carries the scale, which dk needs too.
  void find_dscores(Range rows, int64_t keys) {
    const Product per_score{.rows = rows.size(), .columns = keys, .depth = p_.head_size};
    multiply_in_runs(plain(q_), k_transposed_, weights_, per_score, plan_.score_run);
    multiply_in_runs(plain(dout_), v_transposed_, dscores_, per_score, plan_.score_run);
    mask_.apply(weights_, rows, {keys_.begin, keys_.begin + round_up(keys, kLanes)});
    const auto differentiate = mask_.keys_of(rows).size() == keys ? differentiate_whole_rows : differentiate_softmax;
    differentiate(weights_, dscores_, rows.size(), keys, call_.row_terms(task_.unit) + rows.begin);
  }

  // The first block of keys starts the sum. The last writes it out, and leaves the slot to the next wave.
  void add_to_dq(int64_t row_block, int64_t keys) {
    const Range rows = plan_.rows[row_block];
    const Matrix sums = call_.dq_sums(task_.slot).from(rows.begin);
    const bool is_last = keys_.end >= mask_.keys_of(rows).end;
    const int64_t wave_start = task_.wave * plan_.keys.count();
    const std::atomic_ref<int64_t> turn(call_.turns(task_.slot)[row_block]);

    while (turn.load(std::memory_order_acquire) != wave_start + index_) std::this_thread::yield();
    multiply(plain(dscores_), k_, sums,
             {.rows = rows.size(), .columns = p_.head_size, .depth = keys, .accumulate = index_ > 0});
    if (is_last) unit_.store_rows(sums, rows, p_.dq, p_.scale);
    turn.store(wave_start + (is_last ? plan_.keys.count() : index_ + 1), std::memory_order_release);
  }

  const Call& call_;
  const AttentionBackward& p_;
  const AttentionBackwardPlan& plan_;
  Waves::Task task_;
  AttentionUnit unit_;
  AttentionMask mask_;
  int64_t index_;
  Range keys_;
  Matrix k_, k_transposed_, v_transposed_, dk_, dv_, q_, dout_, weights_, dscores_;
};

}  // namespace

void attention_backward(const AttentionBackward& p, const AttentionBackwardPlan& plan, const Resources& resources) {
  const Call call{p, plan, resources};
  const int64_t units = plan.waves.units.length;
  const int64_t splits = plan.splits.count();
  std::fill(call.turns(0), call.turns(plan.waves.units.size), 0);

  parallel_for(plan.threads, units * plan.rows.count(), [&](int64_t index, int worker) {
    prepare_rows(call, index % units, plan.rows[index / units], plan.scratch_of(worker, resources));
  });

  parallel_for(plan.threads, plan.waves.tasks(), [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const Waves::Task task = plan.waves[index];
    const int64_t split = task.step % splits;
    KeyBlock block(call, task, task.step / splits, plan.scratch_of(worker, resources));
    block.differentiate(plan.splits[split]);
    splits == 1 ? block.write() : block.save(call.partials(task.unit, split));
  });
  if (splits == 1) return;

  parallel_for(plan.threads, units * plan.keys.count(), [&](int64_t index, int worker) {
    const int64_t unit = index % units;
    KeyBlock block(call, {.unit = unit}, index / units, plan.scratch_of(worker, resources));
    for (int64_t split = 0; split < splits; ++split) block.merge(call.partials(unit, split));
    block.write();
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
