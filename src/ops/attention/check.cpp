// The checks of attention's arguments.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/error.hpp"
#include "ops/attention/problem.hpp"
#include "ops/checks.hpp"
#include "ops/counts.hpp"
#include "ops/indices.hpp"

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

// Fills in an optional tensor on q's device. Most calls leave most of them out, and should not pay for it.
void read_optional(Tensor& target, const DLTensor* source, const char* name, std::initializer_list<DType> dtypes,
                   const Attention& p) {
  if (source == nullptr) return;
  target = view(source, name, dtypes);
  expect_device_of(target, p.q);
}

void read_indices(Tensor& target, const DLTensor* source, const char* name, std::initializer_list<Axis> axes,
                  const Attention& p) {
  read_optional(target, source, name, kIntegers, p);
  expect_shape(target, axes);
}

template <class Args>
void check_queries(const Args& args, const Layout& layout, Attention& p) {
  p.q = layout.read(args.q, "q", {"batch", args.cu_seqlens_q != nullptr ? 1 : Axis::kAnySize}, {"queries"}, {"heads"},
                    {"head_size"});
  p.batch = p.q.shape[0];
  p.queries = p.q.shape[1];
  p.heads = p.q.shape[2];
  p.head_size = p.q.shape[3];
  if (p.heads == 0) invalid("q", "got 0 heads, expected at least 1");
  expect_last_size(p.q, "head size", kMaxAttentionHeadSize);

  read_indices(p.cu_seqlens_q, args.cu_seqlens_q, "cu_seqlens_q", {{"sequences + 1"}}, p);
  p.sequences = count_sequences(p.q, p.cu_seqlens_q);
  read_indices(p.query_lengths, args.query_lengths, "query_lengths", {{"sequences", p.sequences}}, p);
}

void check_cache(const sf_attention_forward_args& args, Attention& p) {
  read_indices(p.cache_rows, args.cache_rows, "cache_rows", {{"sequences", p.sequences}}, p);
  read_indices(p.page_table, args.page_table, "page_table", {{"sequences", p.sequences}, {"pages"}}, p);
  if (p.cache_rows && p.page_table) invalid("cache_rows", "got it with page_table, expected one of them");
  if (args.cu_seqlens_k != nullptr && (p.cache_rows || p.page_table)) {
    invalid("cu_seqlens_k", "got it with ", p.cache_rows ? "cache_rows" : "page_table", ", expected one of them");
  }
}

template <class Args>
void check_keys(const Args& args, const Layout& layout, Attention& p) {
  read_indices(p.cu_seqlens_k, args.cu_seqlens_k, "cu_seqlens_k", {{"sequences + 1", p.sequences + 1}}, p);
  read_indices(p.key_lengths, args.key_lengths, "key_lengths", {{"sequences", p.sequences}}, p);
  read_indices(p.key_starts, args.key_starts, "key_starts", {{"sequences", p.sequences}}, p);

  const bool is_cache = p.cache_rows || p.page_table;
  const int64_t items = is_cache ? Axis::kAnySize : p.cu_seqlens_k ? 1 : p.sequences;
  p.k = layout.read(args.k, "k", {"batch", items}, {"keys"}, {"kv_heads"}, {"head_size", p.head_size});
  expect_device_of(p.k, p.q);
  expect_dtype_of(p.k, p.q);
  const int64_t slot_rows = p.cu_seqlens_k ? 1 : p.k.shape[1];
  expect_countable("k", "elements to read at the largest head size",
                   {p.sequences, p.heads, slot_rows, p.page_table.shape[1], kMaxAttentionHeadSize});
  p.keys = p.k.shape[1] * (p.page_table ? p.page_table.shape[1] : 1);
  p.kv_heads = p.k.shape[2];
  if (p.kv_heads == 0 || p.heads % p.kv_heads != 0) {
    invalid("k", "got ", p.kv_heads, " heads, expected a divisor of q's ", p.heads);
  }
  if (is_cache && p.k.shape[0] == 0 && p.sequences > 0) invalid("k", "got an empty cache, expected 1 item or more");

  p.v = layout.read(args.v, "v", {"batch", p.k.shape[0]}, {"keys", p.k.shape[1]}, {"kv_heads", p.kv_heads},
                    {"value_size"});
  expect_device_of(p.v, p.k);
  expect_dtype_of(p.v, p.k);
  p.value_size = p.v.shape[3];
  expect_last_size(p.v, "value size", kMaxAttentionHeadSize);
}

