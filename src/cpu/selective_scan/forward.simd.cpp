// The forward pass: for each tile of tokens and vector of channels, stage the steps, sweep the states over them and
// gate the result.
#include "cpu/selective_scan/block.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

template <class Number>
class ForwardTask {
 public:
  ForwardTask(const SelectiveScanForward& p, const ScanPlan& plan, const Resources& /*shared*/, const Resources& slab,
              int64_t index)
      : p_(p), block_(p, plan, slab, index), states_(as_numbers<Number>(slab[plan.states])) {}

  void run() {
    for (int64_t index = block_.first_sequence; index < block_.end_sequence; ++index) {
      const Tokens sequence = block_.sequence(index);
      block_.load_states(p_.initial_state, index, states_);
      for (int64_t t = 0; t < sequence.tiles(); ++t) {
        if (t > 0 && p_.checkpoints) block_.store_panel(states_, block_.checkpoint(sequence, t));
        const Tokens tile = sequence.tile(t, p_.reverse);
        block_.load_couplings(tile);
        for (int64_t vector = 0; vector < block_.vectors; ++vector) {
          block_.look_ahead({&p_.delta, &p_.u, &p_.z, &p_.out}, tile, vector, sequence.tile(t + 1, p_.reverse),
                            steps_.ahead);
          prepare(tile, vector);
          sweep(vector);
          finish(tile, vector);
        }
      }
      block_.store_states(states_, p_.final_state, index);
    }
    block_.clear_spare_tokens(p_.out);
  }

 private:
  void prepare(const Tokens& tile, int64_t vector) {
    steps_.count = tile.count;
    block_.load_steps(p_.delta, tile, vector, steps_, &Step::x);
    block_.load_steps(p_.u, tile, vector, steps_, &Step::u);
    steps_.prepare(block_.load_channels(p_.delta_bias, vector), p_.delta_softplus);
  }

  void sweep(int64_t vector) {
    for_each_sweep<Number>(p_.state, [&](auto states, int64_t n) HWY_ATTR {
      const Coefficients<Number> with = block_.coefficients(vector, n);
      Decays<Number, states> decays;
      find_decays(steps_, with.a, decays);
      advance(steps_, decays, with, states_ + vector * p_.state + n, [](auto&&...) {});
    });
  }

  void finish(const Tokens& tile, int64_t vector) {
    if (p_.z) block_.load_steps(p_.z, tile, vector, steps_, &Step::z);
    const Vec d = block_.load_channels(p_.D, vector);
    for (Step& step : steps_) {
      const Vec y = mul_add(d, step.u, splat(kParts<Number>) * step.y);
      step.y = p_.z ? y * silu(step.z) : y;
    }
    block_.store_steps(steps_, &Step::y, p_.out, tile, vector);
  }

  const SelectiveScanForward& p_;
  const Block<Number> block_;
  Number* const states_;
  Steps<Step> steps_;
};

}  // namespace

void scan_forward(const SelectiveScanForward& p, const ScanPlan& plan, const Resources& resources) {
  run_tasks<ForwardTask>(p, plan, resources);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
