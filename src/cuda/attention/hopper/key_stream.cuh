// The data of a backward block that owns a tile of keys: k and v stay, while q, dout and their rows' sums stream
// past. Its two maths warpgroups work on transposed scores, with keys as rows, so that P^T and dS^T come out as the
// register operands of dV += P^T dO and dK += dS^T Q.
#pragma once

#include "cuda/attention/hopper/block.cuh"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/attention/hopper/scores.cuh"

namespace sf::cuda::attention::hopper {

inline constexpr int kKeyGroups = 2;
inline constexpr int kQueryStages = 2;
inline constexpr int kKeyWarps = kKeyGroups * kWarpgroupWarps;
inline constexpr int kKeyThreads = kKeyGroups * kWarpgroupThreads;

template <HalfWidth T, KeyConfig C>
struct KeyStream {
  using KeyTile = SharedTile<T, C.keys, C.head_size>;
  using ValueTile = SharedTile<T, C.keys, C.value_size>;
  using KeyChannel = Channel<C.key_stages>;
  using QueryChannel = Channel<kQueryStages>;
  using Scores = Accumulator<C.queries>;

  KeyTile k[C.key_stages];
  ValueTile v[C.key_stages];
  SharedTile<T, C.queries, C.head_size> q[kQueryStages];
  SharedTile<T, C.queries, C.value_size> dout[kQueryStages];
  float log2_sum[kQueryStages][C.queries];  // comes with q
  float delta[kQueryStages][C.queries];     // comes with dout
  KeyChannel k_channel, v_channel;
  QueryChannel q_channel, dout_channel;
  WorkQueue queue;

  __device__ __forceinline__ void init() {
    k_channel.init(C.keys / kMmaRows * kWarpgroupWarps);  // with 64 keys, one warpgroup reads k and the other v
    v_channel.init(C.keys / kMmaRows * kWarpgroupWarps);
    q_channel.init(kKeyThreads);
    dout_channel.init(kKeyThreads);
    queue.init(kKeyThreads + 3);
  }

  __device__ __forceinline__ void load(const BackwardParams& params, int warp) {
    const Shape& shape = params.shape;
    uint32_t step = 0;
    const auto stream = [&](const Work& work, const FramedMap& map, auto* tiles, const float* all_sums,
                            float(*sums)[C.queries], QueryChannel& channel) {
      Walk<C.queries> walk(work.blocks, work.backwards != 0);
#pragma unroll 1
      for (const uint32_t end = step + work.blocks * shape.group.value; step != end; ++step) {
        const uint32_t stage = channel.stage(step);
        ptx::Barrier& barrier = channel.expect(step, sizeof *tiles + sizeof *sums);
        load_tile(tiles[stage], map, work.queries, walk.first_query, work.head * shape.group.value + walk.member,
                  barrier);
        ptx::load_bytes(sums[stage], all_sums + work.sum_index + walk.sum_row(shape), sizeof *sums, barrier);
        walk.advance(params.schedule.route, work.blocks, shape.group.value);
      }
    };

    if (warp == 3) {
      queue.template lead<describe_key_tile<C.queries, C.keys>>(params.shape, params.schedule);
    } else if (warp == 0) {
      queue.follow(true, [&](const Work& work, uint32_t) {
        stream(work, params.q, q, params.sums.log2_sum, log2_sum, q_channel);
      });
    } else if (warp == 1) {
      queue.follow(false, [&](const Work& work, uint32_t) {
        stream(work, params.dout, dout, params.sums.delta, delta, dout_channel);
      });
    } else if (warp == 2) {
      queue.follow(false, [&](const Work& work, uint32_t tile) {
        const int head = params.parts.quotient(work.head);
        if (C.key_stages == 1 && tile > 0) {
          prefetch_tile<KeyTile>(params.k, work.keys, 0, head);
          prefetch_tile<ValueTile>(params.v, work.keys, 0, head);
        }
        const uint32_t stage = KeyChannel::stage(tile);
        load_tile<ptx::Reuse::kNone>(v[stage], params.v, work.keys, 0, head, v_channel.expect(tile, ValueTile::kBytes));
        load_tile<ptx::Reuse::kNone>(k[stage], params.k, work.keys, 0, head, k_channel.expect(tile, KeyTile::kBytes));
      });
    }
  }

  // S^T becomes P^T.
  __device__ __forceinline__ void to_probabilities(Scores& scores, const BackwardParams& params, const Extent& extent,
                                                   uint32_t stage, int first_query, int first_key) const {
    mask_transposed(scores, extent, first_query, first_key);
    scores.for_each([&](float& score, int, int column) {
      score = ptx::exp2(fmaf(score, params.log2_scale, -of_column(log2_sum[stage], column)));
    });
  }

  // dP^T becomes dS^T.
  __device__ __forceinline__ void to_score_gradients(Scores& gradients, const Scores& probabilities,
                                                     uint32_t stage) const {
    gradients.for_each(probabilities, [&](float& gradient, float probability, int, int column) {
      gradient = probability * (gradient - of_column(delta[stage], column));
    });
  }

  // One 8-byte load serves four of a thread's values.
  static __device__ __forceinline__ float of_column(const float* sums, int column) {
    const float2 pair = reinterpret_cast<const float2*>(sums + own_column())[column / 2];
    return column % 2 == 0 ? pair.x : pair.y;
  }
};

}  // namespace sf::cuda::attention::hopper
