// The recurrence's gradients over one tile of tokens and one vector of channels, on staged data.
#pragma once

#include "cpu/selective_scan/recurrence.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// A sum over all of a task's tokens. It is compensated (Kahan), so that its error does not grow with the length.
template <class Number>
struct Total {
  Number sum;
  Number excess;

  HWY_INLINE Total() : sum(zero_number<Number>()), excess(sum) {}

  HWY_INLINE void add(Number term) {
    const Number corrected = term - excess;
    const Number next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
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
  Number* states;    // comes in as the gradient of the states after the tile, and leaves as that of those before it
  Total<Number>* a;  // added to, as are the terms
  Terms<Number> b, c;
};

// Takes `states` through the steps once more, keeping each decay and state, and then goes back over them. Dividing by
// the decays would need no memory, but fails wherever one is tiny.
template <int kStates, class Number>
HWY_NOINLINE void go_back(Steps<AdjointStep>& steps, Coefficients<Number> with, Number* states,
                          Gradients<Number> gradients) {
  Decays<Number, kStates> decays;
  find_decays(steps, with.a, decays);
  Number before[kScanTile + 1][kStates];
  SF_UNROLL for (int k = 0; k < kStates; ++k) before[0][k] = states[k];
  advance(steps, decays, with, states, [&before, &steps, dc = gradients.c](int64_t i, int k, Number h) HWY_ATTR {
    before[i + 1][k] = h;
    dc(i, k) = mul_add(steps[i].dy, conj(h), dc(i, k));
  });

  Number dh[kStates];
  Number da[kStates];
  SF_UNROLL for (Number& each : da) each = zero_number<Number>();
  SF_UNROLL for (int k = 0; k < kStates; ++k) dh[k] = gradients.states[k];
  Prefetcher::Queue lines = steps.ahead.queue();
  for (int64_t i = steps.count - 1; i >= 0; --i) {
    lines.fetch_one();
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
      dh[k] = dh[k] * conj(decays[i][k]);
      const Number dexponent = dh[k] * conj(before[i][k]);
      da[k] = mul_add(t, dexponent, da[k]);
      dt = real_mul_add(conj(with.a[k]), dexponent, dt);
    }
    steps[i].dt += dt;
  }
  steps.ahead.queue() = lines;
  SF_UNROLL for (int k = 0; k < kStates; ++k) {
    gradients.states[k] = dh[k];
    gradients.a[k].add(da[k]);
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
