// Attention's forward pass on Hopper. docs/kernels/attention-hopper.md has the schedule and the budgets.
//
// Each maths warpgroup owns 64 queries. A step starts two products, the scores of one key block and the weighted
// values of the block before, and then does the softmax under another warpgroup's products. Steps carry on across
// tiles: a tile's last values go with the next tile's first scores.
#include "cuda/attention/hopper/block.cuh"
#include "cuda/attention/hopper/output.cuh"
#include "cuda/attention/hopper/params.hpp"
#include "cuda/attention/hopper/scores.cuh"
#include "cuda/tile/product.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T, QueryConfig C>
struct Forward {
  static constexpr int kGroups = C.queries / kMmaRows;
  static constexpr int kStages = C.buffers / 2;
  using QueryTile = SharedTile<T, kMmaRows, C.head_size>;
  using KeyTile = SharedTile<T, C.keys, C.head_size>;
  using ValueTile = SharedTile<T, C.keys, C.value_size>;
  using KeyChannel = Channel<kStages>;

  struct Shared {
    QueryTile q[kGroups];
    KeyTile k[kStages];
    ValueTile v[kStages];
    Channel<1> q_channel[kGroups];
    KeyChannel k_channel, v_channel;
    WorkQueue queue;

    __device__ __forceinline__ void init() {
      for (Channel<1>& channel : q_channel) channel.init(kWarpgroupWarps);
      k_channel.init(kGroups * kWarpgroupWarps);
      v_channel.init(kGroups * kWarpgroupWarps);
      queue.init(kGroups * kWarpgroupThreads + 3);
    }
  };

  static __device__ __forceinline__ void load(const ForwardParams& params, Shared& shared, int warp) {
    uint32_t step = 0;
    const auto stream = [&](const Work& work, const FramedMap& map, auto* tiles, KeyChannel& channel) {
      const int head = params.shape.group.quotient(work.head);
#pragma unroll 1
      for (int block = 0; block < work.blocks; ++block, ++step) {
        ptx::Barrier& barrier = channel.expect(step, sizeof *tiles);
        load_tile(tiles[channel.stage(step)], map, work.keys, block * C.keys, head, barrier);
      }
    };

    if (warp == 3) {
      shared.queue.template lead<describe_query_tile<C.queries, C.keys>>(params.shape, params.schedule);
    } else if (warp == 0) {
      shared.queue.follow(true,
                          [&](const Work& work, uint32_t) { stream(work, params.k, shared.k, shared.k_channel); });
    } else if (warp == 1) {
      shared.queue.follow(false,
                          [&](const Work& work, uint32_t) { stream(work, params.v, shared.v, shared.v_channel); });
    } else if (warp == 2) {
      shared.queue.follow(false, [&](const Work& work, uint32_t tile) {
        for (int group = 0; group < kGroups && tile > 0; ++group)
          prefetch_tile<QueryTile>(params.q, work.queries, group * kMmaRows, work.head);
        for (int group = 0; group < kGroups; ++group) {
          load_tile<ptx::Reuse::kNone>(shared.q[group], params.q, work.queries, group * kMmaRows, work.head,
                                       shared.q_channel[group].expect(tile, QueryTile::kBytes));
        }
      });
    }
  }

  static __device__ __forceinline__ void compute(const ForwardParams& params, Shared& shared, int group) {
    const Turns<kGroups> turns(group);
    Accumulator<C.value_size> output;
    RegisterOperand<T, C.keys> weights;
    OnlineSoftmax softmax;
    uint32_t tile = 0;
    uint32_t step = 0;  // the key block that `weights` belong to, counted over all tiles

    const auto start_scores = [&](Accumulator<C.keys>& scores, uint32_t item) {
      shared.k_channel.wait_full(item);
      turns.take();
      start_product(scores, shared.q[group].rows(), shared.k[KeyChannel::stage(item)].rows());
    };
    const auto start_values = [&] {
      start_adding_product(output, weights, shared.v[KeyChannel::stage(step)].columns());
    };
    const auto after_scores = [&](Accumulator<C.keys>& scores, uint32_t item, const Extent& extent, int block) {
      shared.k_channel.release(item);
      if (block == extent.blocks - 1) shared.q_channel[group].release(tile);
      mask(scores, extent, group * kMmaRows, block * C.keys);
    };
    const auto finish_values = [&] {
      finish<0>(output, weights);
      shared.v_channel.release(step++);
    };
    const auto multiply = [&](Accumulator<C.keys>& scores, const Extent& extent, int block) {
      start_scores(scores, step + 1);
      start_values();
      turns.pass();
      finish<1>(scores);
      after_scores(scores, step + 1, extent, block);
      shared.v_channel.wait_full(step + 1);  // for the next step, while there is nothing else to do
      finish_values();
    };

    Extent extent = Extent::of_queries(shared.queue.take(tile), group * kMmaRows);
    if (extent.blocks == Work::kNone) return;
    output.clear();
    {
      Accumulator<C.keys> scores;
      shared.q_channel[group].wait_full(tile);
      start_scores(scores, step);
      turns.pass();
      finish<0>(scores);
      after_scores(scores, step, extent, 0);
      softmax.start(weights, scores, params.log2_scale);
      shared.v_channel.wait_full(step);
    }
    while (true) {
#pragma unroll 1
      for (int block = 1; block < extent.blocks; ++block) {
        Accumulator<C.keys> scores;
        multiply(scores, extent, block);
        softmax.update(weights, scores, params.log2_scale, output);
      }

      extent = Extent::of_queries(shared.queue.take(++tile), group * kMmaRows);
      if (extent.blocks == Work::kNone) break;
      const OnlineSoftmax finished = softmax;
      Accumulator<C.keys> scores;
      shared.q_channel[group].wait_full(tile);
      multiply(scores, extent, 0);
      softmax.start(weights, scores, params.log2_scale);
      write(params, shared.queue, tile - 1, group, output, finished);
      output.clear();
    }
    start_values();
    finish_values();
    write(params, shared.queue, tile - 1, group, output, softmax);
  }

  static __device__ __forceinline__ void write(const ForwardParams& params, WorkQueue& queue, uint32_t tile, int group,
                                               const Accumulator<C.value_size>& output, const OnlineSoftmax& softmax) {
    const Place place = queue[tile].queries;
    const int head = queue[tile].head;
    queue.release(tile);
    OnlineSoftmax::Total totals[2] = {softmax.total(0), softmax.total(1)};
    if (params.sinks.data != nullptr) {
      for (OnlineSoftmax::Total& total : totals) total = total.with_sink(params.sinks[head]);
    }
    const int frame = params.shape.query_frame;
    store_tile<T>(params.out, place, frame, head, group * kMmaRows, params.shape.value_size, output,
                  {totals[0].inverse, totals[1].inverse});

    const int half = ptx::lane() % 4;
    const int row = group * kMmaRows + own_row(half);
    if (params.lse.data != nullptr && half < 2 && place.row + row >= 0) {
      *params.lse.at<float>(place.batch, place.tensor_row() + row, head) = half == 0 ? totals[0].lse : totals[1].lse;
    }
    __syncwarp();  // or ptxas takes the tile loop for divergent, and keeps its descriptors out of uniform registers
  }
};

#define SF_VARIANT(...) SF_DEFINE_KERNELS(forward, Forward, ForwardParams, QueryConfig, __VA_ARGS__)
SF_FORWARD_VARIANTS(SF_VARIANT)

}  // namespace sf::cuda::attention::hopper
