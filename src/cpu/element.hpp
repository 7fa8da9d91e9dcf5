// The floating-point types as they lie in memory. Arithmetic on all of them is in float.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace sf::cpu {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls visit(T{}) with the element type of a floating-point dtype.
template <class Visit>
decltype(auto) with_element(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

}  // namespace sf::cpu
