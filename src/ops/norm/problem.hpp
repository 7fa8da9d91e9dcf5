// Norm calls whose arguments have been checked. Whatever rank the caller used, tensors here are (rows, features) with
// stride 1 along the features. The parameters and their gradients are a single row, of stride 0.
#pragma once

#include <seqfuse/norm.h>

#include "core/tensor.hpp"

namespace sf {

// What the two passes share. Only rows may be zero.
struct Norm {
  Tensor weight, bias, gate, sum;
  int64_t rows = 0;
  int64_t features = 0;
  int64_t group_size = 0;
  float eps = 0;
  bool centred = false;  // layer norm
  bool sigmoid_gate = false;
  bool gate_before = false;  // at most one of these two, and neither without a gate
  bool gate_after = false;

  int64_t groups() const { return features / group_size; }
};

struct NormForward : Norm {
  static constexpr const char* kName = "norm_forward";
  static NormForward check(const sf_norm_forward_args& args);

  Tensor x, residual, out;

  auto tensors() const { return std::array{&x, &weight, &bias, &residual, &gate, &out, &sum}; }
  DeviceId device() const { return x.device; }
  double flops() const { return 4 * static_cast<double>(x.elements()); }
  double bytes() const;
};

struct NormBackward : Norm {
  static constexpr const char* kName = "norm_backward";
  static NormBackward check(const sf_norm_backward_args& args);

  Tensor dout, dsum, dx, dweight, dbias, dresidual, dgate;

  auto tensors() const {
    return std::array{&sum, &weight, &bias, &gate, &dout, &dsum, &dx, &dweight, &dbias, &dresidual, &dgate};
  }
  DeviceId device() const { return sum.device; }
  double flops() const { return 11 * static_cast<double>(sum.elements()); }
  double bytes() const;
};

}  // namespace sf