template <class Args>
void check_results(const Args& args, const Layout& layout, Attention& p) {
  p.out = layout.read(args.out, "out", {"batch", p.batch}, {"queries", p.queries}, {"heads", p.heads},
                      {"value_size", p.value_size});
  expect_device_of(p.out, p.q);
  expect_dtype_of(p.out, p.q);
  read_optional(p.lse, args.lse, "lse", {DType::kFloat32}, p);
  expect_shape(p.lse, {{"batch", p.batch}, {"heads", p.heads}, {"queries", p.queries}});
}

template <class Args>
void check_band(const Args& args, Attention& p) {
  const int64_t longest = std::max(p.queries, p.keys);
  const auto side = [&](int64_t given) { return args.has_window != 0 && given >= 0 && given < longest ? given : -1; };
  p.window_left = side(args.window_left);
  p.window_right = args.causal != 0 ? 0 : side(args.window_right);
  p.causal = p.window_right == 0;
  p.top_left = args.top_left != 0;
  if (args.chunk < 0) invalid("chunk", "got ", args.chunk, ", expected 0 (none) or more");
  p.chunk = std::min(args.chunk, longest);
}

float checked_factor(const char* name, double value) {
  if (std::isnan(value) || value < 0 || value > std::numeric_limits<float>::max() / 2) {
    invalid(name, "got ", value, ", expected a finite float32 that is not negative");
  }
  return static_cast<float>(value);
}

// A mask, a bias or its gradient.
void broadcast_over_scores(Tensor& tensor, const Attention& p) {
  if (!tensor) return;
  const int64_t sizes[] = {p.batch, p.heads, p.queries, p.keys};
  bool fits = tensor.rank == std::ssize(sizes);
  for (int axis = 0; fits && axis < tensor.rank; ++axis) {
    fits = tensor.shape[axis] == 1 || tensor.shape[axis] == sizes[axis];
    if (tensor.shape[axis] == 1) tensor.strides[axis] = 0;
  }
  if (fits) return;
  invalid(tensor.name, "got shape ", describe(tensor.shape, tensor.rank), ", expected (batch=", p.batch,
          ", heads=", p.heads, ", queries=", p.queries, ", keys=", p.keys, "), where any size may be 1");
}

void broadcast_slopes(Tensor& slopes, const Attention& p) {
  if (slopes.rank != 1) {
    expect_shape(slopes, {{"sequences", p.sequences}, {"heads", p.heads}});
    return;
  }
  expect_shape(slopes, {{"heads", p.heads}});
  slopes.rank = 2;
  slopes.shape = {p.sequences, p.heads};
  slopes.strides = {0, slopes.strides[0]};
}

template <class Args>
void check_scores(const Args& args, Attention& p) {
  p.scale = checked_factor("scale", args.has_scale != 0 ? args.scale : 1 / std::sqrt(static_cast<double>(p.head_size)));
  p.softcap = checked_factor("softcap", args.softcap);
  read_optional(p.alibi_slopes, args.alibi_slopes, "alibi_slopes", {DType::kFloat32}, p);
  broadcast_slopes(p.alibi_slopes, p);
  read_optional(p.sinks, args.sinks, "sinks", {DType::kFloat32}, p);
  expect_shape(p.sinks, {{"heads", p.heads}});
  read_optional(p.mask, args.mask, "mask", {DType::kBool}, p);
  broadcast_over_scores(p.mask, p);
  read_optional(p.bias, args.bias, "bias", {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, p);
  if (p.bias.dtype != DType::kFloat32) expect_dtype_of(p.bias, p.q);
  broadcast_over_scores(p.bias, p);

  if (!(args.dropout >= 0 && args.dropout < 1)) invalid("dropout", "got ", args.dropout, ", expected 0 to under 1");
  p.dropout_share = args.dropout;
  read_optional(p.dropout_seed, args.dropout_seed, "dropout_seed", {DType::kInt64}, p);
  expect_shape(p.dropout_seed, {{"words", 1}});
  if (args.dropout > 0 && !p.dropout_seed)
    invalid("dropout_seed", "got nothing, expected an int64 tensor with dropout");
}

template <class Args>
void check_shared(const Args& args, const Layout& layout, Attention& p) {
  check_queries(args, layout, p);
  if constexpr (requires { args.page_table; }) check_cache(args, p);
  check_keys(args, layout, p);
  check_results(args, layout, p);
  check_band(args, p);
  check_scores(args, p);
}

// An optional gradient of an optional tensor.
void read_gradient(Tensor& target, const DLTensor* source, const char* name, const Tensor& model, const char* of) {
  if (source == nullptr) return;
  if (!model) invalid(name, "got a tensor, expected nothing without ", of);
  target = view_like(source, name, model, {model.dtype});
}

// Each value lies in [0, the sequence's limit].
template <class Limit>
void expect_rows(const Tensor& tensor, const std::vector<int64_t>& values, const char* what, const Limit& limit) {
  for (int64_t sequence = 0; sequence < std::ssize(values); ++sequence) {
    if (values[sequence] >= 0 && values[sequence] <= limit(sequence)) continue;
    invalid(tensor.name, "got ", values[sequence], " at position ", sequence, ", expected 0 to ", limit(sequence), ", ",
            what);
  }
}

}  // namespace

