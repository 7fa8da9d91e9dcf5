// The recurrence's gradients over one tile of tokens and one vector of channels, on staged data.
#pragma once

#include "cpu/selective_scan/recurrence.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

struct AdjointStep {
  Vec t, tu, y;  // as in Step
  Vec dy;        // the gradient of y
  Vec dtu, dt;   // those of t u, and of t through the decays, summed over the states swept so far
  Vec x;         // delta + bias
  Vec u, z;
  Vec dout;
};

// A tile's terms of dB or dC, before they are summed over channels (if it varies) or over tokens (if it does not).
// The states of a sweep lie side by side, so that it reads and writes one stream.
template <class Number>
struct Terms {
  Number* values;  // (sweeps, kScanTile, kScanSweepStates)

  Terms from(int64_t state) const {
    const int64_t within = state % kScanSweepStates;
    return {values + (state - within) * kScanTile + within};
  }

  Number& operator()(int64_t step, int k = 0) const { return values[step * kScanSweepStates + k]; }
};

// Where a sweep's gradients go.
template <class Number>
struct Gradients {
  Number* states;  // comes in as the gradient of the states after the tile, and leaves as that of those before it
  Number* a;       // added to, as are the terms
  Terms<Number> b, c;
};

// Takes `states` through the steps once more, keeping each decay and state, and then goes back over them. Dividing by
// the decays would need no memory, but fails wherever one is tiny.
template <int kStates, class Number>
HWY_NOINLINE void go_back(AdjointStep* steps, int64_t count, Coefficients<Number> with, Number* states,
                          Gradients<Number> gradients) {
  struct Trail {
    Number before[kStates];
    Number decay[kStates];
  } trail[kScanTile + 1];
  SF_UNROLL for (int k = 0; k < kStates; ++k) trail[0].before[k] = states[k];
  advance<kStates>(steps, count, with, states,
                   [&trail, steps, dc = gradients.c](int64_t i, int k, Number decay, Number h) HWY_ATTR {
                     trail[i].decay[k] = decay;
                     trail[i + 1].before[k] = h;
                     dc(i, k) = mul_add(steps[i].dy, conj(h), dc(i, k));
                   });

  Number dh[kStates];
  Number da[kStates] = {};
  SF_UNROLL for (int k = 0; k < kStates; ++k) dh[k] = gradients.states[k];
  for (int64_t i = count - 1; i >= 0; --i) {
    const Vec dy = steps[i].dy;
    with.c.template each<kStates>(i, [&](int k, Number value) HWY_ATTR { dh[k] = mul_add(dy, conj(value), dh[k]); });
    Vec dtu = zeros();
    with.b.template each<kStates>(i,
                                  [&](int k, Number value) HWY_ATTR { dtu = real_mul_add(conj(value), dh[k], dtu); });
    steps[i].dtu += dtu;

    const Vec t = steps[i].t;
    const Vec tu = steps[i].tu;
    Vec dt = zeros();
    SF_UNROLL for (int k = 0; k < kStates; ++k) {
      gradients.b(i, k) = mul_add(tu, dh[k], gradients.b(i, k));
      dh[k] = dh[k] * conj(trail[i].decay[k]);
      const Number dexponent = dh[k] * conj(trail[i].before[k]);
      da[k] = mul_add(t, dexponent, da[k]);
      dt = real_mul_add(conj(with.a[k]), dexponent, dt);
    }
    steps[i].dt += dt;
  }
  SF_UNROLL for (int k = 0; k < kStates; ++k) {
    gradients.states[k] = dh[k];
    gradients.a[k] = gradients.a[k] + da[k];
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
