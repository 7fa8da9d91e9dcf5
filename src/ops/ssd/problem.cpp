#include "ops/ssd/problem.hpp"

#include <cmath>

#include "core/error.hpp"
#include "ops/counts.hpp"

namespace sf {
namespace {

const Tensor& read_x(const DLTensor* source, Ssd& p) {
  p.x = view(source, "x", kFloats);
  expect_shape(p.x, {{"batch"}, {"length"}, {"heads"}, {"head_size"}});
  expect_last_size(p.x, "head size", kMaxValueSize);
  p.heads = p.x.shape[2];
  p.head_size = p.x.shape[3];
  return p.x;
}

// Fills in what the two passes share, and reads each one's further tensors.
class Reader : public MatrixScanReader {
 public:
  template <class Args>
  Reader(const Args& args, Ssd& p) : MatrixScanReader(read_x(args.x, p), args.cu_seqlens, p), p_(p) {
    p.dt = required(args.dt, "dt", {batch(), length(), heads()});
    p.A = required(args.A, "A", {heads()});
    read_couplings(args.B, args.C);
    expect_countable("x", "elements in all the states", {p.sequences, p.heads, p.head_size, p.state_size});
    read_skip(args.D);
    if (args.z != nullptr) p.z = view_like(args.z, "z", p.x);
    p.dt_bias = optional(args.dt_bias, "dt_bias", {heads()});
    p.initial_state = state(args.initial_state, "initial_state");
    p.seq_idx = optional(args.seq_idx, "seq_idx", {batch(), length()}, {DType::kInt32});
    p.checkpoints = optional(args.checkpoints, "checkpoints", {{"checkpoint_elements"}}, {DType::kFloat32});
    p.dt_softplus = args.dt_softplus != 0;
    read_limits(args.dt_clamp != 0, args.dt_min, args.dt_max);
  }

  Tensor state(const DLTensor* source, const char* name) const {
    return optional(source, name, {sequences(), heads(), {"head_size", p_.head_size}, {"state_size", p_.state_size}},
                    {DType::kFloat32});
  }

  Tensor skip_gradient(const DLTensor* source) const { return across_head(output(source, "dD", given_d_)); }

 private:
  Axis heads() const { return {"heads", p_.heads}; }

  Tensor across_head(Tensor tensor) const {
    if (tensor.rank == 1) tensor.shape[tensor.rank++] = p_.head_size;
    return tensor;
  }

  void read_couplings(const DLTensor* b, const DLTensor* c) {
    p_.B = required(b, "B", {batch(), length(), {"groups"}, {"state_size"}});
    expect_dtype_of(p_.B, p_.x);
    expect_last_size(p_.B, "state size", kMaxKeySize);
    p_.groups = p_.B.shape[2];
    p_.state_size = p_.B.shape[3];
    if (p_.groups != p_.heads && (p_.groups == 0 || p_.heads == 0 || p_.heads % p_.groups != 0)) {
      invalid("B", "got ", p_.groups, " groups, expected a divisor of the ", p_.heads, " heads");
    }
    p_.C = view_like(c, "C", p_.B);
  }

  void read_skip(const DLTensor* d) {
    p_.d_per_head = d != nullptr && d->ndim <= 1;
    given_d_ = p_.d_per_head ? optional(d, "D", {heads()}) : optional(d, "D", {heads(), {"head_size", p_.head_size}});
    p_.D = across_head(given_d_);
  }

  void read_limits(bool clamp, double least, double most) {
    if (!clamp) {
      if (least != 0 || most != 0) invalid("dt_clamp", "got 0, expected 1 when dt_min or dt_max is given");
      return;
    }
    if (std::isnan(least) || std::isnan(most) || least > most) {
      invalid("dt_min", "got ", least, " with dt_max ", most, ", expected dt_min <= dt_max");
    }
    p_.dt_min = static_cast<float>(least);
    p_.dt_max = static_cast<float>(most);
  }

  Ssd& p_;
  Tensor given_d_;
};

}  // namespace

SsdForward SsdForward::check(const sf_ssd_forward_args& args) {
  SsdForward p;
  const Reader reader(args, p);
  p.out = Reader::output(args.out, "out", p.x);
  p.final_state = reader.state(args.final_state, "final_state");
  expect_apart(p.final_state, {&p.initial_state});
  return p;
}

SsdBackward SsdBackward::check(const sf_ssd_backward_args& args) {
  SsdBackward p;
  const Reader reader(args, p);
  if (!p.checkpoints) invalid("checkpoints", "got nothing, expected the tensor that the forward call wrote");
  p.dout = view_like(args.dout, "dout", p.x);
  p.dfinal_state = reader.state(args.dfinal_state, "dfinal_state");
  p.dx = Reader::output(args.dx, "dx", p.x);
  p.ddt = Reader::output(args.ddt, "ddt", p.dt);
  p.dA = Reader::output(args.dA, "dA", p.A);
  p.dB = Reader::output(args.dB, "dB", p.B);
  p.dC = Reader::output(args.dC, "dC", p.C);
  p.dD = reader.skip_gradient(args.dD);
  p.dz = Reader::output(args.dz, "dz", p.z);
  p.ddt_bias = Reader::output(args.ddt_bias, "ddt_bias", p.dt_bias);
  p.dinitial_state = reader.state(args.dinitial_state, "dinitial_state");
  expect_apart(p.dx, {&p.dout});
  expect_apart(p.dinitial_state, {&p.initial_state, &p.dfinal_state});
  return p;
}

}  // namespace sf
