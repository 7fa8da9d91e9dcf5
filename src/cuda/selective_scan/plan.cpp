#include "cuda/selective_scan/plan.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace sf::cuda {
namespace {

using namespace scan;

// What a plan needs to know of the kernel that it picked.
struct Kernel {
  int shared_bytes;  // its struct and the tables of states after it
  int residents;
  int checkpoint_steps;
};

template <class Shared>
Kernel describe_kernel(const SelectiveScan& p) {
  const int table = table_floats(static_cast<int>(p.state), static_cast<int>(p.parts()));
  return {.shared_bytes = static_cast<int>(sizeof(Shared) + sizeof(float) * table * Shared::kStateTables),
          .residents = Shared::kResidents,
          .checkpoint_steps = Shared::kCheckpointSteps};
}

template <template <int, int> class Shared>
Kernel pick_kernel(const SelectiveScan& p) {
  if (p.u.dtype == DType::kFloat32)
    return p.is_complex ? describe_kernel<Shared<4, 2>>(p) : describe_kernel<Shared<4, 1>>(p);
  return p.is_complex ? describe_kernel<Shared<2, 2>>(p) : describe_kernel<Shared<2, 1>>(p);
}

// Estimates how long a grid takes, in units of what one more block adds to a multiprocessor's time for a chunk.
class Timing {
 public:
  Timing(int64_t tiles, int64_t chunks, int64_t residents, const Device& device)
      : tiles_(tiles), chunks_(chunks), residents_(residents), multiprocessors_(device.multiprocessors) {}

  // Of `running` out of `pieces` pieces of every tile.
  double operator()(int64_t pieces, int64_t running) const {
    constexpr double kStalls = 2;    // a wave takes as long as if it had this many more blocks
    constexpr double kStart = 0.25;  // of a block, in chunks
    const int64_t blocks = ceil_div(tiles_ * running, multiprocessors_);
    const double chunk = static_cast<double>(blocks) + kStalls * static_cast<double>(ceil_div(blocks, residents_));
    return chunk * (static_cast<double>(ceil_div(chunks_, pieces)) + kStart);
  }

 private:
  int64_t tiles_, chunks_, residents_, multiprocessors_;
};

struct PassTraits {
  const char* name;
  double summary_cost;  // of a step in the summary kernel, over that of one in the pass itself
  bool blocks_are_independent;
};

constexpr PassTraits kForward{.name = "forward", .summary_cost = 0.8, .blocks_are_independent = true};
constexpr PassTraits kBackward{.name = "backward", .summary_cost = 0.3, .blocks_are_independent = false};

// Cuts the sequences where whole ones would leave much of the GPU idle.
void choose_pieces(ScanPlan& result, const SelectiveScan& p, const PassTraits& pass, int64_t residents,
                   const Device& device) {
  constexpr int64_t kMostSideBySide = 64;  // every block crosses the pieces before its own
  constexpr int64_t kMostInTurn = 8;
  constexpr int64_t kLeastChunksInTurn = 4;
  constexpr double kWorthwhile = 0.9;

  const int64_t tiles = p.sequences * p.groups * result.group_tiles;
  if (tiles == 0) return;
  const int64_t chunks = ceil_div(p.batch * p.length / p.sequences, kLongChunk);
  const int64_t places = residents * device.multiprocessors;

  // If a minority of multiprocessors hold one block more than the rest, their tiles would end last. Long pieces in turn
  // move the tiles around.
  const int64_t free_places = places - tiles;
  if (pass.blocks_are_independent && 2 * free_places >= device.multiprocessors &&
      free_places < device.multiprocessors && chunks >= 2 * kMostInTurn * kLeastChunksInTurn) {
    result.pieces = kMostInTurn;
    result.in_turn = true;
    return;
  }

  // With more tiles than places, a piece has ended by the time that the next is given one. Pieces in turn then cost
  // next to nothing, and shorten the last wave.
  const bool in_turn = free_places < 0;
  if (!in_turn && (p.is_complex || !p.B.varying || !p.C.varying)) return;
  const int64_t most = in_turn ? std::min(chunks / kLeastChunksInTurn, kMostInTurn) : std::min(chunks, kMostSideBySide);
  const Timing time(tiles, chunks, residents, device);
  double least = kWorthwhile * time(1, 1);
  for (int64_t pieces = 2; pieces <= most; ++pieces) {
    const double total = time(pieces, pieces) + (in_turn ? 0 : pass.summary_cost * time(pieces, pieces - 1));
    if (total >= least) continue;
    least = total;
    result.pieces = pieces;
    result.in_turn = in_turn;
  }
}

void plan_pass(ScanPlan& result, const SelectiveScan& p, const PassTraits& pass, const Kernel& kernel,
               const Device& device) {
  result.kernel = concat("sf_selective_scan_", pass.name, p.is_complex ? "_complex_" : "_", short_name(p.u.dtype));
  result.group_tiles = ceil_div(p.group_channels(), kTileChannels);
  result.row_checkpoints = std::max<int64_t>(p.length - 1, 0) / kernel.checkpoint_steps;
  result.checkpoint_elements = p.batch * result.row_checkpoints * p.channels * p.state * p.parts();

  choose_pieces(result, p, pass, kernel.residents, device);
  result.strips = (p.sequences + (p.cu_seqlens ? 1 : 0)) * result.pieces * p.groups;
  result.shape = {
      .blocks = result.strips * result.group_tiles, .threads = kThreads, .shared_bytes = kernel.shared_bytes};
  if (result.pieces == 1) return;

  const int64_t piece_channels = p.sequences * result.pieces * p.channels;
  result.summaries = result.reserve<float>(piece_channels * p.state * p.parts());
  if (result.in_turn) {
    result.flag_count = result.shape.blocks;
  } else {
    result.durations = result.reserve<float>(piece_channels);
    result.summary_shape = result.shape;
    result.summary_shape.shared_bytes = pick_kernel<ForwardShared>(p).shared_bytes;
  }
}

}  // namespace

