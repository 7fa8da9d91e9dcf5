// The backward pass. A task takes its tiles last to first, each from its checkpoint. Gradients that several tasks
// contribute to are left as shares in the workspace, and summed in a fixed order afterwards.
#include <span>

#include "cpu/selective_scan/adjoint.hpp"
#include "cpu/selective_scan/block.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// A total for each state and channel of a block, which ends up as the band's share of a (channels, state) gradient.
template <class Number>
class WeightGradient {
 public:
  WeightGradient(const Block<Number>& block, float* scratch, int64_t count)
      : block_(block), totals_(reinterpret_cast<Total<Number>*>(scratch), static_cast<size_t>(count)) {
    std::fill_n(scratch, totals_.size_bytes() / sizeof(float), 0.0F);
  }

  Total<Number>& operator[](int64_t index) const { return totals_[static_cast<size_t>(index)]; }

  // Uses the totals up: their sums are packed into a panel in place.
  void store(float* shares) const {
    auto* panel = reinterpret_cast<Number*>(totals_.data());
    for (size_t i = 0; i < totals_.size(); ++i) panel[i] = totals_[i].sum;
    block_.store_share(panel, shares);
  }

 private:
  const Block<Number>& block_;
  std::span<Total<Number>> totals_;
};

// The gradient of B or of C, as one task collects it.
template <class Number>
class CouplingGradient {
 public:
  CouplingGradient(const SelectiveScan& p, const Block<Number>& block, int64_t group_blocks, bool varying, float* terms,
                   float* totals, float* shares)
      : p_(p),
        block_(block),
        group_blocks_(group_blocks),
        varying_(varying),
        terms_{as_numbers<Number>(terms)},
        totals_(block, totals, varying ? 0 : block.vectors * p.state),
        shares_(shares) {}

  Terms<Number> terms(int64_t state) const { return terms_.from(state); }

  void begin_vector(const Tokens& tile, int64_t vector) const {
    if (varying_ && vector > 0) return;
    for (int64_t n = 0; n < p_.state; n += kScanSweepStates) {
      std::fill_n(reinterpret_cast<float*>(terms(n).values),
                  round_up(tile.count, kLanes) * kScanSweepStates * kParts<Number> * kLanes, 0.0F);
    }
  }

  void end_vector(const Tokens& tile, int64_t vector) const {
    if (!varying_) {
      sum_over_tokens(tile, vector);
    } else if (vector + 1 == block_.vectors) {
      sum_over_channels(tile);
    }
  }

  void end_task() const {
    if (!varying_) totals_.store(shares_);
  }

 private:
  void sum_over_tokens(const Tokens& tile, int64_t vector) const {
    for (int64_t n = 0; n < p_.state; ++n) {
      Number sum = terms(n)(0);
      for (int64_t i = 1; i < tile.count; ++i) sum = sum + terms(n)(i);
      totals_[vector * p_.state + n].add(sum);
    }
  }

  void sum_over_channels(const Tokens& tile) const {
    const int64_t rows = p_.state * kParts<Number>;
    for (int64_t row = 0; row < rows; ++row) {
      const Terms<Number> of_state = terms(row / kParts<Number>);
      float* share =
          shares_ + (((tile.item * p_.groups + block_.group) * rows + row) * group_blocks_ + block_.block) * p_.length +
          tile.first;
      for (int64_t first = 0; first < tile.count; first += kLanes) {
        Vec square[kLanes];
        SF_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = part_of(of_state(first + i), row % kParts<Number>);
        store(lane_sums(square), share + first, tile.count - first);
      }
      if (p_.reverse) std::reverse(share, share + tile.count);
    }
  }

  // Lane i of the result is the sum of the lanes of square[i].
  static HWY_INLINE Vec lane_sums(Vec (&square)[kLanes]) {
    transpose(square);
    SF_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      SF_UNROLL for (int i = 0; i < half; ++i) square[i] += square[i + half];
    }
    return square[0];
  }

  const SelectiveScan& p_;
  const Block<Number>& block_;
  int64_t group_blocks_;
  bool varying_;
  Terms<Number> terms_;
  WeightGradient<Number> totals_;
  float* shares_;
};

template <class Number>
class BackwardTask {
 public:
  BackwardTask(const SelectiveScanBackward& p, const ScanBackwardPlan& plan, const Resources& shared,
               const Resources& slab, int64_t index)
      : p_(p),
        block_(p, plan, slab, index),
        states_(as_numbers<Number>(slab[plan.states])),
        dstates_(as_numbers<Number>(slab[plan.dstates])),
        da_(block_, slab[plan.da], block_.vectors * p.state),
        db_(p, block_, plan.group_blocks, p.B.varying, slab[plan.b_terms], slab[plan.db], shared[plan.b_shares]),
        dc_(p, block_, plan.group_blocks, p.C.varying, slab[plan.c_terms], slab[plan.dc], shared[plan.c_shares]),
        a_shares_(shared[plan.a_shares]),
        d_share_(shared[plan.d_shares] + block_.band * p.channels),
        bias_share_(shared[plan.bias_shares] + block_.band * p.channels) {}

