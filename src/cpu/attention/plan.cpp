#include "cpu/attention/plan.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/text.hpp"
#include "cpu/attention/sequence.hpp"
#include "cpu/threads.hpp"

namespace sf::cpu {
namespace {

// Blocks of at most `size`, which is cut down for a short length so that scratch is no larger than it has to be.
Blocks blocks_of(int64_t length, int64_t size) { return {length, std::clamp<int64_t>(length, 1, size)}; }

// Into how many splits of at least `least` elements a task's loop is cut, if there are too few tasks without.
int64_t splits_of(int64_t length, int64_t least, int64_t tasks, int64_t enough_tasks = 64) {
  return std::max<int64_t>(std::min(enough_tasks / std::max<int64_t>(tasks, 1), length / least), 1);
}

// A call of a few microseconds is over before a second thread has joined it.
int useful_threads(const Attention& p, const Device& device) {
  constexpr double kLeastProducts = 4e5;
  const int64_t rows = p.batch * p.queries * p.heads + p.sequences * p.typical_keys() * p.kv_heads;
  const double products =
      (p.scores() + 8.0 * static_cast<double>(rows)) * static_cast<double>(p.head_size + p.value_size);
  return products < kLeastProducts ? 1 : device.threads;
}

int64_t widest(const Attention& p) { return std::max(p.head_size, p.value_size); }
int64_t item_heads(const Attention& p) { return (is_packed(p) ? 1 : p.sequences) * p.kv_heads; }

// The most blocks that an item can have, when `blocks` covers a batch item of the tensor that `bounds` may cut up.
int64_t most_blocks(const Attention& p, const Blocks& blocks, const Tensor& bounds) {
  return bounds ? blocks.count() + p.sequences : blocks.count() * (is_packed(p) ? p.sequences : 1);
}

Scratch<int64_t> reserve_numbering(const Attention& p, Plan& plan) {
  return plan.reserve<int64_t>(is_packed(p) ? p.sequences + 1 : 2);
}

Blocks waves_of(int64_t heads, int threads) {
  const int64_t waves = std::max<int64_t>(heads / threads, 1);
  return blocks_of(heads, std::max<int64_t>(ceil_div(heads, waves), 1));
}

// Whether any sequence may have few enough rows to be streamed, and whether any may have more.
bool may_stream(const Attention& p) { return (p.ragged_queries() ? 1 : p.queries) * p.group() <= kMaxStreamedRows; }
bool may_tile(const Attention& p) { return p.queries * p.group() > kMaxStreamedRows; }

// The unit for the products of sequences with many rows, if they can use one.
const MatrixUnit* choose_matrix_unit(const Attention& p, const Device& device, Plan& plan) {
  if (p.q.dtype != DType::kBFloat16 || !may_tile(p)) return nullptr;
  plan.reason = device.why_no_matrix_unit;
  return device.matrix_unit;
}

// Every row block copies all keys and values, so blocks are as tall as leaves each thread a few of them.
Blocks forward_rows(int64_t rows, int64_t tasks_per_block, int threads, bool packed) {
  constexpr int64_t kTallest = 528;
  constexpr int64_t kShort = 96;
  constexpr int64_t kShortest = 24;
  const int64_t register_tile = packed ? Packed::kSide : 6;
  const auto blocks_for = [&](int64_t tasks) { return ceil_div(tasks, std::max<int64_t>(tasks_per_block, 1)); };
  const int64_t to_balance = threads > 1 ? std::min(blocks_for(int64_t{4} * threads), rows / kShort) : 1;
  const int64_t to_occupy = std::min(blocks_for(threads), rows / kShortest);
  const int64_t count = std::max({ceil_div(rows, kTallest), to_balance, to_occupy, int64_t{1}});
  return blocks_of(rows, round_up(std::max<int64_t>(ceil_div(rows, count), 1), register_tile));
}

// Adds what both forward kernels need for a task of `rows` rows, and reserves the scratch.
void reserve_rows(const Attention& p, int64_t rows, int64_t tasks, int64_t partial_rows, RowsPlan& kernel,
                  AttentionForwardPlan& plan) {
  ScratchLayout& layout = kernel.scratch.layout;
  kernel.out = layout.add(round_up(rows, Packed::kSide), p.value_size);
  kernel.statistics = layout.add(2, rows);
  kernel.scratch.memory = plan.reserve<float>(std::min<int64_t>(plan.threads, tasks) * layout.floats());
  kernel.partial_pitch = round_up(p.value_size + 2, kLineFloats);
  if (kernel.splits > 1) kernel.partials = plan.reserve<float>(partial_rows * kernel.partial_pitch);
}

void plan_tiled(const AttentionForward& p, AttentionForwardPlan& plan) {
  constexpr int64_t kLeastSplitKeys = 512;
  constexpr int64_t kCachedBytes = 2 << 20;
  const int64_t heads = item_heads(p);
  const int64_t rows = p.queries * p.group();

  TiledPlan& tiled = plan.tiled;
  const bool packed = tiled.matrix_unit != nullptr;
  tiled.strip_rows = packed ? 2 * Packed::kSide : TiledPlan::kMostStripRows;
  // Float copies of a key block fill at most half of a 512 KB L2 cache.
  tiled.keys = blocks_of(p.keys, packed || widest(p) <= 128 ? 256 : widest(p) <= 256 ? 128 : 64);
  tiled.prefetch_keys = !packed && p.k.bytes() > kCachedBytes && has_dense_rows(p.k) && has_dense_rows(p.v);
  if (!is_packed(p) && !p.batch_invariant) {
    tiled.splits = splits_of(p.keys, kLeastSplitKeys, heads * ceil_div(rows, TiledPlan::kMostStripRows));
    if (p.splits > 0) tiled.splits = std::min(tiled.splits, p.splits);
  }
  tiled.rows = forward_rows(rows, heads * tiled.splits, plan.threads, packed);
  tiled.heads = waves_of(heads, plan.threads);

  ScratchLayout& layout = tiled.scratch.layout;
  if (packed) {
    tiled.stage = layout.add(kStagedRows, widest(p));
    tiled.packed = {.q = {layout, tiled.rows.size, p.head_size},
                    .k_transposed = {layout, tiled.keys.size, p.head_size},
                    .v = {layout, p.value_size, tiled.keys.size},
                    .weights = {layout, tiled.strip_rows, tiled.keys.size}};
  } else {
    tiled.q = layout.add(tiled.rows.size, p.head_size);
    // A page's keys are copied in whole vectors from wherever the page before ended.
    tiled.k_transposed = layout.add(p.head_size, tiled.keys.size + (p.page_table ? kLineFloats : 0));
    tiled.v = layout.add(tiled.keys.size, p.value_size);
  }
  tiled.scores = layout.add(tiled.strip_rows, tiled.keys.size);
  tiled.numbering = reserve_numbering(p, plan);
  const int64_t tasks = heads * most_blocks(p, tiled.rows, p.cu_seqlens_q) * tiled.splits;
  reserve_rows(p, tiled.rows.size, tasks, heads * rows * tiled.splits, tiled, plan);
}

void plan_stream(const AttentionForward& p, AttentionForwardPlan& plan) {
  constexpr int64_t kEnoughUnits = 256;
  constexpr int64_t kMostTaskRows = 64;  // their queries and outputs stay near the L1 cache

  StreamPlan& stream = plan.stream;
  stream.rows = std::min(p.queries * p.group(), kMaxStreamedRows);
  // One thread merges a task's splits, so where heads give tasks too, the splits are longer.
  stream.least_split_keys = p.splits > 0 ? StreamPlan::kSplitStep : p.kv_heads < 8 ? 256 : 512;
  const int64_t units = (p.batch_invariant ? 1 : p.sequences) * p.kv_heads;
  stream.splits = p.splits > 0 ? splits_of(p.keys, stream.least_split_keys, 1, p.splits)
                               : splits_of(p.keys, stream.least_split_keys, units, kEnoughUnits);
  const int64_t all_splits = std::min(
      p.sequences * stream.splits, p.sequences + (p.cu_seqlens_k ? 1 : p.sequences) * p.keys / stream.least_split_keys);

  // The heads of a key often share a page of memory, so a task takes as many as leaves each thread a few tasks. A cache
  // may be nearly empty, and then has no splits to count on.
  const int64_t tasks = p.key_lengths ? p.sequences : all_splits;
  const int64_t to_balance = plan.threads > 1 ? ceil_div(int64_t{2} * plan.threads, tasks) : 1;
  const int64_t groups = std::max(to_balance, ceil_div(p.kv_heads * stream.rows, kMostTaskRows));
  stream.kv_heads = {p.kv_heads, ceil_div(p.kv_heads, groups)};

  stream.q = stream.scratch.layout.add(stream.kv_heads.size * stream.rows, p.head_size);
  stream.scores = stream.scratch.layout.add(stream.rows, StreamPlan::kBlockKeys);
  if (!has_dense_rows(p.k) || !has_dense_rows(p.v)) {
    stream.copy = stream.scratch.layout.add(StreamPlan::kBlockKeys, widest(p));
    plan.reason = "the last axis of k or v is strided, so its blocks are copied";
  }
  if (stream.splits > 1) stream.finished = plan.reserve<int64_t>(p.sequences * stream.kv_heads.count());
  stream.numbering = plan.reserve<int64_t>(p.sequences + 1);
  reserve_rows(p, stream.kv_heads.size * stream.rows, all_splits * stream.kv_heads.count(),
               all_splits * p.kv_heads * stream.rows, stream, plan);
}

void lay_out_backward(const AttentionBackward& p, AttentionBackwardPlan& plan) {
  ScratchLayout& layout = plan.scratch.layout;
  const int64_t keys = plan.keys.size;
  const int64_t rows = plan.matrix_unit != nullptr ? round_up(plan.rows.size, kStagedRows) : plan.rows.size;
  plan.dk = layout.add(keys, p.head_size);
  plan.dv = layout.add(keys, p.value_size);
  for (auto* part : {&plan.q, &plan.dout}) *part = layout.add(rows, widest(p));
  for (auto* part : {&plan.weights, &plan.dscores}) *part = layout.add(rows, keys);
  if (p.softcap > 0) plan.cap_slopes = layout.add(rows, keys);
  if (p.dropout_share > 0) plan.keeps = layout.add(rows, keys);
  if (plan.matrix_unit == nullptr || may_stream(p)) {
    plan.k = layout.add(keys, p.head_size);
    plan.k_transposed = layout.add(p.head_size, keys);
    plan.v_transposed = layout.add(p.value_size, keys);
  }
  if (plan.matrix_unit == nullptr) return;
  plan.dk_transposed = layout.add(round_up(p.head_size, Packed::kSide), keys);
  plan.dv_transposed = layout.add(round_up(p.value_size, Packed::kSide), keys);
  plan.packed = {.k = {layout, p.head_size, keys},
                 .k_transposed = {layout, keys, p.head_size},
                 .v_transposed = {layout, keys, p.value_size},
                 .q = {layout, rows, p.head_size},
                 .q_transposed = {layout, p.head_size, rows},
                 .dout = {layout, rows, p.value_size},
                 .dout_transposed = {layout, p.value_size, rows},
                 .scores_left = {layout, rows, keys},
                 .scores_right = {layout, keys, rows}};
}

std::string kernel_name(const char* pass, const Attention& p, const Device& device, const MatrixUnit* matrix_unit,
                        const char* kind, bool split) {
  return concat("sf_attention_", pass, "_", short_name(p.q.dtype), "_",
                matrix_unit != nullptr ? matrix_unit->name : isa_name(device.isa), kind, split ? "_split" : "");
}

// Zero has no bit set in any dtype.
void clear_rows(const Tensor& tensor, RowSpan<int64_t> rows) {
  const int64_t bytes = size_of(tensor.dtype);
  const int64_t run = tensor.strides[3] == 1 ? tensor.shape[3] : 1;
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    for (int64_t head = 0; head < tensor.shape[2]; ++head) {
      const int64_t first = rows.batch * tensor.strides[0] + row * tensor.strides[1] + head * tensor.strides[2];
      for (int64_t i = 0; i < tensor.shape[3]; i += run) {
        std::memset(static_cast<char*>(tensor.data) + (first + i * tensor.strides[3]) * bytes, 0, run * bytes);
      }
    }
  }
}

// Calls visit(rows) for the rows on one side of a call that no sequence uses.
template <class Visit>
void for_spare_rows(const Side<int64_t>& side, int64_t sequences, int threads, const Visit& visit) {
  using Span = RowSpan<int64_t>;
  if (side.bounds) {
    const int64_t end = sequences > 0 ? side.slot(sequences - 1).end() : 0;
    visit(Span{0, end, side.rows - end});
  }
  if (!side.starts && !side.ends) return;
  parallel_for(threads, sequences, [&](int64_t sequence, int /*worker*/) {
    const Span slot = side.slot(sequence);
    const Span used = side.used(sequence);
    visit(Span{slot.batch, slot.first, used.first - slot.first});
    visit(Span{slot.batch, used.end(), slot.end() - used.end()});
  });
}

}  // namespace

