// Checks on tensor arguments. Each passes for an optional tensor that was left out, and otherwise throws an Error
// that names the argument, what came and what is allowed.
#pragma once

#include <initializer_list>

#include "core/tensor.hpp"

namespace sf {

struct Axis {
  static constexpr int64_t kAnySize = -1;

  const char* name;
  int64_t size = kAnySize;
};

// expect_shape(k, {{"batch", 2}, {"keys"}}) fails with "k: got shape (3), expected (batch=2, keys)".
void expect_shape(const Tensor& tensor, std::initializer_list<Axis> axes);

void expect_shape_of(const Tensor& tensor, const Tensor& model);
void expect_dtype_of(const Tensor& tensor, const Tensor& model);
void expect_device_of(const Tensor& tensor, const Tensor& model);

// All three of the above.
void expect_like(const Tensor& tensor, const Tensor& model);

// An output: no two of its elements share an address.
void expect_writable(const Tensor& tensor);

// For back ends: `axis` has stride 1, and every line along it starts at a multiple of `alignment` bytes. Fails with
// SF_UNSUPPORTED_LAYOUT, which makes the Python layer retry with a dense copy.
void expect_contiguous_along(const Tensor& tensor, int axis, int64_t alignment = 1);
bool is_contiguous_along(const Tensor& tensor, int axis, int64_t alignment = 1);

// Fails in the same way, for a back end's own layout rule.
[[noreturn]] void unsupported_layout(const Tensor& tensor, const std::string& expected);

}  // namespace sf
