#include "cuda/driver/tensor_map.hpp"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <numeric>

#include "core/expect.hpp"
#include "cuda/driver/api.hpp"
#include "cuda/driver/framed_map.hpp"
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

struct MapAxis {
  int64_t size;
  int64_t stride;  // in bytes
};

MapAxis axis_of(const Tensor& tensor, int axis) { return {tensor.shape[axis], byte_stride(tensor, axis)}; }

// A FramedMap's offset axis.
struct Steps {
  int64_t bytes, per_item, per_row, count;
};

Steps steps_of(const Tensor& tensor) {
  const auto stride = [&](int axis) { return tensor.shape[axis] > 1 ? byte_stride(tensor, axis) : 0; };
  const int64_t bytes = std::max(std::gcd(stride(0), stride(1)), kAlignment);
  const int64_t per_item = stride(0) / bytes;
  const int64_t per_row = stride(1) / bytes;
  return {bytes, per_item, per_row, (tensor.shape[0] - 1) * per_item + tensor.shape[1] * per_row + 1};
}

// The columns come first, then `axes`, of which the first has the box's rows.
TensorMap encode(const Tensor& tensor, int box_rows, std::initializer_list<MapAxis> axes) {
  // Values of the driver's CUtensorMap enums.
  constexpr int kUint16 = 1;
  constexpr int kNoInterleave = 0;
  constexpr int kSwizzle128 = 3;
  constexpr int kPromote128 = 2;
  constexpr int kFillZeros = 0;

  uint64_t sizes[] = {static_cast<uint64_t>(tensor.shape[kColumnAxis]), 0, 0, 0, 0};
  uint64_t strides[4] = {};
  uint32_t rank = 1;
  for (const MapAxis& axis : axes) {
    strides[rank - 1] = axis.stride;
    sizes[rank++] = axis.size;
  }
  const uint32_t box[] = {kPanelColumns, static_cast<uint32_t>(box_rows), 1, 1, 1};
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  TensorMap map{};
  check(api().encode_tensor_map(&map, kUint16, rank, tensor.data, sizes, strides, box, steps, kNoInterleave,
                                kSwizzle128, kPromote128, kFillZeros),
        "describing a tensor to the copy engine");
  return map;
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
  return encode(tensor, box_rows, {axis_of(tensor, 1), axis_of(tensor, 2), axis_of(tensor, 0)});
}

void expect_frameable(const Tensor& tensor) {
  const Steps steps = steps_of(tensor);
  if (steps.count > std::numeric_limits<int32_t>::max()) {
    unsupported_layout(tensor, "a batch stride that is a multiple of the row stride");
  }
}

FramedMap framed_map(const Tensor& tensor, int box_rows, bool moves) {
  if (!moves) {
    return {encode(tensor, box_rows,
                   {axis_of(tensor, 1), axis_of(tensor, 2), axis_of(tensor, 0), {tensor.shape[1] + 1, 0}}),
            1, 0};
  }
  constexpr int64_t kWrap = int64_t{1} << 34;  // times kFrameRows, this is 2^64
  const Steps steps = steps_of(tensor);
  const int64_t row_bytes = steps.per_row * steps.bytes;
  return {encode(tensor, box_rows,
                 {{kFrameRows, row_bytes},
                  axis_of(tensor, 2),
                  {steps.count, steps.bytes},
                  {kFrameRows + 1, round_up(row_bytes, kWrap) - row_bytes}}),
          static_cast<int32_t>(steps.per_item), static_cast<int32_t>(steps.per_row)};
}

}  // namespace sf::cuda
