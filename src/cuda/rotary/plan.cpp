#include "cuda/rotary/plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cuda/driver/stream.hpp"

namespace sf::cuda {

rotary::MovePlan plan(const TokenMoves& p, const Device& /*device*/) {
  using namespace rotary;
  const auto is_wide = [](const Tensor& tensor) { return divides_into_chunks(tensor, kWideChunk); };
  const bool wide = is_wide(p.cos) && is_wide(p.sin) && std::ranges::all_of(p.moves, [&](const TokenMove& move) {
                      return !move.target || (is_wide(move.source) && is_wide(move.target));
                    });
  MovePlan result;
  result.kernel = concat("sf_rotary_", short_name(p.moves[0].source.dtype), wide ? "_wide" : "_narrow");
  if (!wide) result.reason = "heads and the rows of cos and sin move faster as aligned, dense multiples of 8 elements";
  Params& params = result.params;
  params = {.moves = {},
            .route = p.route(),
            .cos = operand<2>(p.cos),
            .sin = operand<2>(p.sin),
            .new_lengths = static_cast<int32_t*>(p.new_lengths.data),
            .new_lengths_stride = p.new_lengths.strides[0],
            .first_length_block = 0,
            .pairs = static_cast<int32_t>(p.pairs),
            .interleaved = p.interleaved ? 1 : 0,
            .sin_sign = p.inverse ? -1.0F : 1.0F};
  for (int index = 0; const TokenMove& move : p.moves) {
    const int64_t head_threads = ceil_div(move.source.shape[3], wide ? 2 * kWideChunk : 2);
    const int64_t token_threads = ceil_div(move.source.shape[2], kThreadHeads) * head_threads;
    params.moves[index++] = {.source = operand<4>(move.source),
                             .target = operand<4>(move.target),
                             .run = move.run(),
                             .tokens = move.tokens(),
                             .heads = move.source.shape[2],
                             .token_threads = token_threads,
                             .first_block = result.blocks,
                             .head_threads = static_cast<int32_t>(head_threads),
                             .size = static_cast<int32_t>(move.source.shape[3])};
    result.blocks += ceil_div(move.tokens() * token_threads, kThreads);
  }
  params.first_length_block = result.blocks;
  result.blocks += ceil_div(p.new_lengths.elements(), kThreads);
  return result;
}

void launch(const TokenMoves& /*problem*/, const rotary::MovePlan& plan, const Device& device,
            const Resources& resources) {
  Stream(device, resources.stream)
      .launch("rotary/move", plan.kernel, {.blocks = plan.blocks, .threads = rotary::kThreads, .overlaps_prior = true},
              plan.params);
}

}  // namespace sf::cuda
