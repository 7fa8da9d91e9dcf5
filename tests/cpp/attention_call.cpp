#include "attention_call.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <utility>

#include "core/text.hpp"
#include "cpu/attention/plan.hpp"
#include "cpu/attention/sequence.hpp"
#include "support/cpu.hpp"

namespace sf::test {
namespace {

const DLTensor* or_null(const std::optional<HostTensor>& tensor) {
  return tensor ? static_cast<const DLTensor*>(*tensor) : nullptr;
}

std::vector<double> values_of(const std::optional<HostTensor>& tensor) {
  return tensor ? tensor->values() : std::vector<double>{};
}

std::optional<HostTensor> optional_indices(const Sizes& values, DType dtype) {
  if (values.empty()) return std::nullopt;
  return indices_of(values, {std::ssize(values)}, dtype);
}

// A tensor like q or k.
HostTensor make_rows(DType dtype, const Sizes& bounds, Sizes sizes, const StridesOf& strides) {
  if (!bounds.empty()) sizes[0] = 1;
  return {dtype, sizes, strides(sizes)};
}

void fill_used_rows(HostTensor& tensor, unsigned seed, int64_t row_size, const std::vector<UsedRows>& sequences) {
  tensor.fill_normal(seed);
  const std::vector<double> drawn = tensor.values();
  std::vector<double> values(drawn.size(), std::nan(""));
  for (const UsedRows& rows : sequences) {
    std::copy_n(drawn.begin() + rows.first * row_size, rows.count * row_size, values.begin() + rows.first * row_size);
  }
  tensor.assign(values);
}

// Whether each element of a mask or bias is seen. Blocks leave tiles that are hidden, whole and mixed.
std::vector<double> pattern(const Sizes& sizes, bool blocks, unsigned seed) {
  std::mt19937 engine(seed);
  std::vector<double> seen(sizes[0] * sizes[1] * sizes[2] * sizes[3]);
  for (int64_t i = 0; i < std::ssize(seen); ++i) {
    const int64_t block = i / (sizes[2] * sizes[3]) + i / sizes[3] % sizes[2] / 100 + i % sizes[3] / 270;
    seen[i] = (blocks ? (block + seed) % 2 != 0 : engine() % 3 != 0) ? 1 : 0;
  }
  return seen;
}

template <class Args>
Args shared_args(const AttentionTensors& t) {
  return {.q = t.q,
          .k = t.k,
          .v = t.v,
          .out = t.out,
          .lse = t.lse,
          .causal = t.shape.causal,
          .has_scale = 1,
          .scale = t.scale,
          .cu_seqlens_q = or_null(t.cu_seqlens_q),
          .cu_seqlens_k = or_null(t.cu_seqlens_k),
          .query_lengths = or_null(t.query_lengths),
          .key_lengths = or_null(t.key_lengths),
          .key_starts = or_null(t.key_starts),
          .top_left = t.options.top_left,
          .has_window = 1,
          .window_left = t.options.window_left,
          .window_right = t.options.window_right,
          .chunk = t.options.chunk,
          .softcap = t.options.softcap,
          .alibi_slopes = or_null(t.slopes),
          .sinks = or_null(t.sinks),
          .mask = or_null(t.mask),
          .bias = or_null(t.bias),
          .dropout = t.options.dropout,
          .dropout_seed = or_null(t.seed)};
}

// As run() does, for a device that the C ABI may not find.
template <class Problem, class Args>
std::string run_on_unit(const cpu::MatrixUnit* unit, const Args& args, int64_t threads) {
  struct alignas(kWorkspaceAlignment) Part {
    std::array<uint8_t, kWorkspaceAlignment> bytes;
  } poison{};
  poison.bytes.fill(0xff);
  const Problem problem = Problem::check(args);
  const cpu::Device device{.isa = cpu::active_isa(), .threads = static_cast<int>(threads), .matrix_unit = unit};
  const auto plan = cpu::plan(problem, device);
  std::vector<Part> memory(plan.workspace_bytes / sizeof(Part) + 1, poison);
  cpu::launch(problem, plan, device, {.workspace = reinterpret_cast<std::byte*>(memory.data())});
  EXPECT_EQ(memory.back().bytes, poison.bytes) << "wrote past the workspace";
  return plan.kernel;
}

}  // namespace

HostTensor indices_of(const Sizes& values, const Sizes& shape, DType dtype) {
  HostTensor tensor(dtype, shape);
  tensor.assign(std::vector<double>(values.begin(), values.end()));
  return tensor;
}

AttentionTensors::AttentionTensors(const AttentionShape& given, DType dtype, const StridesOf& strides,
                                   AttentionOptions given_options)
    : shape(given),
      options(std::move(given_options)),
      scale(1 / std::sqrt(static_cast<double>(shape.head_size))),
      q(make_rows(dtype, options.cu_seqlens_q, {shape.batch, shape.queries, shape.heads, shape.head_size}, strides)),
      dq(dtype, q.shape(), strides(q.shape())),
      out(make_rows(dtype, options.cu_seqlens_q, {shape.batch, shape.queries, shape.heads, shape.value_size}, strides)),
      dout(dtype, out.shape(), strides(out.shape())),
      k(make_rows(dtype, options.cu_seqlens_k, {shape.batch, shape.keys, shape.kv_heads, shape.head_size}, strides)),
      dk(dtype, k.shape(), strides(k.shape())),
      v(make_rows(dtype, options.cu_seqlens_k, {shape.batch, shape.keys, shape.kv_heads, shape.value_size}, strides)),
      dv(dtype, v.shape(), strides(v.shape())),
      lse(DType::kFloat32, {q.shape()[0], shape.heads, shape.queries}),
      cu_seqlens_q(optional_indices(options.cu_seqlens_q, DType::kInt32)),
      cu_seqlens_k(optional_indices(options.cu_seqlens_k, DType::kInt64)),
      query_lengths(optional_indices(options.query_lengths, DType::kInt64)),
      key_lengths(optional_indices(options.key_lengths, DType::kInt32)),
      key_starts(optional_indices(options.key_starts, DType::kInt32)) {
  std::vector<UsedRows> queries, keys;
  for (int64_t sequence = 0; sequence < shape.batch; ++sequence) {
    queries.emplace_back(sequence, shape.queries, options.cu_seqlens_q, Sizes{}, options.query_lengths);
    keys.emplace_back(sequence, shape.keys, options.cu_seqlens_k, options.key_starts, options.key_lengths);
  }
  fill_used_rows(q, 1, shape.heads * shape.head_size, queries);
  fill_used_rows(k, 2, shape.kv_heads * shape.head_size, keys);
  fill_used_rows(v, 3, shape.kv_heads * shape.value_size, keys);
  fill_used_rows(dout, 4, shape.heads * shape.value_size, queries);

  if (options.dlse) dlse.emplace(DType::kFloat32, lse.shape()).fill_normal(5);
  if (options.alibi) slopes.emplace(DType::kFloat32, Sizes{shape.batch, shape.heads}).fill_normal(6, 0.02);
  if (options.sinks) {
    sinks.emplace(DType::kFloat32, Sizes{shape.heads}).fill_normal(7, 3);
    dsinks.emplace(DType::kFloat32, Sizes{shape.heads});
  }
  if (options.dropout > 0) seed = indices_of({kDropoutSeed}, {1}, DType::kInt64);
  if (const Sizes& sizes = options.mask_shape; !sizes.empty()) {
    mask.emplace(DType::kBool, sizes, strides(sizes)).assign(pattern(sizes, options.blocks, 1));
  }
  if (const Sizes& sizes = options.bias_shape; !sizes.empty()) {
    HostTensor& made = bias.emplace(dtype, sizes, strides(sizes));
    made.fill_normal(8);
    std::vector<double> values = made.values();
    const std::vector<double> seen = pattern(sizes, options.blocks, 3);
    for (size_t i = 0; options.blocks && i < values.size(); ++i) {
      if (seen[i] == 0) values[i] = -std::numeric_limits<double>::infinity();
    }
    made.assign(values);
    dbias.emplace(dtype, sizes, strides(sizes));
  }
}

sf_attention_forward_args AttentionTensors::forward() const {
  auto args = shared_args<sf_attention_forward_args>(*this);
  args.splits = options.splits;
  args.batch_invariant = options.batch_invariant;
  return args;
}

sf_attention_backward_args AttentionTensors::backward() const {
  auto args = shared_args<sf_attention_backward_args>(*this);
  args.dout = dout;
  args.dq = dq;
  args.dk = dk;
  args.dv = dv;
  args.dlse = or_null(dlse);
  args.dsinks = or_null(dsinks);
  args.dbias = or_null(dbias);
  return args;
}

AttentionReference AttentionTensors::reference() const {
  return {shape,           options,        scale,           q.values(),        k.values(),
          v.values(),      dout.values(),  values_of(dlse), values_of(slopes), values_of(sinks),
          values_of(mask), values_of(bias)};
}

void AttentionTensors::run_both(int64_t threads) {
  for (HostTensor* output : {&out, &lse, &dq, &dk, &dv}) output->fill(std::nan(""));
  if (dsinks) dsinks->fill(std::nan(""));
  if (dbias) dbias->fill(std::nan(""));
  if (matrix_unit != nullptr) {
    forward_kernel = run_on_unit<AttentionForward>(matrix_unit, forward(), threads);
    backward_kernel = run_on_unit<AttentionBackward>(matrix_unit, backward(), threads);
    return;
  }
  forward_kernel = run(seqfuse::attention_forward, forward(), threads).kernel;
  backward_kernel = run(seqfuse::attention_backward, backward(), threads).kernel;
}

std::vector<std::vector<double>> AttentionTensors::results() const {
  return {out.values(), lse.values(), dq.values(), dk.values(), dv.values(), values_of(dsinks), values_of(dbias)};
}

void AttentionTensors::check() {
  const AttentionShape& s = shape;
  SCOPED_TRACE(concat(q.dtype(), " batch ", s.batch, " queries ", s.queries, " keys ", s.keys, " heads ", s.heads, "/",
                      s.kv_heads, " sizes ", s.head_size, "/", s.value_size, s.causal ? " causal" : ""));
  AttentionReference expected = reference();
  for_each_isa([&] {
    run_both();
    const bool on_unit = matrix_unit != nullptr && s.queries * s.heads > cpu::kMaxStreamedRows * s.kv_heads;
    EXPECT_THAT(forward_kernel, testing::HasSubstr(on_unit ? matrix_unit->name : cpu::isa_name(cpu::active_isa())));
    expected.factor_roundoff = on_unit ? unit_roundoff(DType::kBFloat16) : 0;
    if (expected.lse.empty() || q.dtype() != DType::kFloat32) expected.compute(out.values());
    if (q.dtype() == DType::kFloat32) {
      expected.dq_slack = expected.dk_slack = expected.dsinks_slack = expected.dbias_slack = {};
    }
    expect_right("out", out, expected.out, expected.out_slack);
    expect_right("lse", lse, expected.lse);
    expect_right("dq", dq, expected.dq, expected.dq_slack);
    expect_right("dk", dk, expected.dk, expected.dk_slack);
    expect_right("dv", dv, expected.dv, expected.dv_slack);
    if (dsinks) expect_right("dsinks", *dsinks, expected.dsinks, expected.dsinks_slack);
    if (dbias) expect_right("dbias", *dbias, expected.dbias, expected.dbias_slack);
  });
}

AttentionTensors random_call(unsigned seed, DType dtype) {
  std::mt19937 engine(seed);
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(engine() % (most + 1)); };
  const auto sometimes = [&] { return engine() % 3 == 0; };
  AttentionShape s{1 + up_to(2), 1 + up_to(seed % 2 == 0 ? 5 : 110), 1 + up_to(seed % 2 == 0 ? 600 : 300)};
  s.kv_heads = 1 + up_to(1);
  s.heads = s.kv_heads * (1 + up_to(1));
  s.head_size = 1 + up_to(8);
  s.value_size = 1 + up_to(8);
  s.causal = sometimes();

