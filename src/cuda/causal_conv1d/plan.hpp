// Causal convolution on a GPU. docs/kernels/causal-conv1d-cuda.md describes the schedule.
#pragma once

#include <string>

#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/causal_conv1d/problem.hpp"

namespace sf::cuda {

// The fields are those of conv::Params.
struct ConvPlan : Plan {
  std::string image;
  sf::conv::Spans spans;
  int64_t parts = 0;
  int team_log2 = 0;
  int64_t tiles = 1;
  int64_t blocks = 0;
  int64_t sum_rows = 0;
  Scratch<float> sums;
};

ConvPlan plan(const ConvForward& problem, const Device& device);
ConvPlan plan(const ConvBackward& problem, const Device& device);
Plan plan(const ConvUpdate& problem, const Device& device);

void launch(const ConvForward& problem, const ConvPlan& plan, const Device& device, const Resources& resources);
void launch(const ConvBackward& problem, const ConvPlan& plan, const Device& device, const Resources& resources);
void launch(const ConvUpdate& problem, const Plan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cuda
