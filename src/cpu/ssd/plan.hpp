// SSD on the CPU is a ChunkScan that does not correct, with q = C, k = B, v = x, beta = t and g = t A.
#pragma once

#include "cpu/chunk/plan.hpp"
#include "ops/ssd/problem.hpp"

namespace sf::cpu {

ChunkPlan plan(const SsdForward& p, const Device& device);
void launch(const SsdForward& p, const ChunkPlan& plan, const Device& device, const Resources& resources);

ChunkBackwardPlan plan(const SsdBackward& p, const Device& device);
void launch(const SsdBackward& p, const ChunkBackwardPlan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cpu
