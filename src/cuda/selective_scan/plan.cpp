#include "cuda/selective_scan/plan.hpp"

#include <algorithm>

#include "core/expect.hpp"
#include "core/text.hpp"

namespace sf::cuda {
namespace {

using namespace scan;

// What a plan needs to know of the kernel that it picked.
struct Kernel {
  int fixed_bytes, tile_bytes;  // of shared memory
  int residents;
  int checkpoint_steps;

  int shared_bytes(int64_t tiles) const { return fixed_bytes + static_cast<int>(tiles) * tile_bytes; }

  // Blocks on a multiprocessor. The driver keeps a little of its shared memory for each.
  int64_t residents_with(int64_t tiles, const Device& device) const {
    constexpr int kReserved = 1024;
    return std::clamp<int64_t>((device.shared_bytes + kReserved) / (shared_bytes(tiles) + kReserved), 1, residents);
  }
};

template <class Shared>
Kernel describe_kernel(const SelectiveScan& p) {
  const int rows = channel_rows(static_cast<int>(p.state), static_cast<int>(p.parts()), Shared::kStateTables);
  int bytes = sizeof(Shared);
  if constexpr (requires { Shared::kSumsFitTiles; }) {
    bytes += Shared::extra_sums(!p.B.varying || !p.C.varying) * static_cast<int>(sizeof(LaneSums));
  }
  return {.fixed_bytes = bytes,
          .tile_bytes = static_cast<int>(sizeof(float)) * rows * kTileChannels,
          .residents = Shared::kResidents,
          .checkpoint_steps = Shared::kCheckpointSteps};
}

template <template <int, int> class Shared>
Kernel pick_kernel(const SelectiveScan& p) {
  if (p.u.dtype == DType::kFloat32)
    return p.is_complex ? describe_kernel<Shared<4, 2>>(p) : describe_kernel<Shared<4, 1>>(p);
  return p.is_complex ? describe_kernel<Shared<2, 2>>(p) : describe_kernel<Shared<2, 1>>(p);
}

struct PassTraits {
  double summary_cost;  // of a step in the summary kernel, over that of one in the pass itself
  double chunk_cost;    // of what a block does once for each chunk, over that of a tile
  double stalls;        // a wave takes as long as if it had this many more blocks
  bool blocks_are_independent;
};

constexpr PassTraits kForward{.summary_cost = 0.8, .chunk_cost = 0.1, .stalls = 1, .blocks_are_independent = true};
constexpr PassTraits kBackward{.summary_cost = 0.3, .chunk_cost = 0.1, .stalls = 0.5, .blocks_are_independent = false};

// One way to deal the work out to blocks.
struct Cut {
  int64_t tiles = 1;  // of a block
  int64_t pieces = 1;
  bool in_turn = false;
  double time = 0;  // in units of what one more block adds to a multiprocessor's time for a tile of a chunk
};

// The best cut into blocks of so many tiles. Sequences are cut where whole ones would leave much of the GPU idle.
Cut cut_with(int64_t tiles, const SelectiveScan& p, const PassTraits& pass, int64_t residents, const Device& device) {
  constexpr int64_t kMostSideBySide = 64;  // every block crosses the pieces before its own
  constexpr int64_t kMostInTurn = 8;
  constexpr int64_t kLeastChunksInTurn = 4;
  constexpr double kWorthwhile = 0.95;
  constexpr double kStart = 0.3;  // of a block

  const int64_t blocks = p.sequences * p.groups * ceil_div(p.group_channels(), tiles * kTileChannels);
  const int64_t chunks = ceil_div(p.batch * p.length / p.sequences, kLongChunk);
  // Of `running` out of `pieces` pieces of every sequence.
  const auto time = [&](int64_t pieces, int64_t running) {
    const int64_t each = ceil_div(blocks * running, device.multiprocessors);
    const double load = static_cast<double>(each) + pass.stalls * static_cast<double>(ceil_div(each, residents));
    const double chunk = static_cast<double>(tiles) + pass.chunk_cost;
    return load * (static_cast<double>(ceil_div(chunks, pieces)) * chunk + kStart);
  };
  Cut best{.tiles = tiles, .time = time(1, 1)};

  // If a minority of multiprocessors hold one block more than the rest, theirs would end last. Long pieces in turn move
  // the blocks around.
  const int64_t free_places = residents * device.multiprocessors - blocks;
  if (pass.blocks_are_independent && 2 * free_places >= device.multiprocessors &&
      free_places < device.multiprocessors && chunks >= 2 * kMostInTurn * kLeastChunksInTurn) {
    return {.tiles = tiles, .pieces = kMostInTurn, .in_turn = true, .time = kWorthwhile * best.time};
  }

  // With more blocks than places, a piece has ended by the time that the next is given one. Pieces in turn then cost
  // next to nothing, and shorten the last wave.
  const bool in_turn = free_places < 0;
  if (!in_turn && (tiles > 1 || p.is_complex || !p.B.varying || !p.C.varying)) return best;
  const int64_t most = in_turn ? std::min(chunks / kLeastChunksInTurn, kMostInTurn) : std::min(chunks, kMostSideBySide);
  const double worthwhile = kWorthwhile * best.time;
  for (int64_t pieces = 2; pieces <= most; ++pieces) {
    const double total = time(pieces, pieces) + (in_turn ? 0 : pass.summary_cost * time(pieces, pieces - 1));
    if (total < std::min(best.time, worthwhile)) best = {tiles, pieces, in_turn, total};
  }
  return best;
}

// Tiles can share B and C if one pass covers the states, and do while they leave room for as many blocks.
Cut choose_cut(const SelectiveScan& p, const PassTraits& pass, const Kernel& kernel, const Device& device) {
  if (p.sequences == 0 || p.channels == 0) return {};
  const int64_t residents = kernel.residents_with(1, device);
  const bool can_share = p.state * p.parts() <= kPassFloats && p.B.varying && p.C.varying;
  const int64_t most = can_share ? std::min<int64_t>(ceil_div(p.group_channels(), kTileChannels), kMostTiles) : 1;
  Cut best = cut_with(1, p, pass, residents, device);
  for (int64_t tiles = 2; tiles <= most; ++tiles) {
    if (kernel.shared_bytes(tiles) > device.shared_bytes || kernel.residents_with(tiles, device) < residents) break;
    if (const Cut cut = cut_with(tiles, p, pass, residents, device); cut.time < best.time) best = cut;
  }
  return best;
}

// The serial kernel takes Mamba's usual form of the forward pass, with every row in whole vectors.
bool can_run_serially(const SelectiveScanForward& p) {
  constexpr int64_t kVectorSteps = 8;
  constexpr int64_t kMostSteps = int64_t{1} << 30;
  const auto has_vectors = [](const Tensor* tensor) { return is_contiguous_along(*tensor, tensor->rank - 1, 16); };
  return p.u.dtype != DType::kFloat32 && !p.is_complex && p.state <= kPassFloats && p.B.varying && p.C.varying &&
         !p.cu_seqlens && !p.reverse && p.length % kVectorSteps == 0 && p.length > 0 && p.length < kMostSteps &&
         std::ranges::all_of(std::array{&p.u, &p.delta, &p.z, &p.out, &p.B.values, &p.C.values}, has_vectors);
}

// Whether it fills the GPU and beats `cut`. It always works on a whole pass of states, where the other kernel's time
// goes with their number.
bool pays_to_run_serially(const SelectiveScan& p, const Cut& cut, const Device& device) {
  constexpr double kChunkCost = 2;
  constexpr double kStalls = 0.5;
  constexpr double kOtherWork = 8;  // of a step, in states
  const int64_t blocks = p.batch * p.groups * ceil_div(p.group_channels(), SerialShared::kChannels);
  const int64_t each = ceil_div(blocks, device.multiprocessors);
  const double load =
      static_cast<double>(each) + kStalls * static_cast<double>(ceil_div(each, SerialShared::kResidents));
  const double time = kChunkCost * load * static_cast<double>(round_up(p.length, SerialShared::kSteps)) / kLongChunk;
  return blocks > device.multiprocessors &&
         time < cut.time * (static_cast<double>(p.state) + kOtherWork) / (kPassFloats + kOtherWork);
}

std::string kernel_name(const SelectiveScan& p, const char* kind) {
  return concat("sf_selective_scan_", kind, p.is_complex ? "_complex_" : "_", short_name(p.u.dtype));
}

void plan_pass(ScanPlan& result, const SelectiveScan& p, const Cut& cut, const Kernel& kernel) {
  result.row_checkpoints = std::max<int64_t>(p.length - 1, 0) / kernel.checkpoint_steps;
  result.checkpoint_elements = p.batch * result.row_checkpoints * p.channels * p.state * p.parts();

  result.share_tiles = cut.tiles;
  result.shares = ceil_div(p.group_channels(), cut.tiles * kTileChannels);
  result.pieces = cut.pieces;
  result.in_turn = cut.in_turn && cut.pieces > 1;
  result.strips = (p.sequences + (p.cu_seqlens ? 1 : 0)) * result.pieces * p.groups;
  result.shape = {
      .blocks = result.strips * result.shares, .threads = kThreads, .shared_bytes = kernel.shared_bytes(cut.tiles)};
  if (result.pieces == 1) return;

  const int64_t piece_channels = p.sequences * result.pieces * p.channels;
  result.summaries = result.reserve<float>(piece_channels * p.state * p.parts());
  if (result.in_turn) {
    result.flag_count = result.shape.blocks;
  } else {
    result.durations = result.reserve<float>(piece_channels);
    result.summary_shape = result.shape;
    result.summary_shape.shared_bytes = pick_kernel<ForwardShared>(p).shared_bytes(1);
  }
}

}  // namespace

std::array<Tensor, kTotals> total_gradients(const SelectiveScanBackward& p) {
  return {p.dA, p.B.varying ? Tensor{} : p.dB.values, p.C.varying ? Tensor{} : p.dC.values, p.dD, p.ddelta_bias};
}

ScanPlan plan(const SelectiveScanForward& p, const Device& device) {
  ScanPlan result;
  const Kernel kernel = pick_kernel<ForwardShared>(p);
  const Cut cut = choose_cut(p, kForward, kernel, device);
  result.is_serial = can_run_serially(p) && pays_to_run_serially(p, cut, device);
  result.kernel = kernel_name(p, result.is_serial ? "forward_serial" : "forward");
  plan_pass(result, p, result.is_serial ? Cut{.tiles = SerialShared::kChannels / kTileChannels} : cut, kernel);
  if (result.is_serial) result.shape.shared_bytes = sizeof(SerialShared);
  result.flags = result.reserve<uint32_t>(result.flag_count);
  return result;
}

ScanBackwardPlan plan(const SelectiveScanBackward& p, const Device& device) {
  ScanBackwardPlan result;
  const Kernel kernel = pick_kernel<BackwardShared>(p);
  result.kernel = kernel_name(p, "backward");
  plan_pass(result, p, choose_cut(p, kBackward, kernel, device), kernel);

  result.links = 1;
  if (p.B.varying || p.C.varying) {
    const int64_t passes = ceil_div(p.state * p.parts(), kPassFloats);
    result.pass_floats = ceil_div(p.length, Relay::kRunTokens) * Relay::kRunFloats;
    result.chain_floats = passes * result.pass_floats;
    // Long enough for the buffers to take one byte for each element of u.
    constexpr int64_t kTokenBytes = sizeof(float) * Relay::kRunFloats / Relay::kRunTokens;
    const int64_t links = ceil_div(passes * kTokenBytes, result.share_tiles * kTileChannels);
    result.links = std::max<int64_t>(std::min(links, result.shares), 1);
  }
  result.chains = ceil_div(result.shares, result.links);
  result.shape.blocks = result.strips * result.chains * result.links;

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
