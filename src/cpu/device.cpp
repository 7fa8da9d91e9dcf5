#include "cpu/device.hpp"

#include <algorithm>

#include "cpu/threads.hpp"

namespace sf::cpu {

Device device(int64_t threads) {
  constexpr int64_t kMaxThreads = 1024;
  if (threads == 0) threads = available_cores();
  return {.isa = active_isa(),
          .threads = static_cast<int>(std::clamp<int64_t>(threads, 1, kMaxThreads)),
          .matrix_unit = active_matrix_unit(),
          .why_no_matrix_unit = why_no_matrix_unit()};
}

}  // namespace sf::cpu
