// The gradients of a varying B and C are sums over channels. They go through the warp, the block, a chain of blocks and
// the reduce kernel, each in a fixed order.
#pragma once

#include "cuda/ptx/tf32.cuh"
#include "cuda/selective_scan/block.cuh"

namespace sf::cuda::scan {

inline constexpr int kSumSteps = 8;  // of a segment, whose dB and dC are summed together

// Adds up kSumSteps steps of dB and of dC over the warp's four channels. The channels' lanes get, in turn, the first
// and second half of dB and of dC. For the 16-bit types that is a product with columns of ones.
template <class T>
class WarpSum {
 public:
  __device__ __forceinline__ WarpSum() {
    const int column = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < kSumSteps; ++i) ones_[i] = column == i ? 1.0F : 0.0F;
  }

  __device__ __forceinline__ float4 operator()(Floats<2 * kSumSteps> terms, float4 sums) const {
    if constexpr (HalfWidth<T>) {
      // Terms may lie outside float16's range, so this takes tf32, which cuts them off at 11 bits. Float16 results
      // would show the bias of that, so there half of the last bit is added first.
      const auto term = [&](int i) {
        const float power = __uint_as_float(__float_as_uint(terms[i]) & 0xff800000U);
        return std::same_as<T, BFloat16> ? terms[i] : fmaf(power, 0x1p-11F, terms[i]);
      };
#pragma unroll
      for (int j = 3; j >= 0; --j) {
        ptx::mma_tf32(sums, {term(4 * j), term(4 * j + 2), term(4 * j + 1), term(4 * j + 3)},
                      {ones_[2 * j], ones_[2 * j + 1]});
      }
      return sums;
    } else {
      // Each round keeps one half of the values and hands the other to the lane that keeps that.
#pragma unroll
      for (int bit = 2; bit >= 1; --bit) {
        const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
        for (int i = 0; i < 4 * bit; ++i) {
          const float low = terms[i], high = terms[i + 4 * bit];
          terms[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
        }
      }
      return {sums.x + terms[0], sums.y + terms[1], sums.z + terms[2], sums.w + terms[3]};
    }
  }

 private:
  float ones_[kSumSteps];
};

// A block's place among the chains; see Relay and kChainsAbreast.
struct Link {
  uint32_t strip, chain, index;
  uint32_t spacing;  // in the grid, from the link before

  __device__ __forceinline__ explicit Link(const Relay& relay) {
    const uint32_t band_blocks = kChainsAbreast * relay.links;
    const uint32_t band = blockIdx.x / band_blocks;
    const uint32_t in_band = blockIdx.x % band_blocks;
    spacing = min(gridDim.x - band * band_blocks, band_blocks) / relay.links;
    const uint32_t number = band * kChainsAbreast + in_band % spacing;
    strip = number / relay.chains;
    chain = number % relay.chains;
    index = in_band / spacing;
  }
};

// A block's dB and dC for one pass of a chunk, and their way into its chain's buffer.
template <class Value, class Shared>
class BlockSums {
 public:
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;
  using Round = scan::Round<kSteps>;

  // A thread relays one step: both its dB and its dC in a long chunk, and one of them in a short one.
  static constexpr int kRelayed = 2 * kSteps / kThreads * Relay::kQuads;
  using Relayed = std::array<float4, kRelayed>;

  __device__ __forceinline__ BlockSums(const BackwardParams& p, Shared& shared) : p_(p), shared_(shared) {}

  // A barrier must follow.
  __device__ __forceinline__ void join(const Link& link) const {
    if (threadIdx.x != 0) return;
    const int64_t chain = (int64_t{shared_.task.batch} * p_.groups + shared_.task.group) * p_.relay.chains + link.chain;
    shared_.chain_sums = p_.relay.sums + chain * p_.relay.chain_floats;
    shared_.link_before = link.index > 0 ? p_.progress + blockIdx.x - link.spacing : nullptr;
  }

