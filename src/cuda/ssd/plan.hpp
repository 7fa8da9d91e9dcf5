// SSD on a GPU: the chunk kernels of cuda/matrix_scan, without their solve.
#pragma once

#include "cuda/plain_scan/plan.hpp"
#include "ops/ssd/problem.hpp"

namespace sf::cuda {

plain_scan::ScanPlan plan(const SsdForward& problem, const Device& device);
plain_scan::ScanPlan plan(const SsdBackward& problem, const Device& device);

}  // namespace sf::cuda
