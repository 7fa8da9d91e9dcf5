#include "ops/indices.hpp"

#include <algorithm>
#include <cstddef>

#include "core/error.hpp"
#include "cuda/driver/stream.hpp"

namespace sf {
namespace {

std::vector<int64_t> read_on_host(const Tensor& tensor) {
  std::vector<int64_t> values(tensor.elements());
  for (int64_t position = 0; position < std::ssize(values); ++position) {
    int64_t offset = 0;
    int64_t rest = position;
    for (int axis = tensor.rank - 1; axis > 0; --axis) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
      rest /= tensor.shape[axis];
    }
    values[position] = index_at(tensor, offset + rest * tensor.strides[0]);
  }
  return values;
}

}  // namespace

Setting& check_setting() {
  static Setting& setting = *new Setting("check", {"0", "1"});
  return setting;
}

bool Indices::readable() const {
  return gpu_ == nullptr || (check_setting().index() != 0 && !cuda::Stream(*gpu_, stream_).capturing());
}

std::vector<int64_t> Indices::read(const Tensor& tensor) const {
  if (gpu_ == nullptr || tensor.elements() == 0) return read_on_host(tensor);

  // Everything from the lowest address to the highest comes over, and is read with the same strides.
  int64_t before = 0;
  int64_t after = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    before += std::max<int64_t>(-reach, 0);
    after += std::max<int64_t>(reach, 0);
  }
  std::vector<std::byte> span(before + after + size_of(tensor.dtype));
  cuda::Stream(*gpu_, stream_).copy_to_host(span.data(), static_cast<std::byte*>(tensor.data) - before, span.size());
  Tensor copy = tensor;
  copy.data = span.data() + before;
  return read_on_host(copy);
}

void Indices::expect_boundaries(const Tensor& tensor, int64_t tokens) const {
  const std::vector<int64_t> values = read(tensor);
  if (values.empty()) return;
  if (values.front() != 0) invalid(tensor.name, "got ", values.front(), " at position 0, expected 0");
  if (const auto fall = std::ranges::is_sorted_until(values); fall != values.end()) {
    invalid(tensor.name, "got ", *fall, " after ", fall[-1], " at position ", fall - values.begin(),
            ", expected values that never fall");
  }
  if (values.back() > tokens) {
    invalid(tensor.name, "got ", values.back(), " at the end, expected at most the ", tokens, " tokens given");
  }
}

void Indices::expect_slots(const Tensor& tensor, int64_t slots) const {
  std::vector<int64_t> values = read(tensor);
  std::erase_if(values, [](int64_t value) { return value < 0; });
  std::ranges::sort(values);
  if (!values.empty() && values.back() >= slots) {
    invalid(tensor.name, "got slot ", values.back(), ", expected one under ", slots, ", or a negative one for padding");
  }
  if (const auto twice = std::ranges::adjacent_find(values); twice != values.end()) {
    invalid(tensor.name, "got slot ", *twice, " twice, expected each at most once");
  }
}

void Indices::expect_between(const Tensor& tensor, int64_t least, int64_t most) const {
  const std::vector<int64_t> values = read(tensor);
  const auto stray = std::ranges::find_if(values, [=](int64_t value) { return value < least || value > most; });
  if (stray == values.end()) return;
  invalid(tensor.name, "got ", *stray, " at position ", stray - values.begin(), ", expected ", least, " to ", most);
}

}  // namespace sf
