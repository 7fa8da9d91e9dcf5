#include "ops/rotary/problem.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "core/error.hpp"
#include "ops/attention/problem.hpp"
#include "ops/checks.hpp"
#include "ops/counts.hpp"
#include "ops/indices.hpp"

namespace sf {
namespace {

Axis batch_of(const DLTensor* cu_seqlens, int64_t sequences) {
  return {"batch", cu_seqlens != nullptr ? 1 : sequences};
}

Tensor read_tokens(const DLTensor* source, const char* name, std::initializer_list<Axis> axes, const Tensor& lead) {
  const Tensor tensor = view(source, name, kFloats);
  expect_shape(tensor, axes);
  expect_last_size(tensor, "head size", kMaxRotaryHeadSize);
  if (!lead) return tensor;
  expect_device_of(tensor, lead);
  expect_dtype_of(tensor, lead);
  return tensor;
}

void read_indices(Tensor& target, const DLTensor* source, const char* name, std::initializer_list<Axis> axes,
                  const TokenMoves& p) {
  if (source == nullptr) return;
  target = view(source, name, kIntegers);
  expect_shape(target, axes);
  expect_device_of(target, p.moves[0].source);
}

// The first tensor, which decides the device and the number of sequences.
void read_lead(const DLTensor* source, const char* name, const DLTensor* cu_seqlens, TokenMoves& p) {
  TokenMove& move = p.moves[0];
  move.source =
      read_tokens(source, name, {batch_of(cu_seqlens, Axis::kAnySize), {"length"}, {"heads"}, {"head_size"}}, {});
  read_indices(move.cu_seqlens, cu_seqlens, "cu_seqlens", {{"sequences + 1"}}, p);
  p.sequences = count_sequences(move.source, move.cu_seqlens);
}

template <class Args>
void read_tables(const Args& args, TokenMoves& p) {
  const Tensor& lead = p.moves[0].source;
  p.cos = view(args.cos, "cos", kFloats);
  expect_shape(p.cos, {{"positions"}, {"pairs"}});
  expect_device_of(p.cos, lead);
  p.sin = view_like(args.sin, "sin", p.cos);
  p.pairs = p.cos.shape[1];
  if (2 * p.pairs > lead.shape[3]) {
    invalid("cos", "got ", p.pairs, " pairs, expected at most half the head size of ", lead.shape[3]);
  }
  read_indices(p.offsets, args.offsets, "offsets", {{"sequences", p.sequences}}, p);
  p.interleaved = args.interleaved != 0;
  p.moves[0].turns = true;
}

Tensor read_result(const DLTensor* source, const char* name, const Tensor& model) {
  const Tensor tensor = view_like(source, name, model);
  expect_writable(tensor);
  if (tensor.data == model.data && tensor.elements() > 0 && tensor.strides != model.strides) {
    invalid(name, "got the memory of ", model.name, " with other strides, expected the same view or one apart from it");
  }
  return tensor;
}

void read_caches(const sf_cache_append_args& args, CacheAppend& p) {
  auto& [keys, values, queries] = p.moves;
  const Tensor& k = keys.source;
  read_indices(p.cache_rows, args.cache_rows, "cache_rows", {{"sequences", p.sequences}}, p);
  read_indices(p.page_table, args.page_table, "page_table", {{"sequences", p.sequences}, {"pages"}}, p);
  if (p.cache_rows && p.page_table) invalid("cache_rows", "got it with page_table, expected one of them");
  const Axis heads{"kv_heads", k.shape[2]};
  const Axis items{"items", p.cache_rows || p.page_table ? Axis::kAnySize : p.sequences};
  keys.target = read_tokens(args.k_cache, "k_cache", {items, {"rows"}, heads, {"head_size", k.shape[3]}}, k);
  expect_countable("k_cache", "rows in a slot", {keys.target.shape[1], p.page_table.shape[1]});
  values.source = read_tokens(args.v, "v", {{"batch", k.shape[0]}, {"length", k.shape[1]}, heads, {"value_size"}}, k);
  values.target = read_tokens(
      args.v_cache, "v_cache",
      {{"items", keys.target.shape[0]}, {"rows", keys.target.shape[1]}, heads, {"value_size", values.source.shape[3]}},
      k);
  expect_writable(keys.target);
  expect_writable(values.target);
  values.cu_seqlens = keys.cu_seqlens;
  keys.cached = values.cached = true;
}

void read_lengths(const sf_cache_append_args& args, CacheAppend& p) {
  const Axis sequences{"sequences", p.sequences};
  if (args.cache_lengths == nullptr) invalid("cache_lengths", "got nothing, expected the rows that each sequence uses");
  read_indices(p.cache_lengths, args.cache_lengths, "cache_lengths", {sequences}, p);
  if (args.new_lengths == nullptr) return;
  p.new_lengths = view(args.new_lengths, "new_lengths", {DType::kInt32});
  expect_shape(p.new_lengths, {sequences});
  expect_device_of(p.new_lengths, p.cache_lengths);
  expect_apart(p.new_lengths, {&p.cache_lengths, &p.offsets});
  if (const int64_t capacity = p.route().capacity; capacity > std::numeric_limits<int32_t>::max()) {
    unsupported("k_cache", "got slots of ", capacity, " rows, expected under 2^31");
  }
}

void read_queries(const sf_cache_append_args& args, CacheAppend& p) {
  const Tensor& k = p.moves[0].source;
  TokenMove& queries = p.moves[2];
  queries.source = read_tokens(
      args.q, "q", {batch_of(args.cu_seqlens_q, p.sequences), {"queries"}, {"heads"}, {"head_size", k.shape[3]}}, k);
  read_indices(queries.cu_seqlens, args.cu_seqlens_q, "cu_seqlens_q", {{"sequences + 1", p.sequences + 1}}, p);
  if (args.q_out != nullptr) queries.target = read_result(args.q_out, "q_out", queries.source);
  queries.turns = static_cast<bool>(p.cos);
  queries.stays = args.queries_stay != 0;
}

std::vector<int64_t> tokens_by_sequence(const TokenMoves& p, const TokenMove& move, const Indices& indices) {
  std::vector<int64_t> counts(p.sequences, move.source.shape[1]);
  indices.expect_boundaries(move.cu_seqlens, move.source.shape[1]);
  const std::vector<int64_t> bounds = indices.read(move.cu_seqlens);
  for (size_t i = 0; i + 1 < bounds.size(); ++i) counts[i] = bounds[i + 1] - bounds[i];
  return counts;
}

void expect_positions(const TokenMoves& p, const TokenMove& move, const std::vector<int64_t>& counts,
                      const Indices& indices) {
  const std::vector<int64_t> offsets = indices.read(p.offsets);
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    const int64_t first = p.offset + (p.offsets ? std::clamp(offsets[sequence], -kFarIndex, kFarIndex) : 0);
    const int64_t last = first + (move.stays ? 0 : counts[sequence] - 1);
    if (counts[sequence] == 0 || (first >= 0 && last < p.cos.shape[0])) continue;
    invalid("cos", "got ", p.cos.shape[0], " positions, expected ", first, " to ", last, " among them for sequence ",
            sequence, " of ", move.source.name);
  }
}

void expect_room(const TokenMoves& p, const std::vector<int64_t>& counts, const Indices& indices) {
  const Route route = p.route();
  indices.expect_between(p.cache_rows, 0, route.items - 1);
  indices.expect_slots(p.cache_rows, route.items);
  const std::vector<int64_t> lengths = indices.read(p.cache_lengths);
  const std::vector<int64_t> pages = indices.read(p.page_table);
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    const int64_t length = lengths[sequence];
    if (length < 0 || length > route.capacity - counts[sequence]) {
      invalid("cache_lengths", "got ", length, " at position ", sequence, ", expected one that leaves room for ",
              counts[sequence], " more in a capacity of ", route.capacity);
    }
    if (!p.page_table || counts[sequence] == 0) continue;
    for (int64_t index = length / route.rows; index * route.rows < length + counts[sequence]; ++index) {
      const int64_t page = pages[sequence * p.page_table.shape[1] + index];
      if (page >= 0 && page < route.items) continue;
      invalid("page_table", "got ", page, " at (", sequence, ", ", index, "), expected 0 to ", route.items - 1);
    }
  }
}

}  // namespace

