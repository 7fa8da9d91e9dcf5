// Queues work on the caller's stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "cuda/driver/device.hpp"

namespace sf::cuda {

// Grids and blocks are one-dimensional: the y and z axes stop at 65,535, which no user dimension may.
struct LaunchShape {
  int64_t blocks = 0;  // nothing is launched for 0
  int threads = 0;
  int shared_bytes = 0;
  // May start while the kernel before it drains; it then has to call ptx::wait_for_prior_grid() before it touches
  // global memory. Ignored before Hopper.
  bool overlaps_prior = false;
};

// For its lifetime the calling thread has a context of `device` current: the caller's own, else the primary one.
class Stream {
 public:
  Stream(const Device& device, void* stream);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Launches an extern "C" kernel of an embedded image. Every kernel takes one flat struct, by value.
  template <class Params>
    requires std::is_trivially_copyable_v<Params>
  void launch(std::string_view image, std::string_view kernel, const LaunchShape& shape, const Params& params) const {
    launch_untyped(image, kernel, shape, &params);
  }

  void fill_zero(void* target, size_t bytes) const;

  // Waits for everything queued so far. Only the `check` setting may make a call do that.
  void copy_to_host(void* target, const void* source, size_t bytes) const;

  // Whether work is being recorded into a graph instead of run.
  bool capturing() const;

 private:
  void launch_untyped(std::string_view image, std::string_view kernel, const LaunchShape& shape,
                      const void* params) const;

  const Device& device_;
  void* stream_;
  bool pushed_context_ = false;
};

}  // namespace sf::cuda
