// The token-by-token kernels' launches and workspace. They take the calls that the chunk kernels cannot.
#pragma once

#include <optional>
#include <utility>

#include "cuda/matrix_scan/plan.hpp"
#include "cuda/plain_scan/params.hpp"

namespace sf::cuda::plain_scan {

struct Layout {
  bool backward = false;
  Scratch<Scalars> scalars;
  Scratch<float> q, k, r, y, dy, z, p_dy, p_z, d_r, r_dy, states, anchors, skip_terms, rate_terms;
};

// A plan for either family of kernels.
struct ScanPlan : matrix_scan::ChunkPlan {
  ScanPlan(matrix_scan::ChunkPlan chunks) : ChunkPlan(std::move(chunks)) {}  // NOLINT(*-explicit-*)

  std::optional<Layout> plain;  // absent if the chunk kernels run
};

// Whether the call is float32, or has a size that is not a multiple of 8.
bool is_needed(const matrix_scan::Call& call);

ScanPlan plan_forward(const matrix_scan::Call& call);
ScanPlan plan_backward(const matrix_scan::Call& call);

void launch(const MatrixScan& problem, const ScanPlan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cuda::plain_scan
