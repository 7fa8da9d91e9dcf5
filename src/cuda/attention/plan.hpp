// Attention on a GPU: which family of kernels takes a call.
//
//     decode    few query rows over many keys
//     hopper    wgmma and the copy engine, for the common options
//     portable  mma.sync, for any GPU and every option
//     plain     float32, and the sizes that the others do not take
#pragma once

#include <variant>

#include "core/plan.hpp"
#include "cuda/attention/decode/plan.hpp"
#include "cuda/attention/hopper/plan.hpp"
#include "cuda/attention/plain/plan.hpp"
#include "cuda/attention/portable/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda {
namespace attention {

template <class... Family>
struct Choice : Plan {
  std::variant<Family...> family;
};

using ForwardChoice = Choice<decode::ForwardPlan, hopper::ForwardPlan, portable::ForwardPlan, plain::ForwardPlan>;
using BackwardChoice = Choice<hopper::BackwardPlan, portable::BackwardPlan, plain::BackwardPlan>;

}  // namespace attention

attention::ForwardChoice plan(const AttentionForward& problem, const Device& device);
attention::BackwardChoice plan(const AttentionBackward& problem, const Device& device);

template <class Problem, class... Family>
void launch(const Problem& problem, const attention::Choice<Family...>& choice, const Device& device,
            const Resources& resources) {
  std::visit([&](const auto& chosen) { launch(problem, chosen, device, resources); }, choice.family);
}

}  // namespace sf::cuda
