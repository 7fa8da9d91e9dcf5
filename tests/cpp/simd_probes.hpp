// The vector helpers behind plain signatures, so that tests can call each ISA's build of them.
#pragma once

#include <cstdint>

#include "cpu/isa.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu {

enum class Function : uint8_t { kExp2, kExp, kLog, kSoftplus, kSigmoid, kSilu };

SF_DECLARE_PER_ISA(float probe_function(Function function, float x);
                   void probe_load(const Strided& source, int64_t rows, int64_t columns, Matrix target, float factor);
                   void probe_store(Matrix source, int64_t rows, int64_t columns, const Strided& target, float factor);
                   void probe_multiply(LeftFactor a, Matrix b, Matrix c, const Product& product);)

}  // namespace sf::cpu
