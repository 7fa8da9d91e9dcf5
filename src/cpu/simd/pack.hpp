// Makes a matrix unit's factors from rows of floats. cpu/matrix_unit.hpp has their layout.
#pragma once

#include <cstdint>

#include "cpu/matrix_unit.hpp"

namespace sf::cpu::SF_ISA {

// Whether the floats are bfloat16 values already. If not, they round to the nearest, and away from zero on a tie.
enum class Floats : uint8_t { kExact, kRounded };

// These read `source` in whole vectors. They fill whole tiles, with zeros wherever it has no element.
void pack_left(Matrix source, int64_t rows, int64_t depth, Floats floats, Packed target);
void pack_right(Matrix source, int64_t depth, int64_t columns, Floats floats, Packed target);

// Turns a matrix that is packed as a left factor into its transpose as a right one, or the reverse.
void transpose_tiles(Packed factor, int64_t count, int64_t depth);

}  // namespace sf::cpu::SF_ISA
