// A GPU as a plan sees it: plain numbers, which a test can make up.
#pragma once

#include <cstdint>

#include "core/setting.hpp"

namespace sf::cuda {

struct Device {
  int index = 0;
  int arch = 0;  // compute capability: 90 for Hopper
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may ask for
  int64_t l2_bytes = 0;
  bool portable = false;  // the cuda_path setting has ruled out Hopper's own kernels

  bool hopper_path() const { return arch == 90 && !portable; }
};

// Loads the driver at first use. Throws if this build has no GPU kernels, or the GPU is missing or too old for them.
const Device& device(int index);

// "portable" makes any GPU look like a consumer card: no wgmma, and 99 KB of shared memory.
Setting& path_setting();

}  // namespace sf::cuda
