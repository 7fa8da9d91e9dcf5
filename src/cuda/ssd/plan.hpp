// SSD on a GPU: the chunk kernels of cuda/matrix_scan, without their solve.
#pragma once

#include "cuda/matrix_scan/plan.hpp"
#include "ops/ssd/problem.hpp"

namespace sf::cuda {

matrix_scan::ChunkPlan plan(const SsdForward& problem, const Device& device);
matrix_scan::ChunkPlan plan(const SsdBackward& problem, const Device& device);

}  // namespace sf::cuda
