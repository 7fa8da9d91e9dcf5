// Each entry point's fields, and how to draw a valid call of it.
#include <seqfuse/seqfuse.h>

#include <algorithm>
#include <seqfuse/core.hpp>
#include <sstream>
#include <string_view>
#include <utility>

#include "fuzz/call.hpp"

namespace sf::fuzz {
namespace {

using seqfuse::kBFloat16, seqfuse::kComplex64, seqfuse::kFloat16, seqfuse::kFloat32, seqfuse::kInt32, seqfuse::kInt64;
using Names = std::initializer_list<const char*>;
using Shape = std::initializer_list<int64_t>;

// No call with more sequences is run, so no more index values are drawn.
constexpr int64_t kMostListed = 64;

// A call in the making.
class Draft : public Random {
 public:
  explicit Draft(Random& random) : Random(random.bits()) { call.vast = one_in(6); }

  // Sizes are mostly small, and otherwise on either side of some tile.
  int64_t count() { return unless_vast(one_in(24) ? 0 : one_in(12) ? between(4, 9) : between(1, 3)); }
  int64_t heads() { return std::max<int64_t>(count(), 1); }
  int64_t length() { return unless_vast(one_in(3) ? near({32, 48, 64, 64, 96, 128, 192, 256, 528, 1088}) : few()); }
  int64_t width(int64_t most) { return one_in(4) ? std::min(near({16, 32, 64, 128, 256, 512}), most) : between(1, 20); }
  int64_t few() { return one_in(16) ? 0 : one_in(3) ? between(1, 2) : between(1, 24); }

  DLDataType floats() { return among({kFloat32, kFloat16, kBFloat16}); }
  DLDataType integers() { return among({kInt32, kInt64}); }

  void add(Names names, DLDataType dtype, Shape shape, float least = -1, float most = 1) {
    for (const char* name : names) call.tensors[name] = {.dtype = dtype, .shape = shape, .least = least, .most = most};
  }

  bool maybe(Names names, DLDataType dtype, Shape shape, float least = -1, float most = 1) {
    if (one_in(2)) return false;
    add(names, dtype, shape, least, most);
    return true;
  }

  Operand& list(const char* name, Shape shape, Integers values) {
    return call.tensors[name] = {.dtype = integers(), .shape = shape, .indices = std::move(values)};
  }

  void flags(Names names) {
    for (const char* name : names) call.integers[name] = one_in(2) ? 1 : 0;
  }

  void alias(const char* name, const char* of) {
    call.tensors.erase(name);
    call.aliases[name] = of;
  }

  // One value for each sequence, from 0 to its limit.
  Integers up_to(Integers limits) {
    for (int64_t& limit : limits) limit = between(0, limit);
    return limits;
  }

  static Integers each(int64_t sequences, int64_t value) { return Integers(std::min(sequences, kMostListed), value); }

  // Adds a cu_seqlens, and returns the lengths that it gives.
  Integers pack(const char* name, int64_t sequences, int64_t tokens) {
    Integers ends = up_to(each(sequences, tokens));
    if (!ends.empty() && !one_in(3)) ends.back() = tokens;
    ends.push_back(0);
    std::ranges::sort(ends);
    list(name, {sequences + 1}, ends);
    for (size_t i = 0; i + 1 < ends.size(); ++i) ends[i] = ends[i + 1] - ends[i];
    ends.pop_back();
    return ends;
  }

  // Returns the batch size of that many sequences, which may be packed.
  int64_t batch_of(int64_t sequences, int64_t tokens) {
    if (!one_in(3)) return sequences;
    pack("cu_seqlens", sequences, tokens);
    return 1;
  }

  // Distinct items of a cache, or states of a pool. Returns how many there are to choose from.
  int64_t choose(const char* name, Shape shape, bool padded) {
    const auto items = static_cast<int64_t>(std::min(volume(shape), 0x1p40)) + between(0, 2);
    Integers& values = list(name, shape, shuffled(std::min(items, kMostListed * kMostListed))).indices;
    for (int64_t& value : values) value = padded && one_in(5) ? -1 : value;
    return items;
  }

  void sequence_ids(int64_t batch, int64_t length, int64_t least) {
    Integers ids;
    for (int run = 0; run < 6; ++run) ids.insert(ids.end(), between(1, 30), between(least, 3));
    list("seq_idx", {batch, length}, ids).dtype = kInt32;
  }

