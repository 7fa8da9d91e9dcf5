#include "cpu/isa.hpp"

#include "core/error.hpp"

namespace sf::cpu {
namespace {

// Highway's own detection lives in its shared library, which a self-contained libseqfuse does without.
std::vector<Isa> detect() {
#if defined(__aarch64__) || defined(_M_ARM64)
  return {Isa::kNeon};
#else
  __builtin_cpu_init();
  const bool sse4 = __builtin_cpu_supports("sse4.2");
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  std::vector<Isa> isas;
  if (avx512) isas.push_back(Isa::kAvx512);
  if (avx2) isas.push_back(Isa::kAvx2);
  if (sse4) isas.push_back(Isa::kSse4);
  return isas;
#endif
}

std::vector<const char*> setting_choices() {
  std::vector<const char*> choices = {"auto"};
  for (const Isa isa : supported_isas()) choices.push_back(isa_name(isa));
  return choices;
}

}  // namespace

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "neon"};
  return kNames[static_cast<size_t>(isa)];
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

Setting& isa_setting() {
  static Setting setting("cpu_isa", setting_choices());
  return setting;
}

Isa active_isa() {
  if (supported_isas().empty()) unsupported("", "this CPU lacks SSE4.2, the least that the CPU kernels need");
  const size_t choice = isa_setting().index();
  return supported_isas()[choice == 0 ? 0 : choice - 1];
}

}  // namespace sf::cpu
