// Moves one vector between registers and memory that holds float, Float16 or BFloat16, at any alignment.
// Stores round to nearest, ties to even. Infinities, NaN and subnormals survive both ways.
#pragma once

#include <cstdint>

#include "cpu/element.hpp"
#include "cpu/simd/vec.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace detail {

inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kU16;
inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kF16;

HWY_INLINE BitsVec bits(uint32_t value) { return hn::Set(kU32, value); }
HWY_INLINE BitsVec load_widened(const uint16_t* source) { return hn::PromoteTo(kU32, hn::LoadU(kU16, source)); }

HWY_INLINE void store_narrowed(BitsVec values, uint16_t* target) {
  hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, values)), kU16, target);
}

HWY_INLINE BitsVec choose(Mask mask, BitsVec yes, BitsVec no) {
  return hn::IfThenElse(hn::RebindMask(kU32, mask), yes, no);
}

// Drops the low kCount bits. Adding just under half, plus the lowest bit that stays, rounds ties to even.
template <int kCount>
HWY_INLINE BitsVec round_off(BitsVec x) {
  return hn::ShiftRight<kCount>(x + bits((1U << (kCount - 1)) - 1) + (hn::ShiftRight<kCount>(x) & bits(1)));
}

}  // namespace detail

HWY_INLINE Vec load(const float* source) { return hn::LoadU(kF32, source); }
HWY_INLINE void store(Vec x, float* target) { hn::StoreU(x, kF32, target); }

HWY_INLINE Vec load(const BFloat16* source) {
  return from_bits(hn::ShiftLeft<16>(detail::load_widened(&source->bits)));
}

HWY_INLINE void store(Vec x, BFloat16* target) {
  using namespace detail;
  store_narrowed(choose(x == x, round_off<16>(to_bits(x)), bits(0x7fc0)), &target->bits);
}

#if HWY_TARGET == HWY_SSE4
// SSE4 has no conversion instructions, and Highway's stand-ins neither round nor keep infinities.

HWY_INLINE Vec load(const Float16* source) {
  using namespace detail;
  const BitsVec half = load_widened(&source->bits);
  const BitsVec rebias = bits((127 - 15) << 23);
  const Vec normal = from_bits(hn::ShiftLeft<13>(half & bits(0x7fff)) + rebias);
  const Vec subnormal = mul_add(normal, splat(2), splat(-0x1p-14F));
  const Vec finite = hn::IfThenElse(normal < splat(0x1p-14F), subnormal, normal);
  const BitsVec magnitude = choose(normal < splat(0x1p16F), to_bits(finite), to_bits(normal) + rebias);
  return from_bits(magnitude | hn::ShiftLeft<16>(half & bits(0x8000)));
}

HWY_INLINE void store(Vec x, Float16* target) {
  using namespace detail;
  const Vec size = hn::Min(hn::Abs(x), splat(0x1p16F));  // 2^16 comes out as infinity
  const BitsVec normal = round_off<13>(to_bits(size) - bits((127 - 15) << 23));
  const BitsVec subnormal = to_bits(size + splat(0.5F)) - to_bits(splat(0.5F));  // floats near 0.5 are 2^-24 apart
  const BitsVec magnitude = choose(x == x, choose(size < splat(0x1p-14F), subnormal, normal), bits(0x7e00));
  store_narrowed(magnitude | (hn::ShiftRight<16>(to_bits(x)) & bits(0x8000)), &target->bits);
}

#else

HWY_INLINE Vec load(const Float16* source) {
  return hn::PromoteTo(kF32, hn::BitCast(detail::kF16, hn::LoadU(detail::kU16, &source->bits)));
}

HWY_INLINE void store(Vec x, Float16* target) {
  hn::StoreU(hn::BitCast(detail::kU16, hn::DemoteTo(detail::kF16, x)), detail::kU16, &target->bits);
}

#endif

namespace detail {

template <class T>
HWY_NOINLINE void copy_lanes(const T* source, int64_t source_stride, int64_t count, T* target, int64_t target_stride) {
  for (int64_t i = 0; i < count && i < kLanes; ++i) target[i * target_stride] = source[i * source_stride];
}

}  // namespace detail

// The first `count` lanes (all, if it is larger) from elements `stride` apart, and zero in the others. Nothing else
// is read. Only a whole, dense vector is fast: for rows that may be strided, see tile.hpp.
template <class T>
HWY_INLINE Vec load(const T* source, int64_t count, int64_t stride = 1) {
  if (HWY_LIKELY(count >= kLanes && stride == 1)) return load(source);
  T lanes[kLanes] = {};
  detail::copy_lanes(source, stride, count, lanes, 1);
  return load(lanes);
}

template <class T>
HWY_INLINE void store(Vec x, T* target, int64_t count, int64_t stride = 1) {
  if (HWY_LIKELY(count >= kLanes && stride == 1)) return store(x, target);
  T lanes[kLanes];
  store(x, lanes);
  detail::copy_lanes(lanes, 1, count, target, stride);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
