#include "cpu/chunk/plan.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace sf::cpu {
namespace {

constexpr int64_t kWidestStrip = 128;
constexpr int64_t kForwardCarriedFloats = 1 << 16;   // read at every chunk, so they should stay in the L2 cache
constexpr int64_t kBackwardCarriedFloats = 1 << 19;  // read once a span
constexpr int64_t kBackwardTasks = 16;
constexpr double kUpdatesPerThread = 1 << 16;  // some ten microseconds, so that a further thread pays for its waking

// The same number of blocks as `size` gives, as even as multiples of `unit` can make them.
Blocks even_blocks(int64_t length, int64_t size, int64_t unit) {
  return {length, round_up(ceil_div(length, ceil_div(length, size)), unit)};
}

// Starts from the cut that shares the most work, and makes runs shorter and then strips narrower until
// enough(tasks, strip width).
template <class Enough>
void cut(const ChunkScan& p, int64_t carried_floats, const Enough& enough, ChunkPlan& plan) {
  for (int64_t width = kWidestStrip;; width /= 2) {
    plan.columns = even_blocks(p.value_size(), width, kLineFloats);
    const int64_t strips = p.group() * plan.columns.count();
    int64_t run = std::max<int64_t>(carried_floats / (std::max(p.key_size(), kChunk) * plan.columns.size), 1);
    for (run = std::min(run, strips); run > 0; run /= 2) {
      plan.runs = even_blocks(strips, run, 1);
      if (enough(plan.tasks(p), width)) return;
    }
    if (width == 2 * kLineFloats) return;
  }
}

// Fills in what both passes have, with room for `chunks` chunks.
void plan_shared(const ChunkScan& p, const Device& device, const char* name, int64_t chunks, ChunkPlan& plan) {
  plan.kernel = concat(name, "_", isa_name(device.isa));
  plan.checkpoint_elements = p.batch * checkpoints_per_item(p) * p.value_heads() * p.key_size() * p.value_size();
  plan.prepare(p, device, plan.tasks(p));

  ScratchLayout& layout = plan.layout;
  const int64_t width = plan.columns.size;
  plan.keys = layout.add(chunks * p.key_size(), 2 * kChunk);
  plan.norms = layout.add(chunks, 2 * kChunk);
  plan.gram = layout.add(chunks * 2 * kChunk, kChunk);
  plan.factors = layout.add(chunks * 2, kChunk);
  plan.weights = layout.add(chunks * 3 * kChunk, kChunk);
  plan.residuals = layout.add(chunks * kChunk, width);
  plan.updates = layout.add(chunks * kChunk, width);
  plan.recalled = layout.add(2 * kChunk, width);
  plan.z = layout.add(p.z ? kChunk : 0, width);
  plan.skip = layout.add(1, width);
  plan.carried = layout.add(plan.runs.size * p.key_size(), width);
}

}  // namespace

void GatedPlan::prepare(const ChunkScan& p, const Device& device, int64_t tasks) {
  const double updates = static_cast<double>(p.v.elements()) * static_cast<double>(p.key_size());
  const double worthwhile = std::min(updates / kUpdatesPerThread, static_cast<double>(tasks));
  threads = static_cast<int>(std::clamp<double>(worthwhile, 1, device.threads));
  g = reserve<float>(p.value_heads() * p.tokens());
  beta = reserve<float>(p.value_heads() * p.tokens());
}

// No sum crosses a strip, so the cut may follow the thread count without changing a bit.
ChunkPlan plan_chunks(const ChunkForward& p, const Device& device, const char* name) {
  ChunkPlan plan;
  const auto busy = [&](int64_t tasks, int64_t /*width*/) { return 5 * tasks >= 4 * round_up(tasks, device.threads); };
  cut(p, kForwardCarriedFloats, busy, plan);
  plan_shared(p, device, name, 1, plan);
  plan.scratch = plan.reserve<float>(plan.threads * plan.layout.floats());
  return plan;
}

// Here the cut sets the order of the sums over strips, so it follows the sizes alone. Narrow strips repeat more of
// the work on q and k, so they are for fewer tasks.
ChunkBackwardPlan plan_chunks(const ChunkBackward& p, const Device& device, const char* name) {
  ChunkBackwardPlan plan;
  const auto plenty = [](int64_t tasks, int64_t width) {
    return tasks >= (width == kWidestStrip ? kBackwardTasks : kBackwardTasks / 2);
  };
  cut(p, kBackwardCarriedFloats, plenty, plan);
  plan_shared(p, device, name, kSpanChunks, plan);

  ScratchLayout& layout = plan.layout;
  const int64_t width = plan.columns.size;
  plan.states = layout.add(kSpanChunks * p.key_size(), width);
  plan.dkeys = layout.add(kSpanChunks * p.key_size(), 2 * kChunk);
  plan.dgram = layout.add(kSpanChunks * 2 * kChunk, kChunk);
  plan.drows = layout.add(2 * kChunk, width);
  plan.dcolumns = layout.add(width, 2 * kChunk);
  plan.dproducts = layout.add(2 * kChunk, kChunk);
  plan.dstep_keys = layout.add(p.key_size(), 2 * kChunk);
  plan.scratch = plan.reserve<float>(plan.threads * layout.floats());

  const int64_t by_strip = plan.columns.count() * p.value_heads() * p.tokens();
  const int64_t by_block = ceil_div(p.tokens(), kGateTokens) * p.value_heads();
  const int64_t shared_runs = plan.runs.count() > 1 ? plan.runs.count() : 0;
  plan.key_pitch = round_up(p.key_size(), kLineFloats);
  plan.value_pitch = round_up(p.value_size(), kLineFloats);
  plan.dg_shares = plan.reserve<float>(by_strip);
  plan.dbeta_shares = plan.reserve<float>(by_strip);
  plan.drate_shares = plan.reserve<float>(by_block);
  plan.dbias_shares = plan.reserve<float>(by_block);
  plan.dkey_shares = plan.reserve<float>(2 * p.heads() * shared_runs * p.tokens() * plan.key_pitch);
  plan.dskip_shares = plan.reserve<float>(p.skip ? p.sequences * p.value_heads() * plan.value_pitch : 0);
  return plan;
}

}  // namespace sf::cpu
