// The instruction sets that CPU kernels are built for, and the choice among them at run time.
//
// Every *.simd.cpp file is compiled once per ISA, with SF_ISA defined as that ISA's namespace. It is written against
// Highway's headers alone (see cpu/simd/). Ordinary code declares and calls such a kernel like this:
//
//     SF_DECLARE_PER_ISA(void scale(float* x, int64_t n);)
//     SF_FOR_ISA(device.isa, scale)(x, n);
#pragma once

#include <cstdint>
#include <vector>

#include "core/setting.hpp"

namespace sf::cpu {

struct MatrixUnit;

enum class Isa : uint8_t { kAvx512, kAvx2, kSse4, kNeon };

const char* isa_name(Isa isa);

// What this build can run on this CPU, best first.
const std::vector<Isa>& supported_isas();

// Their names, after that of a matrix unit if this process may use one. The unit goes with the best ISA.
const std::vector<const char*>& isa_choices();

Setting& isa_setting();

// The best supported ISA, unless the setting forces another.
Isa active_isa();

// Null if there is none to use. If the CPU has one nevertheless, the second gives the reason, and otherwise "".
const MatrixUnit* active_matrix_unit();
const char* why_no_matrix_unit();

}  // namespace sf::cpu

// clang-format off
#if defined(__aarch64__) || defined(_M_ARM64)
#define SF_DECLARE_PER_ISA(...) namespace neon { __VA_ARGS__ }
#define SF_FOR_ISA(isa, name) (static_cast<void>(isa), &::sf::cpu::neon::name)
#else
#define SF_DECLARE_PER_ISA(...) \
  namespace avx512 { __VA_ARGS__ } namespace avx2 { __VA_ARGS__ } namespace sse4 { __VA_ARGS__ }
#define SF_FOR_ISA(isa, name)                                   \
  ((isa) == ::sf::cpu::Isa::kAvx512 ? &::sf::cpu::avx512::name  \
   : (isa) == ::sf::cpu::Isa::kAvx2 ? &::sf::cpu::avx2::name    \
                                    : &::sf::cpu::sse4::name)
#endif
// clang-format on
