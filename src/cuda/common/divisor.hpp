// Division by a number that the host knows before the launch, as a multiplication and a shift. A GPU has no divide
// instruction, and takes some twenty others to stand in for it.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf::cuda {

struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;

  // `divisor` is 1 to 2^31.
  static constexpr Divisor of(int64_t divisor) {
    uint32_t bits = 0;
    while ((int64_t{1} << bits) < divisor) ++bits;
    const auto factor = static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + bits), divisor));
    return {static_cast<uint32_t>(divisor), factor, 31 + bits};
  }

  // Both are exact for a number under 2^31.
  SF_HOST_DEVICE uint32_t quotient(uint32_t number) const { return uint64_t{number} * multiplier >> shift; }
  SF_HOST_DEVICE uint32_t remainder(uint32_t number) const { return number - quotient(number) * value; }
};

}  // namespace sf::cuda
