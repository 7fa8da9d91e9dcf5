#include "cpu/isa.hpp"

#include <algorithm>
#include <cstring>
#include <initializer_list>

#ifdef _MSC_VER
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#include "core/error.hpp"
#include "cpu/amx.hpp"

namespace sf::cpu {
namespace {

struct Features {
  std::vector<Isa> isas;
  bool has_matrix_unit = false;
  const MatrixUnit* matrix_unit = nullptr;  // if the operating system allows it too
};

#if defined(__aarch64__) || defined(_M_ARM64)

Features detect() { return {.isas = {Isa::kNeon}}; }

#else

struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

// Zeros for a leaf that this CPU lacks.
Leaf cpuid(int number) {
  Leaf leaf{};
#ifdef _MSC_VER
  int words[4];
  __cpuid(words, 0);
  if (number > words[0]) return leaf;
  __cpuidex(words, number, 0);
  std::memcpy(&leaf, words, sizeof leaf);
#else
  __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
#endif
  return leaf;
}

// The registers that the operating system saves when it switches threads.
unsigned saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#endif
}

bool has_bits(unsigned word, std::initializer_list<int> bits) {
  return std::ranges::all_of(bits, [word](int bit) { return (word >> bit & 1) != 0; });
}

// Highway's own detection lives in its shared library, which a self-contained libseqfuse does without.
Features detect() {
  const unsigned basic = cpuid(1).ecx;
  const unsigned extended = cpuid(7).ebx;
  const unsigned saved = has_bits(basic, {27}) ? saved_registers() : 0;
  const bool sse4 = has_bits(basic, {19, 20});
  // FMA, AVX and F16C; BMI1, AVX2 and BMI2; the 128-bit and 256-bit registers.
  const bool avx2 = has_bits(basic, {12, 28, 29}) && has_bits(extended, {3, 5, 8}) && has_bits(saved, {1, 2});
  // AVX-512 F, DQ, BW and VL; the mask registers and the rest of the vector registers.
  const bool avx512 = avx2 && has_bits(extended, {16, 17, 30, 31}) && has_bits(saved, {5, 6, 7});
  Features found;
  if (avx512) found.isas.push_back(Isa::kAvx512);
  if (avx2) found.isas.push_back(Isa::kAvx2);
  if (sse4) found.isas.push_back(Isa::kSse4);
  // AMX-BF16 and AMX-TILE; the tiles' shapes and their data.
  found.has_matrix_unit = avx512 && has_bits(cpuid(7).edx, {22, 24});
  if (found.has_matrix_unit && has_bits(saved, {17, 18})) found.matrix_unit = request_amx();
  return found;
}

#endif

const Features& features() {
  static const Features& found = *new Features(detect());
  return found;
}

std::vector<const char*> names_after(std::vector<const char*> names) {
  if (features().matrix_unit != nullptr) names.push_back(features().matrix_unit->name);
  for (const Isa isa : features().isas) names.push_back(isa_name(isa));
  return names;
}

// The setting's first choices are "auto" and the matrix unit, if any. The rest are the ISAs.
size_t first_isa_choice() { return features().matrix_unit != nullptr ? 2 : 1; }

}  // namespace

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "neon"};
  return kNames[static_cast<size_t>(isa)];
}

const std::vector<Isa>& supported_isas() { return features().isas; }

const std::vector<const char*>& isa_choices() {
  static const auto& names = *new auto(names_after({}));
  return names;
}

Setting& isa_setting() {
  static Setting& setting = *new Setting("cpu_isa", names_after({"auto"}));
  return setting;
}

Isa active_isa() {
  if (supported_isas().empty()) unsupported("", "this CPU lacks SSE4.2, the least that the CPU kernels need");
  return supported_isas()[std::max(isa_setting().index(), first_isa_choice()) - first_isa_choice()];
}

const MatrixUnit* active_matrix_unit() {
  return isa_setting().index() < first_isa_choice() ? features().matrix_unit : nullptr;
}

const char* why_no_matrix_unit() {
  if (!features().has_matrix_unit || active_matrix_unit() != nullptr) return "";
  return features().matrix_unit == nullptr ? "AMX is used only where Linux permits it"
                                           : "the cpu_isa setting rules out AMX";
}

}  // namespace sf::cpu
