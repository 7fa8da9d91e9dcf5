#include "cuda/driver/tensor_map.hpp"

#include "core/expect.hpp"
#include "cuda/driver/api.hpp"
#include "cuda/tile/layout.hpp"

namespace sf::cuda {
namespace {

constexpr int kColumnAxis = 3;
constexpr int64_t kAlignment = 16;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

// The stride of an axis of size 1 is never used, and frameworks leave anything there.
int64_t byte_stride(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : kAlignment;
}

}  // namespace

void expect_mappable(const Tensor& tensor) {
  expect_contiguous_along(tensor, kColumnAxis, kAlignment);
  for (int axis = 0; axis < kColumnAxis && tensor.elements() > 0; ++axis) {
    const int64_t stride = byte_stride(tensor, axis);
    if (stride < 0 || stride >= kStrideLimit) unsupported_layout(tensor, "strides from 0 to under 2^40 bytes");
  }
}

TensorMap tensor_map(const Tensor& tensor, int box_rows) {
  // Values of the driver's CUtensorMap enums.
  constexpr int kUint16 = 1;
  constexpr int kNoInterleave = 0;
  constexpr int kSwizzle128 = 3;
  constexpr int kPromote128 = 2;
  constexpr int kFillZeros = 0;

  const auto size = [&](int axis) { return static_cast<uint64_t>(tensor.shape[axis]); };
  const auto stride = [&](int axis) { return static_cast<uint64_t>(byte_stride(tensor, axis)); };
  const uint64_t sizes[] = {size(3), size(1), size(2), size(0)};
  const uint64_t strides[] = {stride(1), stride(2), stride(0)};
  const uint32_t box[] = {kPanelColumns, static_cast<uint32_t>(box_rows), 1, 1};
  const uint32_t steps[] = {1, 1, 1, 1};
  TensorMap map{};
  check(api().encode_tensor_map(&map, kUint16, 4, tensor.data, sizes, strides, box, steps, kNoInterleave, kSwizzle128,
                                kPromote128, kFillZeros),
        "describing a tensor to the copy engine");
  return map;
}

}  // namespace sf::cuda
