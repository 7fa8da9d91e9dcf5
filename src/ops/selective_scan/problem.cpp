#include "ops/selective_scan/problem.hpp"

#include "core/error.hpp"
#include "ops/checks.hpp"
#include "ops/counts.hpp"

namespace sf {
namespace {

constexpr std::initializer_list<DType> kStateTypes = {DType::kFloat32, DType::kComplex64};
constexpr std::initializer_list<DType> kAllTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                                    DType::kComplex64};

// Checks run on the tensors as the caller gave them, so that errors show the caller's shapes. These two then turn
// them into the forms that back ends see.
Tensor real_parts(Tensor tensor) {
  if (tensor.dtype != DType::kComplex64) return tensor;
  tensor.dtype = DType::kFloat32;
  for (int64_t& stride : tensor.strides) stride *= 2;
  return tensor;
}

ScanCoupling as_coupling(Tensor tensor, bool is_complex) {
  if (tensor.rank == 2) return {.values = real_parts(tensor), .varying = false, .imaginary = is_complex ? 1 : 0};
  if (tensor.rank == 3) {
    tensor.rank = 4;
    tensor.shape = {tensor.shape[0], 1, tensor.shape[1], tensor.shape[2]};
    tensor.strides = {tensor.strides[0], 0, tensor.strides[1], tensor.strides[2]};
  }
  const int64_t imaginary = is_complex ? tensor.strides[3] : 0;
  if (is_complex) {
    tensor.shape[3] /= 2;
    tensor.strides[3] *= 2;
  }
  return {.values = tensor, .varying = true, .imaginary = imaginary};
}

Tensor read_like(const DLTensor* source, const char* name, const Tensor& model) {
  return view_like(source, name, model, kAllTypes);
}

Tensor read_optional_like(const DLTensor* source, const char* name, const Tensor& model) {
  return source != nullptr ? read_like(source, name, model) : Tensor{};
}

Tensor writable(const Tensor& tensor) {
  expect_writable(tensor);
  return tensor;
}

// The gradient of `input`, which may have been left out.
Tensor read_gradient(const DLTensor* source, const char* name, const Tensor& input) {
  if (input) return writable(read_like(source, name, input));
  if (source != nullptr) invalid(name, "got a tensor, expected nothing: its input was left out");
  return {};
}

// Fills in what the two passes share, and reads each one's further tensors.
class Reader {
 public:
  template <class Args>
  Reader(const Args& args, SelectiveScan& problem) : p_(problem) {
    read_sizes(args.u, args.A);
    p_.delta = read_like(args.delta, "delta", p_.u);
    p_.z = read_optional_like(args.z, "z", p_.u);
    read_couplings(args.B, args.C);
    p_.D = per_channel(args.D, "D");
    p_.delta_bias = per_channel(args.delta_bias, "delta_bias");
    read_sequences(args.cu_seqlens);
    expect_countable("u", "elements in all the states", {p_.sequences, p_.channels, p_.state});
    p_.initial_state = real_parts(state(args.initial_state, "initial_state"));
    p_.checkpoints = optional_view(args.checkpoints, "checkpoints", {DType::kFloat32});
    expect_device_of(p_.checkpoints, p_.u);
    p_.delta_softplus = args.delta_softplus != 0;
    p_.reverse = args.reverse != 0;
  }

  Tensor state(const DLTensor* source, const char* name) const {
    const Tensor tensor = optional_view(source, name, kStateTypes);
    expect_device_of(tensor, p_.u);
    expect_dtype_of(tensor, a_);
    expect_shape(
        tensor,
        {{p_.cu_seqlens ? "sequences" : "batch", p_.sequences}, {"channels", p_.channels}, {"state", p_.state}});
    return tensor;
  }

  const Tensor& given_a() const { return a_; }
  const Tensor& given_b() const { return b_; }
  const Tensor& given_c() const { return c_; }

 private:
  void read_sizes(const DLTensor* u, const DLTensor* a) {
    p_.u = view(u, "u", kFloats);
    expect_shape(p_.u, {{"batch"}, {"channels"}, {"length"}});
    p_.batch = p_.u.shape[0];
    p_.channels = p_.u.shape[1];
    p_.length = p_.u.shape[2];

    a_ = view(a, "A", kStateTypes);
    expect_device_of(a_, p_.u);
    expect_shape(a_, {{"channels", p_.channels}, {"state"}});
    p_.state = a_.shape[1];
    expect_last_size(a_, "state size", kMaxScanState);
    p_.is_complex = a_.dtype == DType::kComplex64;
    p_.A = real_parts(a_);
  }