  AttentionOptions o;
  const auto draw_side = [&](int64_t rows, Sizes& bounds, Sizes& ends) {
    if (sometimes()) {
      bounds = {0};
      for (int64_t i = 0; i < s.batch; ++i) bounds.push_back(bounds.back() + up_to(rows - bounds.back()));
    }
    Sizes slots(s.batch, rows);
    for (int64_t i = 0; i < s.batch && !bounds.empty(); ++i) slots[i] = bounds[i + 1] - bounds[i];
    if (!sometimes()) return slots;
    for (const int64_t slot : slots) ends.push_back(up_to(slot));
    return ends;
  };
  draw_side(s.queries, o.cu_seqlens_q, o.query_lengths);
  const Sizes key_ends = draw_side(s.keys, o.cu_seqlens_k, o.key_lengths);
  if (sometimes()) {
    for (const int64_t end : key_ends) o.key_starts.push_back(up_to(end / 2));
  }
  for (bool* flag : {&o.top_left, &o.alibi, &o.sinks, &o.dlse, &o.blocks, &o.batch_invariant}) *flag = sometimes();
  for (int64_t* side : {&o.window_left, &o.window_right}) *side = sometimes() ? up_to(200) : -1;
  o.chunk = sometimes() ? up_to(250) : 0;
  o.softcap = sometimes() ? 1.5 : 0;
  o.dropout = sometimes() ? 0.25 : 0;
  o.splits = up_to(3);
  for (Sizes* sizes : {&o.mask_shape, &o.bias_shape}) {
    if (!sometimes()) continue;
    *sizes = {o.cu_seqlens_q.empty() ? s.batch : 1, s.heads, s.queries, s.keys};
    for (int64_t& size : *sizes) size = sometimes() ? 1 : size;
  }
  return {s, o, dtype};
}

void expect_right(const char* name, const HostTensor& actual, const std::vector<double>& expected,
                  const std::vector<double>& slack) {
  double largest = 1;
  for (const double value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  EXPECT_TRUE(is_close(actual, expected, 1e-5 * largest, slack)) << name;
}

}  // namespace sf::test
