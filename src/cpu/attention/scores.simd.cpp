#include "cpu/attention/scores.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// Where a mask or a bias holds a row's element for `key`.
template <class T>
const T* entry(const Tensor& tensor, const AttentionSequence& sequence, UnitRow row, int64_t key) {
  return tensor.at<const T>(sequence.queries.batch, row.head, sequence.queries.first + row.query,
                            sequence.keys.first + key);
}

template <class Bits>
bool is_all(Bits value, const Tensor& tensor, const AttentionUnit& unit, Range rows, Range keys) {
  const int64_t stride = tensor.strides[3];
  const Bits* previous = nullptr;
  for (const UnitRow row : unit.each(rows)) {
    const Bits* first = entry<Bits>(tensor, unit.sequence(), row, keys.begin);
    if (first == previous) continue;
    if (*first != value) return false;
    Bits differences = 0;
    if (stride == 1) {
      for (int64_t i = 0; i < keys.size(); ++i) differences |= first[i] ^ value;
    } else {
      for (int64_t i = 0; i < keys.size(); ++i) differences |= first[i * stride] ^ value;
    }
    if (differences != 0) return false;
    previous = first;
  }
  return true;
}

// With x = |score| / cap, tanh x is x (1 - r) for a convergent r of Lambert's continued fraction, or from 1.25 on
// 1 - r for r = 2 / (e^2x + 1). Either way r is a small correction, so its own error matters little.
void cap_row(float* scores, int64_t keys, float cap, float* slopes) {
  const Vec inverse = splat(std::min(1 / cap, std::numeric_limits<float>::max()));
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Vec score = load(scores + key);
    const Vec x = hn::Abs(score) * inverse;
    const Vec z = x * x;
    const Mask is_small = x < splat(1.25F);
    const Vec numerator = hn::IfThenElse(is_small, z * polynomial(z, 45045.0F, 2772.0F, 27.0F), splat(2));
    const Vec r = numerator / hn::IfThenElse(is_small, polynomial(z, 135135.0F, 62370.0F, 3150.0F, 28.0F),
                                             exp2(x * splat(2 * kLog2E)) + splat(1));
    const Vec base = hn::IfThenElse(is_small, score, hn::CopySign(splat(cap), score));
    store(hn::NegMulAdd(base, r, base), scores + key);
    if (slopes == nullptr) continue;
    const Vec tanh = hn::NegMulAdd(x, r, x);
    store(hn::IfThenElse(is_small, hn::NegMulAdd(tanh, tanh, splat(1)), r * (splat(2) - r)), slopes + key);
  }
}

template <class T>
void add_bias(float* scores, int64_t keys, const T* bias, int64_t stride) {
  for (int64_t key = 0; key < keys; key += kLanes) {
    store(load(scores + key) + load(bias + key * stride, keys - key, stride), scores + key);
  }
}

// `distance` is the first key's index less the query's position.
void add_alibi(float* scores, int64_t keys, float slope, int64_t distance) {
  const Vec lanes = hn::Iota(kF32, 0);
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Vec distances = hn::Abs(splat(static_cast<float>(distance + key)) + lanes);
    store(hn::NegMulAdd(splat(slope), distances, load(scores + key)), scores + key);
  }
}

void apply_mask(float* scores, int64_t keys, const uint8_t* mask, int64_t stride) {
  constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> kU8;
  int64_t key = 0;
  for (; stride == 1 && key + kLanes <= keys; key += kLanes) {
    const Mask hidden = hn::RebindMask(kF32, hn::PromoteTo(kI32, hn::LoadU(kU8, mask + key)) == hn::Zero(kI32));
    store(hn::IfThenElse(hidden, splat(-kInfinity), load(scores + key)), scores + key);
  }
  for (; key < keys; ++key) scores[key] = mask[key * stride] != 0 ? scores[key] : -kInfinity;
}

void apply_band(const AttentionUnit& unit, Range rows, Range keys, Matrix scores) {
  const Band<int64_t>& band = unit.sequence().band;
  const Range queries = unit.queries_of(rows);
  const int64_t columns = round_up(keys.size(), kLanes);
  const bool all_seen = band.key_begin(queries.end - 1) <= keys.begin && band.key_end(queries.begin) >= keys.end;
  if (all_seen && columns == keys.size()) return;
  for (const UnitRow row : unit.each(rows)) {
    const auto column_of = [&](int64_t key) { return std::clamp(key, keys.begin, keys.end) - keys.begin; };
    float* first = scores[row.place];
    std::fill(first, first + column_of(band.key_begin(row.query)), -kInfinity);
    std::fill(first + column_of(band.key_end(row.query)), first + columns, -kInfinity);
  }
}

}  // namespace

bool is_hidden(const AttentionUnit& unit, Range rows, Range keys) {
  const Attention& p = unit.problem();
  if (p.mask && is_all<uint8_t>(0, p.mask, unit, rows, keys)) return true;
  if (!p.bias) return false;
  if (p.bias.dtype == DType::kFloat32) return is_all<uint32_t>(0xff800000, p.bias, unit, rows, keys);
  return is_all<uint16_t>(p.bias.dtype == DType::kBFloat16 ? 0xff80 : 0xfc00, p.bias, unit, rows, keys);
}

void finish_scores(const AttentionUnit& unit, Range rows, Range keys, Matrix scores, Matrix cap_slopes) {
  const Attention& p = unit.problem();
  const AttentionSequence& sequence = unit.sequence();
  if (p.softcap > 0 || p.bias || p.alibi_slopes || p.mask) {
    for (const UnitRow row : unit.each(rows)) {
      float* first = scores[row.place];
      if (p.softcap > 0) cap_row(first, keys.size(), p.softcap, cap_slopes[row.place]);
      if (p.bias) {
        with_element(p.bias.dtype, [&]<class T>(T) {
          add_bias(first, keys.size(), entry<T>(p.bias, sequence, row, keys.begin), p.bias.strides[3]);
        });
      }
      if (p.alibi_slopes) {
        add_alibi(first, keys.size(), *p.alibi_slopes.at<float>(sequence.index, row.head),
                  keys.begin - sequence.band.position(row.query));
      }
      if (p.mask) apply_mask(first, keys.size(), entry<uint8_t>(p.mask, sequence, row, keys.begin), p.mask.strides[3]);
    }
  }
  apply_band(unit, rows, keys, scores);
}

// The compiler vectorises the inner loop, so the hash is written once for all devices.
void apply_dropout(const AttentionUnit& unit, Range rows, Range keys, Matrix values) {
  const Dropout dropout = unit.sequence().call.dropout;
  const auto first_key = static_cast<uint32_t>(keys.begin);
  const auto count = static_cast<int>(round_up(keys.size(), kLanes));
  for (const UnitRow row : unit.each(rows)) {
    const DropoutDraw draw(dropout, unit.sequence().index * unit.problem().heads + row.head);
    const uint32_t of_query = draw.query_word(static_cast<uint32_t>(row.query));
    float* first = values[row.place];
    for (int i = 0; i < count; ++i) {
      first[i] *= static_cast<float>(draw.keeps(of_query, draw.key_word(first_key + i))) * dropout.gain;
    }
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
