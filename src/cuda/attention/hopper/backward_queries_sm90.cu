// dq on Hopper, without atomics: a block owns a tile of queries and runs over the keys, as the forward pass does.
//
//     P = exp(S - lse)      dS = P (dO V^T - delta)      dQ += dS K
#include "cuda/attention/hopper/block.cuh"
#include "cuda/attention/hopper/output.cuh"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/attention/hopper/scores.cuh"
#include "cuda/tile/product.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T, QueryConfig C>
struct BackwardQueries {
  static constexpr int kGroups = C.queries / kMmaRows;
  using QueryTile = SharedTile<T, kMmaRows, C.head_size>;
  using DoutTile = SharedTile<T, kMmaRows, C.value_size>;
  using KeyTile = SharedTile<T, C.keys, C.head_size>;
  using ValueTile = SharedTile<T, C.keys, C.value_size>;
  using Ring = Channel<C.buffers>;

  struct Shared {
    QueryTile q[kGroups];
    DoutTile dout[kGroups];
    // Values and keys by turns. Values are read first and only once, so even three buffers keep a step ahead.
    union {
      ValueTile v;
      KeyTile k;
    } ring[C.buffers];
    Channel<1> query_channel[kGroups];
    Ring ring_channel;
    WorkQueue queue;

    __device__ __forceinline__ void init() {
      for (Channel<1>& channel : query_channel) channel.init(kWarpgroupWarps);
      ring_channel.init(kGroups * kWarpgroupWarps);
      queue.init(kGroups * kWarpgroupThreads + 2);
    }
  };

  static __device__ __forceinline__ void load(const BackwardParams& params, Shared& shared, int warp) {
    if (warp == 3) {
      shared.queue.template lead<describe_query_tile<C.queries, C.keys>>(params.shape, params.schedule);
    } else if (warp == 0) {
      uint32_t item = 0;
      shared.queue.follow(true, [&](const Work& work, uint32_t) {
        const int head = params.shape.group.quotient(work.head);
#pragma unroll 1
        for (int first = 0; first < work.blocks * C.keys; first += C.keys, item += 2) {
          load_tile(shared.ring[Ring::stage(item)].v, params.v, work.keys, first, head,
                    shared.ring_channel.expect(item, ValueTile::kBytes));
          load_tile(shared.ring[Ring::stage(item + 1)].k, params.k, work.keys, first, head,
                    shared.ring_channel.expect(item + 1, KeyTile::kBytes));
        }
      });
    } else if (warp == 1) {
      shared.queue.follow(false, [&](const Work& work, uint32_t tile) {
        for (int group = 0; group < kGroups && tile > 0; ++group) {
          prefetch_tile<DoutTile>(params.dout, work.queries, group * kMmaRows, work.head);
          prefetch_tile<QueryTile>(params.q, work.queries, group * kMmaRows, work.head);
        }
        for (int group = 0; group < kGroups; ++group) {
          ptx::Barrier& barrier = shared.query_channel[group].expect(tile, QueryTile::kBytes + DoutTile::kBytes);
          load_tile<ptx::Reuse::kNone>(shared.dout[group], params.dout, work.queries, group * kMmaRows, work.head,
                                       barrier);
          load_tile<ptx::Reuse::kNone>(shared.q[group], params.q, work.queries, group * kMmaRows, work.head, barrier);
        }
      });
    }
  }

  static __device__ __forceinline__ void compute(const BackwardParams& params, Shared& shared, int group) {
    const Turns<kGroups> turns(group);
    uint32_t item = 0;
    for (uint32_t tile = 0;; ++tile) {
      const Extent extent = Extent::of_queries(shared.queue.take(tile), group * kMmaRows);
      if (extent.blocks == Work::kNone) return;
      const Work& work = *extent.work;
      const int first = group * kMmaRows;
      float log2_sum[2];
      float delta[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t index = work.sum_index + max(first + own_row(half), -work.queries.row);
        log2_sum[half] = params.sums.log2_sum[index];
        delta[half] = params.sums.delta[index];
      }

      Accumulator<C.head_size> dq;
      dq.clear();
      shared.query_channel[group].wait_full(tile);
#pragma unroll 1
      for (int block = 0; block < extent.blocks; ++block, item += 2) {
        const ValueTile& v = shared.ring[Ring::stage(item)].v;
        const KeyTile& k = shared.ring[Ring::stage(item + 1)].k;
        Accumulator<C.keys> gradients;
        Accumulator<C.keys> scores;
        shared.ring_channel.wait_full(item);
        turns.take();
        start_product(gradients, shared.dout[group].rows(), v.rows());
        shared.ring_channel.wait_full(item + 1);
        start_product(scores, shared.q[group].rows(), k.rows());
        turns.pass();

        finish<1>(gradients);
        shared.ring_channel.release(item);
        gradients.for_each([&](float& gradient, int half, int) { gradient -= delta[half]; });
        finish<0>(scores);
        if (block == extent.blocks - 1) shared.query_channel[group].release(tile);
        mask(scores, extent, first, block * C.keys);
        gradients.for_each(scores, [&](float& gradient, float score, int half, int) {
          gradient *= ptx::exp2(fmaf(score, params.log2_scale, -log2_sum[half]));
        });

        RegisterOperand<T, C.keys> ds;
        ds.pack(gradients);
        start_adding_product(dq, ds, k.columns());
        finish<0>(dq);
        shared.ring_channel.release(item + 1);
      }
      store_tile<T>(params.dq, work.queries, params.shape.query_frame, work.head, first, params.shape.head_size, dq,
                    {params.scale, params.scale});
      shared.queue.release(tile);
      __syncwarp();
    }
  }
};

#define SF_VARIANT(...) SF_DEFINE_KERNELS(backward_queries, BackwardQueries, BackwardParams, QueryConfig, __VA_ARGS__)
SF_QUERY_VARIANTS(SF_VARIANT)

}  // namespace sf::cuda::attention::hopper
