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
  constexpr double kLeastProducts = 1e5;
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

// Every row block copies all keys and values, so blocks are as tall as leaves each thread a few of them.
Blocks forward_rows(int64_t rows, int64_t tasks_per_block, int threads) {
  constexpr int64_t kTallest = 528;
  constexpr int64_t kShort = 96;
  constexpr int64_t kShortest = 24;
  constexpr int64_t kRegisterTile = 6;
  const auto blocks_for = [&](int64_t tasks) { return ceil_div(tasks, std::max<int64_t>(tasks_per_block, 1)); };
  const int64_t to_balance = threads > 1 ? std::min(blocks_for(int64_t{4} * threads), rows / kShort) : 1;
  const int64_t to_occupy = std::min(blocks_for(threads), rows / kShortest);
  const int64_t count = std::max({ceil_div(rows, kTallest), to_balance, to_occupy, int64_t{1}});
  return blocks_of(rows, round_up(std::max<int64_t>(ceil_div(rows, count), 1), kRegisterTile));
}

// Adds what both forward kernels need for a task of `rows` rows, and reserves the scratch.
void reserve_rows(const Attention& p, int64_t rows, int64_t tasks, int64_t partial_rows, RowsPlan& kernel,
                  AttentionForwardPlan& plan) {
  ScratchLayout& layout = kernel.scratch.layout;
  kernel.q = layout.add(rows, p.head_size);
  kernel.out = layout.add(rows, p.value_size);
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
  // The copies of a key block fill at most half of a 512 KB L2 cache.
  tiled.keys = blocks_of(p.keys, widest(p) <= 128 ? 256 : widest(p) <= 256 ? 128 : 64);
  tiled.prefetch_keys = p.k.bytes() > kCachedBytes && has_dense_rows(p.k) && has_dense_rows(p.v);
  if (!is_packed(p) && !p.batch_invariant) {
    tiled.splits = splits_of(p.keys, kLeastSplitKeys, heads * ceil_div(rows, TiledPlan::kStripRows));
    if (p.splits > 0) tiled.splits = std::min(tiled.splits, p.splits);
  }
  tiled.rows = forward_rows(rows, heads * tiled.splits, plan.threads);
  tiled.heads = waves_of(heads, plan.threads);

  ScratchLayout& layout = tiled.scratch.layout;
  // A page's keys are copied in whole vectors from wherever the page before ended.
  tiled.k_transposed = layout.add(p.head_size, tiled.keys.size + (p.page_table ? kLineFloats : 0));
  tiled.v = layout.add(tiled.keys.size, p.value_size);
  tiled.scores = layout.add(std::min(tiled.rows.size, TiledPlan::kStripRows), tiled.keys.size);
  tiled.numbering = reserve_numbering(p, plan);
  const int64_t tasks = heads * most_blocks(p, tiled.rows, p.cu_seqlens_q) * tiled.splits;
  reserve_rows(p, tiled.rows.size, tasks, heads * rows * tiled.splits, tiled, plan);
}

void plan_stream(const AttentionForward& p, AttentionForwardPlan& plan) {
  constexpr int64_t kLeastSplitKeys = 256;
  constexpr int64_t kEnoughUnits = 256;
  constexpr int64_t kMostTaskRows = 64;  // their queries and outputs stay near the L1 cache

  StreamPlan& stream = plan.stream;
  stream.rows = std::min(p.queries * p.group(), kMaxStreamedRows);
  stream.least_split_keys = p.splits > 0 ? StreamPlan::kBlockKeys : kLeastSplitKeys;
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

  stream.scores = stream.scratch.layout.add(stream.rows, StreamPlan::kBlockKeys);
  if (!has_dense_rows(p.k) || !has_dense_rows(p.v)) {
    stream.copy = stream.scratch.layout.add(StreamPlan::kBlockKeys, widest(p));
    plan.reason = "the last axis of k or v is strided, so its blocks are copied";
  }
  stream.numbering = plan.reserve<int64_t>(p.sequences + 1);
  reserve_rows(p, stream.kv_heads.size * stream.rows, all_splits * stream.kv_heads.count(),
               all_splits * p.kv_heads * stream.rows, stream, plan);
}

std::string kernel_name(const char* pass, const Attention& p, const Device& device, const char* kind, bool split) {
  return concat("sf_attention_", pass, "_", short_name(p.q.dtype), "_", isa_name(device.isa), kind,
                split ? "_split" : "");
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
  const int64_t rows = p.queries * p.group();
  const bool few_rows = rows <= kMaxStreamedRows;
  const bool may_have_few = few_rows || (p.ragged_queries() && p.group() <= kMaxStreamedRows);

  AttentionForwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.streams = may_have_few && rows > 0 && p.sequences > 0;
  plan.tiles = !(few_rows && plan.streams);
  if (plan.tiles) plan_tiled(p, plan);
  if (plan.streams) plan_stream(p, plan);

  const char* kind = !plan.streams ? "" : plan.tiles ? "_mixed" : "_stream";
  plan.kernel = kernel_name("forward", p, device, kind, (plan.tiles ? plan.tiled.splits : plan.stream.splits) > 1);
  return plan;
}

AttentionBackwardPlan plan(const AttentionBackward& p, const Device& device) {
  constexpr int64_t kLeastSplitRows = 192;
  const int64_t heads = item_heads(p);
  const int64_t rows = p.queries * p.group();

  AttentionBackwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.rows = blocks_of(rows, p.banded() ? 48 : 96);  // a block on the band's edge computes half a square in vain
  plan.keys = blocks_of(p.keys, widest(p) <= 128 ? 192 : 96);
  if (!is_packed(p)) plan.splits = splits_of(rows, kLeastSplitRows, heads * plan.keys.count());
  plan.heads = waves_of(heads, plan.threads);
  const int64_t row_blocks = most_blocks(p, plan.rows, p.cu_seqlens_q);
  const int64_t steps = most_blocks(p, plan.keys, p.cu_seqlens_k) * plan.splits;

  ScratchLayout& layout = plan.scratch.layout;
  for (auto* part : {&plan.k, &plan.dk}) *part = layout.add(plan.keys.size, p.head_size);
  plan.dv = layout.add(plan.keys.size, p.value_size);
  plan.k_transposed = layout.add(p.head_size, plan.keys.size);
  plan.v_transposed = layout.add(p.value_size, plan.keys.size);
  for (auto* part : {&plan.q, &plan.dout}) *part = layout.add(plan.rows.size, widest(p));
  for (auto* part : {&plan.weights, &plan.dscores}) *part = layout.add(plan.rows.size, plan.keys.size);
  if (p.softcap > 0) plan.cap_slopes = layout.add(plan.rows.size, plan.keys.size);
  if (p.dropout_share > 0) plan.keeps = layout.add(plan.rows.size, plan.keys.size);
  const int64_t workers = p.dbias ? plan.threads : std::min<int64_t>(plan.threads, heads * std::max(steps, row_blocks));
  plan.scratch.memory = plan.reserve<float>(workers * layout.floats());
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
  plan.kernel = kernel_name("backward", p, device, "", plan.splits > 1);
  return plan;
}

void launch(const AttentionForward& p, const AttentionForwardPlan& plan, const Device& device,
            const Resources& resources) {
  const AttentionCall call(p);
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
