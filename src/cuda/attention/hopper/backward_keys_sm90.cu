// dk and dv on Hopper for head sizes up to 128, and dq too where the variant sums it.
//
// Each maths warpgroup owns 64 keys and keeps their dK and dV in registers. The two take turns: one starts all its
// products back to back, dV and dK of this step and S and dP of the next, while the other works out its P and dS.
//
// For dq, both put their dS in shared memory, and a turn later each forms half of dQ^T = K^T dS^T. The copy engine
// adds that to a float32 sum in global memory.
#include <type_traits>

#include "cuda/attention/hopper/key_stream.cuh"
#include "cuda/attention/hopper/output.cuh"
#include "cuda/tile/product.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T, KeyConfig C>
class BackwardKeys {
  static_assert(C.keys == kKeyGroups * kMmaRows);
  using Stream = KeyStream<T, C>;
  using Scores = Accumulator<C.queries>;
  static constexpr int kPiece = C.piece_queries();
  using Piece = Accumulator<kPiece>;

  struct QuerySum {
    SharedTile<T, C.queries, C.keys> ds[2];  // by step: a turn reads one and writes the other
    WarpFragment<kPiece> dq[kKeyWarps];
  };
  struct Nothing {};

 public:
  static constexpr int kGroups = kKeyGroups;

  struct Shared {
    [[no_unique_address]] std::conditional_t<C.sums_dq(), QuerySum, Nothing> sum;
    Stream stream;

    __device__ __forceinline__ void init() { stream.init(); }
  };

  static __device__ __forceinline__ void load(const BackwardParams& params, Shared& shared, int warp) {
    shared.stream.load(params, warp);
  }

  static __device__ __forceinline__ void compute(const BackwardParams& params, Shared& shared, int group) {
    const Turns<kGroups> turns(group);
    uint32_t step = 0;
    for (uint32_t tile = 0;; ++tile) {
      const Extent extent = Extent::of_keys(shared.stream.queue.take(tile), group * kMmaRows);
      if (extent.blocks == Work::kNone) break;
      BackwardKeys(params, shared, turns, group, extent, tile, step).run();
      shared.stream.queue.release(tile);
      __syncwarp();
    }
    if constexpr (C.sums_dq()) WarpFragment<kPiece>::drain();
  }

 private:
  // A warpgroup's work on one tile. `step` counts query blocks over all the block's tiles.
  __device__ __forceinline__ BackwardKeys(const BackwardParams& params, Shared& shared, const Turns<kGroups>& turns,
                                          int group, const Extent& extent, uint32_t tile, uint32_t& step)
      : params_(params),
        shared_(shared),
        stream_(shared.stream),
        turns_(turns),
        group_(group),
        extent_(extent),
        tile_(tile),
        step_(step) {}

  __device__ __forceinline__ void run() {
    dk_.clear();
    dv_.clear();
    stream_.v_channel.wait_full(tile_);
    stream_.k_channel.wait_full(tile_);
    const int steps = extent_.blocks * params_.shape.group.value;
    if (steps > 0) {
      first_turn();
#pragma unroll 1
      for (int left = steps; left > 1; --left) middle_turn();
    }
    stream_.v_channel.release(tile_);
    if (steps > 0) last_turn();
    if (C.sums_dq() && steps > 0) {
      dq_turn();
    } else {
      stream_.k_channel.release(tile_);
    }

    const Shape& shape = params_.shape;
    const Work& work = *extent_.work;
    store_tile<T>(params_.dv, work.keys, shape.key_frame, work.head, own_keys(), shape.value_size, dv_, {1, 1});
    store_tile<T>(params_.dk, work.keys, shape.key_frame, work.head, own_keys(), shape.head_size, dk_,
                  {params_.scale, params_.scale});
  }

  __device__ __forceinline__ void first_turn() {
    Scores scores;
    Scores gradients;
    turns_.take();
    start_scores(scores, step_);
    start_gradients(gradients, step_);
    turns_.pass();
    form_operands(scores, gradients);
  }

  __device__ __forceinline__ void middle_turn() {
    Scores scores;
    Scores gradients;
    turns_.take();
    start_sums();
    // With dQ in the same run of products, ptxas finds no registers for S until all of them have ended.
    if constexpr (C.sums_dq()) finish<0>(dv_, dk_);
    start_scores(scores, step_ + 1);
    if constexpr (!C.sums_dq()) finish<1>(dv_, dk_);
    release_queries();
    start_gradients(gradients, step_ + 1);
    pass_and_send_dq();
    advance();
    form_operands(scores, gradients);
  }

  __device__ __forceinline__ void last_turn() {
    turns_.take();
    start_sums();
    pass_and_send_dq();
    finish<0>(dv_, dk_);
    release_queries();
    advance();
  }

