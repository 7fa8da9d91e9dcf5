#include "cpu/selective_scan/plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/matrix.hpp"

namespace sf::cpu {
namespace {

constexpr int64_t kMaxBands = 64;
constexpr int64_t kUpdatesPerThread = 1 << 15;  // some ten microseconds, so that a further thread pays for its waking

int64_t tasks(const SelectiveScan& p, int64_t bands, int64_t block_channels) {
  return bands * p.groups * ceil_div(p.group_channels(), block_channels);
}

// The widest block, from `widest` down to `narrowest` channels, that leaves `wanted` tasks.
int64_t choose_block(const SelectiveScan& p, int64_t bands, int64_t widest, int64_t narrowest, int64_t wanted) {
  int64_t block = widest;
  while (block > narrowest && tasks(p, bands, block) < wanted) block /= 2;
  return block;
}

int64_t bands_of(const SelectiveScan& p) { return std::clamp<int64_t>(p.sequences, 1, kMaxBands); }

int64_t panel_floats(const SelectiveScan& p, const ScanPlan& plan) { return plan.block_channels * p.state * p.parts(); }

// Fills in what both passes have, and returns a slab with their parts reserved.
Plan plan_shared(const SelectiveScan& p, const Device& device, const char* pass, int64_t block_channels,
                 ScanPlan& plan) {
  plan.kernel = concat("sf_selective_scan_", pass, p.is_complex ? "_complex_" : "_", isa_name(device.isa));
  plan.checkpoint_elements = p.batch * checkpoints_per_item(p) * p.channels * p.state * p.parts();
  plan.bands = bands_of(p);
  plan.block_channels = std::min(block_channels, round_up(std::max<int64_t>(p.group_channels(), 1), kLineFloats));
  plan.group_blocks = ceil_div(p.group_channels(), plan.block_channels);
  const int64_t worthwhile =
      std::min(p.u.elements() * p.state / kUpdatesPerThread, tasks(p, plan.bands, plan.block_channels));
  plan.threads = static_cast<int>(std::clamp<int64_t>(worthwhile, 1, device.threads));

  Plan slab;
  const int64_t panel = panel_floats(p, plan);
  const int64_t tile = kScanTile * p.state * p.parts();
  plan.a = slab.reserve<float>(panel);
  plan.states = slab.reserve<float>(panel);
  plan.b = slab.reserve<float>(p.B.varying ? tile : panel);
  plan.c = slab.reserve<float>(p.C.varying ? tile : panel);
  return slab;
}

void reserve_slabs(const Plan& slab, ScanPlan& plan) {
  plan.slab_bytes = slab.workspace_bytes;
  plan.slabs = plan.reserve<std::byte>(static_cast<size_t>(plan.threads) * plan.slab_bytes);
}

}  // namespace

ScanPlan plan(const SelectiveScanForward& p, const Device& device) {
  ScanPlan plan;
  const int64_t block = choose_block(p, bands_of(p), 64, kLineFloats, int64_t{8} * device.threads);
  reserve_slabs(plan_shared(p, device, "forward", block, plan), plan);
  return plan;
}

// Blocks decide the order in which dB and dC are summed, so here they ignore the thread count. Each block costs
// 8 * state bytes of workspace a token, so they grow with the state.
ScanBackwardPlan plan(const SelectiveScanBackward& p, const Device& device) {
  ScanBackwardPlan plan;
  const int64_t block = choose_block(p, bands_of(p), kMaxScanBlock, std::max<int64_t>(64, 2 * p.state), 64);
  Plan slab = plan_shared(p, device, "backward", block, plan);

  const int64_t panel = panel_floats(p, plan);
  const int64_t terms = round_up(p.state, kScanSweepStates) * kScanTile * p.parts() * kLineFloats;
  plan.dstates = slab.reserve<float>(panel);
  plan.da = slab.reserve<float>(2 * panel);
  plan.db = slab.reserve<float>(p.B.varying ? 0 : 2 * panel);
  plan.dc = slab.reserve<float>(p.C.varying ? 0 : 2 * panel);
  plan.b_terms = slab.reserve<float>(terms);
  plan.c_terms = slab.reserve<float>(terms);
  reserve_slabs(slab, plan);

  const int64_t by_band = plan.bands * p.channels * p.state * p.parts();
  const int64_t by_block = p.batch * p.groups * p.state * p.parts() * plan.group_blocks * p.length;
  plan.a_shares = plan.reserve<float>(by_band);
  plan.b_shares = plan.reserve<float>(p.B.varying ? by_block : by_band);
  plan.c_shares = plan.reserve<float>(p.C.varying ? by_block : by_band);
  plan.d_shares = plan.reserve<float>(plan.bands * p.channels);
  plan.bias_shares = plan.reserve<float>(plan.bands * p.channels);
  return plan;
}

void launch(const SelectiveScanForward& p, const ScanPlan& plan, const Device& device, const Resources& resources) {
  SF_FOR_ISA(device.isa, scan_forward)(p, plan, resources);
}

void launch(const SelectiveScanBackward& p, const ScanBackwardPlan& plan, const Device& device,
            const Resources& resources) {
  SF_FOR_ISA(device.isa, scan_backward)(p, plan, resources);
}

}  // namespace sf::cpu
