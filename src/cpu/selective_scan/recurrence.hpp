// The recurrence over one tile of tokens and one vector of channels, on staged data.
#pragma once

#include <type_traits>

#include "cpu/selective_scan/decays.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// B or C, from some state on.
template <class Number>
struct Coupling {
  const float* tile;    // (state, parts, kScanTile) if it varies, else null
  const Number* panel;  // (state) if it is constant

  // Calls use(k, value) for the first states at one step.
  template <int kStates, class Use>
  HWY_INLINE void each(int64_t step, const Use& use) const {
    if (HWY_LIKELY(tile != nullptr)) {
      SF_UNROLL for (int k = 0; k < kStates; ++k) {
        use(k, splat_number<Number>(tile + k * kParts<Number> * kScanTile + step, kScanTile));
      }
    } else {
      SF_UNROLL for (int k = 0; k < kStates; ++k) use(k, panel[k]);
    }
  }
};

// What a sweep's states are multiplied by.
template <class Number>
struct Coefficients {
  const Number* a;
  Coupling<Number> b, c;
};

// Calls sweep(count, first) until every state has been in a sweep; `count` is a std::integral_constant.
template <class Number, class Sweep>
HWY_INLINE void for_each_sweep(int64_t states, const Sweep& sweep) {
  int64_t first = 0;
  if constexpr (kParts<Number> == 1) {
    for (; first + kScanSweepStates <= states; first += kScanSweepStates) {
      sweep(std::integral_constant<int, kScanSweepStates>{}, first);
    }
  }
  for (; first < states; ++first) sweep(std::integral_constant<int, 1>{}, first);
}

// Takes `states` through the steps, and adds what they give to each y. Calls record(i, k, h) on the way.
template <class AnyStep, class Number, int kStates, class Record>
HWY_NOINLINE void advance(Steps<AnyStep>& steps, const Decays<Number, kStates>& decays, Coefficients<Number> with,
                          Number* states, Record record) {
  Number h[kStates];
  SF_UNROLL for (int k = 0; k < kStates; ++k) h[k] = states[k];
  for (int64_t i = 0, count = steps.count; i < count; ++i) {
    const Vec tu = steps[i].tu;
    with.b.template each<kStates>(i, [&](int k, Number b) HWY_ATTR { h[k] = mul_add(decays[i][k], h[k], tu * b); });
    SF_UNROLL for (int k = 0; k < kStates; ++k) record(i, k, h[k]);
    Vec y = zeros();
    with.c.template each<kStates>(i, [&](int k, Number c) HWY_ATTR { y = real_mul_add(c, h[k], y); });
    steps[i].y += y;
  }
  SF_UNROLL for (int k = 0; k < kStates; ++k) states[k] = h[k];
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
