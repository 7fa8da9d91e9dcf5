#include "cpu/causal_conv1d/plan.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/text.hpp"
#include "cpu/matrix.hpp"
#include "cpu/threads.hpp"

namespace sf::cpu {
namespace {

constexpr int64_t kTileFloats = ConvPlan::kMaxSpan * kLineFloats;
constexpr int kWidestBlock = 256;
constexpr int64_t kWantedTasks = 256;
constexpr int64_t kElementsPerThread = 16384;  // less than this is done sooner than another thread wakes

ConvPlan plan_tiles(const Conv& p, const Device& device, const char* pass, int tiles) {
  // A tile is long along the axis that is dense in memory, so that it is read in long runs.
  const bool along_time = p.length > kLineFloats && std::abs(p.x.strides[2]) < std::abs(p.x.strides[1]);
  const int64_t typical_length = p.batch * p.length / std::max<int64_t>(p.sequences, 1);
  const int64_t block = along_time ? kTileFloats / std::max<int64_t>(typical_length, 1) : kWidestBlock;

  ConvPlan plan;
  plan.kernel = concat("sf_causal_conv1d_", pass, "_", isa_name(device.isa));
  plan.block = static_cast<int>(std::clamp<int64_t>(
      std::min(block, round_up(p.channels, kLineFloats)) / kLineFloats * kLineFloats, kLineFloats, kWidestBlock));
  plan.blocks = ceil_div(p.channels, plan.block);
  plan.spans = p.spans(static_cast<int>(kTileFloats / plan.block));
  plan.parts = std::clamp<int64_t>(plan.spans.count, 1, ceil_div(kWantedTasks, std::max<int64_t>(plan.blocks, 1)));

  const int64_t work = (p.batch * p.length + p.sequences * p.width) * p.channels;
  const int64_t useful_threads = std::min(work / kElementsPerThread, plan.blocks * plan.parts);
  plan.threads = static_cast<int>(std::clamp<int64_t>(useful_threads, 1, device.threads));

  plan.pitch = spread_pitch(plan.block);
  const int64_t rows = std::min<int64_t>(plan.spans.size, p.length) + int64_t{2} * (p.width - 1);
  plan.worker_floats = (p.width + 1 + tiles * rows) * plan.pitch;
  plan.tiles = plan.reserve<float>(plan.threads * plan.worker_floats);
  return plan;
}

ConvTask task_at(const Conv& p, const ConvPlan& plan, int64_t block, int64_t part, float* scratch) {
  const int64_t channel = block * plan.block;
  return {.channel = channel,
          .channels = std::min<int64_t>(plan.block, p.channels - channel),
          .first_span = plan.spans.count * part / plan.parts,
          .end_span = plan.spans.count * (part + 1) / plan.parts,
          .scratch = scratch};
}

// Calls body(task, block, part) for each task.
template <class Body>
void for_each_task(const Conv& p, const ConvPlan& plan, const Resources& resources, const Body& body) {
  parallel_for(plan.threads, plan.blocks * plan.parts, [&](int64_t index, int worker) {
    const int64_t block = index % plan.blocks;
    const int64_t part = index / plan.blocks;
    body(task_at(p, plan, block, part, resources[plan.tiles] + worker * plan.worker_floats), block, part);
  });
}

}  // namespace

ConvPlan plan(const ConvForward& problem, const Device& device) { return plan_tiles(problem, device, "forward", 1); }

ConvPlan plan(const ConvBackward& problem, const Device& device) {
  ConvPlan plan = plan_tiles(problem, device, "backward", 2);
  plan.task_sums = int64_t{2} * (problem.width + 1) * plan.block;
  plan.sums = plan.reserve<float>(plan.blocks * plan.parts * plan.task_sums);
  return plan;
}

ConvPlan plan(const ConvUpdate& problem, const Device& device) {
  ConvPlan plan = plan_tiles(problem, device, "update", 1);
  // A state changes only once its item's outputs are done, so parts must hold whole items. Few of them also means few
  // conversions of the filter, which costs as much as a step does.
  plan.parts = std::clamp<int64_t>(problem.batch, 1, plan.threads);
  return plan;
}

void launch(const ConvForward& problem, const ConvPlan& plan, const Device& device, const Resources& resources) {
  for_each_task(problem, plan, resources, [&](const ConvTask& task, int64_t, int64_t) {
    SF_FOR_ISA(device.isa, conv_forward)(problem, plan, task);
  });
}

void launch(const ConvBackward& problem, const ConvPlan& plan, const Device& device, const Resources& resources) {
  const auto sums = [&](int64_t block, int64_t part) {
    return resources[plan.sums] + (block * plan.parts + part) * plan.task_sums;
  };
  for_each_task(problem, plan, resources, [&](const ConvTask& task, int64_t block, int64_t part) {
    SF_FOR_ISA(device.isa, conv_backward)(problem, plan, task, sums(block, part));
  });
  parallel_for(plan.threads, plan.blocks, [&](int64_t block, int) {
    SF_FOR_ISA(device.isa, conv_filter_gradient)(problem, plan, task_at(problem, plan, block, 0, nullptr),
                                                 sums(block, 0));
  });
}

void launch(const ConvUpdate& problem, const ConvPlan& plan, const Device& device, const Resources& resources) {
  for_each_task(problem, plan, resources, [&](ConvTask task, int64_t, int64_t part) {
    task.first_span = problem.batch * part / plan.parts * plan.spans.per_item;
    task.end_span = problem.batch * (part + 1) / plan.parts * plan.spans.per_item;
    SF_FOR_ISA(device.isa, conv_update)(problem, plan, task);
  });
}

}  // namespace sf::cpu
