#include "cuda/attention/plan.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "cuda/attention/rows.hpp"

namespace sf::cuda {
namespace attention {
namespace {

void expect_countable(const Attention& p) {
  constexpr int64_t kTileRows = 64;
  for (const auto& [name, length] : {std::pair("q", p.queries), std::pair("k", p.keys)}) {
    if (length >= kMaxLength) unsupported(name, "got length ", length, ", expected under 2^29 on a GPU");
    if (p.batch * p.heads >= kMaxTiles / std::max<int64_t>(ceil_div(length, kTileRows), 1)) {
      unsupported(name, "got ", p.batch * p.heads, " heads in all of length ", length,
                  ", expected under 2^30 tiles of 64 rows on a GPU");
    }
  }
  if (p.sequences * p.heads >= kMaxTiles) {
    unsupported("q", "got ", p.sequences * p.heads, " heads in all sequences, expected under 2^30 on a GPU");
  }
  if (p.k.shape[0] >= kMaxTiles) unsupported("k", "got ", p.k.shape[0], " items, expected under 2^30 on a GPU");
}

// What keeps a call off the tuned kernels, or null.
const char* needs_plain(const Attention& p) {
  if (p.q.dtype == DType::kFloat32) return "float32 runs on the untuned kernels; bfloat16 and float16 are faster";
  if (std::max(p.head_size, p.value_size) > 256) return "a head or value size over 256 runs on the untuned kernels";
  if (p.head_size % 8 != 0 || p.value_size % 8 != 0) {
    return "a head or value size that is no multiple of 8 runs on the untuned kernels; pad it with zeros";
  }
  return nullptr;
}

template <class Result, class Family>
Result chosen(Family&& family, const char* reason = nullptr) {
  Result result{static_cast<const Plan&>(family), std::forward<Family>(family)};
  if (reason != nullptr) result.reason = reason;
  return result;
}

template <class Result, class Problem>
Result choose(const Problem& p, const Device& device) {
  expect_countable(p);
  if (const char* reason = needs_plain(p)) return chosen<Result>(plain::plan(p, device), reason);
  if constexpr (std::is_same_v<Problem, AttentionForward>) {
    if (decode::takes(p, device)) return chosen<Result>(decode::plan(p, device));
  }
  if (device.portable) return chosen<Result>(portable::plan(p, device), "the cuda_path setting is \"portable\"");
  const bool has_scores = p.sequences > 0 && p.queries > 0 && p.keys > 0;
  if (!device.hopper_path() || !has_scores) return chosen<Result>(portable::plan(p, device));
  if (const char* reason = hopper::refusal(p)) return chosen<Result>(portable::plan(p, device), reason);
  return chosen<Result>(hopper::plan(p, device));
}

}  // namespace
}  // namespace attention

attention::ForwardChoice plan(const AttentionForward& problem, const Device& device) {
  return attention::choose<attention::ForwardChoice>(problem, device);
}

attention::BackwardChoice plan(const AttentionBackward& problem, const Device& device) {
  return attention::choose<attention::BackwardChoice>(problem, device);
}

}  // namespace sf::cuda
