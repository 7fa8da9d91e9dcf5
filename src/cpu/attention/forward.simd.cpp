// Attention's forward pass: a block of rows meets the keys block by block, under a running softmax.
#include <algorithm>
#include <cmath>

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

constexpr int64_t kStripRows = AttentionForwardPlan::kStripRows;

// One block of a unit's rows, in one thread's scratch.
class RowBlock {
 public:
  RowBlock(const AttentionForward& p, const AttentionForwardPlan& plan, int64_t unit, Range rows, float* scratch)
      : p_(p),
        plan_(plan),
        unit_(p, unit),
        mask_(p),
        rows_(rows),
        q_(plan.q.at(scratch)),
        k_transposed_(plan.k_transposed.at(scratch)),
        v_(plan.v.at(scratch)),
        scores_(plan.scores.at(scratch)),
        state_{plan.out.at(scratch), plan.statistics.at(scratch)[0], plan.statistics.at(scratch)[1]} {
    std::fill(state_.out[0], state_.out[rows.size()], 0.0F);
    std::fill_n(state_.maxima, rows.size(), kNoScore);
    std::fill_n(state_.sums, rows.size(), 0.0F);
  }

  void attend(Range key_blocks) {
    unit_.load_rows(p_.q, rows_, q_, p_.scale);
    const Blocks strips{rows_.size(), kStripRows};
    for (int64_t block = key_blocks.begin; block < key_blocks.end; ++block) {
      const Range keys = mask_.keys_of(rows_, plan_.keys[block]);
      if (keys.size() == 0) continue;
      if (plan_.prefetch_keys) Prefetcher(unit_.region_of_keys(p_.k, keys), unit_.region_of_keys(p_.v, keys)).finish();
      unit_.load_keys_transposed(p_.k, keys, k_transposed_);
      unit_.load_keys(p_.v, keys, v_);
      for (int64_t strip = 0; strip < strips.count(); ++strip) attend_strip(strips[strip], keys);
    }
  }

  // `partials` has a row for each of this block's.
  void save(Matrix partials) const {
    for (int64_t row = 0; row < rows_.size(); ++row) {
      std::copy_n(state_.out[row], p_.head_size, partials[row]);
      std::fill(partials[row] + p_.head_size, partials[row] + plan_.partial_pitch, 0.0F);
      partials[row][plan_.partial_pitch - 2] = state_.maxima[row];
      partials[row][plan_.partial_pitch - 1] = state_.sums[row];
    }
  }

  // Takes in what save() left from other keys.
  void merge(Matrix partials) {
    for (int64_t row = 0; row < rows_.size(); ++row) {
      const float their_maximum = partials[row][plan_.partial_pitch - 2];
      const float their_sum = partials[row][plan_.partial_pitch - 1];
      const float maximum = std::max(state_.maxima[row], their_maximum);
      const float ours = std::exp(state_.maxima[row] - maximum);
      const float theirs = std::exp(their_maximum - maximum);
      scale_row(state_.out[row], p_.head_size, ours);
      add_row(partials[row], p_.head_size, theirs, state_.out[row]);
      state_.sums[row] = ours * state_.sums[row] + theirs * their_sum;
      state_.maxima[row] = maximum;
    }
  }

  void write() {
    for (int64_t row = 0; row < rows_.size(); ++row) {
      const float sum = state_.sums[row];
      if (sum == 0) {
        std::fill_n(state_.out[row], p_.head_size, 0.0F);
      } else {
        scale_row(state_.out[row], p_.head_size, 1 / sum);
      }
      if (!p_.lse) continue;
      const double lse = state_.maxima[row] + std::log(double{sum});  // rounded once: every gradient inherits its error
      unit_.lse(p_.lse, rows_.begin + row) = sum == 0 ? -kInfinity : static_cast<float>(lse);
    }
    unit_.store_rows(state_.out, rows_, p_.out);
  }

 private:
  void attend_strip(Range strip, Range block) {
    const Range rows{rows_.begin + strip.begin, rows_.begin + strip.end};
    const int64_t keys = mask_.keys_of(rows, block).size();
    if (keys == 0) return;
    const RunningSoftmax state = state_.from(strip.begin);
    multiply_in_runs(plain(q_.from(strip.begin)), k_transposed_, scores_,
                     {.rows = rows.size(), .columns = keys, .depth = p_.head_size}, plan_.score_run);
    mask_.apply(scores_, rows, {block.begin, block.begin + round_up(keys, kLanes)});
    advance_softmax<kStripRows>(scores_, rows.size(), keys, state, p_.head_size);
    multiply(plain(scores_), v_, state.out,
             {.rows = rows.size(), .columns = p_.head_size, .depth = keys, .accumulate = true});
  }

  const AttentionForward& p_;
  const AttentionForwardPlan& plan_;
  AttentionUnit unit_;
  AttentionMask mask_;
  Range rows_;
  Matrix q_, k_transposed_, v_, scores_;
  RunningSoftmax state_;
};

}  // namespace

void attention_forward(const AttentionForward& p, const AttentionForwardPlan& plan, const Resources& resources) {
  const int64_t splits = plan.splits.count();
  const int64_t row_blocks = plan.rows.count();
  const auto partials = [&](int64_t unit, int64_t split, Range rows) {
    return Matrix{resources[plan.partials], plan.partial_pitch}.from((unit * splits + split) * plan.rows.length +
                                                                     rows.begin);
  };

  parallel_for(plan.threads, plan.waves.tasks(), [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const Waves::Task task = plan.waves[index];
    const Range rows = plan.rows[row_blocks - 1 - task.step / splits];  // the last rows see the most keys
    const int64_t split = task.step % splits;
    RowBlock block(p, plan, task.unit, rows, plan.scratch_of(worker, resources));
    block.attend(plan.splits[split]);
    splits == 1 ? block.write() : block.save(partials(task.unit, split, rows));
  });
  if (splits == 1) return;

  parallel_for(plan.threads, plan.waves.units.length * row_blocks, [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    const int64_t unit = index / row_blocks;
    const Range rows = plan.rows[index % row_blocks];
    RowBlock block(p, plan, unit, rows, plan.scratch_of(worker, resources));
    for (int64_t split = 0; split < splits; ++split) block.merge(partials(unit, split, rows));
    block.write();
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
