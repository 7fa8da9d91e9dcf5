// Vectors of float for the ISA that this *.simd.cpp file is being compiled for.
//
// A kernel file includes everything it needs and then reads:
//
//     HWY_BEFORE_NAMESPACE();
//     namespace sf::cpu::SF_ISA {
//     void twice(float* x) { store(load(x) * splat(2), x); }
//     }
//     HWY_AFTER_NAMESPACE();
//
// Arithmetic and comparisons are operators; Highway's other operations are in hn::. Use only those that release 1.0.3
// has. A lambda that touches vectors needs HWY_ATTR after its parameters. `Vec x = {}` leaves x uninitialised on
// NEON: use zeros().
#pragma once

#include <hwy/highway.h>

#include <cstdint>

// Before a loop of constant length over an array of vectors, which stays in registers only if the loop is unrolled.
#if HWY_COMPILER_MSVC
#define SF_UNROLL
#else
#define SF_UNROLL _Pragma("GCC unroll 32")
#endif

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kLanes = HWY_LANES(float);
inline constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;

using Vec = hn::Vec<hn::ScalableTag<float>>;
using IntVec = hn::Vec<hn::ScalableTag<int32_t>>;
using BitsVec = hn::Vec<hn::ScalableTag<uint32_t>>;
using Mask = hn::Mask<hn::ScalableTag<float>>;

HWY_INLINE Vec zeros() { return hn::Zero(kF32); }
HWY_INLINE Vec splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE BitsVec to_bits(Vec x) { return hn::BitCast(kU32, x); }
HWY_INLINE Vec from_bits(BitsVec bits) { return hn::BitCast(kF32, bits); }

// a * b + c, fused on every ISA but SSE4.
HWY_INLINE Vec mul_add(Vec a, Vec b, Vec c) { return hn::MulAdd(a, b, c); }

HWY_INLINE float sum_of_lanes(Vec x) { return hn::GetLane(hn::SumOfLanes(kF32, x)); }
HWY_INLINE float max_of_lanes(Vec x) { return hn::GetLane(hn::MaxOfLanes(kF32, x)); }

// Bounds that keep a NaN in x. What hn::Max and hn::Min do with one differs between ISAs.
HWY_INLINE Vec at_least(Vec x, Vec low) { return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(x < low, low, x); }
HWY_INLINE Vec at_most(Vec x, Vec high) { return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(x > high, high, x); }

// Transposes a square of kLanes vectors.
HWY_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  Vec mixed[kLanes];
  if constexpr (kLanes == 8) {
    // AVX2 is slow to cross the middle of a vector, so transpose the four quarters and then exchange two of them.
    SF_UNROLL for (int i = 0; i < kLanes; i += 4) {
      const Vec low02 = hn::InterleaveLower(kF32, rows[i], rows[i + 2]);
      const Vec low13 = hn::InterleaveLower(kF32, rows[i + 1], rows[i + 3]);
      const Vec high02 = hn::InterleaveUpper(kF32, rows[i], rows[i + 2]);
      const Vec high13 = hn::InterleaveUpper(kF32, rows[i + 1], rows[i + 3]);
      mixed[i] = hn::InterleaveLower(kF32, low02, low13);
      mixed[i + 1] = hn::InterleaveUpper(kF32, low02, low13);
      mixed[i + 2] = hn::InterleaveLower(kF32, high02, high13);
      mixed[i + 3] = hn::InterleaveUpper(kF32, high02, high13);
    }
    SF_UNROLL for (int i = 0; i < kHalf; ++i) {
      rows[i] = hn::ConcatLowerLower(kF32, mixed[i + kHalf], mixed[i]);
      rows[i + kHalf] = hn::ConcatUpperUpper(kF32, mixed[i + kHalf], mixed[i]);
    }
  } else {
    // Each round rotates the bits of an element's (row, lane) index by one.
    SF_UNROLL for (int round = 1; round < kLanes; round *= 2) {
      SF_UNROLL for (int64_t i = 0; i < kHalf; ++i) {
        mixed[i] = hn::ConcatEven(kF32, rows[2 * i + 1], rows[2 * i]);
        mixed[i + kHalf] = hn::ConcatOdd(kF32, rows[2 * i + 1], rows[2 * i]);
      }
      SF_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
