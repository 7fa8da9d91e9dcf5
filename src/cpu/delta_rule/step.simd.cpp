// The recurrent form. With the decayed state A, a token is two sweeps, of which only the first waits for memory:
//
//     r = A'k and o = A'q
//     n = beta (v - r),  S = A + k n',  out = scale (o + (q.k) n)
#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "cpu/chunk/gates.hpp"
#include "cpu/chunk/task.hpp"
#include "cpu/delta_rule/plan.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/rows.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kSweepRows = 8;  // few enough that memory is still read nearly in order

// The state's rows or its columns: a decay for each, and its factor of the update k n'.
struct Side {
  int64_t size;
  float* decay;
  float* factor;
};

// The second sweep, in whole cache lines. Meanwhile it asks for the state that the next first sweep will read.
void update(Matrix from, Side rows, Side columns, Matrix to, Matrix next) {
  for (int64_t i = 0; i < rows.size; ++i) {
    const Vec decay = splat(rows.decay[i]);
    const Vec factor = splat(rows.factor[i]);
    const float* source = from[i];
    float* target = to[i];
    for (int64_t line = 0; line < columns.size; line += kLineFloats) {
      hwy::Prefetch(next[i] + line);
      SF_UNROLL for (int64_t lane = 0; lane < kLineFloats; lane += kLanes) {
        const int64_t j = line + lane;
        store(mul_add(load(source + j), decay * load(columns.decay + j), factor * load(columns.factor + j)),
              target + j);
      }
    }
  }
}

int64_t slot_of(const DeltaRuleStep& p, int64_t sequence) {
  return p.state_indices ? index_at(p.state_indices, sequence * p.state_indices.strides[0]) : sequence;
}

class StepTask {
 public:
  StepTask(const DeltaRuleStep& p, const DeltaStepPlan& plan, const Resources& resources, int64_t head, int worker)
      : p_(p),
        plan_(plan),
        resources_(resources),
        head_(head),
        scratch_(resources[plan.scratch] + worker * plan.layout.floats()),
        probes_(plan.keys.at(scratch_)),
        recalled_(plan.values.at(scratch_)),
        q_(probes_[2]),
        keys_{p.key_size, probes_[3], probes_[4]},
        values_{p.value_size, recalled_[2], recalled_[3]} {}

  // `next` is the state that this thread takes after this one, or null.
  void run(const Sequence& sequence, int64_t slot, float* next) const {
    const Matrix own = plan_.state.at(scratch_);
    const Matrix to = plan_.direct && p_.final_state ? direct(p_.final_state, slot) : own;
    Matrix from = own;
    if (!p_.initial_state) {
      std::fill(own[0], own[rows()], 0.0F);
    } else if (plan_.direct) {
      from = direct(p_.initial_state, slot);
    } else {
      load_tile(within(p_.initial_state, slot), rows(), columns(), own.data, own.pitch);
    }
    for (int64_t token = sequence.tokens.begin; token < sequence.tokens.end; ++token, from = to) {
      take(sequence.item, token, from, to, next != nullptr ? Matrix{next, from.pitch} : to);
      next = nullptr;
    }
    if (p_.final_state && (!plan_.direct || from.data != to.data)) {
      store_tile(from.data, from.pitch, rows(), columns(), within(p_.final_state, slot));
    }
  }

 private:
  int64_t rows() const { return plan_.values_first ? p_.value_size : p_.key_size; }
  int64_t columns() const { return plan_.values_first ? p_.key_size : p_.value_size; }

  Strided within(const Tensor& states, int64_t slot) const {
    const Strided state = strided(states, 2, 3, slot, head_);
    return plan_.values_first ? state.transposed() : state;
  }

  Matrix direct(const Tensor& states, int64_t slot) const {
    return {states.at<float>(slot, head_), within(states, slot).row_stride};
  }

  void load_key(const Tensor& tensor, int64_t item, int64_t token, float* target) const {
    load_row(strided(tensor, 1, 3, item, token, head_ / p_.group()), p_.key_size, target);
    if (!p_.normalize_qk) return;
    scale_row(target, p_.key_size, 1 / std::sqrt(dot(target, target, p_.key_size) + kDeltaNormEpsilon));
  }

  // exp(g + logs), where the tensor of logs is optional.
  void load_decays(const Tensor& logs, int64_t item, int64_t token, float g, Side side) const {
    if (logs) load_row(strided(logs, 1, 3, item, token, head_), side.size, side.decay);
    const Vec uniform = splat(std::exp(g));
    for (int64_t i = 0; i < side.size; i += kLanes) {
      store(logs ? exp(load(side.decay + i) + splat(g)) : uniform, side.decay + i);
    }
  }

