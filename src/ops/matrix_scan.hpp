// What the operators with a matrix for a state, the delta rule and SSD, share: their sequences and their checks.
#pragma once

#include <initializer_list>

#include "core/tensor.hpp"
#include "ops/checks.hpp"
#include "ops/indices.hpp"

namespace sf {

inline constexpr int64_t kMaxKeySize = 256;    // and SSD's state size
inline constexpr int64_t kMaxValueSize = 512;  // and SSD's head size

struct MatrixScan {
  Tensor cu_seqlens;  // optional; int32 or int64, any stride
  int64_t batch = 0;  // 1 when there are cu_seqlens
  int64_t length = 0;
  int64_t sequences = 0;  // batch, unless there are cu_seqlens

  void check_indices(const Indices& indices) const { indices.expect_boundaries(cu_seqlens, length); }
};

// Reads the arguments of a call whose first tensor, `lead`, is (batch, length, heads, size) and decides the device.
class MatrixScanReader {
 public:
  // Fills in `scan`.
  MatrixScanReader(const Tensor& lead, const DLTensor* cu_seqlens, MatrixScan& scan);

  Axis batch() const { return {"batch", scan_.batch}; }
  Axis length() const { return {"length", scan_.length}; }
  Axis sequences() const { return {scan_.cu_seqlens ? "sequences" : "batch", scan_.sequences}; }

  Tensor required(const DLTensor* source, const char* name, std::initializer_list<Axis> axes) const;
  Tensor optional(const DLTensor* source, const char* name, std::initializer_list<Axis> axes,
                  std::initializer_list<DType> dtypes = kFloats) const;

  // A tensor like `model` that the call writes. It is given exactly when `model` is.
  static Tensor output(const DLTensor* source, const char* name, const Tensor& model);

 private:
  const Tensor& lead_;
  const MatrixScan& scan_;
};

double total_bytes(std::initializer_list<const Tensor*> tensors);

}  // namespace sf
