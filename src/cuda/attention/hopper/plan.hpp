// Attention on Hopper: which kernels run, on what grid and in which order of tiles.
#pragma once

#include <string>

#include "core/plan.hpp"
#include "cuda/attention/hopper/geometry.hpp"
#include "cuda/attention/hopper/variants.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/driver/stream.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::hopper {

// One launch of a persistent kernel.
struct Pass {
  std::string image;  // empty: the plan has no such pass
  std::string kernel;
  int query_box = 0;  // the rows of one load of q or dout
  int key_box = 0;    // and of k or v
  LaunchShape shape;
  Tiling tiling{};
  Schedule schedule{};    // without its counter and its survey
  bool claims = false;    // tiles differ in length, so blocks claim them from a counter
  Scratch<Entry> survey;  // with ragged sequences

  explicit operator bool() const { return !image.empty(); }
};

struct ForwardPlan : Plan {
  Pass pass;
  Scratch<int32_t> counter;
};

struct BackwardPlan : Plan {
  Pass keys;      // dk and dv, and dq too if there is no pass over queries
  Pass queries;   // dq
  int parts = 1;  // that the pass over keys splits each group of query heads into
  int padded_queries = 0;
  int dq_width = 0;
  int piece_queries = 0;
  Scratch<int32_t> counters;
  Scratch<float> log2_sum, delta, dq;
  Scratch<std::byte> dk_parts, dv_parts;  // as dk and dv, with `parts` heads for each of theirs
};

Shape shape_of(const Attention& problem, int padded_queries = 0);

// Whether only the device knows where the sequences lie.
inline bool needs_survey(const Attention& problem) { return problem.ragged() || problem.cache_rows; }

// Why these kernels do not take a 16-bit call that has queries and keys, or null if they do.
const char* refusal(const Attention& problem);

ForwardPlan plan(const AttentionForward& problem, const Device& device);
BackwardPlan plan(const AttentionBackward& problem, const Device& device);

void launch(const AttentionForward& problem, const ForwardPlan& plan, const Device& device, const Resources& resources);
void launch(const AttentionBackward& problem, const BackwardPlan& plan, const Device& device,
            const Resources& resources);

}  // namespace sf::cuda::attention::hopper
