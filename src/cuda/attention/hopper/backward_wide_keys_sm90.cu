// dk and dv on Hopper for head sizes over 128, where one warpgroup has no room for both.
//
// The two share 64 keys and divide the products instead. The first forms P^T, hands it over and sums dV; the second
// forms dP^T, turns it into dS^T and sums dK. That staggers them, so each one's arithmetic runs under the other's
// products.
#include "cuda/attention/hopper/key_stream.cuh"
#include "cuda/attention/hopper/output.cuh"
#include "cuda/tile/product.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T, KeyConfig C>
struct BackwardWideKeys {
  static_assert(C.keys == kMmaRows && C.key_stages == 1 && !C.sums_dq());
  static constexpr int kGroups = kKeyGroups;
  using Stream = KeyStream<T, C>;
  using Operand = RegisterOperand<T, C.queries>;

  struct Shared {
    // P^T, from each thread to its twin. A buffer is free when its stage of q is, so only its filling is signalled.
    uint4 p[kQueryStages][Operand::kSteps][kWarpgroupThreads];
    Stream stream;
    ptx::Barrier p_full[kQueryStages];

    __device__ __forceinline__ void init() {
      stream.init();
      for (ptx::Barrier& barrier : p_full) barrier.init(kWarpgroupThreads);
    }
  };

  static __device__ __forceinline__ void load(const BackwardParams& params, Shared& shared, int warp) {
    shared.stream.load(params, warp);
  }

  static __device__ __forceinline__ void add_to_dv(Accumulator<C.value_size>& dv, const BackwardParams& params,
                                                   Shared& shared, const Extent& extent, uint32_t step,
                                                   int first_query) {
    Stream& stream = shared.stream;
    const uint32_t stage = stream.q_channel.stage(step);
    Accumulator<C.queries> scores;
    stream.q_channel.wait_full(step);
    start_product(scores, stream.k[0].rows(), stream.q[stage].rows());
    finish<0>(scores);
    stream.to_probabilities(scores, params, extent, stage, first_query, 0);

    Operand p;
    p.pack(scores);
#pragma unroll
    for (int i = 0; i < Operand::kSteps; ++i) {
      shared.p[stage][i][threadIdx.x % kWarpgroupThreads] = {p.pairs[i][0], p.pairs[i][1], p.pairs[i][2],
                                                             p.pairs[i][3]};
    }
    shared.p_full[stage].arrive();

    stream.dout_channel.wait_full(step);
    start_adding_product(dv, p, stream.dout[stage].columns());
    stream.q_channel.release_own(step);
    finish<0>(dv);
    stream.dout_channel.release_own(step);
  }

  static __device__ __forceinline__ void add_to_dk(Accumulator<C.head_size>& dk, Shared& shared, uint32_t step) {
    Stream& stream = shared.stream;
    const uint32_t stage = stream.q_channel.stage(step);
    Accumulator<C.queries> gradients;
    stream.dout_channel.wait_full(step);
    start_product(gradients, stream.v[0].rows(), stream.dout[stage].rows());

    Operand p;
    shared.p_full[stage].wait(step / kQueryStages % 2);
#pragma unroll
    for (int i = 0; i < Operand::kSteps; ++i) {
      const uint4 pairs = shared.p[stage][i][threadIdx.x % kWarpgroupThreads];
      p.pairs[i][0] = pairs.x;
      p.pairs[i][1] = pairs.y;
      p.pairs[i][2] = pairs.z;
      p.pairs[i][3] = pairs.w;
    }
    Accumulator<C.queries> probabilities;
    p.unpack(probabilities);
    finish<0>(gradients);
    stream.to_score_gradients(gradients, probabilities, stage);

    Operand ds;
    ds.pack(gradients);
    stream.q_channel.wait_full(step);
    start_adding_product(dk, ds, stream.q[stage].columns());
    stream.dout_channel.release_own(step);
    finish<0>(dk);
    stream.q_channel.release_own(step);
  }

  static __device__ __forceinline__ void compute(const BackwardParams& params, Shared& shared, int group) {
    Stream& stream = shared.stream;
    const Shape& shape = params.shape;
    uint32_t step = 0;
    for (uint32_t tile = 0;; ++tile) {
      const Extent extent = Extent::of_keys(stream.queue.take(tile), 0);
      if (extent.blocks == Work::kNone) return;
      const Work& work = *extent.work;
      const uint32_t end = step + extent.blocks * shape.group.value;
      if (group == 0) {
        Accumulator<C.value_size> dv;
        dv.clear();
        Walk<C.queries> walk(extent.blocks, ptx::uniform(work.backwards) != 0);
        stream.k_channel.wait_full(tile);
#pragma unroll 1
        for (; step != end; ++step) {
          add_to_dv(dv, params, shared, extent, step, walk.first_query);
          walk.advance(params.schedule.route, extent.blocks, shape.group.value);
        }
        stream.k_channel.release(tile);
        store_tile<T>(params.dv, work.keys, shape.key_frame, work.head, 0, shape.value_size, dv, {1, 1});
      } else {
        Accumulator<C.head_size> dk;
        dk.clear();
        stream.v_channel.wait_full(tile);
#pragma unroll 1
        for (; step != end; ++step) add_to_dk(dk, shared, step);
        stream.v_channel.release(tile);
        store_tile<T>(params.dk, work.keys, shape.key_frame, work.head, 0, shape.head_size, dk,
                      {params.scale, params.scale});
      }
      stream.queue.release(tile);
      __syncwarp();
    }
  }
};

#define SF_VARIANT(...) SF_DEFINE_KERNELS(backward_keys, BackwardWideKeys, BackwardParams, KeyConfig, __VA_ARGS__)
SF_WIDE_KEY_VARIANTS(SF_VARIANT)

}  // namespace sf::cuda::attention::hopper
