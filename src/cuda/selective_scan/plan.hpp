// The selective scan on a GPU: grids, shared memory, checkpoints and workspace.
#pragma once

#include <array>

#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/driver/stream.hpp"
#include "cuda/selective_scan/params.hpp"
#include "ops/selective_scan/problem.hpp"

namespace sf::cuda {

struct ScanPlan : Plan {
  LaunchShape shape;
  bool is_serial = false;       // the forward kernel without a scan across lanes
  int64_t pieces = 1;           // of each sequence; more only when multiprocessors would be left idle
  int64_t strips = 0;           // sequences times pieces times groups
  int64_t shares = 0;           // blocks in each strip
  int64_t share_tiles = 1;      // in each; they share one copy of B and C
  int64_t row_checkpoints = 0;  // slots for each batch item

  // Pieces run in turn, each taking the state from the one before, or else side by side after the summary kernel.
  bool in_turn = false;
  LaunchShape summary_shape;
  Scratch<float> summaries, durations;

  // What blocks signal to each other; cleared at every launch.
  Scratch<uint32_t> flags;
  int64_t flag_count = 0;
};

struct ScanBackwardPlan : ScanPlan {
  int64_t chains = 0;                         // in each strip
  int64_t links = 0;                          // blocks in each chain
  int64_t pass_floats = 0, chain_floats = 0;  // of a chain's buffer; 0 if neither B nor C varies
  int64_t first_progress = 0;                 // among the flags
  Scratch<float> chain_sums;
  std::array<Scratch<float>, scan::kTotals> totals;
};

// The gradient that each scan::Total becomes; left out where there is none.
std::array<Tensor, scan::kTotals> total_gradients(const SelectiveScanBackward& problem);

ScanPlan plan(const SelectiveScanForward& problem, const Device& device);
ScanBackwardPlan plan(const SelectiveScanBackward& problem, const Device& device);

void launch(const SelectiveScanForward& problem, const ScanPlan& plan, const Device& device,
            const Resources& resources);
void launch(const SelectiveScanBackward& problem, const ScanBackwardPlan& plan, const Device& device,
            const Resources& resources);

}  // namespace sf::cuda