  void run() {
    for (int64_t index = block_.first_sequence; index < block_.end_sequence; ++index) run_sequence(index);
    da_.store(a_shares_);
    for (int64_t vector = 0; vector < block_.vectors; ++vector) {
      store(dd_[vector].sum, d_share_ + block_.channel(vector), block_.lanes(vector));
      store(dbias_[vector].sum, bias_share_ + block_.channel(vector), block_.lanes(vector));
    }
    db_.end_task();
    dc_.end_task();
    for (const Tensor* output : {&p_.du, &p_.ddelta, &p_.dz, &p_.out}) block_.clear_spare_tokens(*output);
  }

 private:
  void run_sequence(int64_t index) {
    const Tokens sequence = block_.sequence(index);
    block_.load_states(p_.dfinal_state, index, dstates_);
    for (int64_t t = sequence.tiles() - 1; t >= 0; --t) {
      if (t > 0) {
        block_.load_panel(block_.checkpoint(sequence, t), states_);
      } else {
        block_.load_states(p_.initial_state, index, states_);
      }
      const Tokens tile = sequence.tile(t, p_.reverse);
      block_.load_couplings(tile);
      for (int64_t vector = 0; vector < block_.vectors; ++vector) {
        block_.look_ahead({&p_.delta, &p_.u, &p_.dout, &p_.z, &p_.du, &p_.ddelta, &p_.dz, &p_.out}, tile, vector,
                          t > 0 ? sequence.tile(t - 1, p_.reverse) : Tokens{}, steps_.ahead);
        prepare(tile, vector);
        sweep(tile, vector);
        finish(tile, vector);
      }
    }
    block_.store_states(dstates_, p_.dinitial_state, index);
  }

  void prepare(const Tokens& tile, int64_t vector) {
    steps_.count = tile.count;
    block_.load_steps(p_.delta, tile, vector, steps_, &AdjointStep::x);
    block_.load_steps(p_.u, tile, vector, steps_, &AdjointStep::u);
    block_.load_steps(p_.dout, tile, vector, steps_, &AdjointStep::dout);
    if (p_.z) block_.load_steps(p_.z, tile, vector, steps_, &AdjointStep::z);
    steps_.prepare(block_.load_channels(p_.delta_bias, vector), p_.delta_softplus);
    for (AdjointStep& step : steps_) {
      step.dy = splat(kParts<Number>) * (p_.z ? step.dout * silu(step.z) : step.dout);
      step.dtu = step.dt = zeros();
    }
  }

  void sweep(const Tokens& tile, int64_t vector) {
    db_.begin_vector(tile, vector);
    dc_.begin_vector(tile, vector);
    for_each_sweep<Number>(p_.state, [&](auto states, int64_t n) HWY_ATTR {
      const int64_t at = vector * p_.state + n;
      go_back<states>(steps_, block_.coefficients(vector, n), states_ + at,
                      {dstates_ + at, &da_[at], db_.terms(n), dc_.terms(n)});
    });
    db_.end_vector(tile, vector);
    dc_.end_vector(tile, vector);
  }

  // Leaves du in u, ddelta in x, dz in dout, dD's terms in tu and the output in y, and stores them.
  void finish(const Tokens& tile, int64_t vector) {
    const Vec d = block_.load_channels(p_.D, vector);
    for (AdjointStep& step : steps_) {
      const Vec dungated = step.dy * splat(1.0F / kParts<Number>);
      const Vec dt = mul_add(step.dtu, step.u, step.dt);
      step.x = p_.delta_softplus ? dt * sigmoid(step.x) : dt;
      step.tu = dungated * step.u;
      step.y = mul_add(d, step.u, splat(kParts<Number>) * step.y);
      step.u = mul_add(step.dtu, step.t, dungated * d);
      if (!p_.z) continue;
      const Vec open = sigmoid(step.z);
      step.dout *= step.y * open * mul_add(step.z, splat(1) - open, splat(1));
      if (p_.out) step.y *= silu(step.z);
    }
    add_up(&AdjointStep::tu, dd_[vector]);
    add_up(&AdjointStep::x, dbias_[vector]);
    block_.store_steps(steps_, &AdjointStep::u, p_.du, tile, vector);
    block_.store_steps(steps_, &AdjointStep::x, p_.ddelta, tile, vector);
    if (p_.dz) block_.store_steps(steps_, &AdjointStep::dout, p_.dz, tile, vector);
    if (p_.out) block_.store_steps(steps_, &AdjointStep::y, p_.out, tile, vector);
  }

