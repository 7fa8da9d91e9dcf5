// exp(t A) for each step and state of a sweep, which is most of the forward pass's arithmetic. It has a loop to itself
// because, joined to the recurrence, it is a longer chain than a core can see past and needs more than 16 registers.
#pragma once

#include <hwy/contrib/math/math-inl.h>

#include "cpu/selective_scan/number.hpp"
#include "cpu/selective_scan/steps.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

template <class Number, int kStates>
using Decays = Number[kScanTile][kStates];

// 2^(t rate) for each rate, where the products are within +-126. The rates go through each stage together.
template <int kCount>
HWY_INLINE void powers_of_two(Vec t, const Vec (&rates)[kCount], Vec (&powers)[kCount]) {
  // 2^x for |x| <= 0.5, to 6e-9. That is one term more than exp2() has, because a state is the product of hundreds of
  // decays near 1, in which any bias adds up.
  constexpr int kDegree = 6;
  constexpr float kTerms[] = {1.0F, 0.6931472F, 0.2402265F, 0.05550366F, 0.009618083F, 0.0013388069F, 0.00015453876F};
  const Vec shifter = splat(0x1.8p23F + 127);  // as in exp2()
  Vec whole[kCount];
  Vec fraction[kCount];
  Vec sum[kCount];
  SF_UNROLL for (int k = 0; k < kCount; ++k) whole[k] = mul_add(t, rates[k], shifter);
  SF_UNROLL for (int k = 0; k < kCount; ++k) fraction[k] = mul_add(t, rates[k], shifter - whole[k]);
  SF_UNROLL for (int k = 0; k < kCount; ++k) sum[k] = splat(kTerms[kDegree]);
  SF_UNROLL for (int term = kDegree - 1; term >= 0; --term) {
    SF_UNROLL for (int k = 0; k < kCount; ++k) sum[k] = mul_add(sum[k], fraction[k], splat(kTerms[term]));
  }
  SF_UNROLL for (int k = 0; k < kCount; ++k) powers[k] = sum[k] * from_bits(hn::ShiftLeft<23>(to_bits(whole[k])));
}

template <class AnyStep, int kStates>
HWY_NOINLINE void find_decays(Steps<AnyStep>& steps, const Vec* a, Decays<Vec, kStates>& decays) {
  const int64_t count = steps.count;
  Vec rates[kStates];
  Vec largest_rate = zeros();
  SF_UNROLL for (int k = 0; k < kStates; ++k) {
    rates[k] = a[k] * splat(kLog2E);
    largest_rate = at_least(largest_rate, hn::Abs(rates[k]));
  }
  Prefetcher::Queue lines = steps.ahead.queue();
  for (int64_t i = 0; i < count; ++i) {
    lines.fetch_one();
    powers_of_two(steps[i].t, rates, decays[i]);
  }
  steps.ahead.queue() = lines;

  // Mending what was out of range afterwards spares most tiles two clamps for each decay.
  const Vec limit = splat(126);
  if (hn::AllTrue(kF32, largest_rate * steps.largest_t <= limit)) return;
  for (int64_t i = 0; i < count; ++i) {
    SF_UNROLL for (int k = 0; k < kStates; ++k) {
      const Vec exponent = steps[i].t * rates[k];
      decays[i][k] = hn::IfThenElse(exponent > limit, splat(kInfinity),
                                    hn::IfThenZeroElse(exponent < hn::Neg(limit), decays[i][k]));
    }
  }
}

template <class AnyStep>
void find_decays(Steps<AnyStep>& steps, const Complex* a, Decays<Complex, 1>& decays) {
  Decays<Vec, 1> sizes;
  find_decays(steps, &a->re, sizes);
  for (int64_t i = 0; i < steps.count; ++i) {
    const Vec angle = steps[i].t * a->im;
    decays[i][0] = sizes[i][0] * Complex{hn::Cos(kF32, angle), hn::Sin(kF32, angle)};
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
