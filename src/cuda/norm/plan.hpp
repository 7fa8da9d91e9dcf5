#pragma once

#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/norm/params.hpp"
#include "ops/norm/problem.hpp"

namespace sf::cuda {

struct NormPlan : Plan {
  norm::Variant variant{};
  int team_size = 0;  // threads that share one group of one row
  int teams = 0;      // in a block
  int64_t parts = 0;  // blocks for each group
  int shared_bytes = 0;
  int prefetch_distance = 0;  // of the forward pass, in rows
  Scratch<float> dweight_parts, dbias_parts;
};

NormPlan plan(const NormForward& p, const Device& device);
void launch(const NormForward& p, const NormPlan& chosen, const Device& device, const Resources& resources);

NormPlan plan(const NormBackward& p, const Device& device);
void launch(const NormBackward& p, const NormPlan& chosen, const Device& device, const Resources& resources);

}  // namespace sf::cuda
