// The small kernels: the two ends of each sequence, the sum of the filter's gradient, and the update step.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::conv {
namespace {

// One channel of one sequence, a thread each.
template <class T>
struct Line {
  Sequence sequence;
  uint32_t channel;

  // Returns false for a thread that has no line.
  __device__ __forceinline__ bool find(const Params& p) {
    const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (index >= int64_t{p.spans.sequences} * p.filter.channels) return false;
    sequence = p.spans.sequence(index / p.filter.channels);
    channel = index % p.filter.channels;
    return true;
  }

  __device__ __forceinline__ T& token(const Activations& tensor, int t) const {
    return *at<T>(tensor, sequence.item, channel, sequence.begin + t);
  }

  __device__ __forceinline__ T& column(const Activations& state, int i) const {
    return *at<T>(state, sequence.index, channel, i);
  }

  // For t from 1 - width on.
  __device__ __forceinline__ T input(const Params& p, int t) const {
    if (t >= 0) return token(p.x, t);
    return p.initial_state.data != nullptr ? column(p.initial_state, t + p.filter.width - 1) : T{};
  }
};

template <class T>
__device__ __forceinline__ void final_state(const Params& p) {
  ptx::wait_for_prior_grid();
  Line<T> line;
  if (!line.find(p)) return;
  const int past = p.filter.width - 1;
#pragma unroll 1
  for (int i = 0; i < past; ++i) line.column(p.final_state, i) = line.input(p, line.sequence.length - past + i);
}

// Runs after the main kernel. Adds the final state's gradient to dx, and writes the initial state's.
template <class T, int kTaps>
__device__ __forceinline__ void state_gradients(const Params& p) {
  constexpr int kHalo = kTaps - 1;
  ptx::wait_for_prior_grid();
  Line<T> line;
  if (!line.find(p)) return;
  const int past = p.filter.width - 1;
  const int length = line.sequence.length;

#pragma unroll 1
  for (int t = length - 1; p.final_state.data != nullptr && t >= 0 && t >= length - past; --t) {
    T& dx = line.token(p.out, t);
    dx = ptx::from_float<T>(ptx::to_float(dx) + ptx::to_float(line.column(p.final_state, t - length + past)));
  }
  if (p.dinitial_state.data == nullptr) return;

  const auto filter = load_filter<kTaps>(p.filter, line.channel);
  const auto taps = Taps<kTaps>::of_width(p.filter.width);
  float x[2 * kHalo];
  float dstate[kHalo] = {};  // both start kHalo tokens before the sequence
#pragma unroll
  for (int t = -kHalo; t < kHalo; ++t) x[kHalo + t] = t >= -past && t < length ? ptx::to_float(line.input(p, t)) : 0.0F;
#pragma unroll
  for (int t = 0; t < kHalo; ++t) {
    if (t >= length) break;
    const float dz = slope(filter, x + kHalo + t, taps, p.filter.silu, ptx::to_float(line.token(p.dout, t)));
#pragma unroll
    for (int lag = t + 1; lag < kTaps; ++lag)
      add_product(dstate[kHalo + t - lag], dz, filter.weight[lag], taps.on[lag]);
  }
#pragma unroll
  for (int i = 0; i < kHalo; ++i) {
    const int column = i - kHalo + past;
    if (column < 0) continue;
    // A sequence shorter than the state hands the rest of it on.
    if (p.final_state.data != nullptr && column >= length)
      dstate[i] += ptx::to_float(line.column(p.final_state, column - length));
    line.column(p.dinitial_state, column) = ptx::from_float<T>(dstate[i]);
  }
}

template <class T, int kTaps>
__device__ __forceinline__ void update(const UpdateParams& p) {
  constexpr int kHalo = kTaps - 1;
  const uint32_t item = p.blocks_per_item.quotient(blockIdx.x);
  const uint32_t channel = p.blocks_per_item.remainder(blockIdx.x) * kThreads + threadIdx.x;
  if (channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  const T* input = at<T>(p.x, item, channel, 0);
  T* out = at<T>(p.out, item, channel, 0);
  const int64_t slot = p.state_indices ? p.state_indices[item] : item;
  if (slot < 0 || slot >= p.slots) {
#pragma unroll 1
    for (int t = 0; t < p.length; ++t) out[t * p.out.strides[2]] = T{};
    return;
  }
  T* state = at<T>(p.state, slot, channel, 0);
  const auto column = [&](int i) -> T& { return state[i * p.state.strides[2]]; };
  int cursor = p.cache_seqlens ? static_cast<uint64_t>(p.cache_seqlens[item]) % p.columns : 0;

  const auto taps = Taps<kTaps>::of_width(p.filter.width);
  T latest[kTaps];  // oldest first
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    latest[kHalo - lag] = taps.on[lag] ? column(cursor - lag + (cursor < lag ? p.columns : 0)) : T{};
  }
  latest[kHalo] = input[0];
  const auto filter = load_filter<kTaps>(p.filter, channel);

  // The columns of a shifting state that are older than the filter reaches.
  const int older = p.cache_seqlens ? 0 : p.columns - (p.filter.width - 1);
#pragma unroll 1
  for (int i = 0; i < older; ++i) {
    const int64_t source = int64_t{i} + p.length;
    column(i) = source < p.columns ? column(source) : input[(source - p.columns) * p.x.strides[2]];
  }

#pragma unroll 1
  for (int t = 0; t < p.length; ++t) {
    float x[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) x[i] = ptx::to_float(latest[i]);
    if (p.cache_seqlens) {
      column(cursor) = latest[kHalo];
      cursor = cursor + 1 < p.columns ? cursor + 1 : 0;
    }
#pragma unroll
    for (int i = 0; i < kHalo; ++i) latest[i] = latest[i + 1];
    if (t + 1 < p.length) latest[kHalo] = input[(t + 1) * p.x.strides[2]];
    out[t * p.out.strides[2]] = ptx::from_float<T>(output(filter, x + kHalo, taps, p.filter.silu));
  }

#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    if (!p.cache_seqlens && taps.on[lag]) column(p.columns - lag) = latest[kHalo - lag];
  }
}

}  // namespace