TokenRun TokenMove::run() const {
  return {.bounds = table_of(cu_seqlens), .length = source.shape[1], .turns = turns, .stays = stays, .cached = cached};
}

Route TokenMoves::route() const {
  const Tensor& cache = moves[0].target;
  return {.offsets = table_of(offsets),
          .cache_lengths = table_of(cache_lengths),
          .cache_rows = table_of(cache_rows),
          .page_table = table_of(page_table),
          .offset = offset,
          .positions = cos.shape[0],
          .sequences = sequences,
          .items = cache.shape[0],
          .rows = cache.shape[1],
          .capacity = cache.shape[1] * (page_table ? page_table.shape[1] : 1)};
}

double TokenMoves::flops() const {
  int64_t heads = 0;
  for (const TokenMove& move : moves) heads += move.turns ? move.tokens() * move.source.shape[2] : 0;
  return 6 * static_cast<double>(heads * pairs);
}

double TokenMoves::bytes() const {
  int64_t total = 2 * std::min(moves[0].tokens(), cos.shape[0]) * pairs * size_of(cos.dtype);
  for (const TokenMove& move : moves) total += move.target ? 2 * move.source.bytes() : 0;
  return static_cast<double>(total);
}

void TokenMoves::check_indices(const Indices& indices) const {
  for (const TokenMove* move : {moves.data(), &moves[2]}) {
    if (!move->source) continue;
    const std::vector<int64_t> counts = tokens_by_sequence(*this, *move, indices);
    if (move->cached) expect_room(*this, counts, indices);
    if (move->turns) expect_positions(*this, *move, counts, indices);
  }
}

Rotary Rotary::check(const sf_rotary_args& args) {
  Rotary p;
  read_lead(args.x, "x", args.cu_seqlens, p);
  read_tables(args, p);
  TokenMove& move = p.moves[0];
  move.target = read_result(args.out, "out", move.source);
  p.offset = std::clamp(args.offset, -kFarIndex, kFarIndex);
  p.inverse = args.inverse != 0;

  // What the shapes alone show is refused on a GPU too.
  const int64_t end = p.offset + move.source.shape[1];
  if (!p.offsets && !move.cu_seqlens && move.tokens() > 0 && (p.offset < 0 || end > p.cos.shape[0])) {
    invalid("cos", "got ", p.cos.shape[0], " positions, expected ", p.offset, " to ", end - 1, " among them");
  }
  return p;
}

CacheAppend CacheAppend::check(const sf_cache_append_args& args) {
  CacheAppend p;
  read_lead(args.k, "k", args.cu_seqlens, p);
  read_caches(args, p);
  if (args.cos != nullptr || args.sin != nullptr || args.offsets != nullptr) read_tables(args, p);
  read_lengths(args, p);
  if (p.cos && !p.offsets) p.offsets = p.cache_lengths;
  if (args.q != nullptr || args.q_out != nullptr || args.cu_seqlens_q != nullptr) read_queries(args, p);
  return p;
}

}  // namespace sf
