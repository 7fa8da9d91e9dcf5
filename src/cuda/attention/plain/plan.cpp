#include "cuda/attention/plain/plan.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include "core/text.hpp"
#include "cuda/driver/stream.hpp"

namespace sf::cuda::attention::plain {
namespace {

std::string kernel_name(const char* job, int64_t channels) {
  return concat("sf_attention_plain_", job, channels > kNarrowSize ? "_wide" : "");
}

// As find_tile() numbers them.
int tiles_of(const Side<int>& side, int sequences) {
  return side.bounds && sequences > 0 ? side.rows / kTile + sequences : ceil_div(side.rows, kTile) * sequences;
}

// The launches of one call.
class Launcher {
 public:
  Launcher(const Attention& p, const Device& device, const Resources& resources)
      : params{.q = operand<4>(p.q),
               .k = operand<4>(p.k),
               .v = operand<4>(p.v),
               .out = operand<4>(p.out),
               .mask = operand<4>(p.mask),
               .bias = operand<4>(p.bias),
               .lse = operand<3>(p.lse),
               .alibi_slopes = operand<2>(p.alibi_slopes),
               .sinks = operand<1>(p.sinks),
               .sequences = p.placement<int>(),
               .reach = p.reach<int>(),
               .dropout = p.dropout(),
               .heads = static_cast<int>(p.heads),
               .group = static_cast<int>(p.group()),
               .head_size = static_cast<int>(p.head_size),
               .value_size = static_cast<int>(p.value_size),
               .scale = p.scale,
               .softcap = p.softcap,
               .chunked = divides_into_chunks(p.q, 4) && divides_into_chunks(p.k, 4) && divides_into_chunks(p.v, 4)},
        stream_(device, resources.stream) {}

  void run(const std::string& kernel, const Tensor& result, int64_t blocks) {
    if (result.elements() == 0) return;
    params.result = operand<4>(result);
    for (int axis = 0; axis < 4; ++axis)
      params.shape[axis] = axis < result.rank ? static_cast<int>(result.shape[axis]) : 1;
    stream_.launch("attention/plain/kernels", kernel, {.blocks = blocks, .threads = kThreads}, params);
  }

  void fill(const Tensor& tensor, float value) {
    constexpr int64_t kMostBlocks = 4096;
    params.fill = value;
    run("sf_attention_plain_fill", tensor, std::min(ceil_div(tensor.elements(), kThreads), kMostBlocks));
  }

  // A block for each tile of each head of a result like q or k. Tiles cover only the rows that sequences use.
  void run_on_tiles(const char* job, const Side<int>& side, const Tensor& result) {
    if (side.ragged()) fill(result, 0);
    params.tiles = tiles_of(side, params.sequences.count);
    run(kernel_name(job, result.shape[3]), result, params.tiles * result.shape[2]);
  }

  Params params;

 private:
  Stream stream_;
};

}  // namespace

ForwardPlan plan(const AttentionForward& p, const Device& /*device*/) {
  ForwardPlan chosen;
  chosen.kernel = kernel_name("forward", p.value_size);
  return chosen;
}

void launch(const AttentionForward& p, const ForwardPlan& /*chosen*/, const Device& device,
            const Resources& resources) {
  Launcher launcher(p, device, resources);
  const Side<int>& queries = launcher.params.sequences.queries;
  if (queries.ragged()) launcher.fill(p.lse, -std::numeric_limits<float>::infinity());
  launcher.run_on_tiles("forward", queries, p.out);
}

BackwardPlan plan(const AttentionBackward& p, const Device& /*device*/) {
  BackwardPlan chosen;
  chosen.kernel = kernel_name("backward_keys", p.head_size);
  chosen.terms = chosen.reserve<RowTerms>(p.lse.elements());
  return chosen;
}

void launch(const AttentionBackward& p, const BackwardPlan& chosen, const Device& device, const Resources& resources) {
  Launcher launcher(p, device, resources);
  Params& params = launcher.params;
  params.dout = operand<4>(p.dout);
  params.dlse = operand<3>(p.dlse);
  params.terms = resources[chosen.terms];
  params.chunked = params.chunked && divides_into_chunks(p.dout, 4);

  launcher.run_on_tiles("backward_queries", params.sequences.queries, p.dq);  // first: it leaves the terms
  launcher.run_on_tiles("backward_keys", params.sequences.keys, p.dv);
  params.is_dk = true;
  launcher.run_on_tiles("backward_keys", params.sequences.keys, p.dk);
  launcher.run("sf_attention_plain_dsinks", p.dsinks, p.heads);
  const auto& n = p.dbias.shape;
  launcher.run("sf_attention_plain_dbias", p.dbias, n[0] * n[1] * ceil_div(n[2], kTile) * ceil_div(n[3], kTile));
}

}  // namespace sf::cuda::attention::plain
