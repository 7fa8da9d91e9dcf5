#include "cpu/norm/plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/matrix.hpp"
#include "cpu/threads.hpp"

namespace sf::cpu {
namespace {

constexpr int64_t kTileElements = 1024;   // so that all of a task's tiles fit the first cache
constexpr int64_t kTaskElements = 32768;  // some ten microseconds of work
constexpr int64_t kLeastPartRows = 16;    // to pay for converting the parameters, and for totalling their gradients
// Parts do not depend on the thread count, so neither do the bits of the gradients.
constexpr int64_t kMostBackwardTasks = 256;

template <class Problem>
NormPlan plan_tasks(const Problem& p, const Device& device, DType dtype, int64_t least_part_rows, int tiles) {
  NormPlan chosen;
  chosen.kernel = concat("sf_", Problem::kName, "_", short_name(dtype), "_", isa_name(device.isa));
  chosen.pitch = round_up(p.group_size, kLineFloats);
  chosen.tile_rows = std::max<int64_t>(kTileElements / chosen.pitch, 1);
  chosen.part_rows = std::max({kTaskElements / chosen.pitch, kLeastPartRows, least_part_rows});
  chosen.parts = std::max<int64_t>(ceil_div(p.rows, chosen.part_rows), 1);
  chosen.worker_floats = (NormTask::kSpareRows + tiles * chosen.tile_rows) * chosen.pitch;
  chosen.workers =
      chosen.reserve<float>(std::min<int64_t>(device.threads, chosen.parts * p.groups()) * chosen.worker_floats);
  return chosen;
}

// Calls body(task, group, part) for every task.
void for_each_task(const Norm& p, const NormPlan& chosen, const Device& device, const Resources& resources,
                   const auto& body) {
  const int threads = p.rows * p.features > kTaskElements ? device.threads : 1;
  parallel_for(threads, chosen.parts * p.groups(), [&](int64_t index, int worker) {
    const int64_t part = index / p.groups();
    const int64_t group = index % p.groups();
    const NormTask task{.first_row = part * chosen.part_rows,
                        .last_row = std::min((part + 1) * chosen.part_rows, p.rows),
                        .first_feature = group * p.group_size,
                        .tile_rows = chosen.tile_rows,
                        .pitch = chosen.pitch,
                        .scratch = resources[chosen.workers] + worker * chosen.worker_floats};
    body(task, group, part);
  });
}

}  // namespace

NormPlan plan(const NormForward& p, const Device& device) {
  return plan_tasks(p, device, p.x.dtype, 1, NormTask::kForwardTiles);
}

void launch(const NormForward& p, const NormPlan& chosen, const Device& device, const Resources& resources) {
  for_each_task(p, chosen, device, resources, [&](const NormTask& task, int64_t /*group*/, int64_t /*part*/) {
    SF_FOR_ISA(device.isa, norm_forward)(p, task);
  });
}

NormPlan plan(const NormBackward& p, const Device& device) {
  const int64_t least_part_rows = ceil_div(p.rows, ceil_div(kMostBackwardTasks, p.groups()));
  NormPlan chosen = plan_tasks(p, device, p.dout.dtype, least_part_rows, NormTask::kBackwardTiles);
  chosen.gradient_parts = chosen.reserve<float>(p.groups() * chosen.parts * 2 * chosen.pitch);
  return chosen;
}

void launch(const NormBackward& p, const NormPlan& chosen, const Device& device, const Resources& resources) {
  const auto gradients = [&](int64_t group, int64_t part) {
    return resources[chosen.gradient_parts] + (group * chosen.parts + part) * 2 * chosen.pitch;
  };
  for_each_task(p, chosen, device, resources, [&](const NormTask& task, int64_t group, int64_t part) {
    SF_FOR_ISA(device.isa, norm_backward)(p, task, gradients(group, part));
  });
  for (int64_t group = 0; group < p.groups(); ++group) {
    SF_FOR_ISA(device.isa, norm_total)(p, chosen, group, gradients(group, 0));
  }
}

}  // namespace sf::cpu