  // The two rows of recalled_ from the two of probes_.
  void recall(Matrix state) const {
    if (!plan_.values_first) {
      for (int64_t row = 0; row < p_.key_size; row += kSweepRows) {
        const int64_t depth = std::min(kSweepRows, p_.key_size - row);
        multiply(plain(probes_.from(0, row)), state.from(row), recalled_,
                 {.rows = 2, .columns = p_.value_size, .depth = depth, .accumulate = row > 0});
      }
      return;
    }
    // A square of partial sums is added up by turning it.
    for (int64_t row = 0; row < p_.value_size; row += kLanes) {
      for (int64_t probe = 0; probe < 2; ++probe) {
        const float* rows[kLanes];
        Vec sums[kLanes];
        SF_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = state[std::min(row + i, p_.value_size - 1)];
        SF_UNROLL for (Vec& sum : sums) sum = zeros();
        for (int64_t j = 0; j < p_.key_size; j += kLanes) {
          const Vec factor = load(probes_[probe] + j);
          SF_UNROLL for (int i = 0; i < kLanes; ++i) sums[i] = mul_add(load(rows[i] + j), factor, sums[i]);
        }
        transpose(sums);
        SF_UNROLL for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
        store(sums[0], recalled_[probe] + row);
      }
    }
  }

  void take(int64_t item, int64_t token, Matrix from, Matrix to, Matrix next) const {
    const int64_t gate = (head_ * p_.batch + item) * p_.length + token;
    load_key(p_.q, item, token, q_);
    load_key(p_.k, item, token, keys_.factor);
    load_row(strided(p_.v, 1, 3, item, token, head_), p_.value_size, values_.factor);
    load_decays(p_.gk, item, token, resources_[plan_.g][gate], keys_);
    load_decays(p_.gv, item, token, 0, values_);
    for (int64_t i = 0; i < p_.key_size; i += kLanes) {
      store(load(keys_.factor + i) * load(keys_.decay + i), probes_[0] + i);
      store(load(q_ + i) * load(keys_.decay + i), probes_[1] + i);
    }
    recall(from);

    const Vec beta = splat(resources_[plan_.beta][gate]);
    const Vec overlap = splat(dot(q_, keys_.factor, p_.key_size));
    for (int64_t j = 0; j < p_.value_size; j += kLanes) {
      const Vec decay = load(values_.decay + j);
      const Vec n = beta * hn::NegMulAdd(decay, load(recalled_[0] + j), load(values_.factor + j));
      store(n, values_.factor + j);
      store(mul_add(overlap, n, decay * load(recalled_[1] + j)), recalled_[1] + j);
    }
    store_tile(recalled_[1], 0, 1, p_.value_size, strided(p_.out, 1, 3, item, token, head_), p_.scale);
    plan_.values_first ? update(from, values_, keys_, to, next) : update(from, keys_, values_, to, next);
  }

  const DeltaRuleStep& p_;
  const DeltaStepPlan& plan_;
  const Resources& resources_;
  int64_t head_;
  float* scratch_;
  Matrix probes_;    // k and q, each times the keys' decay
  Matrix recalled_;  // the state's product with each
  float* q_;
  Side keys_, values_;
};

}  // namespace

void delta_step(const DeltaRuleStep& p, const DeltaStepPlan& plan, const Resources& resources) {
  compute_gates(as_chunk_scan(p), plan, resources);
  parallel_for(plan.threads, plan.states.count(), [&](int64_t task, int worker) {
    const FlushSubnormals flush;
    const Range states = plan.states[task];
    for (int64_t state = states.begin; state < states.end; ++state) {
      const Sequence sequence = sequence_at(p, state / p.value_heads);
      const int64_t slot = slot_of(p, state / p.value_heads);
      const int64_t head = state % p.value_heads;
      if (slot < 0) {
        if (head == 0) zero_tokens(p.out, sequence);
        continue;
      }
      const bool look_ahead = plan.direct && p.initial_state && state + 1 < states.end;
      const int64_t next_slot = look_ahead ? slot_of(p, (state + 1) / p.value_heads) : -1;
      float* next = next_slot >= 0 ? p.initial_state.at<float>(next_slot, (state + 1) % p.value_heads) : nullptr;
      StepTask(p, plan, resources, head, worker).run(sequence, slot, next);
    }
  });
  zero_tokens(p.out, spare_tokens(p));
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
