// The forward pass where channels alone fill the GPU.
//
// Four lanes share a channel, each with four of its states, and take its steps one after another. Nothing is scanned or
// replayed, so a state's step is one exponential and four other instructions. What is done once for each step, before
// and after, the four lanes share out by time.
#include "cuda/ptx/wide_load.cuh"
#include "cuda/selective_scan/block.cuh"

namespace sf::cuda::scan {
namespace {

template <HalfWidth T>
class Serial {
 public:
  using Shared = SerialShared;

  __device__ __forceinline__ Serial(const ForwardParams& p, void* memory)
      : p_(p), shared_(*static_cast<Shared*>(memory)) {}

  __device__ __forceinline__ void run() {
    each_state([&](int j, int n) {
      rates_[j] = *p_.A.at(0, channel_, n) * kLog2E;
      if (p_.initial_state.data != nullptr) h_[j] = *p_.initial_state.at(batch_, channel_, n);
    });
    const auto scalar = [&](const StateView& view) {
      return exists_ && view.data != nullptr ? *view.at(0, channel_, 0) : 0.0F;
    };
    const float D = scalar(p_.D), bias = scalar(p_.delta_bias);

    // Each thread also widens one run of a row of B or C.
    const int row = static_cast<int>(threadIdx.x / kLanes), run = static_cast<int>(threadIdx.x % kLanes * kRun);
    const bool has_state = row % kPassFloats < p_.state;
    const T* coupling = row_of(kCouplings + row / kPassFloats * 2, has_state ? row % kPassFloats : 0);
    const auto own_row = [&](View view) { return row_of(view, exists_ ? in_group_ : 0); };
    const T *u = own_row(kU), *delta = own_row(kDelta), *z = own_row(kZ);
    T* out = own_row(kOutOrDout);
    const int length = static_cast<int>(p_.length), own = quarter_ * kRun;

    Run next_u = load(u, own), next_delta = load(delta, own), next_coupling = load(coupling, run);
#pragma unroll 1
    for (int first = 0, buffer = 0; first < length; first += kSteps, buffer ^= 1) {
      const bool inside = first + own < length;
      const Run own_u = kept(next_u, inside);
      __syncwarp();
      share(own_u.floats(), time_steps<T>(p_, next_delta.floats(), bias, inside ? kRun : 0));
      Chunk<float, kRun>::store(kept(next_coupling, has_state && first + run < length).floats(),
                                shared_.couplings[buffer][row], run);
      const Run own_z = load(p_.views[kZ].present ? z : u, first + own);
      next_u = load(u, first + kSteps + own);
      next_delta = load(delta, first + kSteps + own);
      next_coupling = load(coupling, first + kSteps + run);
      if (first % kLongChunk == 0 && first > 0) {
        store_states(p_.checkpoints, batch_ * p_.row_checkpoints + (first / kLongChunk - 1));
      }
      __syncthreads();

      Floats<kRun> y = walk(buffer);
      const Floats<kRun> skipped = own_u.floats();
#pragma unroll
      for (int t = 0; t < kRun; ++t) y[t] = fmaf(D, skipped[t], y[t]);
      if (p_.views[kZ].present) gate(y, own_z.floats());
      if (inside && exists_) Run::store(y, out, first + own);
    }
    store_states(p_.final_state, batch_);
  }

 private:
  static constexpr int kLanes = 4;  // of a channel
  static constexpr int kStates = kPassFloats / kLanes;
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kLanes;
  using Run = Chunk<T, kRun>;

  __device__ __forceinline__ T* row_of(int index, int64_t row) const {
    const TokenView& view = p_.views[index];
    return reinterpret_cast<T*>(view.data + batch_ * view.batch + group_ * view.group + row * view.row);
  }

  // Past the end it gives the row's last run. With a predicate in its place, ptxas waits for the load at once.
  __device__ __forceinline__ Run load(const T* row, int step) const {
    const uint4 words = ptx::load_with_neighbours(row + min(step, static_cast<int>(p_.length) - kRun));
    return {{words.x, words.y, words.z, words.w}};
  }

  static __device__ __forceinline__ Run kept(Run run, bool keeps) {
#pragma unroll
    for (uint32_t& word : run.words) word = keeps ? word : 0;
    return run;
  }

