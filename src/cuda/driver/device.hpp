// A GPU as a plan sees it: plain numbers, which a test can make up.
#pragma once

#include <cstdint>

namespace sf::cuda {

struct Device {
  int index = 0;
  int arch = 0;  // compute capability: 90 for Hopper
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may ask for
  int64_t l2_bytes = 0;
};

// Loads the driver at first use. Throws if this build has no GPU kernels or there is no such GPU.
const Device& device(int index);

}  // namespace sf::cuda
