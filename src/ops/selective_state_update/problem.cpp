#include "ops/selective_state_update/problem.hpp"

#include "core/error.hpp"
#include "ops/checks.hpp"

namespace sf {
namespace {

// The same memory with `axis` cut into `parts` equal runs, which a new axis before it counts.
Tensor split(Tensor tensor, int axis, int64_t parts) {
  if (!tensor) return tensor;
  for (int each = tensor.rank++; each > axis; --each) {
    tensor.shape[each] = tensor.shape[each - 1];
    tensor.strides[each] = tensor.strides[each - 1];
  }
  tensor.shape[axis] = parts;
  tensor.shape[axis + 1] /= parts;
  tensor.strides[axis] *= tensor.shape[axis + 1];
  return tensor;
}

void check_channel_shapes(const StateUpdate& p, Axis slots) {
  const Axis channels{"channels", p.u.shape[1]};
  expect_shape(p.state, {slots, channels, {"state"}});
  expect_shape(p.A, {channels, {"state", p.state.shape[2]}});
  for (const Tensor* each : {&p.D, &p.delta_bias}) expect_shape(*each, {channels});
}

void check_head_shapes(const StateUpdate& p, Axis slots) {
  const Axis heads{"heads", p.u.shape[1]};
  const Axis head_size{"head_size", p.u.shape[2]};
  expect_shape(p.state, {slots, heads, head_size, {"state"}});
  expect_shape(p.A, {heads, head_size, {"state", p.state.shape[3]}});
  for (const Tensor* each : {&p.D, &p.delta_bias}) expect_shape(*each, {heads, head_size});
}

// Gives B and C an axis of groups if they have none, and returns its size.
int64_t check_groups(StateUpdate& p) {
  const Axis batch{"batch", p.batch};
  const Axis state{"state", p.state_size};
  if (p.B.rank <= 2) {
    expect_shape(p.B, {batch, state});
  } else {
    expect_shape(p.B, {batch, {"groups"}, state});
  }
  expect_shape_of(p.C, p.B);
  if (p.B.rank == 2) {
    for (Tensor* each : {&p.B, &p.C}) *each = split(*each, 1, 1);
  }
  const int64_t groups = p.B.shape[1];
  if (groups == 0 || p.u.shape[1] % groups != 0) {
    invalid("B", "got ", groups, " groups, expected a divisor of the ", p.u.shape[1],
            p.u.rank == 2 ? " channels" : " heads");
  }
  return groups;
}

// A tensor's size without the repeats of its stride-0 axes.
int64_t stored_bytes(const Tensor& tensor) {
  int64_t bytes = tensor.bytes();
  for (int axis = 0; axis < tensor.rank && bytes > 0; ++axis) {
    if (tensor.strides[axis] == 0) bytes /= tensor.shape[axis];
  }
  return bytes;
}

}  // namespace

StateUpdate StateUpdate::check(const sf_selective_state_update_args& args) {
  StateUpdate p;
  p.state = view(args.state, "state", kFloats);
  p.u = view(args.u, "u", kFloats);
  p.delta = view(args.delta, "delta", kFloats);
  p.A = view(args.A, "A", {DType::kFloat32});
  p.B = view(args.B, "B", kFloats);
  p.C = view(args.C, "C", kFloats);
  p.D = optional_view(args.D, "D", kFloats);
  p.z = optional_view(args.z, "z", kFloats);
  p.delta_bias = optional_view(args.delta_bias, "delta_bias", kFloats);
  p.state_indices = optional_view(args.state_indices, "state_indices", kIntegers);
  p.out = view(args.out, "out", kFloats);
  p.delta_softplus = args.delta_softplus != 0;
  for (const Tensor* each : {&p.u, &p.delta, &p.A, &p.B, &p.C, &p.D, &p.z, &p.delta_bias, &p.state_indices}) {
    expect_device_of(*each, p.state);
  }

  const bool headed = p.u.rank == 3;
  if (!headed && p.u.rank != 2) {
    invalid("u", "got shape ", describe(p.u.shape, p.u.rank),
            ", expected (batch, channels) or (batch, heads, head_size)");
  }
  p.batch = p.u.shape[0];
  (headed ? check_head_shapes : check_channel_shapes)(p, p.state_indices ? Axis{"slots"} : Axis{"batch", p.batch});
  p.slots = p.state.shape[0];
  p.state_size = p.state.shape[p.state.rank - 1];
  if (p.state_size == 0) invalid("state", "got state size 0, expected at least 1");
  expect_shape_of(p.delta, p.u);
  expect_shape_of(p.z, p.u);
  expect_shape(p.state_indices, {{"batch", p.batch}});
  expect_like(p.out, p.u);
  expect_writable(p.state);
  expect_writable(p.out);

  const int64_t groups = check_groups(p);
  if (!headed) {
    for (Tensor* each : {&p.state, &p.u, &p.delta, &p.z, &p.out}) *each = split(*each, 1, groups);
    for (Tensor* each : {&p.A, &p.D, &p.delta_bias}) *each = split(*each, 0, groups);
  }
  p.heads = p.u.shape[1];
  p.head_size = p.u.shape[2];
  p.heads_per_group = p.heads / groups;
  return p;
}

double StateUpdate::flops() const { return 6 * static_cast<double>(u.elements()) * static_cast<double>(state_size); }

double StateUpdate::bytes() const {
  double total = 2 * static_cast<double>(u.elements()) * static_cast<double>(state_size * size_of(state.dtype));
  for (const Tensor* each : {&u, &delta, &A, &B, &C, &D, &z, &delta_bias, &state_indices, &out}) {
    total += static_cast<double>(stored_bytes(*each));
  }
  return total;
}

}  // namespace sf