std::array<Tensor, kTotals> total_gradients(const SelectiveScanBackward& p) {
  return {p.dA, p.B.varying ? Tensor{} : p.dB.values, p.C.varying ? Tensor{} : p.dC.values, p.dD, p.ddelta_bias};
}

ScanPlan plan(const SelectiveScanForward& p, const Device& device) {
  ScanPlan result;
  plan_pass(result, p, kForward, pick_kernel<ForwardShared>(p), device);
  result.flags = result.reserve<uint32_t>(result.flag_count);
  return result;
}

ScanBackwardPlan plan(const SelectiveScanBackward& p, const Device& device) {
  ScanBackwardPlan result;
  plan_pass(result, p, kBackward, pick_kernel<BackwardShared>(p), device);

  result.links = 1;
  if (p.B.varying || p.C.varying) {
    const int64_t passes = ceil_div(p.state * p.parts(), kPassFloats);
    result.pass_floats = ceil_div(p.length, Relay::kRunTokens) * Relay::kRunFloats;
    result.chain_floats = passes * result.pass_floats;
    // Long enough for the buffers to take one byte for each element of u.
    constexpr int64_t kTokenBytes = sizeof(float) * Relay::kRunFloats / Relay::kRunTokens;
    result.links = std::max<int64_t>(std::min(passes * kTokenBytes / kTileChannels, result.group_tiles), 1);
  }
  result.chains = ceil_div(result.group_tiles, result.links);
  result.shape.blocks = result.strips * result.chains * result.links;
  result.shape.shared_bytes += (p.B.varying && p.C.varying ? 1 : kTotalC + 1) * static_cast<int>(sizeof(LaneSums));

  result.chain_sums = result.reserve<float>(p.batch * p.groups * result.chains * result.chain_floats);
  result.first_progress = result.flag_count;
  if (result.links > 1) result.flag_count += result.shape.blocks;
  result.flags = result.reserve<uint32_t>(result.flag_count);
  const auto gradients = total_gradients(p);
  for (int total = 0; total < kTotals; ++total) {
    const int64_t floats = p.channels * (total < kTotalD ? p.state * p.parts() : 1);
    if (gradients[total]) result.totals[total] = result.reserve<float>(p.sequences * result.pieces * floats);
  }
  return result;
}

}  // namespace sf::cuda
