#include "ops/attention/problem.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "core/expect.hpp"

namespace sf {
namespace {

// Reads tensors in the caller's layout, so that errors show the caller's shapes, and hands them on in ours.
class Layout {
 public:
  explicit Layout(int64_t layout) : heads_first_(layout == SF_LAYOUT_BHSD) {
    if (layout != SF_LAYOUT_BSHD && layout != SF_LAYOUT_BHSD) {
      invalid("layout", "got ", layout, ", expected SF_LAYOUT_BSHD or SF_LAYOUT_BHSD");
    }
  }

  Tensor read(const DLTensor* source, const char* name, Axis batch, Axis length, Axis heads, Axis head_size) const {
    const Tensor tensor = view_floats(source, name);
    expect_shape(tensor, {batch, heads_first_ ? heads : length, heads_first_ ? length : heads, head_size});
    return exchange(tensor);
  }

  Tensor read_like(const DLTensor* source, const char* name, const Tensor& model) const {
    const Tensor tensor = view_floats(source, name);
    expect_like(tensor, exchange(model));
    return exchange(tensor);
  }

 private:
  static Tensor view_floats(const DLTensor* source, const char* name) {
    return view(source, name, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  }

  Tensor exchange(const Tensor& tensor) const { return heads_first_ ? tensor.transposed(1, 2) : tensor; }

  bool heads_first_;
};

template <class Args>
float checked_scale(const Args& args, int64_t head_size) {
  if (args.has_scale == 0) return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
  if (!(args.scale >= 0 && args.scale <= std::numeric_limits<float>::max() / 2)) {
    invalid("scale", "got ", args.scale, ", expected a finite float32 that is not negative");
  }
  return static_cast<float>(args.scale);
}

template <class Args>
void check_shared(const Args& args, const Layout& layout, Attention& p) {
  p.q = layout.read(args.q, "q", {"batch"}, {"queries"}, {"heads"}, {"head_size"});
  p.batch = p.q.shape[0];
  p.queries = p.q.shape[1];
  p.heads = p.q.shape[2];
  p.head_size = p.q.shape[3];
  if (p.heads == 0) invalid("q", "got 0 heads, expected at least 1");
  if (p.head_size == 0) invalid("q", "got head size 0, expected 1 to ", kMaxAttentionHeadSize);
  if (p.head_size > kMaxAttentionHeadSize) {
    unsupported("q", "got head size ", p.head_size, ", expected 1 to ", kMaxAttentionHeadSize);
  }

  p.k = layout.read(args.k, "k", {"batch", p.batch}, {"keys"}, {"kv_heads"}, {"head_size", p.head_size});
  expect_device_of(p.k, p.q);
  expect_dtype_of(p.k, p.q);
  p.keys = p.k.shape[1];
  p.kv_heads = p.k.shape[2];
  if (p.kv_heads == 0 || p.heads % p.kv_heads != 0) {
    invalid("k", "got ", p.kv_heads, " heads, expected a divisor of q's ", p.heads);
  }

  p.v = layout.read_like(args.v, "v", p.k);
  p.out = layout.read_like(args.out, "out", p.q);
  p.lse = optional_view(args.lse, "lse", {DType::kFloat32});
  expect_device_of(p.lse, p.q);
  expect_shape(p.lse, {{"batch", p.batch}, {"heads", p.heads}, {"queries", p.queries}});
  p.scale = checked_scale(args, p.head_size);
  p.causal = args.causal != 0;
}

}  // namespace

double Attention::product_flops() const {
  const auto rows = static_cast<double>(causal ? std::min(queries, keys) : queries);
  const double hidden = causal ? rows * (rows - 1) / 2 : 0;
  const double scores = rows * static_cast<double>(keys) - hidden;
  return 2 * scores * static_cast<double>(batch * heads * head_size);
}

AttentionForward AttentionForward::check(const sf_attention_forward_args& args) {
  AttentionForward p;
  check_shared(args, Layout(args.layout), p);
  expect_writable(p.out);
  expect_writable(p.lse);
  return p;
}

double AttentionForward::bytes() const { return static_cast<double>(2 * q.bytes() + 2 * k.bytes() + lse.bytes()); }

AttentionBackward AttentionBackward::check(const sf_attention_backward_args& args) {
  AttentionBackward p;
  const Layout layout(args.layout);
  check_shared(args, layout, p);
  if (!p.lse) invalid("lse", "got nothing, expected the tensor that the forward call wrote");
  p.dout = layout.read_like(args.dout, "dout", p.out);
  p.dq = layout.read_like(args.dq, "dq", p.q);
  p.dk = layout.read_like(args.dk, "dk", p.k);
  p.dv = layout.read_like(args.dv, "dv", p.v);
  for (const Tensor* output : {&p.dq, &p.dk, &p.dv}) expect_writable(*output);
  p.deterministic = args.deterministic != 0;
  return p;
}

double AttentionBackward::bytes() const { return static_cast<double>(4 * q.bytes() + 4 * k.bytes() + lse.bytes()); }

}  // namespace sf
