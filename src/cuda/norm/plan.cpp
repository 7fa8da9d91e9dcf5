#include "cuda/norm/plan.hpp"

#include <algorithm>
#include <bit>

#include "core/text.hpp"
#include "cuda/driver/stream.hpp"
#include "cuda/norm/params.hpp"

namespace sf::cuda {
namespace {

using norm::kMaxThreads;
using norm::Variant;

// Short groups share a block of up to this many threads. The backward pass has larger blocks, so fewer parts to total.
constexpr int kForwardThreads = 128;
constexpr int kBackwardThreads = 256;

// By Variant.
constexpr const char* kVariantNames[] = {"plain", "float_sum", "gate_first", "gate_last", "general", "unaligned"};

// The held variant that suits a call, if one does. `dtype` is that of x, and `stream` the optional tensors of the
// residual stream.
Variant held_variant(const Norm& p, DType dtype, std::initializer_list<const Tensor*> stream) {
  const auto all_are = [&](DType wanted) {
    const auto fits = [wanted](const Tensor* each) { return !*each || each->dtype == wanted; };
    return fits(&p.sum) && std::ranges::all_of(stream, fits);
  };
  if (!p.gate) {
    if (all_are(dtype)) return Variant::kPlain;
    return all_are(DType::kFloat32) ? Variant::kFloatSum : Variant::kGeneral;
  }
  const bool has_stream = std::ranges::any_of(stream, [](const Tensor* each) { return static_cast<bool>(*each); });
  if (has_stream || !all_are(dtype)) return Variant::kGeneral;
  return p.gate_before ? Variant::kGateFirst : Variant::kGateLast;
}

// Chooses the kernel and the size of its teams.
NormPlan plan_teams(const auto& p, DType dtype, std::initializer_list<const Tensor*> stream) {
  const int64_t width = norm::kChunkBytes / size_of(dtype);
  const auto divides = [width](const Tensor* each) { return divides_into_chunks(*each, width); };
  const bool aligned = p.group_size % width == 0 && std::ranges::all_of(p.tensors(), divides);
  const int64_t threads = ceil_div(p.group_size, aligned ? width * norm::kAlignedChunks : norm::kUnalignedChunks);
  const int64_t pieces = ceil_div(threads, kMaxThreads);
  Variant variant = aligned ? Variant::kGeneral : Variant::kUnaligned;
  if (aligned && pieces == 1) variant = held_variant(p, dtype, stream);

  NormPlan chosen;
  chosen.kernel = concat("sf_", p.kName, "_", short_name(dtype), "_", kVariantNames[static_cast<size_t>(variant)]);
  chosen.variant = variant;
  if (!aligned) {
    chosen.reason = "a row or a group does not divide into aligned runs of 16 bytes";
  } else if (variant == Variant::kGeneral) {
    chosen.reason = pieces > 1 ? "a group is too long to be held in registers"
                               : "no specialised kernel takes this mix of gate, residual and dtypes";
  }
  // Pieces of equal length leave the fewest threads idle in the last one.
  const auto per_piece = static_cast<unsigned>(ceil_div(threads, pieces));
  chosen.team_size = static_cast<int>(per_piece <= 32 ? std::bit_ceil(per_piece) : round_up(per_piece, 32));
  return chosen;
}

norm::Shared shared_params(const Norm& p, const NormPlan& chosen) {
  return {.weight = operand<1>(p.weight),
          .bias = operand<1>(p.bias),
          .gate = operand<1>(p.gate),
          .sum = operand<1>(p.sum),
          .rows = p.rows,
          .groups = Divisor::of(p.groups()),
          .group_size = static_cast<int>(p.group_size),
          .team_size = chosen.team_size,
          .teams = chosen.teams,
          .by_team_size = Divisor::of(chosen.team_size),
          .eps = p.eps,
          .inverse_group_size = 1 / static_cast<float>(p.group_size),
          .centred = p.centred,
          .sigmoid_gate = p.sigmoid_gate,
          .gate_before = p.gate_before,
          .gate_after = p.gate_after};
}

LaunchShape shape_of(const Norm& p, const NormPlan& chosen) {
  return {.blocks = p.groups() * chosen.parts,
          .threads = chosen.teams * chosen.team_size,
          .shared_bytes = chosen.shared_bytes,
          .overlaps_prior = true};
}

void launch_total(const NormBackward& p, const norm::BackwardParams& main, const Stream& stream) {
  const int64_t blocks = ceil_div(p.features, norm::kTotalColumns);
  norm::TotalParams params{
      .features = p.features, .part_count = main.parts, .blocks_per_total = static_cast<uint32_t>(blocks)};
  int64_t count = 0;
  for (const auto& [total, parts] : {std::pair{&p.dweight, main.dweight_parts}, {&p.dbias, main.dbias_parts}}) {
    if (!*total) continue;
    params.parts[count] = parts;
    params.totals[count++] = operand<1>(*total);
  }
  stream.launch("norm/backward", "sf_norm_total",
                {.blocks = count * blocks, .threads = kMaxThreads, .overlaps_prior = true}, params);
}

}  // namespace

NormPlan plan(const NormForward& p, const Device& device) {
  NormPlan chosen = plan_teams(p, p.x.dtype, {&p.residual, &p.sum});
  chosen.teams = std::max(kForwardThreads / chosen.team_size, 1);
  chosen.parts = ceil_div(p.rows, chosen.teams);
  // x alone is too little in flight to keep the memory busy. The distance is about the rows that the GPU holds at once.
  if (!p.residual && !p.gate && chosen.variant != Variant::kUnaligned) {
    const int threads_ahead = is_held(chosen.variant) ? 2 * kMaxThreads : kMaxThreads / 2;
    chosen.prefetch_distance = static_cast<int>(device.multiprocessors * threads_ahead / chosen.team_size / p.groups());
  }
  return chosen;
}

void launch(const NormForward& p, const NormPlan& chosen, const Device& device, const Resources& resources) {
  const norm::ForwardParams params{shared_params(p, chosen), operand<1>(p.x), operand<1>(p.residual), operand<1>(p.out),
                                   chosen.prefetch_distance};
  Stream(device, resources.stream).launch("norm/forward", chosen.kernel, shape_of(p, chosen), params);
}

NormPlan plan(const NormBackward& p, const Device& device) {
  NormPlan chosen = plan_teams(p, p.dout.dtype, {&p.dsum, &p.dresidual});
  const bool held = is_held(chosen.variant);
  if (!held) chosen.team_size = std::max(chosen.team_size, 32);
  chosen.teams = held ? std::max(kBackwardThreads / chosen.team_size, 1) : 1;
  const int resident_threads = chosen.variant == Variant::kUnaligned ? 2 * kMaxThreads : kMaxThreads;  // by registers
  const int resident_blocks = device.multiprocessors * (resident_threads / (chosen.teams * chosen.team_size));
  chosen.parts = std::min(std::max<int64_t>(resident_blocks / p.groups(), 1), ceil_div(p.rows, chosen.teams));
  for (const auto& [total, parts] : {std::pair{&p.dweight, &chosen.dweight_parts}, {&p.dbias, &chosen.dbias_parts}}) {
    if (!*total) continue;
    *parts = chosen.reserve<float>(chosen.parts * p.features);
    if (held) chosen.shared_bytes += static_cast<int>(chosen.teams * p.group_size * sizeof(float));
  }
  return chosen;
}

void launch(const NormBackward& p, const NormPlan& chosen, const Device& device, const Resources& resources) {
  norm::BackwardParams params{shared_params(p, chosen)};
  params.dout = operand<1>(p.dout);
  params.dsum = operand<1>(p.dsum);
  params.dx = operand<1>(p.dx);
  params.dresidual = operand<1>(p.dresidual);
  params.dgate = operand<1>(p.dgate);
  params.dweight_parts = p.dweight ? resources[chosen.dweight_parts] : nullptr;
  params.dbias_parts = p.dbias ? resources[chosen.dbias_parts] : nullptr;
  params.parts = static_cast<uint32_t>(chosen.parts);
  params.prefetch = chosen.team_size > 32;  // teams within a warp never wait for each other, and do as well without
  const Stream stream(device, resources.stream);
  stream.launch("norm/backward", chosen.kernel, shape_of(p, chosen), params);
  launch_total(p, params, stream);
}

}  // namespace sf::cuda
