// Causal convolution on the CPU. docs/kernels/causal-conv1d-cpu.md describes the schedule.
#pragma once

#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/causal_conv1d/problem.hpp"

namespace sf::cpu {

// A task is one block of channels over one part, a run of consecutive spans. Tasks follow from the shape alone, so the
// number of threads does not change the order of any sum.
struct ConvPlan : Plan {
  static constexpr int kMaxSpan = 512;

  conv::Spans spans;
  int block = 0;  // channels; a multiple of any vector's lanes
  int64_t blocks = 0;
  int64_t parts = 0;
  int threads = 0;
  int64_t pitch = 0;          // floats between two rows of a tile
  int64_t worker_floats = 0;  // a worker's filter and tiles
  Scratch<float> tiles;
  int64_t task_sums = 0;  // backward: the floats of a task's share of dweight and dbias
  Scratch<float> sums;    // by block, then part
};

ConvPlan plan(const ConvForward& problem, const Device& device);
ConvPlan plan(const ConvBackward& problem, const Device& device);
ConvPlan plan(const ConvUpdate& problem, const Device& device);

void launch(const ConvForward& problem, const ConvPlan& plan, const Device& device, const Resources& resources);
void launch(const ConvBackward& problem, const ConvPlan& plan, const Device& device, const Resources& resources);
void launch(const ConvUpdate& problem, const ConvPlan& plan, const Device& device, const Resources& resources);

struct ConvTask {
  int64_t channel;  // the block's first
  int64_t channels;
  int64_t first_span;
  int64_t end_span;
  float* scratch;  // the worker's
};

SF_DECLARE_PER_ISA(void conv_forward(const ConvForward&, const ConvPlan&, const ConvTask&);
                   void conv_backward(const ConvBackward&, const ConvPlan&, const ConvTask&, float* sums);
                   // Adds up the sums of a block's parts, and writes them out.
                   void conv_filter_gradient(const ConvBackward&, const ConvPlan&, const ConvTask&, float* sums);
                   void conv_update(const ConvUpdate&, const ConvPlan&, const ConvTask&);)

}  // namespace sf::cpu
