#include "core/expect.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"

namespace sf {

void expect_shape(const Tensor& tensor, std::initializer_list<Axis> axes) {
  const auto fits = [](const Axis& axis, int64_t size) { return axis.size == Axis::kAnySize || axis.size == size; };
  if (!tensor) return;
  if (tensor.rank == std::ssize(axes) && std::equal(axes.begin(), axes.end(), tensor.shape.begin(), fits)) return;

  std::string form;
  for (const Axis& axis : axes) {
    form += concat(form.empty() ? "" : ", ", axis.name);
    if (axis.size != Axis::kAnySize) form += concat("=", axis.size);
  }
  invalid(tensor.name, "got shape ", describe(tensor.shape, tensor.rank), ", expected (", form, ")");
}

void expect_shape_of(const Tensor& tensor, const Tensor& model) {
  if (!tensor || (tensor.rank == model.rank && tensor.shape == model.shape)) return;
  invalid(tensor.name, "got shape ", describe(tensor.shape, tensor.rank), ", expected ",
          describe(model.shape, model.rank), " like ", model.name);
}

void expect_dtype_of(const Tensor& tensor, const Tensor& model) {
  if (!tensor || tensor.dtype == model.dtype) return;
  invalid(tensor.name, "got dtype ", tensor.dtype, ", expected ", model.dtype, " like ", model.name);
}

void expect_device_of(const Tensor& tensor, const Tensor& model) {
  if (!tensor || tensor.device == model.device) return;
  invalid(tensor.name, "got device ", tensor.device, ", expected ", model.device, " like ", model.name);
}

void expect_like(const Tensor& tensor, const Tensor& model) {
  expect_device_of(tensor, model);
  expect_dtype_of(tensor, model);
  expect_shape_of(tensor, model);
}

void expect_writable(const Tensor& tensor) {
  if (tensor.elements() == 0) return;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t step = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const int64_t other_step = std::abs(tensor.strides[other]);
      if (other_step <= step) reach += (tensor.shape[other] - 1) * other_step;
    }
    if (step <= reach) {
      invalid(tensor.name, "got strides ", describe(tensor.strides, tensor.rank), " for shape ",
              describe(tensor.shape, tensor.rank), ", expected an output whose elements do not overlap");
    }
  }
}

bool is_contiguous_along(const Tensor& tensor, int axis, int64_t alignment) {
  if (!tensor) return true;
  const int64_t size = size_of(tensor.dtype);
  uint64_t offsets = reinterpret_cast<uintptr_t>(tensor.data);
  for (int each = 0; each < tensor.rank; ++each) {
    if (each != axis && tensor.shape[each] > 1) offsets |= static_cast<uint64_t>(tensor.strides[each] * size);
  }
  const bool is_contiguous = axis >= tensor.rank || tensor.shape[axis] == 1 || tensor.strides[axis] == 1;
  return (is_contiguous && (offsets & (alignment - 1)) == 0) || tensor.elements() == 0;
}

void expect_contiguous_along(const Tensor& tensor, int axis, int64_t alignment) {
  if (is_contiguous_along(tensor, axis, alignment)) return;
  const std::string aligned = alignment > 1 ? concat(" and lines aligned to ", alignment, " bytes") : "";
  unsupported_layout(tensor, concat("stride 1 along axis ", axis, aligned));
}

void unsupported_layout(const Tensor& tensor, const std::string& expected) {
  throw Error(SF_UNSUPPORTED_LAYOUT, tensor.name,
              concat("got strides ", describe(tensor.strides, tensor.rank), ", expected ", expected));
}

}  // namespace sf