AttentionForward AttentionForward::check(const sf_attention_forward_args& args) {
  AttentionForward p;
  check_shared(args, Layout(args.layout), p);
  expect_writable(p.out);
  expect_writable(p.lse);
  if (args.splits < 0) invalid("splits", "got ", args.splits, ", expected 0 (to choose) or more");
  p.splits = args.splits;
  p.batch_invariant = args.batch_invariant != 0;
  return p;
}

AttentionBackward AttentionBackward::check(const sf_attention_backward_args& args) {
  AttentionBackward p;
  const Layout layout(args.layout);
  check_shared(args, layout, p);
  if (!p.lse) invalid("lse", "got nothing, expected the tensor that the forward call wrote");
  p.dout = layout.read_like(args.dout, "dout", p.out);
  p.dq = layout.read_like(args.dq, "dq", p.q);
  p.dk = layout.read_like(args.dk, "dk", p.k);
  p.dv = layout.read_like(args.dv, "dv", p.v);
  read_gradient(p.dlse, args.dlse, "dlse", p.lse, "lse");
  read_gradient(p.dsinks, args.dsinks, "dsinks", p.sinks, "sinks");
  read_gradient(p.dbias, args.dbias, "dbias", p.bias, "bias");
  for (const Tensor* output : {&p.dq, &p.dk, &p.dv, &p.dsinks, &p.dbias}) expect_writable(*output);
  broadcast_over_scores(p.dbias, p);
  p.deterministic = args.deterministic != 0;
  return p;
}

void Attention::check_indices(const Indices& indices) const {
  indices.expect_boundaries(cu_seqlens_q, queries);
  indices.expect_boundaries(cu_seqlens_k, keys);
  indices.expect_between(cache_rows, 0, k.shape[0] - 1);
  if (!query_lengths && !key_lengths && !key_starts && !page_table) return;

  const auto slots = [&](const Tensor& cu_seqlens, int64_t rows) {
    return [bounds = indices.read(cu_seqlens), rows](int64_t sequence) {
      return bounds.empty() ? rows : bounds[sequence + 1] - bounds[sequence];
    };
  };
  const auto key_slot = slots(cu_seqlens_k, keys);
  const std::vector<int64_t> ends = indices.read(key_lengths);
  const std::vector<int64_t> starts = indices.read(key_starts);
  const auto end = [&](int64_t sequence) { return key_lengths ? ends[sequence] : key_slot(sequence); };
  expect_rows(query_lengths, indices.read(query_lengths), "the rows of that sequence", slots(cu_seqlens_q, queries));
  expect_rows(key_lengths, ends, "the rows of that sequence", key_slot);
  expect_rows(key_starts, starts, "where that sequence's keys end", end);
  if (!page_table) return;

  const std::vector<int64_t> pages = indices.read(page_table);
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int64_t start = key_starts ? starts[sequence] : 0;
    if (start == end(sequence)) continue;
    for (int64_t index = start / k.shape[1]; index * k.shape[1] < end(sequence); ++index) {
      const int64_t page = pages[sequence * page_table.shape[1] + index];
      if (page >= 0 && page < k.shape[0]) continue;
      invalid("page_table", "got ", page, " at (", sequence, ", ", index, "), expected 0 to ", k.shape[0] - 1);
    }
  }
}

}  // namespace sf