  Call call;

 private:
  int64_t near(Shape sizes) { return among(sizes) + between(-1, 1); }

  int64_t unless_vast(int64_t size) {
    if (!call.vast || !one_in(3)) return size;
    return among<int64_t>({0, 65536, 1 << 24, (1LL << 31) - 1, 1LL << 31, (1LL << 32) + 1, 1LL << 44});
  }
};

struct Cache {
  int64_t items, rows, capacity;
};

// Slots of at least `least` rows, found through a page table, through cache_rows or by the sequence's number.
Cache draw_cache(Draft& d, int64_t sequences, int64_t least) {
  if (d.one_in(3)) return {sequences, least, least};
  if (d.one_in(2)) return {d.choose("cache_rows", {sequences}, false), least, least};
  const int64_t rows = std::max(d.among<int64_t>({1, 3, 16, 50, 256}), least / 40);
  const int64_t pages = (least + rows - 1) / rows;
  return {d.choose("page_table", {sequences, pages}, false), rows, pages * rows};
}

void draw_scores(Draft& d, int64_t sequences, const Integers& sizes, DLDataType dtype) {
  d.flags({"causal", "top_left", "deterministic", "batch_invariant", "has_scale"});
  d.call.reals["scale"] = d.among({0.0, 0.1, 2.0});
  d.call.integers["splits"] = d.among({0, 0, 1, 2, 7});
  if (d.one_in(2)) return;
  d.flags({"has_window"});
  for (const char* side : {"window_left", "window_right"}) d.call.integers[side] = d.length() - 1;
  if (d.one_in(4)) d.call.integers["chunk"] = d.length();
  if (d.one_in(3)) d.call.reals["softcap"] = d.among({0.5, 30.0});
  if (d.maybe({"dropout_seed"}, kInt64, {1})) d.call.reals["dropout"] = d.among({0.0, 0.1, 0.9});
  d.maybe({"alibi_slopes"}, kFloat32, {sizes[1]}) || d.maybe({"alibi_slopes"}, kFloat32, {sequences, sizes[1]});
  d.maybe({"sinks", "dsinks"}, kFloat32, {sizes[1]}) || d.maybe({"sinks"}, kFloat32, {sizes[1]});
  const auto size = [&](int axis) { return d.one_in(3) ? 1 : sizes[axis]; };
  d.maybe({"mask"}, kBool, {size(0), size(1), size(2), size(3)});
  d.maybe({"bias", "dbias"}, d.among({dtype, kFloat32}), {size(0), size(1), size(2), size(3)});
  if (d.one_in(3)) d.call.tensors.erase("dbias");
}

template <bool kForward>
Call attention(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), queries = d.length(), kv_heads = d.heads();
  const int64_t heads = kv_heads * d.among({1, 1, 2, 3, 8}), head_size = d.width(512);
  const int64_t value_size = d.one_in(2) ? head_size : d.width(512);
  const bool packed_q = d.one_in(3), packed_k = d.one_in(3), heads_first = d.one_in(3);
  const int64_t batch = packed_q ? 1 : sequences, keys = d.length();
  const Cache cache =
      kForward && !packed_k ? draw_cache(d, sequences, keys) : Cache{packed_k ? 1 : sequences, keys, keys};

  const Integers query_slots = packed_q ? d.pack("cu_seqlens_q", sequences, queries) : Draft::each(sequences, queries);
  Integers ends = packed_k ? d.pack("cu_seqlens_k", sequences, keys) : Draft::each(sequences, cache.capacity);
  if (d.one_in(4)) d.list("query_lengths", {sequences}, d.up_to(query_slots));
  if (d.one_in(3)) ends = d.list("key_lengths", {sequences}, d.up_to(ends)).indices;
  if (d.one_in(4)) d.list("key_starts", {sequences}, d.up_to(ends));