  __device__ __forceinline__ void clear() const {
    constexpr int kRounds = sizeof shared_.coupling_sums / sizeof(float4) / kThreads;
    static_assert(kRounds * kThreads * sizeof(float4) == sizeof shared_.coupling_sums);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) reinterpret_cast<float4*>(shared_.coupling_sums)[i * kThreads + threadIdx.x] = {};
  }

  // What WarpSum gives this lane for one slice of kSumSteps steps.
  __device__ __forceinline__ float4& at(int row, int slice) const {
    return *reinterpret_cast<float4*>(in_sums_ + row * kRowFloats + place_of(0, slice * kSumSteps));
  }

  // The passes that the link before has added. Nothing waits for the answer until it is used.
  __device__ __forceinline__ uint32_t peek() const {
    return shared_.link_before != nullptr ? ptx::load_relaxed(shared_.link_before) : 0;
  }

  // Waits for the link before to have added this pass, and starts reading the result. The reads go to L2, and cannot
  // start before the flag has arrived, so they need no fence.
  __device__ __forceinline__ Relayed fetch(const Round& round, const Pass<Value>& pass, uint32_t seen) const {
    Relayed before{};
    if (!round.is_last_tile() || shared_.link_before == nullptr) return before;
    while (__any_sync(kWholeWarp, seen <= passes_done_)) seen = peek();
    if (const float4* sums = in_chain(round, pass); sums != nullptr) {
#pragma unroll
      for (int i = 0; i < kRelayed; ++i) before[i] = ptx::load_relaxed(sums + i * Relay::kRunTokens);
    }
    return before;
  }

  // Adds this block's sums, and tells the next link. Ends with a barrier.
  __device__ __forceinline__ void relay(const Relayed& before, const Round& round, const Pass<Value>& pass) {
    if (float4* sums = in_chain(round, pass); sums != nullptr) {
      const unsigned thread = ptx::fresh_thread_index();
      const unsigned place = place_of(thread % kSteps / kRun, thread % kRun);
#pragma unroll
      for (int i = 0; i < kRelayed; ++i) {
        const auto own = [&](int row) {
          return shared_.coupling_sums[i % Relay::kQuads * 4 + row][thread / kSteps + i / Relay::kQuads][place];
        };
        __stcg(sums + i * Relay::kRunTokens,
               float4{before[i].x + own(0), before[i].y + own(1), before[i].z + own(2), before[i].w + own(3)});
      }
    }
    __syncthreads();
    ++passes_done_;
    if (threadIdx.x == kThreads - 1 && p_.relay.links > 1) ptx::store_release(p_.progress + blockIdx.x, passes_done_);
  }

 private:
  static constexpr int kRowFloats = sizeof(Shared::coupling_sums[0]) / sizeof(float);

  // A row of coupling_sums holds the first kSumSteps steps of every segment, then the next.
  static __device__ __forceinline__ unsigned place_of(unsigned segment, unsigned step) {
    return (step / kSumSteps * kSegments + segment) * kSumSteps + step % kSumSteps;
  }

  // This thread's first float4 in the chain's buffer, or null.
  __device__ __forceinline__ float4* in_chain(const Round& round, const Pass<Value>& pass) const {
    const unsigned thread = ptx::fresh_thread_index();
    const int step = thread % kSteps;
    if (p_.relay.sums == nullptr || step >= round.steps()) return nullptr;
    float* sums = shared_.chain_sums + static_cast<uint32_t>(pass.first) / pass.kStates * p_.relay.pass_floats;
    const int64_t token = token_of(p_, shared_.task, round.first() + step);
    return reinterpret_cast<float4*>(sums + Relay::offset(token, thread / kSteps));
  }

  const BackwardParams& p_;
  Shared& shared_;
  float* const in_sums_ =
      held(shared_.coupling_sums[0][threadIdx.x / 2 % 2] + place_of(Lane().segment, threadIdx.x % 2 * 4));
  uint32_t passes_done_ = 0;
};

}  // namespace sf::cuda::scan
