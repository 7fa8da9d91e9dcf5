// Compiled GPU code that is embedded in the library: one fatbin for each .cu file.
#pragma once

#include <span>

namespace sf::cuda {

struct Image {
  const char* name;  // the source's path below src/cuda, without ".cu": "attention/forward_sm90"
  const void* fatbin;
};

// Defined in a source that cmake/CudaImages.cmake writes. Empty in a CPU-only build.
std::span<const Image> embedded_images();

}  // namespace sf::cuda
