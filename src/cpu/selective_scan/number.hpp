// A scan's states are a Vec or a Complex, with a channel in each lane. Both have the operations below, so the
// recurrence and its adjoint are each written once.
#pragma once

#include <type_traits>

#include "cpu/simd/vec.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

struct Complex {
  Vec re, im;
};

template <class Number>
inline constexpr int64_t kParts = std::is_same_v<Number, Complex> ? 2 : 1;

// The value in every lane. Its imaginary part, if any, is `imaginary` floats further on.
template <class Number>
HWY_INLINE Number splat_number(const float* value, int64_t imaginary) {
  if constexpr (kParts<Number> == 1) {
    return splat(value[0]);
  } else {
    return {splat(value[0]), splat(value[imaginary])};
  }
}

template <class Number>
HWY_INLINE Number zero_number() {
  constexpr float kZero = 0;
  return splat_number<Number>(&kZero, 0);
}

HWY_INLINE Vec part_of(Vec a, int64_t /*part*/) { return a; }
HWY_INLINE Vec part_of(Complex a, int64_t part) { return part == 0 ? a.re : a.im; }

HWY_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
HWY_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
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

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
