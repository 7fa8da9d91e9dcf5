// Checks on the values of index tensors: sequence boundaries, state slots and lengths.
//
// A GPU's values cannot be seen without waiting for it, so there these checks run only when the `check` setting is
// on, and kernels clamp what they read regardless. On the CPU they always run, so CPU kernels may trust their indices.
#pragma once

#include <cstdint>
#include <vector>

#include "core/setting.hpp"
#include "core/tensor.hpp"
#include "cpu/device.hpp"
#include "cuda/driver/device.hpp"

namespace sf {

Setting& check_setting();

// What a Problem's check_indices() is given. Tensors are int32 or int64, of any rank and strides, on the call's
// device. Like those of core/expect.hpp, each check passes for an optional tensor that was left out.
class Indices {
 public:
  Indices(const cpu::Device& /*device*/, void* /*stream*/) {}
  Indices(const cuda::Device& device, void* stream) : gpu_(&device), stream_(stream) {}

  // False on a GPU unless the setting is on, and while the stream records a graph, whose values are yet to come.
  bool readable() const;

  // The values in row-major order. On a GPU this waits for the stream.
  std::vector<int64_t> read(const Tensor& tensor) const;

  // cu_seqlens: starts at 0, never falls, and ends at or before `tokens`.
  void expect_boundaries(const Tensor& tensor, int64_t tokens) const;

  // Rows of a state that is updated in place: each is under `slots` and named once. A negative one is padding.
  void expect_slots(const Tensor& tensor, int64_t slots) const;

  // Each value lies in [least, most].
  void expect_between(const Tensor& tensor, int64_t least, int64_t most) const;

 private:
  const cuda::Device* gpu_ = nullptr;
  void* stream_ = nullptr;
};

// Element `offset` of an int32 or int64 tensor in host memory.
inline int64_t index_at(const Tensor& tensor, int64_t offset) {
  return tensor.dtype == DType::kInt32 ? static_cast<const int32_t*>(tensor.data)[offset]
                                       : static_cast<const int64_t*>(tensor.data)[offset];
}

}  // namespace sf
