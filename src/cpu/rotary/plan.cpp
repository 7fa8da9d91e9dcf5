#include "cpu/rotary/plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/threads.hpp"

namespace sf::cpu {

Plan plan(const TokenMoves& p, const Device& device) {
  return {.kernel = concat("sf_rotary_", short_name(p.moves[0].source.dtype), "_", isa_name(device.isa))};
}

void launch(const TokenMoves& p, const Plan& /*chosen*/, const Device& device, const Resources& /*resources*/) {
  constexpr int64_t kTaskElements = 32768;  // a few microseconds of work
  for (const TokenMove& move : p.moves) {
    const int64_t tokens = move.tokens();
    if (tokens == 0) continue;
    const int64_t per_task = ceil_div(kTaskElements, move.source.shape[2] * move.source.shape[3]);
    parallel_for(device.threads, ceil_div(tokens, per_task), [&](int64_t task, int /*worker*/) {
      SF_FOR_ISA(device.isa, move_tokens)(p, move, task * per_task, std::min((task + 1) * per_task, tokens));
    });
  }
  if (!p.new_lengths) return;
  const Route route = p.route();
  const TokenRun keys = p.moves[0].run();
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    *p.new_lengths.at<int32_t>(sequence) = static_cast<int32_t>(route.length_after(keys, sequence));
  }
}

}  // namespace sf::cpu
