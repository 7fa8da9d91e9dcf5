#include "cpu/attention/plan.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace sf::cpu {
namespace {

// With fewer tasks than this, the loop inside a task is split as well.
constexpr int64_t kEnoughTasks = 64;

// Blocks of at most `size`, which is cut down for a short length so that scratch is no larger than it has to be.
Blocks blocks_of(int64_t length, int64_t size) { return {length, std::clamp<int64_t>(length, 1, size)}; }

// Cuts a task's loop over `blocks` into splits of at least `least` elements, if there are too few tasks without.
Blocks splits_of(const Blocks& blocks, int64_t least, int64_t tasks) {
  const int64_t count = std::max<int64_t>(blocks.count(), 1);
  const int64_t wanted = std::min(kEnoughTasks / std::max<int64_t>(tasks, 1), blocks.length / least);
  return {count, ceil_div(count, std::max<int64_t>(wanted, 1))};
}

// A call of a few microseconds is over before a second thread has joined it.
int useful_threads(const Attention& p, const Device& device) {
  constexpr double kLeastFlops = 1e5;
  const double copying = 16.0 * static_cast<double>(p.q.elements() + p.k.elements());
  return p.scores() * static_cast<double>(p.head_size + p.value_size) + copying < kLeastFlops ? 1 : device.threads;
}

// One long sum rounds more than float32 results can hide. With few queries or keys there is no averaging over them
// either, and the time goes into copies, so the runs are shorter still.
int64_t score_run(const Attention& p) {
  constexpr int64_t kFew = 32;
  if (p.q.dtype != DType::kFloat32) return p.head_size;
  return std::min(p.queries, p.keys) < kFew ? 16 : 128;
}

Waves waves_of(int64_t units, int64_t steps, int64_t least_units) {
  const int64_t waves = std::max<int64_t>(units / least_units, 1);
  return {.units = blocks_of(units, std::max<int64_t>(ceil_div(units, waves), 1)), .steps = steps};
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

std::string kernel_name(const char* pass, const Attention& p, const Device& device, const Blocks& splits) {
  return concat("sf_attention_", pass, "_", short_name(p.q.dtype), "_", isa_name(device.isa),
                splits.count() > 1 ? "_split" : "");
}

}  // namespace

AttentionForwardPlan plan(const AttentionForward& p, const Device& device) {
  constexpr int64_t kLeastSplitKeys = 512;
  constexpr int64_t kFewRows = 12;
  constexpr int64_t kCachedBytes = 2 << 20;
  constexpr int64_t kStripRows = AttentionForwardPlan::kStripRows;
  const int64_t units = p.batch * p.kv_heads;
  const int64_t rows = p.queries * p.group();

  AttentionForwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.score_run = score_run(p);
  // The copies of a key block fill at most half of a 512 KB L2 cache, and far less if few rows will read them.
  plan.keys = blocks_of(p.keys, rows <= kFewRows ? 64 : p.head_size <= 128 ? 256 : 128);
  plan.prefetch_keys = p.k.bytes() > kCachedBytes;
  plan.splits = splits_of(plan.keys, kLeastSplitKeys, units * ceil_div(rows, kStripRows));
  const int64_t splits = plan.splits.count();
  plan.rows = forward_rows(rows, units * splits, plan.threads);
  // Few rows are bound by memory, where an item's heads often share pages. They then go in one wave.
  const int64_t wave = rows <= kFewRows ? std::max<int64_t>(p.kv_heads, plan.threads) : plan.threads;
  plan.waves = waves_of(units, plan.rows.count() * splits, wave);

  plan.q = plan.layout.add(plan.rows.size, p.head_size);
  plan.out = plan.layout.add(plan.rows.size, p.head_size);
  plan.statistics = plan.layout.add(2, plan.rows.size);
  plan.k_transposed = plan.layout.add(p.head_size, plan.keys.size);
  plan.v = plan.layout.add(plan.keys.size, p.head_size);
  plan.scores = plan.layout.add(std::min(plan.rows.size, kStripRows), plan.keys.size);
  plan.scratch = plan.reserve<float>(std::min<int64_t>(plan.threads, plan.waves.tasks()) * plan.layout.floats());
  plan.partial_pitch = round_up(p.head_size + 2, kLineFloats);
  if (splits > 1) plan.partials = plan.reserve<float>(units * rows * splits * plan.partial_pitch);
  plan.kernel = kernel_name("forward", p, device, plan.splits);
  return plan;
}

AttentionBackwardPlan plan(const AttentionBackward& p, const Device& device) {
  constexpr int64_t kLeastSplitRows = 192;
  const int64_t units = p.batch * p.kv_heads;
  const int64_t rows = p.queries * p.group();

  AttentionBackwardPlan plan;
  plan.threads = useful_threads(p, device);
  plan.score_run = score_run(p);
  plan.rows = blocks_of(rows, p.causal ? 48 : 96);  // a block on the diagonal computes half a square in vain
  plan.keys = blocks_of(p.keys, p.head_size <= 128 ? 192 : 96);
  plan.splits = splits_of(plan.rows, kLeastSplitRows, units * plan.keys.count());
  const int64_t splits = plan.splits.count();
  plan.waves = waves_of(units, plan.keys.count() * splits, plan.threads);

  for (auto* part : {&plan.k, &plan.dk, &plan.dv}) *part = plan.layout.add(plan.keys.size, p.head_size);
  for (auto* part : {&plan.k_transposed, &plan.v_transposed}) *part = plan.layout.add(p.head_size, plan.keys.size);
  for (auto* part : {&plan.q, &plan.dout}) *part = plan.layout.add(plan.rows.size, p.head_size);
  for (auto* part : {&plan.weights, &plan.dscores}) *part = plan.layout.add(plan.rows.size, plan.keys.size);
  const int64_t most_tasks = std::max(plan.waves.tasks(), units * plan.rows.count());
  plan.scratch = plan.reserve<float>(std::min<int64_t>(plan.threads, most_tasks) * plan.layout.floats());

  plan.pitch = round_up(p.head_size, kLineFloats);
  plan.row_terms = plan.reserve<RowTerms>(units * rows);
  plan.dq_sums = plan.reserve<float>(plan.waves.units.size * rows * plan.pitch);
  plan.turns = plan.reserve<int64_t>(plan.waves.units.size * plan.rows.count());
  if (splits > 1) plan.partials = plan.reserve<float>(units * splits * 2 * p.keys * plan.pitch);
  plan.kernel = kernel_name("backward", p, device, plan.splits);
  return plan;
}

void launch(const AttentionForward& problem, const AttentionForwardPlan& plan, const Device& device,
            const Resources& resources) {
  SF_FOR_ISA(device.isa, attention_forward)(problem, plan, resources);
}

void launch(const AttentionBackward& problem, const AttentionBackwardPlan& plan, const Device& device,
            const Resources& resources) {
  SF_FOR_ISA(device.isa, attention_backward)(problem, plan, resources);
}

}  // namespace sf::cpu