AttentionForwardPlan plan(const AttentionForward& p, const Device& device) {
  AttentionForwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.streams = may_stream(p) && p.queries > 0 && p.sequences > 0;
  plan.tiles = may_tile(p) || !plan.streams;
  plan.tiled.matrix_unit = choose_matrix_unit(p, device, plan);
  if (plan.tiles) plan_tiled(p, plan);
  if (plan.streams) plan_stream(p, plan);

  const char* kind = !plan.streams ? "" : plan.tiles ? "_mixed" : "_stream";
  plan.kernel = kernel_name("forward", p, device, plan.tiled.matrix_unit, kind,
                            (plan.tiles ? plan.tiled.splits : plan.stream.splits) > 1);
  return plan;
}

AttentionBackwardPlan plan(const AttentionBackward& p, const Device& device) {
  constexpr int64_t kLeastSplitRows = 192;
  const int64_t heads = item_heads(p);
  const int64_t rows = p.queries * p.group();

  AttentionBackwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.matrix_unit = choose_matrix_unit(p, device, plan);
  if (plan.matrix_unit != nullptr) {
    plan.rows = blocks_of(rows, 128);
    plan.keys = blocks_of(p.keys, 256);
  } else {
    plan.rows = blocks_of(rows, p.banded() ? 48 : 96);  // a block on the band's edge computes half a square in vain
    plan.keys = blocks_of(p.keys, widest(p) <= 128 ? 192 : 96);
  }
  // The partial sums of a split cost as much memory traffic on a matrix unit, and the work that they share is far less.
  const int64_t enough_tasks = plan.matrix_unit != nullptr ? 32 : 64;
  if (!is_packed(p)) plan.splits = splits_of(rows, kLeastSplitRows, heads * plan.keys.count(), enough_tasks);
  plan.heads = waves_of(heads, plan.threads);
  const int64_t row_blocks = most_blocks(p, plan.rows, p.cu_seqlens_q);
  const int64_t steps = most_blocks(p, plan.keys, p.cu_seqlens_k) * plan.splits;

  lay_out_backward(p, plan);
  const int64_t workers = p.dbias ? plan.threads : std::min<int64_t>(plan.threads, heads * std::max(steps, row_blocks));
  plan.scratch.memory = plan.reserve<float>(workers * plan.scratch.layout.floats());
  for (auto* part : {&plan.row_numbering, &plan.key_numbering}) *part = reserve_numbering(p, plan);

  plan.item_rows = is_packed(p) ? p.batch * rows : rows;
  plan.pitch = round_up(widest(p), kLineFloats);
  plan.slots = std::min(heads, 2 * plan.heads.size);
  plan.row_terms = plan.reserve<RowTerms>(p.lse.elements());
  plan.dq_sums = plan.reserve<float>(plan.slots * plan.item_rows * plan.pitch);
  plan.finished = plan.reserve<int64_t>(plan.slots);
  plan.turns = plan.reserve<int64_t>(heads * row_blocks);
  if (plan.splits > 1) plan.partials = plan.reserve<float>(heads * plan.splits * 2 * p.keys * plan.pitch);
  if (p.dsinks) plan.sink_terms = plan.reserve<float>(p.lse.elements());
  if (p.dbias) plan.dbias_sums = plan.reserve<double>(workers * plan.rows.size * plan.keys.size);
  plan.kernel = kernel_name("backward", p, device, plan.matrix_unit, "", plan.splits > 1);
  return plan;
}