  Tensor coupling(const DLTensor* source, const char* name) const {
    const Tensor tensor = view(source, name, kAllTypes);
    expect_device_of(tensor, p_.u);
    const Axis length{p_.is_complex ? "2*length" : "length", p_.parts() * p_.length};
    if (tensor.rank == 2) {
      expect_shape(tensor, {{"channels", p_.channels}, {"state", p_.state}});
    } else if (tensor.rank == 3) {
      expect_shape(tensor, {{"batch", p_.batch}, {"state", p_.state}, length});
    } else if (tensor.rank == 4) {
      expect_shape(tensor, {{"batch", p_.batch}, {"groups"}, {"state", p_.state}, length});
      if (tensor.shape[1] == 0 || p_.channels % tensor.shape[1] != 0) {
        invalid(name, "got ", tensor.shape[1], " groups, expected a divisor of the ", p_.channels, " channels");
      }
    } else {
      invalid(name, "got shape ", describe(tensor.shape, tensor.rank),
              ", expected (channels, state), (batch, state, length) or (batch, groups, state, length)");
    }
    expect_dtype_of(tensor, tensor.rank == 2 ? a_ : p_.u);
    return tensor;
  }

  void read_couplings(const DLTensor* b, const DLTensor* c) {
    b_ = coupling(b, "B");
    c_ = coupling(c, "C");
    p_.B = as_coupling(b_, p_.is_complex);
    p_.C = as_coupling(c_, p_.is_complex);
    if (p_.C.varying) p_.groups = p_.C.values.shape[1];
    if (p_.B.varying) p_.groups = p_.B.values.shape[1];
    if (p_.C.varying && p_.C.values.shape[1] != p_.groups) {
      invalid("C", "got ", p_.C.values.shape[1], " groups, expected ", p_.groups, " like B");
    }
  }

  Tensor per_channel(const DLTensor* source, const char* name) const {
    const Tensor tensor = optional_view(source, name, {DType::kFloat32});
    expect_device_of(tensor, p_.u);
    expect_shape(tensor, {{"channels", p_.channels}});
    return tensor;
  }

  void read_sequences(const DLTensor* cu_seqlens) {
    p_.cu_seqlens = optional_view(cu_seqlens, "cu_seqlens", {DType::kInt32});
    expect_device_of(p_.cu_seqlens, p_.u);
    expect_shape(p_.cu_seqlens, {{"sequences + 1"}});
    p_.sequences = count_sequences(p_.u, p_.cu_seqlens);
    expect_contiguous_along(p_.cu_seqlens, 0);
  }

  SelectiveScan& p_;
  Tensor a_, b_, c_;
};

}  // namespace

double SelectiveScan::state_updates() const {
  return static_cast<double>(u.elements()) * static_cast<double>(state * parts() * parts());
}

double SelectiveScan::input_bytes() const {
  const int64_t of_states = A.bytes() + B.values.bytes() + C.values.bytes() + initial_state.bytes();
  return static_cast<double>(2 * u.bytes() + z.bytes() + D.bytes() + delta_bias.bytes() + parts() * of_states);
}

SelectiveScanForward SelectiveScanForward::check(const sf_selective_scan_forward_args& args) {
  SelectiveScanForward p;
  const Reader reader(args, p);
  p.out = writable(read_like(args.out, "out", p.u));
  p.final_state = real_parts(writable(reader.state(args.final_state, "final_state")));
  return p;
}

// For each state and token: t A, its exponential, t u B, and a multiply-add each for h and for the output.
double SelectiveScanForward::flops() const { return 7 * state_updates(); }

double SelectiveScanForward::bytes() const {
  return input_bytes() + static_cast<double>(out.bytes() + parts() * final_state.bytes());
}

SelectiveScanBackward SelectiveScanBackward::check(const sf_selective_scan_backward_args& args) {
  SelectiveScanBackward p;
  const Reader reader(args, p);
  if (!p.checkpoints) invalid("checkpoints", "got nothing, expected the tensor that the forward call wrote");
  p.dout = read_like(args.dout, "dout", p.u);
  p.dfinal_state = real_parts(reader.state(args.dfinal_state, "dfinal_state"));
  p.du = read_gradient(args.du, "du", p.u);
  p.ddelta = read_gradient(args.ddelta, "ddelta", p.delta);
  p.dA = real_parts(read_gradient(args.dA, "dA", reader.given_a()));
  p.dB = as_coupling(read_gradient(args.dB, "dB", reader.given_b()), p.is_complex);
  p.dC = as_coupling(read_gradient(args.dC, "dC", reader.given_c()), p.is_complex);
  p.dD = read_gradient(args.dD, "dD", p.D);
  p.dz = read_gradient(args.dz, "dz", p.z);
  p.ddelta_bias = read_gradient(args.ddelta_bias, "ddelta_bias", p.delta_bias);
  p.dinitial_state = real_parts(writable(reader.state(args.dinitial_state, "dinitial_state")));
  p.out = writable(read_optional_like(args.out, "out", p.u));
  return p;
}

// The states again, then the reverse scan and a multiply-add each for the gradients of u, t, A, B and C.
double SelectiveScanBackward::flops() const { return 21 * state_updates(); }

double SelectiveScanBackward::bytes() const {
  return 2 * input_bytes() + static_cast<double>(dout.bytes() + out.bytes() + parts() * dfinal_state.bytes());
}

}  // namespace sf
