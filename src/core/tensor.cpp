#include "core/tensor.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"

namespace sf {
namespace {

// No address space is this large. Under it, products of sizes and strides stay far from overflow.
constexpr double kMaxExtent = 0x1p48;

DType checked_dtype(DLDataType given, const char* name, std::initializer_list<DType> allowed) {
  const std::optional<DType> dtype = from_dlpack(given);
  if (dtype && std::ranges::find(allowed, *dtype) != allowed.end()) return *dtype;
  std::string names;
  for (const DType* each = allowed.begin(); each != allowed.end(); ++each) {
    if (each != allowed.begin()) names += each + 1 == allowed.end() ? " or " : ", ";
    append(names, *each);
  }
  invalid(name, "got dtype ", describe(given), ", expected ", names);
}

DeviceId checked_device(DLDevice device, const char* name) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {.is_cuda = true, .index = device.device_id};
  unsupported(name, "got DLPack device type ", static_cast<int>(device.device_type), ", expected the CPU or CUDA");
}

void read_geometry(const DLTensor& source, Tensor& tensor) {
  if (source.ndim < 0 || source.ndim > kMaxRank) {
    invalid(tensor.name, "got rank ", source.ndim, ", expected at most ", kMaxRank);
  }
  if (source.ndim > 0 && source.shape == nullptr) invalid(tensor.name, "got a null shape, expected one size an axis");
  tensor.rank = source.ndim;
  std::copy_n(source.shape, source.ndim, tensor.shape.begin());

  double dense_stride = 1;
  double span = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const auto size = static_cast<double>(tensor.shape[axis]);
    tensor.strides[axis] = source.strides != nullptr ? source.strides[axis] : static_cast<int64_t>(dense_stride);
    dense_stride *= std::max(size, 1.0);
    span += std::max(size - 1, 0.0) * std::abs(static_cast<double>(tensor.strides[axis]));
    if (size < 0 || dense_stride > kMaxExtent || span > kMaxExtent) {
      invalid(tensor.name, "got shape ", describe(tensor.shape, tensor.rank),
              ", expected sizes that are not negative and span under 2^48 elements");
    }
  }
}

// A stride that leads to no element may be anything, but plans and kernels compute with it all the same. An empty
// tensor keeps only a stride of 1, which tells its layout.
void tame_idle_strides(Tensor& tensor, bool is_empty) {
  constexpr int64_t kFar = int64_t{1} << 32;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t& stride = tensor.strides[axis];
    if (is_empty ? stride != 1 : tensor.shape[axis] == 1 && (stride < 0 || stride > kFar)) stride = 0;
  }
}

}  // namespace

void append(std::string& text, DeviceId device) { text += device.is_cuda ? concat("cuda:", device.index) : "cpu"; }

int64_t Tensor::elements() const {
  int64_t count = *this ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

Tensor Tensor::transposed(int axis, int other) const {
  Tensor result = *this;
  std::swap(result.shape[axis], result.shape[other]);
  std::swap(result.strides[axis], result.strides[other]);
  return result;
}

Tensor view(const DLTensor* tensor, const char* name, std::initializer_list<DType> dtypes) {
  if (tensor == nullptr) invalid(name, "got nothing, expected a tensor");
  Tensor result{.name = name,
                .dtype = checked_dtype(tensor->dtype, name, dtypes),
                .device = checked_device(tensor->device, name)};
  read_geometry(*tensor, result);
  const bool is_empty = result.elements() == 0;
  tame_idle_strides(result, is_empty);
  if (is_empty) return result;

  if (tensor->data == nullptr) invalid(name, "got a null data pointer, expected ", result.elements(), " elements");
  result.data = static_cast<char*>(tensor->data) + tensor->byte_offset;
  if (reinterpret_cast<uintptr_t>(result.data) % static_cast<uintptr_t>(size_of(result.dtype)) != 0) {
    throw Error(SF_UNSUPPORTED_LAYOUT, name, concat("got a misaligned address, expected that of a ", result.dtype));
  }
  return result;
}

Tensor optional_view(const DLTensor* tensor, const char* name, std::initializer_list<DType> dtypes) {
  return tensor != nullptr ? view(tensor, name, dtypes) : Tensor{};
}

std::string describe(const std::array<int64_t, kMaxRank>& values, int count) {
  std::string text = "(";
  for (int i = 0; i < count; ++i) text += concat(i > 0 ? ", " : "", values[i]);
  return text + ")";
}

}  // namespace sf
