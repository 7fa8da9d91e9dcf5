// The chunk kernels' launches and workspace, for either operator and either pass.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "core/plan.hpp"
#include "cuda/driver/stream.hpp"
#include "cuda/matrix_scan/params.hpp"
#include "ops/matrix_scan.hpp"

namespace sf::cuda::matrix_scan {

// An operator's call in the kernels' terms.
struct Call {
  bool solves = false;  // the delta rule, and not SSD
  DType dtype = DType::kBFloat16;
  Params params{};  // without its workspace, split, sweep and maps
  ClearParams spare{};
};

// One launch.
struct Step {
  const char* image;
  std::string kernel;
  LaunchShape shape;
  Sweep sweep;
};

struct ChunkPlan : Plan {
  Call call;
  std::vector<Step> steps;
  bool hopper = false;  // the steps are on Hopper's path
  int gate_step = -1;   // the step that gates dout, which all later ones then read from `gated_dout`

  // A large backward pass takes its batch in equal slices, which use the same workspace in turn. `call` is the first.
  int64_t slices = 1;

  Scratch<Scalars> scalars;
  Scratch<StoredTile> inverse, states, state_gradients, writes;
  Scratch<Residuals> write_residuals;
  std::optional<Scratch<Residuals>> state_residuals;
  Scratch<TokenNumbers> query_norms;
  Scratch<GateTerms> gate_terms;
  Scratch<float> rate_terms, skip_terms, segment_states, segment_maps;
  Scratch<uint16_t> gated_dout;
};

// The inputs but for the gates. q and k are (batch, length, heads, key_size), v likewise. Refuses sizes that
// no kernel here serves.
Inputs inputs_of(const MatrixScan& scan, const Tensor& q, const Tensor& k, const Tensor& v);

// Refuses a layout that the chunk kernels cannot read or write.
void expect_tiles(std::initializer_list<const Tensor*> tensors);

// `outputs` are (batch, length, heads) or (batch, length, heads, size), and may be absent.
ClearParams spare_tokens_of(const Sequences& sequences, std::initializer_list<const Tensor*> outputs);
void clear_spare_tokens(const Stream& stream, const ClearParams& spare, const Device& device);

ChunkPlan plan_forward(const Call& call, const Device& device);
ChunkPlan plan_backward(const Call& call, const Device& device);

// The plan holds all that its problem had to say.
void launch(const MatrixScan& problem, const ChunkPlan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cuda::matrix_scan
