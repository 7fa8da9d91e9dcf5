// Moves tokens, and turns them on the way. One launch serves k, v, q and the new lengths, each with blocks of its own.
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/rotary/params.hpp"

namespace sf::cuda::rotary {

// The cosines or sines of a thread's pairs. Interleaved, each half of them belongs to one of its chunks.
template <int kCount>
struct Angles {
  static constexpr int kHalves = kCount > 1 ? 2 : 1;
  static constexpr int kEach = kCount / kHalves;

  AnyChunk<kEach> halves[kHalves];

  __device__ __forceinline__ void load(const Params& params, const Operand<2>& table, int64_t position, int pair) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int first = params.interleaved ? (pair + half * params.pairs) / kHalves : pair + half * kEach;
      halves[half].load(table, position * table.strides[0] + first * table.strides[1]);
    }
  }

  __device__ __forceinline__ Floats<kCount> floats(const Operand<2>& table) const {
    Floats<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] = halves[i / kEach].floats(table)[i % kEach];
    return result;
  }
};

// Both elements of a pair are in the two chunks: at the same place in each, or if interleaved side by side.
template <int kCount>
__device__ __forceinline__ void turn(Floats<kCount> (&x)[2], const Floats<kCount>& cos, const Floats<kCount>& sin,
                                     const Params& params) {
  const auto turn_pair = [&](float& a, float& b, int pair) {
    const float sine = params.sin_sign * sin[pair];
    const float turned = fmaf(-b, sine, a * cos[pair]);
    b = fmaf(a, sine, b * cos[pair]);
    a = turned;
  };
  if (params.interleaved) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; i += 2)
      turn_pair(x[i / kCount][i % kCount], x[(i + 1) / kCount][(i + 1) % kCount], i / 2);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) turn_pair(x[0][i], x[1][i], i);
  }
}

template <class T, int kCount>
__device__ __forceinline__ void move_chunks(const Params& params, const Move& move, int64_t thread) {
  const int64_t index = thread / move.token_threads;
  if (index >= move.tokens) return;
  const int64_t within = thread - index * move.token_threads;
  const int64_t first_head = within / move.head_threads * kThreadHeads;
  const int pair = static_cast<int>(within % move.head_threads) * kCount;
  const int64_t batch = index / move.run.length;
  const int64_t token = index - batch * move.run.length;

  // A thread's chunks lie in the two halves of the turned elements, or of the rest, so that a warp's accesses are
  // dense.
  const int pairs = move.run.turns ? params.pairs : 0;
  const bool has_pairs = pair < pairs;
  const bool adjacent = kCount == 1 && has_pairs && params.interleaved;
  const int start = adjacent ? 2 * pair : has_pairs ? pair : pairs + pair;
  const int gap = adjacent ? 1 : has_pairs ? pairs : move.head_threads * kCount - pairs;
  const int heads = static_cast<int>(min(move.heads - first_head, int64_t{kThreadHeads}));
  const auto exists = [&](int head, int chunk) { return head < heads && start + chunk * gap < move.size; };
  const auto first_of = [&](const Operand<4>& tensor, int64_t item, int64_t row) {
    return static_cast<T*>(tensor.data) + item * tensor.strides[0] + row * tensor.strides[1] +
           first_head * tensor.strides[2] + start * tensor.strides[3];
  };

  Chunk<T, kCount> chunks[kThreadHeads][2];
  const T* source = first_of(move.source, batch, token);
#pragma unroll
  for (int head = 0; head < kThreadHeads; ++head, source += move.source.strides[2]) {
    if (exists(head, 0)) chunks[head][0].load(source, 0);
    if (exists(head, 1)) chunks[head][1].load(source, gap * move.source.strides[3]);
  }
  const Destination to = params.route.of(move.run, batch, token);
  if (to.kind == Destination::kNowhere) return;
  const bool turns = has_pairs && to.kind == Destination::kTurned;
  Angles<kCount> raw_cos, raw_sin;
  if (turns) {
    raw_cos.load(params, params.cos, to.position, pair);
    raw_sin.load(params, params.sin, to.position, pair);
  }
  const Floats<kCount> cos = raw_cos.floats(params.cos);
  const Floats<kCount> sin = raw_sin.floats(params.sin);
  T* target = first_of(move.target, to.item, to.row);
#pragma unroll
  for (int head = 0; head < kThreadHeads; ++head, target += move.target.strides[2]) {
    if (to.kind == Destination::kZeros) chunks[head][0] = chunks[head][1] = {};
    Floats<kCount> x[2] = {chunks[head][0].floats(), chunks[head][1].floats()};
    if (turns) turn<kCount>(x, cos, sin, params);
    if (exists(head, 0)) Chunk<T, kCount>::store(x[0], target, 0);
    if (exists(head, 1)) Chunk<T, kCount>::store(x[1], target, gap * move.target.strides[3]);
  }
}

template <class T, int kCount>
__device__ __forceinline__ void run(const Params& params) {
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const int64_t block = blockIdx.x;
  if (block < params.first_length_block) {
    const Move& move = params.moves[block < params.moves[1].first_block   ? 0
                                    : block < params.moves[2].first_block ? 1
                                                                          : 2];
    move_chunks<T, kCount>(params, move, (block - move.first_block) * kThreads + threadIdx.x);
    return;
  }
  const int64_t sequence = (block - params.first_length_block) * kThreads + threadIdx.x;
  if (sequence >= params.route.sequences) return;
  params.new_lengths[sequence * params.new_lengths_stride] =
      static_cast<int32_t>(params.route.length_after(params.moves[0].run, sequence));
}

#define SF_ROTARY_KERNEL(NAME, T, COUNT)                                         \
  extern "C" __global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 5 : 4) \
      sf_rotary_##NAME(const __grid_constant__ Params params) {                  \
    run<T, COUNT>(params);                                                       \
  }

#define SF_ROTARY_KERNELS(DTYPE, T) SF_ROTARY_KERNEL(DTYPE##_wide, T, kWideChunk) SF_ROTARY_KERNEL(DTYPE##_narrow, T, 1)
SF_ROTARY_KERNELS(bf16, BFloat16)
SF_ROTARY_KERNELS(f16, Float16)
SF_ROTARY_KERNELS(f32, float)

}  // namespace sf::cuda::rotary