  // Adds one field of the steps to a total, in runs too short to gather much error.
  void add_up(Vec AdjointStep::* field, Total<Vec>& total) {
    constexpr int64_t kRun = 16;
    for (int64_t first = 0; first < steps_.count; first += kRun) {
      Vec sum = zeros();
      for (int64_t i = first; i < std::min(first + kRun, steps_.count); ++i) sum += steps_[i].*field;
      total.add(sum);
    }
  }

  const SelectiveScanBackward& p_;
  const Block<Number> block_;
  Number* const states_;
  Number* const dstates_;
  const WeightGradient<Number> da_;
  const CouplingGradient<Number> db_, dc_;
  float* const a_shares_;
  float* const d_share_;
  float* const bias_share_;
  Total<Vec> dd_[kMaxScanBlock / kLanes];
  Total<Vec> dbias_[kMaxScanBlock / kLanes];
  Steps<AdjointStep> steps_;
};

constexpr int64_t kSumWidth = 2 * kMaxScanState;  // floats summed at a time; a channel's states always fit

// totals[i] = the sum over the shares of their element i, for i < count. The rest of `totals` is zero.
void sum_shares(const float* first, int64_t shares, int64_t pitch, int64_t count, std::span<float, kSumWidth> totals) {
  std::ranges::fill(totals, 0.0F);
  for (int64_t share = 0; share < shares; ++share) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(load(&totals[i]) + load(first + share * pitch + i, count - i), &totals[i]);
    }
  }
}

// A gradient that is (channels) or (channels, state), from the bands' shares.
void sum_over_bands(const SelectiveScan& p, const ScanPlan& plan, const float* shares, const Tensor& gradient) {
  if (!gradient) return;
  const int64_t states = gradient.rank == 2 ? p.state : 1;
  const int64_t parts = gradient.rank == 2 ? p.parts() : 1;
  const int64_t width = states * parts;
  const int64_t step = kSumWidth / width;
  const int threads = plan.bands > 1 ? plan.threads : 1;
  parallel_for(threads, ceil_div(p.channels, step), [&](int64_t index, int /*worker*/) HWY_ATTR {
    const int64_t first = index * step;
    const int64_t channels = std::min(step, p.channels - first);
    float totals[kSumWidth];
    sum_shares(shares + first * width, plan.bands, p.channels * width, channels * width, totals);
    const float* total = totals;
    for (int64_t c = first; c < first + channels; ++c) {
      for (int64_t n = 0; n < states; ++n) {
        for (int64_t part = 0; part < parts; ++part) gradient.at<float>(c, n)[part] = *total++;
      }
    }
  });
}

// The gradient of a varying B or C, from the blocks' shares.
void sum_over_blocks(const SelectiveScan& p, const ScanPlan& plan, const float* shares, const ScanCoupling& gradient) {
  const int64_t used = used_tokens(p);
  parallel_for(plan.threads, p.batch * p.groups * p.state * p.parts(), [&](int64_t row, int /*worker*/) HWY_ATTR {
    const int64_t state = row / p.parts();
    const int64_t group = state / p.state;
    for (int64_t first = 0; first < p.length; first += kSumWidth) {
      float totals[kSumWidth];
      sum_shares(shares + row * plan.group_blocks * p.length + first, plan.group_blocks, p.length,
                 std::min(kSumWidth, used - first), totals);
      const Strided target = strided(gradient.values, 2, 3, group / p.groups, group % p.groups, state % p.state, first);
      store_row(totals, std::min(kSumWidth, p.length - first), shifted(target, row % p.parts() * gradient.imaginary));
    }
  });
}

void sum_coupling(const SelectiveScan& p, const ScanPlan& plan, const float* shares, const ScanCoupling& gradient) {
  gradient.varying ? sum_over_blocks(p, plan, shares, gradient) : sum_over_bands(p, plan, shares, gradient.values);
}

}  // namespace

void scan_backward(const SelectiveScanBackward& p, const ScanBackwardPlan& plan, const Resources& resources) {
  run_tasks<BackwardTask>(p, plan, resources);
  sum_over_bands(p, plan, resources[plan.a_shares], p.dA);
  sum_over_bands(p, plan, resources[plan.d_shares], p.dD);
  sum_over_bands(p, plan, resources[plan.bias_shares], p.ddelta_bias);
  sum_coupling(p, plan, resources[plan.b_shares], p.dB);
  sum_coupling(p, plan, resources[plan.c_shares], p.dC);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
