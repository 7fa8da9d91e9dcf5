// The CPU as a plan sees it.
#pragma once

#include <cstdint>

#include "cpu/isa.hpp"

namespace sf::cpu {

struct Device {
  Isa isa;
  int threads;  // at least 1
};

// `threads` is the context's: 0 stands for one per available core.
Device device(int64_t threads);

}  // namespace sf::cpu
