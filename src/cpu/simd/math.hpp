// Elementary functions of vectors. Each gives NaN for NaN, and the right limit at the infinities.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/simd/vec.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return mul_add(polynomial(x, rest...), x, splat(c0));
  }
}

// exp2 in place, for values known to be at most 128, which saves an instruction. One result is a chain of 40 cycles,
// more than a core can look past, so a loop that does little else should take several vectors through it in step.
template <int kCount>
HWY_INLINE void exp2_bounded(Vec (&x)[kCount]) {
  constexpr float kCoefficients[] = {0.0013264727F, 0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F};
  Vec whole[kCount];
  Vec series[kCount];
#if HWY_TARGET == HWY_AVX3  // it has instructions for x - round(x) and for scaling by 2^n, and they take any value
  constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  SF_UNROLL for (int i = 0; i < kCount; ++i) whole[i] = x[i];
  SF_UNROLL for (int i = 0; i < kCount; ++i) x[i] = Vec{_mm512_reduce_ps(x[i].raw, kToNearest)};
  SF_UNROLL for (int i = 0; i < kCount; ++i) whole[i] -= x[i];
#else
  // Floats near 1.5 * 2^23 are whole numbers, so the sum holds round(x) plus the exponent bias in its low bits.
  const Vec shifter = splat(0x1.8p23F + 127);
  SF_UNROLL for (int i = 0; i < kCount; ++i) x[i] = at_least(x[i], splat(-127));
  SF_UNROLL for (int i = 0; i < kCount; ++i) whole[i] = x[i] + shifter;
  SF_UNROLL for (int i = 0; i < kCount; ++i) x[i] -= whole[i] - shifter;
#endif
  SF_UNROLL for (int i = 0; i < kCount; ++i) series[i] = splat(kCoefficients[0]);
  SF_UNROLL for (int term = 1; term < 6; ++term) {
    SF_UNROLL for (int i = 0; i < kCount; ++i) series[i] = mul_add(series[i], x[i], splat(kCoefficients[term]));
  }
#if HWY_TARGET == HWY_AVX3
  SF_UNROLL for (int i = 0; i < kCount; ++i) x[i] = Vec{_mm512_maskz_scalef_ps(0xffff, series[i].raw, whole[i].raw)};
#else
  SF_UNROLL for (int i = 0; i < kCount; ++i) x[i] = series[i] * from_bits(hn::ShiftLeft<23>(to_bits(whole[i])));
#endif
}

HWY_INLINE Vec exp2_bounded(Vec x) {
  Vec one[] = {x};
  exp2_bounded(one);
  return one[0];
}

// 2^x to a relative error of 2.5e-7, and exact for whole x. Below -126 it may be zero, and from 127.5 infinite.
HWY_INLINE Vec exp2(Vec x) { return exp2_bounded(HWY_TARGET == HWY_AVX3 ? x : at_most(x, splat(128))); }

// The rounding of the product adds 7e-8 |x| to the relative error.
HWY_INLINE Vec exp(Vec x) { return exp2(x * splat(kLog2E)); }

// log(1 + x) for x from -0.5 to 1, as the series of 2 atanh(x / (2 + x)).
HWY_INLINE Vec log1p_near_zero(Vec x) {
  const Vec s = x / (x + splat(2));
  return s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11, 2.0F / 13);
}

// The natural logarithm, to a relative error of 3e-7. A subnormal counts as zero.
HWY_INLINE Vec log(Vec x) {
  const IntVec bits = hn::BitCast(kI32, x);
  const IntVec exponent = hn::ShiftRight<23>(bits - hn::BitCast(kI32, splat(std::numbers::sqrt2_v<float> / 2)));
  const Vec mantissa = hn::BitCast(kF32, bits - hn::ShiftLeft<23>(exponent));
  Vec y = mul_add(hn::ConvertTo(kF32, exponent), splat(kLn2), log1p_near_zero(mantissa - splat(1)));
  y = hn::IfThenElse(x < splat(kInfinity), y, x);
  y = hn::IfThenElse(x < splat(std::numeric_limits<float>::min()), splat(-kInfinity), y);
  return hn::IfThenElse(x < zeros(), splat(std::numeric_limits<float>::quiet_NaN()), y);
}

// log(1 + e^x), with a small relative error in both tails.
HWY_INLINE Vec softplus(Vec x) {
  return at_least(x, zeros()) + log1p_near_zero(exp2_bounded(hn::Abs(x) * splat(-kLog2E)));
}

HWY_INLINE Vec sigmoid(Vec x) { return splat(1) / (splat(1) + exp2(x * splat(-kLog2E))); }

// x * sigmoid(x). As in PyTorch, it is NaN at minus infinity.
HWY_INLINE Vec silu(Vec x) { return x / (splat(1) + exp2(x * splat(-kLog2E))); }

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