  const DLDataType dtype = d.floats();
  const auto add = [&](Names names, int64_t items, int64_t rows, int64_t count, int64_t size) {
    d.add(names, dtype, {items, heads_first ? count : rows, heads_first ? rows : count, size});
  };
  add({"q", "dq"}, batch, queries, heads, head_size);
  add({"k", "dk"}, cache.items, cache.rows, kv_heads, head_size);
  add({"v", "dv"}, cache.items, cache.rows, kv_heads, value_size);
  add({"out", "dout"}, batch, queries, heads, value_size);
  d.call.integers["layout"] = heads_first ? SF_LAYOUT_BHSD : SF_LAYOUT_BSHD;
  if (!kForward || d.one_in(2)) d.add({"lse"}, kFloat32, {batch, heads, queries}, 1, 9);
  d.maybe({"dlse"}, kFloat32, {batch, heads, queries});
  draw_scores(d, sequences, {batch, heads, queries, cache.capacity}, dtype);
  return d.call;
}

Call rotary(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), length = d.length(), size = d.width(512), spare = d.few();
  d.add({"x", "out"}, d.floats(), {d.batch_of(sequences, length), length, d.count(), size});
  d.add({"cos", "sin"}, d.floats(), {length + 2 * spare, d.between(0, size / 2)});
  if (d.one_in(2)) d.list("offsets", {sequences}, d.up_to(Draft::each(sequences, spare)));
  d.call.integers["offset"] = d.between(0, spare);
  if (d.one_in(4)) d.alias("out", "x");
  d.flags({"interleaved", "inverse"});
  return d.call;
}

Call cache_append(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), length = d.few(), queries = d.few(), used = d.length(), heads = d.count();
  const int64_t batch = d.batch_of(sequences, length), head_size = d.width(512), value_size = d.width(512);
  const Cache cache = draw_cache(d, sequences, used + length);
  const DLDataType dtype = d.floats();
  d.add({"k"}, dtype, {batch, length, heads, head_size});
  d.add({"v"}, dtype, {batch, length, heads, value_size});
  d.add({"k_cache"}, dtype, {cache.items, cache.rows, heads, head_size});
  d.add({"v_cache"}, dtype, {cache.items, cache.rows, heads, value_size});
  d.list("cache_lengths", {sequences}, d.up_to(Draft::each(sequences, used)));
  d.maybe({"new_lengths"}, kInt32, {sequences});
  if (d.maybe({"cos", "sin"}, d.floats(), {used + length + queries, d.between(0, head_size / 2)}) && d.one_in(2)) {
    d.list("offsets", {sequences}, d.up_to(Draft::each(sequences, used)));
  }
  const bool packed = d.one_in(3);
  if (d.maybe({"q", "q_out"}, dtype, {packed ? 1 : sequences, queries, d.count(), head_size}) && packed) {
    d.pack("cu_seqlens_q", sequences, queries);
  }
  d.flags({"interleaved", "queries_stay"});
  return d.call;
}

// Returns the columns of a state.
int64_t draw_filter(Draft& d, int64_t channels) {
  const int64_t width = d.between(2, 8);
  for (const char* name : {"weight", "dweight"}) d.add({name}, d.floats(), {channels, width});
  for (const char* name : {"bias", "dbias"}) d.maybe({name}, d.floats(), {channels});
  d.flags({"activation"});
  return width - 1;
}

// Half of the time, the tensors that are like `model` have their channels last in memory.
void maybe_channels_last(Draft& d, const char* model) {
  const Integers shape = d.call.tensors[model].shape;
  if (d.call.vast || d.one_in(2)) return;
  for (auto& [name, operand] : d.call.tensors) {
    if (operand.shape == shape) operand.strides = {shape[1] * shape[2], 1, shape[1]};
  }
}

Call causal_conv1d(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), channels = d.length(), length = d.length(), columns = draw_filter(d, channels);
  const bool has_ids = d.one_in(4);
  const DLDataType dtype = d.floats();
  d.add({"x", "out", "dout", "dx"}, dtype, {has_ids ? sequences : d.batch_of(sequences, length), channels, length});
  maybe_channels_last(d, "x");
  if (has_ids) d.sequence_ids(sequences, length, -1);
  for (const char* name : {"initial_state", "final_state", "dinitial_state", "dfinal_state"}) {
    if (!has_ids) d.maybe({name}, dtype, {sequences, channels, columns});
  }
  return d.call;
}

Call causal_conv1d_update(Random& random) {
  Draft d(random);
  const int64_t batch = d.count(), channels = d.length();
  const int64_t columns = draw_filter(d, channels) + (d.one_in(2) ? d.few() : 0);
  const DLDataType dtype = d.floats();
  if (!d.maybe({"x", "out"}, dtype, {batch, channels})) d.add({"x", "out"}, dtype, {batch, channels, d.few()});
  d.add({"state"}, dtype, {d.one_in(2) ? d.choose("state_indices", {batch}, true) : batch, channels, columns});
  if (d.one_in(2)) d.list("cache_seqlens", {batch}, d.up_to(Draft::each(batch, 100)));
  return d.call;
}

