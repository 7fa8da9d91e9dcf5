// A checked view of a caller's DLTensor.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/dtype.hpp"

namespace sf {

inline constexpr int kMaxRank = 6;

struct DeviceId {
  bool is_cuda = false;
  int index = 0;

  bool operator==(const DeviceId&) const = default;
};

void append(std::string& text, DeviceId device);

struct Tensor {
  const char* name = nullptr;  // the argument's name, for errors; null for an optional tensor that was left out
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  DeviceId device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // in elements; may be zero or negative

  explicit operator bool() const { return name != nullptr; }

  int64_t elements() const;  // 0 if left out
  int64_t bytes() const { return elements() * size_of(dtype); }

  // The same memory with two axes exchanged.
  Tensor transposed(int axis, int other) const;

  // The address of the element, row or slab that the leading indices name.
  template <class T, class... Index>
  T* at(Index... index) const {
    size_t axis = 0;
    int64_t offset = 0;
    ((offset += static_cast<int64_t>(index) * strides[axis++]), ...);
    return static_cast<T*>(data) + offset;
  }
};

// Views an argument, refusing what no operator could read: a null or malformed tensor, a device other than the CPU
// or a CUDA GPU, a dtype that is not among `dtypes`.
Tensor view(const DLTensor* tensor, const char* name, std::initializer_list<DType> dtypes);

// The same for an argument that may be null.
Tensor optional_view(const DLTensor* tensor, const char* name, std::initializer_list<DType> dtypes);

// The first `count` values as "(2, 3)".
std::string describe(const std::array<int64_t, kMaxRank>& values, int count);

}  // namespace sf
