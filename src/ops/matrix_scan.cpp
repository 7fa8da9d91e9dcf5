#include "ops/matrix_scan.hpp"

#include "core/error.hpp"
#include "ops/counts.hpp"

namespace sf {

MatrixScanReader::MatrixScanReader(const Tensor& lead, const DLTensor* cu_seqlens, MatrixScan& scan)
    : lead_(lead), scan_(scan) {
  scan.batch = lead.shape[0];
  scan.length = lead.shape[1];
  scan.cu_seqlens = optional(cu_seqlens, "cu_seqlens", {{"sequences + 1"}}, kIntegers);
  scan.sequences = count_sequences(lead, scan.cu_seqlens);
}

Tensor MatrixScanReader::required(const DLTensor* source, const char* name, std::initializer_list<Axis> axes) const {
  const Tensor tensor = view(source, name, kFloats);
  expect_device_of(tensor, lead_);
  expect_shape(tensor, axes);
  return tensor;
}

Tensor MatrixScanReader::optional(const DLTensor* source, const char* name, std::initializer_list<Axis> axes,
                                  std::initializer_list<DType> dtypes) const {
  const Tensor tensor = optional_view(source, name, dtypes);
  expect_device_of(tensor, lead_);
  expect_shape(tensor, axes);
  return tensor;
}

Tensor MatrixScanReader::output(const DLTensor* source, const char* name, const Tensor& model) {
  if (!model) {
    if (source != nullptr) invalid(name, "got a tensor, expected nothing: its input was left out");
    return {};
  }
  const Tensor tensor = view_like(source, name, model);
  expect_apart(tensor, {&model});
  return tensor;
}

double total_bytes(std::initializer_list<const Tensor*> tensors) {
  double bytes = 0;
  for (const Tensor* tensor : tensors) bytes += static_cast<double>(tensor->bytes());
  return bytes;
}

}  // namespace sf
