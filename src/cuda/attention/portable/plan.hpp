// Attention on mma.sync, for any GPU and every option: which kernels run, and on what tiles.
#pragma once

#include <cstdint>

#include "core/plan.hpp"
#include "cuda/attention/portable/geometry.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/driver/stream.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::portable {

// A Summary of the mask, or else of the bias, with a cell to each tile of the kernel that reads it.
struct SummaryPlan {
  Extents cells{};  // none: there is no summary
  int queries = 0;  // of a cell
  int keys = 0;
  Scratch<uint8_t> flags;
};

// What the two passes' main kernels share.
struct PassPlan : Plan {
  LaunchShape shape;
  Tiling tiling{};
  SummaryPlan summary;
  bool stages_bias = false;
};

struct ForwardPlan : PassPlan {};

struct BiasGradientPlan {
  enum class Way : uint8_t {
    kNone,
    kFused,    // the backward kernel writes every element
    kCleared,  // it writes those of the tiles that it does not skip, over zeros
    kDirect,   // a kernel of its own writes them
    kSummed,   // that kernel writes partial sums, and another adds them
  };

  Way way = Way::kNone;
  Extents tiles{};
  Extents terms{};
  Extents partial_sizes{};
  int shares = 1;
  SummaryPlan summary;
  Scratch<float> partial;
};

struct BackwardPlan : PassPlan {
  bool options = false;
  int head_parts = 1;  // as in Sharing
  int query_parts = 1;
  Scratch<uint16_t> dk_parts, dv_parts;
  Tiling dq_tiling{};
  int dq_patches = 0;
  Scratch<float> lse, delta, dq;
  Scratch<uint32_t> turns;  // follows dq, and is cleared with it
  int64_t zero_bytes = 0;
  BiasGradientPlan dbias;

  int parts() const { return head_parts * query_parts; }
};

ForwardPlan plan(const AttentionForward& problem, const Device& device);
BackwardPlan plan(const AttentionBackward& problem, const Device& device);

void launch(const AttentionForward& problem, const ForwardPlan& plan, const Device& device, const Resources& resources);
void launch(const AttentionBackward& problem, const BackwardPlan& plan, const Device& device,
            const Resources& resources);

}  // namespace sf::cuda::attention::portable
