// The forward pass: chunk by chunk, each strip of a run takes its step.
#include "cpu/chunk/gates.hpp"
#include "cpu/chunk/task.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

class ForwardTask : ChunkTask {
 public:
  ForwardTask(const ChunkForward& p, const ChunkPlan& plan, const Resources& resources, int64_t index, int worker)
      : ChunkTask(p, plan, resources, index, worker), p_(p) {}

  void run() {
    for (int64_t s = strips_.begin; s < strips_.end; ++s)
      load_state(p_.initial_state, strip_at(s), strip_at(s).carried);
    for (int64_t c = 0; c < chunks(); ++c) {
      const Chunk chunk = chunk_at(c, 0);
      load_keys(chunk);
      for (int64_t s = strips_.begin; s < strips_.end; ++s) {
        const Strip strip = strip_at(s);
        if (p_.checkpoints && c > 0 && c % kSpanChunks == 0) save(c / kSpanChunks, strip);
        write_outputs(chunk, strip);
        look_ahead(c, s);
        advance(chunk, strip, strip.carried);
      }
    }
    for (int64_t s = strips_.begin; s < strips_.end; ++s) store_state(strip_at(s).carried, strip_at(s), p_.final_state);
  }

 private:
  void save(int64_t span, const Strip& strip) const {
    store_tile(strip.carried.data, strip.carried.pitch, p_.key_size(), strip.width(), checkpoint(span, strip));
  }

  void write_outputs(const Chunk& chunk, const Strip& strip) {
    prefetcher_.list({value_region(p_.z, chunk.tokens, strip), value_region(p_.out, chunk.tokens, strip)});
    solve(chunk, strip, strip.carried, /*query=*/true);
    finish_outputs(chunk, strip);
    if (p_.z) {
      load_values(p_.z, chunk, strip, z_);
      for (int64_t i = 0; i < chunk.tokens.size(); ++i) {
        for (int64_t j = 0; j < strip.width(); j += kLanes) {
          store(load(recalled_[i] + j) * silu(load(z_[i] + j)), recalled_[i] + j);
        }
      }
    }
    store_values(recalled_, chunk, strip, p_.out, p_.scale);
  }

  void look_ahead(int64_t chunk, int64_t strip) {
    if (strip + 1 < strips_.end) {
      prefetcher_.list({value_region(p_.v, tokens_of(chunk), strip_at(strip + 1))});
      return;
    }
    const Range next = tokens_of(chunk + 1);
    prefetcher_.list(
        {key_region(p_.q, next), key_region(p_.k, next), value_region(p_.v, next, strip_at(strips_.begin))});
  }

  const ChunkForward& p_;
};

}  // namespace

void chunk_forward(const ChunkForward& p, const ChunkPlan& plan, const Resources& resources) {
  compute_gates(p, plan, resources);
  parallel_for(plan.threads, plan.tasks(p), [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    ForwardTask(p, plan, resources, index, worker).run();
  });
  zero_tokens(p.out, spare_tokens(p));
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
