#pragma once

#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/norm/problem.hpp"

namespace sf::cpu {

// A task is one group of a part, which is a range of rows. It goes through them a tile at a time.
struct NormPlan : Plan {
  int64_t parts = 0;
  int64_t part_rows = 0;
  int64_t tile_rows = 0;
  int64_t pitch = 0;  // the group size, rounded up to whole vectors
  int64_t worker_floats = 0;
  Scratch<float> workers;
  Scratch<float> gradient_parts;  // (groups, parts, weight and bias, pitch)
};

NormPlan plan(const NormForward& p, const Device& device);
void launch(const NormForward& p, const NormPlan& chosen, const Device& device, const Resources& resources);

NormPlan plan(const NormBackward& p, const Device& device);
void launch(const NormBackward& p, const NormPlan& chosen, const Device& device, const Resources& resources);

struct NormTask {
  // What `scratch` has room for.
  static constexpr int kSpareRows = 4;
  static constexpr int kForwardTiles = 5;
  static constexpr int kBackwardTiles = 6;

  int64_t first_row, last_row;
  int64_t first_feature;
  int64_t tile_rows, pitch;
  float* scratch;
};

// norm_backward() writes its part's gradients of weight and bias to two rows at `gradients`. norm_total() adds up
// those of one group's parts, and stores them.
SF_DECLARE_PER_ISA(void norm_forward(const NormForward& p, const NormTask& task);
                   void norm_backward(const NormBackward& p, const NormTask& task, float* gradients);
                   void norm_total(const NormBackward& p, const NormPlan& chosen, int64_t group, float* gradients);)

}  // namespace sf::cpu