// Adds up the rows of Params::sums in a fixed order, and rounds once.
extern "C" __global__ void __launch_bounds__(kSumChannels* kSumRows)
    sf_causal_conv1d_filter_gradient(const __grid_constant__ SumParams p) {
  __shared__ double shares[kSumRows][kSumChannels];
  const int row = threadIdx.x / kSumChannels;
  const int lane = threadIdx.x % kSumChannels;
  const uint32_t tap = blockIdx.x % (p.width + 1);
  const uint32_t channel = blockIdx.x / (p.width + 1) * kSumChannels + lane;
  ptx::wait_for_prior_grid();

  double total = 0;
  if (channel < p.channels) {
#pragma unroll 8
    for (uint32_t each = row; each < p.rows; each += kSumRows) {
      total += p.sums[(int64_t{each} * (p.width + 1) + tap) * p.channels + channel];
    }
  }
  shares[row][lane] = total;
  __syncthreads();

  const Coefficients& target = tap < p.width ? p.dweight : p.dbias;
  if (row != 0 || channel >= p.channels || target.data == nullptr) return;
#pragma unroll
  for (int each = 1; each < kSumRows; ++each) total += shares[each][lane];
  AnyChunk<1>::store({static_cast<float>(total)}, target, channel * target.strides[0] + tap * target.strides[1]);
}

#define SF_KERNELS(T, dtype, taps)                                                       \
  SF_CONV_KERNEL(state_gradients_##dtype##_w##taps, Params, 1, state_gradients<T, taps>) \
  SF_CONV_KERNEL(update_##dtype##_w##taps, UpdateParams, 1, update<T, taps>)
SF_CONV_VARIANTS(SF_KERNELS)
SF_CONV_KERNEL(final_state_b32, Params, 1, final_state<uint32_t>)
SF_CONV_KERNEL(final_state_b16, Params, 1, final_state<uint16_t>)

}  // namespace sf::cuda::conv
