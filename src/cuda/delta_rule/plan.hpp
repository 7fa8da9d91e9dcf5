// The delta rule on a GPU: the chunk kernels of cuda/matrix_scan, and a recurrent kernel of its own.
#pragma once

#include "cuda/delta_rule/params.hpp"
#include "cuda/plain_scan/plan.hpp"
#include "ops/delta_rule/problem.hpp"

namespace sf::cuda {
namespace delta_rule {

struct StepPlan : Plan {
  LaunchShape shape;
  StepParams params{};
};

}  // namespace delta_rule

plain_scan::ScanPlan plan(const DeltaRuleForward& problem, const Device& device);
plain_scan::ScanPlan plan(const DeltaRuleBackward& problem, const Device& device);
delta_rule::StepPlan plan(const DeltaRuleStep& problem, const Device& device);

void launch(const DeltaRuleStep& problem, const delta_rule::StepPlan& plan, const Device& device,
            const Resources& resources);

}  // namespace sf::cuda
