// How a selective scan is cut into tasks. docs/kernels/selective-scan-cpu.md has the schedule.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/selective_scan/problem.hpp"

namespace sf::cpu {

inline constexpr int64_t kScanTile = 64;       // tokens staged at a time, and between checkpoints
inline constexpr int kScanSweepStates = 4;     // states that one sweep over a tile keeps in registers
inline constexpr int64_t kMaxScanBlock = 256;  // channels in a task

// A task scans one block of a group's channels over one band of consecutive sequences.
struct ScanPlan : Plan {
  int threads = 1;
  int64_t block_channels = 0;
  int64_t group_blocks = 0;
  int64_t bands = 0;

  // Each worker has a slab of the workspace, and the parts below are offsets into it. A panel is a value for each
  // state and channel of a block.
  Scratch<std::byte> slabs;
  size_t slab_bytes = 0;
  Scratch<float> a, states;  // panels
  Scratch<float> b, c;       // a panel if constant, else a tile's values

  Resources slab(const Resources& resources, int worker) const {
    return {.workspace = resources[slabs] + static_cast<size_t>(worker) * slab_bytes};
  }
};

struct ScanBackwardPlan : ScanPlan {
  // In a slab.
  Scratch<float> dstates;           // a panel
  Scratch<float> da, db, dc;        // panels of compensated sums; the last two only for a constant B or C
  Scratch<float> b_terms, c_terms;  // a vector for each state and token of a tile

  // Each task's share of the gradients that tasks have in common, added up in a fixed order at the end. Those of a
  // varying B or C are (batch, groups, state, parts, group_blocks, length), the others (bands, channels, ...).
  Scratch<float> a_shares, b_shares, c_shares, d_shares, bias_shares;
};

// A sequence of n tokens has (n - 1) / kScanTile checkpoints, so a batch item has at most this many however it is
// packed.
inline int64_t checkpoints_per_item(const SelectiveScan& p) { return p.length > 0 ? (p.length - 1) / kScanTile : 0; }

ScanPlan plan(const SelectiveScanForward& p, const Device& device);
void launch(const SelectiveScanForward& p, const ScanPlan& plan, const Device& device, const Resources& resources);

ScanBackwardPlan plan(const SelectiveScanBackward& p, const Device& device);
void launch(const SelectiveScanBackward& p, const ScanBackwardPlan& plan, const Device& device,
            const Resources& resources);

SF_DECLARE_PER_ISA(void scan_forward(const SelectiveScanForward& p, const ScanPlan& plan, const Resources& resources);)
SF_DECLARE_PER_ISA(void scan_backward(const SelectiveScanBackward& p, const ScanBackwardPlan& plan,
                                      const Resources& resources);)

}  // namespace sf::cpu