template <bool kStep>
Call delta_rule(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), length = kStep ? d.few() : d.length(), batch = d.batch_of(sequences, length);
  const int64_t key_heads = d.count(), heads = key_heads * d.among({1, 1, 2, 3});
  const int64_t keys = d.width(256), values = d.width(512);
  const DLDataType dtype = d.floats();
  d.add({"q", "k", "dq", "dk"}, dtype, {batch, length, key_heads, keys}, -0.2F, 0.2F);
  d.add({"v", "out", "dout", "dv"}, dtype, {batch, length, heads, values});
  if (d.maybe({"g", "dg"}, d.floats(), {batch, length, heads}, d.among({-0.1F, -30.0F}), 0) &&
      d.maybe({"A_log", "dA_log"}, d.floats(), {heads})) {
    d.maybe({"dt_bias", "ddt_bias"}, d.floats(), {heads});
  }
  if (d.maybe({"beta", "dbeta"}, d.floats(), {batch, length, heads}, 0, 1)) {
    d.call.integers["beta_activation"] = d.between(0, 2);
  }
  d.maybe({"gk"}, d.floats(), {batch, length, heads, keys}, -1, 0);
  d.maybe({"gv"}, d.floats(), {batch, length, heads, values}, -1, 0);
  d.flags({"has_scale", "normalize_qk", "state_v_first"});
  d.call.reals["scale"] = d.among({-1.0, 0.3});

  const bool v_first = d.call.integers["state_v_first"] != 0, pooled = kStep && d.one_in(2);
  const int64_t slots = pooled ? d.choose("state_indices", {sequences}, true) : sequences;
  const Shape state = {slots, heads, v_first ? values : keys, v_first ? keys : values};
  for (const char* name : {"initial_state", "final_state", "dinitial_state", "dfinal_state"}) {
    d.maybe({name}, kFloat32, state);
  }
  if (pooled) d.add({"initial_state"}, kFloat32, state);
  if (kStep && d.one_in(2)) d.alias("final_state", "initial_state");
  return d.call;
}

Call ssd(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), length = d.length(), batch = d.batch_of(sequences, length);
  const int64_t groups = d.count(), heads = groups * d.among({1, 1, 2, 3}), size = d.width(512), state = d.width(256);
  const DLDataType dtype = d.floats();
  d.add({"x", "out", "dout", "dx"}, dtype, {batch, length, heads, size});
  d.maybe({"z", "dz"}, dtype, {batch, length, heads, size});
  d.add({"dt", "ddt"}, d.floats(), {batch, length, heads}, 0, 1);
  d.add({"A", "dA"}, d.floats(), {heads}, d.among({-0.1F, -30.0F}), 0);
  d.add({"B", "C", "dB", "dC"}, dtype, {batch, length, groups, state});
  d.maybe({"D", "dD"}, d.floats(), {heads}) || d.maybe({"D", "dD"}, d.floats(), {heads, size});
  d.maybe({"dt_bias", "ddt_bias"}, d.floats(), {heads}, 0, 1);
  for (const char* name : {"initial_state", "final_state", "dinitial_state", "dfinal_state"}) {
    d.maybe({name}, kFloat32, {sequences, heads, size, state});
  }
  if (d.one_in(3)) d.sequence_ids(batch, length, 0);
  d.flags({"dt_softplus", "dt_clamp"});
  if (d.call.integers["dt_clamp"] != 0) d.call.reals = {{"dt_min", 0.1}, {"dt_max", 0.7}};
  return d.call;
}

