#include "ops/checks.hpp"

#include "core/error.hpp"

namespace sf {

Tensor view_like(const DLTensor* source, const char* name, const Tensor& model, std::initializer_list<DType> dtypes) {
  const Tensor tensor = view(source, name, dtypes);
  expect_like(tensor, model);
  return tensor;
}

void expect_last_size(const Tensor& tensor, const char* what, int64_t most) {
  const int64_t size = tensor.shape[tensor.rank - 1];
  if (size == 0) invalid(tensor.name, "got ", what, " 0, expected 1 to ", most);
  if (size > most) unsupported(tensor.name, "got ", what, " ", size, ", expected 1 to ", most);
}

void expect_apart(const Tensor& output, std::initializer_list<const Tensor*> inputs) {
  expect_writable(output);
  for (const Tensor* input : inputs) {
    if (output.data == nullptr || output.data != input->data) continue;
    invalid(output.name, "got the memory of ", input->name, ", expected a tensor of its own");
  }
}

}  // namespace sf
