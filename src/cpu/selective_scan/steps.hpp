// A tile of tokens for one vector of channels, as the sweeps see it.
#pragma once

#include <cstdint>

#include "cpu/prefetcher.hpp"
#include "cpu/selective_scan/plan.hpp"
#include "cpu/simd/math.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// One token of the forward pass.
struct Step {
  Vec t;   // the step size
  Vec tu;  // t u
  Vec y;   // Re(C h), summed over the states swept so far
  Vec x;   // delta + bias
  Vec u, z;
};

// One token of the backward pass.
struct AdjointStep {
  Vec t, tu, y;  // as in Step
  Vec dy;        // the gradient of y
  Vec dtu, dt;   // those of t u, and of t through the decays, summed over the states swept so far
  Vec x, u, z, dout;
};

// In the order of the scan, whichever way that runs through memory.
template <class AnyStep>
struct Steps {
  AnyStep* begin() { return all; }
  AnyStep* end() { return all + count; }
  AnyStep& operator[](int64_t index) { return all[index]; }

  // Readies the steps for the sweeps, once each x holds delta and each u is loaded.
  void prepare(Vec bias, bool through_softplus) {
    if (through_softplus) {
      // softplus() in two loops, each short enough for a core to overlap its iterations.
      for (AnyStep& step : *this) {
        step.x += bias;
        step.t = exp2_bounded(hn::Abs(step.x) * splat(-kLog2E));
      }
      for (AnyStep& step : *this) step.t = at_least(step.x, zeros()) + log1p_near_zero(step.t);
    } else {
      for (AnyStep& step : *this) step.t = step.x + bias;
    }
    Vec largest = zeros();
    for (AnyStep& step : *this) {
      largest = at_least(largest, hn::Abs(step.t));
      step.tu = step.t * step.u;
      step.y = zeros();
    }
    largest_t = largest;
  }

  AnyStep all[kScanTile];
  Vec largest_t;  // in magnitude
  int64_t count;
  Prefetcher ahead;
};

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