Call selective_scan(Random& random) {
  Draft d(random);
  const int64_t sequences = d.count(), length = d.length(), batch = d.batch_of(sequences, length);
  const int64_t groups = d.one_in(2) ? 1 : d.between(1, 3), channels = groups * (d.one_in(4) ? d.length() : d.few());
  const int64_t state = d.width(256), parts = d.one_in(4) ? 2 : 1;
  const DLDataType dtype = d.floats(), of_states = parts == 2 ? kComplex64 : kFloat32;
  if (d.call.tensors.contains("cu_seqlens")) d.call.tensors["cu_seqlens"].dtype = kInt32;
  d.add({"u", "delta", "out", "dout", "du", "ddelta"}, dtype, {batch, channels, length}, 0, 1);
  d.maybe({"z", "dz"}, dtype, {batch, channels, length});
  maybe_channels_last(d, "u");
  d.add({"A", "dA"}, of_states, {channels, state}, d.among({-0.1F, -30.0F}), 0);
  for (const auto& [name, gradient] : {std::pair{"B", "dB"}, {"C", "dC"}}) {
    d.add({name, gradient}, dtype, {batch, groups, state, parts * length});
    if (groups == 1) d.maybe({name, gradient}, dtype, {batch, state, parts * length});
    if (d.one_in(4)) d.add({name, gradient}, of_states, {channels, state});
  }
  d.maybe({"D", "dD"}, kFloat32, {channels});
  d.maybe({"delta_bias", "ddelta_bias"}, kFloat32, {channels}, 0, 1);
  for (const char* name : {"initial_state", "final_state", "dinitial_state", "dfinal_state"}) {
    d.maybe({name}, of_states, {sequences, channels, state});
  }
  d.flags({"delta_softplus", "reverse"});
  return d.call;
}

Call selective_state_update(Random& random) {
  Draft d(random);
  const int64_t batch = d.count(), groups = d.heads(), heads = groups * d.few(), size = d.width(128);
  const int64_t state = d.width(513), slots = d.one_in(2) ? d.choose("state_indices", {batch}, true) : batch;
  d.add({"state"}, d.floats(), {slots, heads, state});
  d.add({"u", "out"}, d.floats(), {batch, heads});
  d.add({"delta"}, d.floats(), {batch, heads});
  d.maybe({"z"}, d.floats(), {batch, heads});
  d.add({"A"}, kFloat32, {heads, state}, -3, 0);
  for (const char* name : {"D", "delta_bias"}) d.maybe({name}, d.floats(), {heads});
  if (d.one_in(2)) {
    for (auto& [name, operand] : d.call.tensors) {
      Integers& shape = operand.shape;
      if (name != "state_indices") shape.insert(shape.end() - (name == "state" || name == "A" ? 1 : 0), size);
    }
    if (d.one_in(2)) d.call.tensors["A"].strides = {1, 0, 0};
  }
  for (const char* name : {"B", "C"}) {
    groups == 1 && state % 2 == 0 ? d.add({name}, d.floats(), {batch, state})
                                  : d.add({name}, d.floats(), {batch, groups, state});
  }
  d.flags({"delta_softplus"});
  return d.call;
}

template <bool kForward>
Call norm(Random& random) {
  Draft d(random);
  const int64_t group = std::max<int64_t>(d.length(), 1), features = group * d.among({1, 1, 2, 5});
  const Shape rows = {d.length(), features}, tokens = {d.count(), d.few(), features}, row = {features};
  const Shape shape = d.among({rows, tokens, tokens, row});
  const DLDataType dtype = d.floats();
  d.add({"x", "out", "dout", "dx"}, dtype, shape);
  d.maybe({"gate", "dgate"}, dtype, shape);
  for (const char* name : {"residual", "sum", "dsum", "dresidual"}) d.maybe({name}, d.floats(), shape);
  for (const char* name : {"weight", "bias", "dweight", "dbias"}) d.maybe({name}, d.floats(), row);
  if (!kForward) d.add({"sum"}, d.floats(), shape);
  if (kForward && d.one_in(4)) d.alias("out", "x");
  if (kForward && d.one_in(4)) d.alias("sum", "residual");
  d.flags({"kind", "gate_activation", "gate_first"});
  d.call.integers["group_size"] = d.one_in(2) ? group : 0;
  d.call.reals["eps"] = d.among({0.0, 1e-5});
  return d.call;
}

// A name's first character gives its role, in the order of Field::Role. A tensor that is only read has none.
std::vector<Field> parse(const std::string& list) {
  std::vector<Field> fields;
  std::istringstream words(list);
  for (std::string word; words >> word;) {
    const size_t role = std::string_view(">=?#.").find(word[0]) + 1;
    fields.push_back({word.substr(role > 0 ? 1 : 0), static_cast<Field::Role>(role)});
  }
  return fields;
}

template <class Args, auto kPlan, auto kRun>
Entry entry(const char* name, Call (*draw)(Random&), const std::string& fields) {
  return {name,
          sizeof(Args),
          [](const void* args, const sf_context* context, sf_plan* plan) {
            return kPlan(static_cast<const Args*>(args), context, plan);
          },
          [](const void* args, const sf_context* context) { return kRun(static_cast<const Args*>(args), context); },
          draw,
          parse(fields)};
}

