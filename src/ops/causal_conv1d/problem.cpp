#include "ops/causal_conv1d/problem.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "ops/checks.hpp"
#include "ops/counts.hpp"
#include "ops/indices.hpp"

namespace sf {
namespace {

constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxLength = 2'000'000'000;  // leaves kernels room to count past the end in 32 bits

Tensor on_device(const Tensor& tensor, std::initializer_list<Axis> axes, const Conv& p) {
  expect_device_of(tensor, p.x);
  expect_shape(tensor, axes);
  return tensor;
}

Tensor read_state(const DLTensor* source, const char* name, const Conv& p) {
  const Tensor state = optional_view(source, name, kFloats);
  if (state && p.seq_idx) invalid("seq_idx", "got it with ", name, ", expected cu_seqlens for sequences with states");
  expect_dtype_of(state, p.x);
  return on_device(
      state,
      {{p.cu_seqlens ? "sequences" : "batch", p.sequences}, {"channels", p.channels}, {"width - 1", p.width - 1}}, p);
}

template <class Args>
void check_filter(const Args& args, Conv& p) {
  p.batch = p.sequences = p.x.shape[0];
  p.channels = p.x.shape[1];
  p.length = p.x.shape[2];
  if (p.channels > kMaxCount) unsupported("x", "got ", p.channels, " channels, expected under 2^31");
  if (p.length > kMaxLength) unsupported("x", "got length ", p.length, ", expected at most ", kMaxLength);

  p.weight = on_device(view(args.weight, "weight", kFloats), {{"channels", p.channels}, {"width"}}, p);
  if (const int64_t width = p.weight.shape[1]; width < kMinConvWidth || width > kMaxConvWidth) {
    unsupported("weight", "got width ", width, ", expected ", kMinConvWidth, " to ", kMaxConvWidth);
  }
  p.width = static_cast<int>(p.weight.shape[1]);
  p.bias = on_device(optional_view(args.bias, "bias", kFloats), {{"channels", p.channels}}, p);

  if (args.activation != SF_CONV_IDENTITY && args.activation != SF_CONV_SILU) {
    invalid("activation", "got ", args.activation, ", expected SF_CONV_IDENTITY or SF_CONV_SILU");
  }
  p.silu = args.activation == SF_CONV_SILU;
}

template <class Args>
void check_inputs(const Args& args, Conv& p) {
  p.x = view(args.x, "x", kFloats);
  expect_shape(p.x, {{"batch"}, {"channels"}, {"length"}});
  check_filter(args, p);

  p.seq_idx =
      on_device(optional_view(args.seq_idx, "seq_idx", {DType::kInt32}), {{"batch", p.batch}, {"length", p.length}}, p);
  p.cu_seqlens = on_device(optional_view(args.cu_seqlens, "cu_seqlens", kIntegers), {{"sequences + 1"}}, p);
  if (p.cu_seqlens && p.seq_idx) invalid("seq_idx", "got it with cu_seqlens, expected only one of the two");
  p.sequences = count_sequences(p.x, p.cu_seqlens);
  expect_countable("x", "elements in all the states", {p.sequences, p.channels, p.width});
  p.initial_state = read_state(args.initial_state, "initial_state", p);
}

Tensor with_length_axis(Tensor tensor) {
  if (tensor.rank == 2) tensor.shape[tensor.rank++] = 1;
  return tensor;
}

}  // namespace

conv::IndexList index_list(const Tensor& tensor) {
  return {.data = tensor.data, .stride = tensor.strides[0], .wide = tensor.dtype == DType::kInt64};
}

void Conv::check_indices(const Indices& indices) const { indices.expect_boundaries(cu_seqlens, length); }

conv::Spans Conv::spans(int size, int max_shift) const {
  const int64_t windows = std::max<int64_t>(ceil_div(length + max_shift, size), 1);
  const int64_t count = cu_seqlens ? (length + max_shift) / size + sequences + 1 : batch * windows;
  if (count > kMaxCount) unsupported("x", "got ", count, " runs of up to ", size, " tokens, expected under 2^31");
  return {.boundaries = index_list(cu_seqlens),
          .sequences = static_cast<uint32_t>(sequences),
          .length = static_cast<int>(length),
          .size = size,
          .per_item = static_cast<uint32_t>(cu_seqlens ? count : windows),
          .count = static_cast<uint32_t>(count)};
}

int64_t Conv::input_bytes() const {
  return x.bytes() + weight.bytes() + bias.bytes() + initial_state.bytes() + cu_seqlens.bytes() + seq_idx.bytes();
}

ConvForward ConvForward::check(const sf_causal_conv1d_forward_args& args) {
  ConvForward p;
  check_inputs(args, p);
  p.out = view_like(args.out, "out", p.x);
  p.final_state = read_state(args.final_state, "final_state", p);
  // Kernels read a token's neighbours while others write theirs, so none of them works in place.
  expect_apart(p.out, {&p.x});
  expect_apart(p.final_state, {&p.initial_state});
  return p;
}

double ConvForward::bytes() const { return static_cast<double>(input_bytes() + out.bytes() + final_state.bytes()); }

ConvBackward ConvBackward::check(const sf_causal_conv1d_backward_args& args) {
  ConvBackward p;
  check_inputs(args, p);
  p.dout = view_like(args.dout, "dout", p.x);
  p.dfinal_state = read_state(args.dfinal_state, "dfinal_state", p);
  p.dx = view_like(args.dx, "dx", p.x);
  p.dweight = on_device(view(args.dweight, "dweight", kFloats), {{"channels", p.channels}, {"width", p.width}}, p);
  p.dbias = on_device(optional_view(args.dbias, "dbias", kFloats), {{"channels", p.channels}}, p);
  p.dinitial_state = read_state(args.dinitial_state, "dinitial_state", p);
  expect_apart(p.dx, {&p.x, &p.dout});
  expect_apart(p.dweight, {&p.weight});
  expect_apart(p.dbias, {&p.bias});
  expect_apart(p.dinitial_state, {&p.initial_state, &p.dfinal_state});
  return p;
}

double ConvBackward::bytes() const {
  return static_cast<double>(input_bytes() + dout.bytes() + dfinal_state.bytes() + dx.bytes() + dweight.bytes() +
                             dbias.bytes() + dinitial_state.bytes());
}

ConvUpdate ConvUpdate::check(const sf_causal_conv1d_update_args& args) {
  ConvUpdate p;
  const Tensor x = view(args.x, "x", kFloats);
  if (x.rank != 2 && x.rank != 3) {
    invalid("x", "got shape ", describe(x.shape, x.rank), ", expected (batch, channels) or (batch, channels, length)");
  }
  p.x = with_length_axis(x);
  check_filter(args, p);
  p.state_indices = on_device(optional_view(args.state_indices, "state_indices", kIntegers), {{"batch", p.batch}}, p);
  p.cache_seqlens = on_device(optional_view(args.cache_seqlens, "cache_seqlens", kIntegers), {{"batch", p.batch}}, p);

  const Axis rows = p.state_indices ? Axis{"slots"} : Axis{"batch", p.batch};
  p.state = on_device(view(args.state, "state", kFloats), {rows, {"channels", p.channels}, {"columns"}}, p);
  expect_dtype_of(p.state, p.x);
  p.slots = p.state.shape[0];
  p.columns = p.state.shape[2];
  if (p.columns < p.width - 1 || p.columns > kMaxCount) {
    invalid("state", "got ", p.columns, " columns, expected at least width - 1 = ", p.width - 1, " and under 2^31");
  }

  p.out = with_length_axis(view_like(args.out, "out", x));
  expect_apart(p.out, {&p.x});
  expect_apart(p.state, {&p.x, &p.out});
  return p;
}

void ConvUpdate::check_indices(const Indices& indices) const {
  indices.expect_slots(state_indices, slots);
  indices.expect_between(cache_seqlens, 0, std::numeric_limits<int64_t>::max());
}

double ConvUpdate::bytes() const {
  const int64_t read = std::max<int64_t>(width - 1, cache_seqlens ? 0 : columns - length);
  const int64_t written = cache_seqlens ? std::min(length, columns) : columns;
  return static_cast<double>(input_bytes() + out.bytes() + batch * channels * (read + written) * size_of(x.dtype));
}

}  // namespace sf
