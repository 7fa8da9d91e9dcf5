// A scan's states are a Vec or a Complex, with a channel in each lane. Both have the operations below, so the
// recurrence and its adjoint are each written once.
#pragma once

#include <hwy/contrib/math/math-inl.h>

#include "cpu/simd/math.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

struct Complex {
  Vec re, im;
};

template <class Number>
inline constexpr int64_t kParts = sizeof(Number) / sizeof(Vec);

// The value in every lane. Its imaginary part, if any, is `imaginary` floats further on.
template <class Number>
HWY_INLINE Number splat_number(const float* value, int64_t imaginary) {
  if constexpr (kParts<Number> == 1) {
    return splat(value[0]);
  } else {
    return {splat(value[0]), splat(value[imaginary])};
  }
}

HWY_INLINE Vec part_of(Vec a, int64_t /*part*/) { return a; }
HWY_INLINE Vec part_of(Complex a, int64_t part) { return part == 0 ? a.re : a.im; }

HWY_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
HWY_INLINE Complex operator*(Vec a, Complex b) { return {a * b.re, a * b.im}; }

HWY_INLINE Complex operator*(Complex a, Complex b) {
  return {hn::NegMulAdd(a.im, b.im, a.re * b.re), mul_add(a.im, b.re, a.re * b.im)};
}

HWY_INLINE Complex mul_add(Vec a, Complex b, Complex c) { return {mul_add(a, b.re, c.re), mul_add(a, b.im, c.im)}; }
HWY_INLINE Complex mul_add(Complex a, Complex b, Complex c) { return a * b + c; }

HWY_INLINE Vec conj(Vec a) { return a; }
HWY_INLINE Complex conj(Complex a) { return {a.re, hn::Neg(a.im)}; }

// Re(a b) + c.
HWY_INLINE Vec real_mul_add(Vec a, Vec b, Vec c) { return mul_add(a, b, c); }
HWY_INLINE Vec real_mul_add(Complex a, Complex b, Vec c) { return hn::NegMulAdd(a.im, b.im, mul_add(a.re, b.re, c)); }

// A as decays() takes it: with the real part in base 2.
HWY_INLINE Vec rate_of(Vec a) { return a * splat(kLog2E); }
HWY_INLINE Complex rate_of(Complex a) { return {rate_of(a.re), a.im}; }

// Replaces each x by 2^x. It differs from exp2() in two ways. A state is the product of hundreds of decays near 1, in
// which any bias adds up, so the polynomial has one more term and is off by under 1e-8. And the vectors go through
// each stage together, because one chain is longer than a core can see past.
template <int kCount>
HWY_INLINE void exp2_each(Vec (&x)[kCount]) {
  constexpr int kDegree = 6;
  constexpr float kTerms[] = {1.0F, 0.6931472F, 0.2402265F, 0.05550366F, 0.009618083F, 0.0013388069F, 0.00015453876F};
  const Vec shifter = splat(0x1.8p23F + 127);
  Vec shifted[kCount];
  Vec sum[kCount];
  SF_UNROLL for (int k = 0; k < kCount; ++k) x[k] = at_most(at_least(x[k], splat(-127)), splat(128));
  SF_UNROLL for (int k = 0; k < kCount; ++k) shifted[k] = x[k] + shifter;
  SF_UNROLL for (int k = 0; k < kCount; ++k) x[k] -= shifted[k] - shifter;
  SF_UNROLL for (int k = 0; k < kCount; ++k) sum[k] = splat(kTerms[kDegree]);
  SF_UNROLL for (int term = kDegree - 1; term >= 0; --term) {
    SF_UNROLL for (int k = 0; k < kCount; ++k) sum[k] = mul_add(sum[k], x[k], splat(kTerms[term]));
  }
  SF_UNROLL for (int k = 0; k < kCount; ++k) x[k] = sum[k] * from_bits(hn::ShiftLeft<23>(to_bits(shifted[k])));
}

// exp(t A) for several states.
template <int kStates>
HWY_INLINE void decays(Vec t, const Vec (&rates)[kStates], Vec (&result)[kStates]) {
  SF_UNROLL for (int k = 0; k < kStates; ++k) result[k] = t * rates[k];
  exp2_each(result);
}

template <int kStates>
HWY_INLINE void decays(Vec t, const Complex (&rates)[kStates], Complex (&result)[kStates]) {
  SF_UNROLL for (int k = 0; k < kStates; ++k) {
    const Vec angle = t * rates[k].im;
    Vec size[] = {t * rates[k].re};
    exp2_each(size);
    result[k] = size[0] * Complex{hn::Cos(kF32, angle), hn::Sin(kF32, angle)};
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