  __device__ __forceinline__ void dq_turn() {
    if constexpr (C.sums_dq()) {
      Piece dq;
      turns_.take();
      start_dq(dq);
      turns_.pass();
      finish<0>(dq);
      stream_.k_channel.release(tile_);  // first, or the next k would queue behind dQ in the copy engine
      fragment().store(dq);
      ptx::fence_async_shared();
      send_dq();
    }
  }

  __device__ __forceinline__ void start_scores(Scores& scores, uint32_t step) {
    stream_.q_channel.wait_full(step);
    start_product(scores, k().template rows<kMmaRows>(own_keys()).afresh(), stream_.q[stage(step)].rows().afresh());
  }

  __device__ __forceinline__ void start_gradients(Scores& gradients, uint32_t step) {
    stream_.dout_channel.wait_full(step);
    start_product(gradients, v().template rows<kMmaRows>(own_keys()).afresh(),
                  stream_.dout[stage(step)].rows().afresh());
  }

  __device__ __forceinline__ void form_operands(Scores& scores, Scores& gradients) {
    finish<1>(scores);
    stream_.to_probabilities(scores, params_, extent_, stage(step_), walk_.first_query, own_keys());
    scores.pin();
    finish<0>(gradients);
    stream_.to_score_gradients(gradients, scores, stage(step_));
    p_.pack(scores);
    ds_.pack(gradients);
    p_.pin();
    ds_.pin();
  }

  // Starts dV and dK. The step before's dQ goes first, so that it can leave the registers while they run. In a tile's
  // first step it is made of leftovers and never sent.
  __device__ __forceinline__ void start_sums() {
    Piece dq;
    if constexpr (C.sums_dq()) start_dq(dq);
    start_adding_product(dv_, p_, stream_.dout[stage(step_)].columns().afresh());
    start_adding_product(dk_, ds_, stream_.q[stage(step_)].columns().afresh());
    if constexpr (C.sums_dq()) {
      store_transposed(shared_.sum.ds[step_ % 2], own_keys(), ds_);
      finish<2>(dq);
      fragment().store(dq);
    }
  }

  __device__ __forceinline__ void start_dq(Piece& dq) {
    constexpr bool kHalvedByColumns = kPiece == C.queries;
    start_product(
        dq, k().template columns<kMmaRows>(kHalvedByColumns ? own_keys() : 0).afresh(),
        shared_.sum.ds[(step_ - 1) % 2].template rows<kPiece>(kHalvedByColumns ? 0 : group_ * kPiece).afresh());
  }

  // One fence serves dS, which goes to the other warpgroup with the turn, and dQ.
  __device__ __forceinline__ void pass_and_send_dq() {
    if constexpr (C.sums_dq()) ptx::fence_async_shared();
    turns_.pass();
    if constexpr (C.sums_dq()) {
      if (previous_row_ >= 0) send_dq();
    }
  }

  __device__ __forceinline__ void send_dq() {
    float* sum = params_.sums.dq + (extent_.work->sum_index + previous_row_) * C.dq_width();
    const bool in_head = C.head_size == C.dq_width() || 16 * warp_ < C.head_size;
    fragment().add_to_global(sum + warp_ * WarpFragment<kPiece>::kFloats, in_head);
  }

  __device__ __forceinline__ void release_queries() {
    stream_.dout_channel.release_own(step_);
    stream_.q_channel.release_own(step_);
  }

  __device__ __forceinline__ void advance() {
    previous_row_ = walk_.sum_row(params_.shape);
    walk_.advance(params_.schedule.route, extent_.blocks, params_.shape.group.value);
    ++step_;
  }

  static __device__ __forceinline__ uint32_t stage(uint32_t step) { return Stream::QueryChannel::stage(step); }
  __device__ __forceinline__ int own_keys() const { return group_ * kMmaRows; }
  __device__ __forceinline__ const auto& k() const { return stream_.k[Stream::KeyChannel::stage(tile_)]; }
  __device__ __forceinline__ const auto& v() const { return stream_.v[Stream::KeyChannel::stage(tile_)]; }
  __device__ __forceinline__ WarpFragment<kPiece>& fragment() { return shared_.sum.dq[warp_]; }

  const BackwardParams& params_;
  Shared& shared_;
  Stream& stream_;
  const Turns<kGroups>& turns_;
  const int group_;
  const int warp_ = ptx::uniform(group_ * kWarpgroupWarps + ptx::warp_in_group());
  const Extent extent_;
  const uint32_t tile_;
  uint32_t& step_;
  Walk<C.queries> walk_{extent_.blocks, ptx::uniform(extent_.work->backwards) != 0};
  int64_t previous_row_ = -1;  // in the sums, counted from the tile's first

  Accumulator<C.head_size> dk_;
  Accumulator<C.value_size> dv_;
  RegisterOperand<T, C.queries> p_, ds_;
};

#define SF_VARIANT(...) SF_DEFINE_KERNELS(backward_keys, BackwardKeys, BackwardParams, KeyConfig, __VA_ARGS__)
SF_KEY_VARIANTS(SF_VARIANT)

}  // namespace sf::cuda::attention::hopper
