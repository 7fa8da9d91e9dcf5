// The path that every call takes: check, plan, launch.
//
// An operator supplies a Problem, the checked form of its C arguments:
//
//     struct Problem {
//       static constexpr const char* kName;
//       static Problem check(const sf_..._args&);   // throws on bad input
//       DeviceId device() const;
//       double flops() const;
//       double bytes() const;
//       Tensor checkpoints;                         // optional; checked against the plan's checkpoint_elements
//       void check_indices(const Indices&) const;   // optional: throws on bad values, see ops/indices.hpp
//     };
//
// and each back end overloads two functions for it in its own namespace:
//
//     SomePlan plan(const Problem&, const Device&);   // pure; throws on what the back end cannot run
//     void launch(const Problem&, const SomePlan&, const Device&, const Resources&);
#pragma once

#include <seqfuse/core.h>

#include <cstddef>

#include "core/error.hpp"
#include "core/plan.hpp"
#include "core/trace.hpp"
#include "cpu/device.hpp"
#include "cuda/driver/device.hpp"
#include "ops/indices.hpp"

namespace sf {
namespace detail {

// Copies a caller's struct over a zeroed one of ours, so fields that the caller's release lacked keep their default.
void read_struct(const void* source, void* target, size_t target_size, const char* name);

sf_context read_context(const sf_context* context);

// Gives a plan its reason if it is a setting that keeps it off the fastest kernel.
void blame_settings(Plan& plan, const cpu::Device& device);
void blame_settings(Plan& plan, const cuda::Device& device);

void expect_checkpoints(const Tensor& checkpoints, const Plan& plan);
Resources resources_for(const Plan& plan, const sf_context& context);
void write_plan(const Plan& plan, double flops, double bytes, sf_plan* target);

template <class Problem, class Args, class Visit>
sf_status with_plan(const Args* given_args, const sf_context* given_context, const Visit& visit) noexcept {
  return guarded([&] {
    Args args{};
    read_struct(given_args, &args, sizeof args, "args");
    const sf_context context = read_context(given_context);
    const Problem problem = Problem::check(args);
    const auto on = [&](const auto& device) {
      auto chosen = plan(problem, device);
      blame_settings(chosen, device);
      if constexpr (requires { problem.checkpoints; }) expect_checkpoints(problem.checkpoints, chosen);
      visit(problem, chosen, device, context);
    };
    if (problem.device().is_cuda) {
      on(cuda::device(problem.device().index));
    } else {
      on(cpu::device(context.threads));
    }
  });
}

}  // namespace detail

// The body of sf_OP_plan.
template <class Problem, class Args>
sf_status plan_call(const Args* args, const sf_context* context, sf_plan* result) noexcept {
  return detail::with_plan<Problem>(args, context, [&](const Problem& problem, const Plan& chosen, auto&&...) {
    detail::write_plan(chosen, problem.flops(), problem.bytes(), result);
  });
}

// The body of sf_OP.
template <class Problem, class Args>
// NOLINTNEXTLINE(bugprone-exception-escape): `run` throws only inside with_plan, which catches everything.
sf_status run_call(const Args* args, const sf_context* context) noexcept {
  const auto run = [](const Problem& problem, const auto& chosen, const auto& device, const sf_context& given) {
    const Resources resources = detail::resources_for(chosen, given);
    if constexpr (requires { &Problem::check_indices; }) {
      if (const Indices indices(device, given.stream); indices.readable()) problem.check_indices(indices);
    }
    if (is_tracing()) trace_call(Problem::kName, problem.device(), chosen, problem.flops(), problem.bytes());
    launch(problem, chosen, device, resources);
  };
  return detail::with_plan<Problem>(args, context, run);
}

}  // namespace sf
