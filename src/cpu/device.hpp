// The CPU as a plan sees it.
#pragma once

#include <cstdint>

#include "cpu/isa.hpp"
#include "cpu/matrix_unit.hpp"

namespace sf::cpu {

struct Device {
  Isa isa;
  int threads;  // at least 1
  const MatrixUnit* matrix_unit = nullptr;
  const char* why_no_matrix_unit = "";  // if the CPU has one
};

// `threads` is the context's: 0 stands for one per available core.
Device device(int64_t threads);

}  // namespace sf::cpu