void launch(const AttentionForward& p, const AttentionForwardPlan& plan, const Device& device,
            const Resources& resources) {
  const AttentionCall call(p, plan.tiled.matrix_unit);
  for_spare_rows(call.placement.queries, p.sequences, plan.threads, [&](RowSpan<int64_t> rows) {
    clear_rows(p.out, rows);
    for (int64_t head = 0; p.lse && head < p.heads; ++head) {
      for (int64_t row = rows.first; row < rows.end(); ++row) {
        *p.lse.at<float>(rows.batch, head, row) = -std::numeric_limits<float>::infinity();
      }
    }
  });
  if (plan.tiles) SF_FOR_ISA(device.isa, attention_tiled)(call, plan.tiled, plan.threads, resources);
  if (plan.streams) SF_FOR_ISA(device.isa, attention_stream)(call, plan.stream, plan.threads, resources);
}

void launch(const AttentionBackward& p, const AttentionBackwardPlan& plan, const Device& device,
            const Resources& resources) {
  const Sequences<int64_t> placement = p.placement<int64_t>();
  for_spare_rows(placement.queries, p.sequences, plan.threads, [&](RowSpan<int64_t> rows) { clear_rows(p.dq, rows); });
  for_spare_rows(placement.keys, p.sequences, plan.threads, [&](RowSpan<int64_t> rows) {
    clear_rows(p.dk, rows);
    clear_rows(p.dv, rows);
  });
  SF_FOR_ISA(device.isa, attention_backward)(p, plan, resources);
  if (p.dbias) SF_FOR_ISA(device.isa, attention_dbias)(p, plan, resources);
}

}  // namespace sf::cpu