#define SF_ENTRY(name, ...) entry<sf_##name##_args, sf_##name##_plan, sf_##name>("sf_" #name, __VA_ARGS__)

std::vector<Entry> list_entries() {
  const std::string scores =
      " cu_seqlens_q cu_seqlens_k query_lengths key_lengths key_starts #top_left #has_window #window_left #window_right"
      " #chunk .softcap alibi_slopes sinks mask bias .dropout dropout_seed ";
  const std::string conv = "x weight bias initial_state cu_seqlens seq_idx ";
  const std::string delta = "q k v g beta A_log dt_bias initial_state cu_seqlens ";
  const std::string delta_options = " #has_scale .scale #normalize_qk #beta_activation #state_v_first";
  const std::string norm_options = " #kind #group_size #gate_activation #gate_first .eps";
  const std::string scan = "u delta A B C D z delta_bias initial_state cu_seqlens ";
  const std::string ssd_inputs = "x dt A B C D z dt_bias initial_state cu_seqlens seq_idx ";
  const std::string ssd_options = " #dt_softplus #dt_clamp .dt_min .dt_max";
  return {
      SF_ENTRY(attention_forward, attention<true>,
               "q k v >out >lse #layout #causal #has_scale .scale" + scores +
                   "cache_rows page_table #splits #batch_invariant"),
      SF_ENTRY(attention_backward, attention<false>,
               "q k v out lse dout >dq >dk >dv #layout #causal #has_scale .scale #deterministic" + scores +
                   "dlse >dsinks >dbias"),
      SF_ENTRY(cache_append, cache_append,
               "k v =k_cache =v_cache cache_lengths cu_seqlens cache_rows page_table >new_lengths cos sin offsets q"
               " cu_seqlens_q >q_out #interleaved #queries_stay"),
      SF_ENTRY(causal_conv1d_forward, causal_conv1d, conv + ">out >final_state #activation"),
      SF_ENTRY(causal_conv1d_backward, causal_conv1d,
               conv + "dout dfinal_state >dx >dweight >dbias >dinitial_state #activation"),
      SF_ENTRY(causal_conv1d_update, causal_conv1d_update,
               "x =state weight bias state_indices cache_seqlens >out #activation"),
      SF_ENTRY(delta_rule_forward, delta_rule<false>, delta + ">out >final_state ?checkpoints" + delta_options),
      SF_ENTRY(delta_rule_backward, delta_rule<false>,
               delta + "checkpoints dout dfinal_state >dq >dk >dv >dg >dbeta >dA_log >ddt_bias >dinitial_state" +
                   delta_options),
      SF_ENTRY(delta_rule_step, delta_rule<true>, delta + ">out =final_state state_indices gk gv" + delta_options),
      SF_ENTRY(norm_forward, norm<true>, "x weight bias residual gate >out >sum" + norm_options),
      SF_ENTRY(norm_backward, norm<false>,
               "sum weight bias gate dout dsum >dx >dweight >dbias >dresidual >dgate" + norm_options),
      SF_ENTRY(rotary, rotary, "x cos sin offsets cu_seqlens >out #offset #interleaved #inverse"),
      SF_ENTRY(selective_scan_forward, selective_scan,
               scan + ">out >final_state ?checkpoints #delta_softplus #reverse"),
      SF_ENTRY(selective_scan_backward, selective_scan,
               scan + "checkpoints dout dfinal_state >du >ddelta >dA >dB >dC >dD >dz >ddelta_bias >dinitial_state >out"
                      " #delta_softplus #reverse"),
      SF_ENTRY(selective_state_update, selective_state_update,
               "=state u delta A B C D z delta_bias state_indices >out #delta_softplus"),
      SF_ENTRY(ssd_forward, ssd, ssd_inputs + ">out >final_state ?checkpoints" + ssd_options),
      SF_ENTRY(ssd_backward, ssd,
               ssd_inputs + "checkpoints dout dfinal_state >dx >ddt >dA >dB >dC >dD >dz >ddt_bias >dinitial_state" +
                   ssd_options),
  };
}

}  // namespace

const std::vector<Entry>& entries() {
  static const std::vector<Entry> all = list_entries();
  return all;
}

}  // namespace sf::fuzz
