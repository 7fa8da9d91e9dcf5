#include "ops/norm/problem.hpp"

#include <limits>

#include "core/error.hpp"
#include "ops/checks.hpp"

namespace sf {
namespace {

constexpr int64_t kMaxFeatures = int64_t{1} << 30;

// The same memory as (rows, features).
Tensor as_rows(const Tensor& tensor) {
  if (!tensor) return tensor;
  const int last = tensor.rank - 1;
  expect_contiguous_along(tensor, last);
  int64_t rows = 1;
  int64_t row_stride = 0;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (rows == 1) row_stride = tensor.strides[axis];
    if (tensor.strides[axis] != rows * row_stride && tensor.elements() > 0) {
      unsupported_layout(tensor, "leading axes that step through memory like a single one");
    }
    rows *= tensor.shape[axis];
  }
  Tensor result = tensor;
  result.rank = 2;
  result.shape = {rows, tensor.shape[last]};
  result.strides = {row_stride, 1};
  return result;
}

// Checks a tensor that has the shape of `model`, in any dtype.
Tensor optional_beside(const DLTensor* source, const char* name, const Tensor& model) {
  const Tensor tensor = optional_view(source, name, kFloats);
  expect_device_of(tensor, model);
  expect_shape_of(tensor, model);
  return tensor;
}

Tensor optional_parameter(const DLTensor* source, const char* name, const Tensor& model) {
  const Tensor tensor = optional_view(source, name, kFloats);
  expect_device_of(tensor, model);
  expect_shape(tensor, {{"features", model.shape[model.rank - 1]}});
  return tensor;
}

// `model` is the call's first tensor, which the others are held against.
template <class Args>
void check_shared(const Args& args, const Tensor& model, Norm& p) {
  p.features = model.rank > 0 ? model.shape[model.rank - 1] : 0;
  if (p.features == 0) {
    invalid(model.name, "got shape ", describe(model.shape, model.rank), ", expected (..., features), at least 1");
  }
  if (p.features > kMaxFeatures) unsupported(model.name, "got ", p.features, " features, expected at most 2^30");
  p.rows = model.elements() / p.features;
  p.weight = optional_parameter(args.weight, "weight", model);
  p.bias = optional_parameter(args.bias, "bias", model);
  p.gate = optional_beside(args.gate, "gate", model);

  p.group_size = args.group_size != 0 ? args.group_size : p.features;
  if (p.group_size < 0 || p.features % p.group_size != 0) {
    invalid("group_size", "got ", p.group_size, ", expected a divisor of the ", p.features, " features");
  }
  if (args.kind != SF_NORM_RMS && args.kind != SF_NORM_LAYER) {
    invalid("kind", "got ", args.kind, ", expected SF_NORM_RMS or SF_NORM_LAYER");
  }
  if (args.gate_activation != SF_NORM_GATE_SILU && args.gate_activation != SF_NORM_GATE_SIGMOID) {
    invalid("gate_activation", "got ", args.gate_activation, ", expected SF_NORM_GATE_SILU or SF_NORM_GATE_SIGMOID");
  }
  if (!(args.eps >= 0 && args.eps <= std::numeric_limits<float>::max())) {
    invalid("eps", "got ", args.eps, ", expected a finite float32 that is not negative");
  }
  p.eps = static_cast<float>(args.eps);
  p.centred = args.kind == SF_NORM_LAYER;
  p.sigmoid_gate = args.gate_activation == SF_NORM_GATE_SIGMOID;
  p.gate_before = p.gate && args.gate_first != 0;
  p.gate_after = p.gate && args.gate_first == 0;
}

double total_bytes(const auto& tensors) {
  double total = 0;
  for (const Tensor* each : tensors) total += static_cast<double>(each->bytes());
  return total;
}

}  // namespace

NormForward NormForward::check(const sf_norm_forward_args& args) {
  NormForward p;
  p.x = view(args.x, "x", kFloats);
  check_shared(args, p.x, p);
  expect_dtype_of(p.gate, p.x);
  p.residual = optional_beside(args.residual, "residual", p.x);
  p.sum = optional_beside(args.sum, "sum", p.x);
  p.out = view_like(args.out, "out", p.x);
  for (const Tensor* output : {&p.out, &p.sum}) expect_writable(*output);
  for (Tensor* each : {&p.x, &p.weight, &p.bias, &p.residual, &p.gate, &p.out, &p.sum}) *each = as_rows(*each);
  return p;
}

double NormForward::bytes() const { return total_bytes(tensors()); }

NormBackward NormBackward::check(const sf_norm_backward_args& args) {
  NormBackward p;
  p.sum = view(args.sum, "sum", kFloats);
  check_shared(args, p.sum, p);
  p.dout = view(args.dout, "dout", kFloats);
  expect_device_of(p.dout, p.sum);
  expect_shape_of(p.dout, p.sum);
  expect_dtype_of(p.gate, p.dout);
  p.dsum = optional_beside(args.dsum, "dsum", p.sum);
  p.dx = view_like(args.dx, "dx", p.dout);
  p.dweight = optional_parameter(args.dweight, "dweight", p.sum);
  p.dbias = optional_parameter(args.dbias, "dbias", p.sum);
  p.dresidual = optional_beside(args.dresidual, "dresidual", p.sum);
  if (p.gate) {
    p.dgate = view_like(args.dgate, "dgate", p.gate);
  } else if (args.dgate != nullptr) {
    invalid("dgate", "got a tensor, expected nothing in a call without a gate");
  }
  for (const Tensor* output : {&p.dx, &p.dweight, &p.dbias, &p.dresidual, &p.dgate}) expect_writable(*output);
  for (Tensor* each :
       {&p.sum, &p.weight, &p.bias, &p.gate, &p.dout, &p.dsum, &p.dx, &p.dweight, &p.dbias, &p.dresidual, &p.dgate}) {
    *each = as_rows(*each);
  }
  return p;
}

double NormBackward::bytes() const { return total_bytes(tensors()); }

}  // namespace sf
