// dk and dv on Hopper for head sizes up to 128, and dq too where the variant sums it.
//
// Each maths warpgroup owns 64 keys and keeps their dK and dV in registers. For dq, both put their dS in shared
// memory, each forms half of dQ^T = K^T dS^T, and the copy engine adds that to a float32 sum in global memory.
#include <type_traits>

#include "cuda/attention/hopper/key_stream.cuh"
#include "cuda/attention/hopper/output.cuh"
#include "cuda/tile/product.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T, KeyConfig C>
struct BackwardKeys {
  static_assert(C.keys == kKeyGroups * kMmaRows);
  using Stream = KeyStream<T, C>;
  using Head = Accumulator<C.head_size>;
  using Operand = RegisterOperand<T, C.queries>;
  static constexpr int kGroups = kKeyGroups;
  static constexpr int kPiece = C.piece_queries();

  struct QuerySum {
    // A warpgroup can be a step ahead of the other, but not two: the hand-over holds it back.
    SharedTile<T, C.queries, C.keys> ds[2];
    WarpFragment<kPiece> dq[kKeyWarps];
  };
  struct Nothing {};

  struct Shared {
    [[no_unique_address]] std::conditional_t<C.sums_dq, QuerySum, Nothing> sum;
    Stream stream;

    __device__ __forceinline__ void init() { stream.init(kKeyWarps); }
  };

  static __device__ __forceinline__ void load(const BackwardParams& params, Shared& shared, int warp) {
    shared.stream.load(params, warp);
  }

  // The rest of a step, once dV is under way, for a variant that sums dq. dK runs while dQ is on its way out.
  static __device__ __forceinline__ void add_to_dq_and_dk(float* dq_sum, Head& dk, Head& dv, Operand& ds,
                                                          const typename Stream::KeyTile& k, Shared& shared, int group,
                                                          uint32_t step) {
    Stream& stream = shared.stream;
    auto& both_ds = shared.sum.ds[step % 2];
    store_transposed(both_ds, group * kMmaRows, ds);
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::lane() == 0) stream.hand_over(step);
    stream.await_hand_over(step);

    constexpr bool kHalvedByColumns = kPiece == C.queries;
    Accumulator<kPiece> dq;
    start_product(dq, k.template columns<kMmaRows>(kHalvedByColumns ? group * kMmaRows : 0),
                  both_ds.template rows<kPiece>(kHalvedByColumns ? 0 : group * kPiece));
    start_adding_product(dk, ds, stream.q[stream.q_channel.stage(step)].columns());
    finish<1>(dv, dq);
    stream.dout_channel.release(step);
    const int warp = ptx::uniform(group * kWarpgroupWarps + ptx::warp_in_group());
    shared.sum.dq[warp].add_to_global(dq_sum + warp * WarpFragment<kPiece>::kFloats, dq);
  }

  static __device__ __forceinline__ void compute(const BackwardParams& params, Shared& shared, int group) {
    Stream& stream = shared.stream;
    const Shape& shape = params.shape;
    const Turns<kGroups, !C.sums_dq> turns(group);
    const int own_keys = group * kMmaRows;
    uint32_t step = 0;
    for (uint32_t tile = 0;; ++tile) {
      const Extent extent = Extent::of_keys(stream.queue.take(tile), own_keys);
      if (extent.blocks == Work::kNone) break;
      const Work& work = *extent.work;
      const auto& k = stream.k[stream.key_channel.stage(tile)];
      const auto& v = stream.v[stream.key_channel.stage(tile)];
      Head dk;
      Head dv;
      dk.clear();
      dv.clear();
      stream.key_channel.wait_full(tile);

      Stream::for_each_block(shape, extent.blocks, [&](int member, int first) {
        const uint32_t stage = stream.q_channel.stage(step);
        Accumulator<C.queries> scores;
        Accumulator<C.queries> gradients;
        stream.q_channel.wait_full(step);
        turns.take();
        start_product(scores, k.template rows<kMmaRows>(own_keys), stream.q[stage].rows());
        stream.dout_channel.wait_full(step);
        start_product(gradients, v.template rows<kMmaRows>(own_keys), stream.dout[stage].rows());
        turns.pass();

        finish<1>(scores);
        stream.to_probabilities(scores, params, extent, stage, first, own_keys);
        scores.pin();
        finish<0>(gradients);
        stream.to_score_gradients(gradients, scores, stage);

        Operand p;
        Operand ds;
        p.pack(scores);
        ds.pack(gradients);
        ds.pin();
        start_adding_product(dv, p, stream.dout[stage].columns());
        if constexpr (C.sums_dq) {
          float* dq_sum = params.sums.dq + Stream::sum_index(shape, work, member, first) * C.head_size;
          add_to_dq_and_dk(dq_sum, dk, dv, ds, k, shared, group, step);
        } else {
          start_adding_product(dk, ds, stream.q[stage].columns());
          finish<1>(dv);
          stream.dout_channel.release(step);
        }
        finish<0>(dk);
        stream.q_channel.release(step++);
      });

      stream.key_channel.release(tile);
      store_tile<T>(params.dv, work.keys, shape.key_frame, work.head, own_keys, shape.value_size, dv, {1, 1});
      store_tile<T>(params.dk, work.keys, shape.key_frame, work.head, own_keys, shape.head_size, dk,
                    {params.scale, params.scale});
      stream.queue.release(tile);
    }
    if constexpr (C.sums_dq) WarpFragment<kPiece>::drain();
  }
};

#define SF_VARIANT(...) SF_DEFINE_KERNELS(backward_keys, BackwardKeys, BackwardParams, KeyConfig, __VA_ARGS__)
SF_KEY_VARIANTS(SF_VARIANT)

}  // namespace sf::cuda::attention::hopper