  // visit(j, n) for each of this lane's states that exists.
  __device__ __forceinline__ void each_state(const auto& visit) const {
#pragma unroll
    for (int j = 0; j < kStates; ++j) {
      if (const int n = j * kLanes + quarter_; exists_ && n < p_.state) visit(j, n);
    }
  }

  __device__ __forceinline__ void store_states(const StateView& target, int64_t sequence) const {
    if (target.data != nullptr) each_state([&](int j, int n) { *target.at(sequence, channel_, n) = h_[j]; });
  }

  // Leaves this lane's run of dt and of dt u for the channel's other lanes.
  __device__ __forceinline__ void share(Floats<kRun> u, const Floats<kRun>& dt) const {
#pragma unroll
    for (int t = 0; t < kRun; ++t) u[t] *= dt[t];
    Chunk<float, kRun>::store(dt, shared_.dt[in_block_], quarter_ * kRun);
    Chunk<float, kRun>::store(u, shared_.inputs[in_block_], quarter_ * kRun);
  }

  // Takes the states through the run that begins at `first`, and returns their part of its outputs.
  __device__ __forceinline__ Floats<kRun> advance(int buffer, int first) {
    Floats<kRun> y;
#pragma unroll
    for (int step = 0; step < kRun; step += 4) {
      const auto read = [&](const float* row) {
        Chunk<float, 4> four;
        four.load(row, first + step);
        return four.floats();
      };
      const Floats<4> dt = read(shared_.dt[in_block_]), input = read(shared_.inputs[in_block_]);
#pragma unroll
      for (int j = 0; j < kStates; ++j) {
        const auto* rows = shared_.couplings[buffer] + quarter_;
        const Floats<4> B = read(rows[j * kLanes]), C = read(rows[kPassFloats + j * kLanes]);
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          h_[j] = fmaf(ptx::exp2(dt[t] * rates_[j]), h_[j], input[t] * B[t]);
          y[step + t] = j == 0 ? C[t] * h_[j] : fmaf(C[t], h_[j], y[step + t]);
        }
      }
    }
    return y;
  }

  // Sums over two lanes, of which the lower gets the earlier run and the upper the later.
  static __device__ __forceinline__ Floats<kRun> join(Floats<kRun> earlier, const Floats<kRun>& later, int bit) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      earlier[t] = (upper ? later[t] : earlier[t]) + __shfl_xor_sync(kWholeWarp, upper ? earlier[t] : later[t], bit);
    }
    return earlier;
  }

  // All kSteps steps. Returns the outputs of this lane's run, summed over the states.
  __device__ __forceinline__ Floats<kRun> walk(int buffer) {
    const auto pair = [&](int first) {
      const Floats<kRun> earlier = advance(buffer, first);
      return join(earlier, advance(buffer, first + kRun), 1);
    };
    const Floats<kRun> earlier = pair(0);
    return join(earlier, pair(2 * kRun), 4);
  }

  const ForwardParams& p_;
  Shared& shared_;

  // A read of shared memory takes half as long if lanes share it in pairs, 1 or 2 apart. So bits 0 and 2 of a thread's
  // index give its quarter of the states, and the others its channel.
  const int quarter_ = static_cast<int>((threadIdx.x & 1) | (threadIdx.x >> 1 & 2));
  const int in_block_ = static_cast<int>((threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 << 1));
  const int64_t batch_ = blockIdx.x / p_.shares / p_.groups;
  const int64_t group_ = blockIdx.x / p_.shares % p_.groups;
  const int64_t in_group_ = int64_t{blockIdx.x % p_.shares} * Shared::kChannels + in_block_;
  const int64_t channel_ = group_ * p_.group_channels + in_group_;
  const bool exists_ = in_group_ < p_.group_channels;
  float rates_[kStates]{};  // A log2(e)
  float h_[kStates]{};
};

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNEL(sf_selective_scan_forward_serial_f16, Serial<sf::cuda::Float16>, ForwardParams)
SF_SCAN_KERNEL(sf_selective_scan_forward_serial_bf16, Serial<sf::cuda::BFloat16>, ForwardParams)
