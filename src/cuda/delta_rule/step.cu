// The delta rule token by token, for decoding: one read and one write of the state, which is all that it costs.
//
// A warp holds 16 columns of one state in registers and needs nothing of any other warp. Its lanes are 8 along the
// keys by 4 along the values, and each has 4 x 4 blocks, so either state layout moves 16 bytes at a time.
#include "cuda/delta_rule/params.hpp"
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::delta_rule {

using matrix_scan::address_of;
using matrix_scan::read;

// Over the eight lanes that share columns.
__device__ __forceinline__ float sum_over_keys(float value) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// kKeys is the most that the key size may be.
template <class T, int kKeys>
struct Step {
  static constexpr int kRows = kKeys / 8;  // a lane's

  const StepParams& params;
  int head;
  int first_value;
  float state[kRows][4] = {};

  static __device__ __forceinline__ int key_of(int row) { return row / 4 * 32 + threadIdx.x % 32 / 4 * 4 + row % 4; }

  // Calls move(address, elements...) with one element of the state, or four that lie side by side.
  template <class Move>
  __device__ __forceinline__ void transfer(const Operand<4>& tensor, Runs runs, int64_t slot, const Move& move) {
    if (tensor.data == nullptr) return;
    const int keys = params.in.key_size;
    const int values = params.in.value_size - first_value;
    float* corner = address_of<float>(tensor, slot, head, key_of(0), first_value);
    const auto at = [&](int row, int column) {
      return corner + (row / 4 * 32 + row % 4) * tensor.strides[2] + column * tensor.strides[3];
    };
    if (runs == Runs::kValues) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (key_of(r) < keys && values > 0) move(at(r, 0), state[r][0], state[r][1], state[r][2], state[r][3]);
      }
    } else if (runs == Runs::kKeys) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int r = i / 4 * 4;
        const int c = i % 4;
        if (key_of(r) < keys && c < values)
          move(at(r, c), state[r][c], state[r + 1][c], state[r + 2][c], state[r + 3][c]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        if (key_of(i / 4) < keys && i % 4 < values) move(at(i / 4, i % 4), state[i / 4][i % 4]);
      }
    }
  }

  // This lane's elements of a token's vector over the keys, zero past the last.
  __device__ __forceinline__ std::array<T, kRows> read_keys(const T* row) const {
    std::array<T, kRows> raw;
#pragma unroll
    for (int r = 0; r < kRows; ++r) raw[r] = key_of(r) < params.in.key_size ? row[key_of(r)] : T{};
    return raw;
  }

  static __device__ __forceinline__ Floats<kRows> widened(const std::array<T, kRows>& raw) {
    Floats<kRows> result;
#pragma unroll
    for (int r = 0; r < kRows; ++r) result[r] = ptx::to_float(raw[r]);
    return result;
  }

  __device__ __forceinline__ float inverse_norm(const Floats<kRows>& x) const {
    float squares = 0;
#pragma unroll
    for (const float element : x) squares = fmaf(element, element, squares);
    return params.in.normalize ? rsqrtf(sum_over_keys(squares) + matrix_scan::kNormEpsilon) : 1;
  }

  __device__ __forceinline__ float column_dot(const Floats<kRows>& x, int column) const {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) sum = fmaf(state[r][column], x[r], sum);
    return sum_over_keys(sum);
  }

  // A token's vectors are all asked for before any is used, so that their waits overlap each other and the state's.
  __device__ __forceinline__ void advance(int64_t batch, int64_t token, bool live) {
    const matrix_scan::Inputs& in = params.in;
    const int key_head = head / in.group();
    if (params.key_decay.data != nullptr) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float decay =
            ptx::exp2(kLog2E * read(params.key_decay, 0, batch, token, head, min(key_of(r), in.key_size - 1)));
#pragma unroll
        for (float& element : state[r]) element *= decay;
      }
    }
    const auto raw_k = read_keys(address_of<const T>(in.k, batch, token, key_head));
    const auto raw_q = read_keys(address_of<const T>(in.q, batch, token, key_head));
    T raw_v[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      raw_v[c] = *address_of<const T>(in.v, batch, token, head, min(first_value + c, in.value_size - 1));
    const matrix_scan::Gate gate(in.gates, batch, token, head);
    const Floats<kRows> k = widened(raw_k);
    const float key_norm = inverse_norm(k);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int value = min(first_value + c, in.value_size - 1);
      const float decay =
          ptx::exp2(gate.log2_decay() + kLog2E * read(params.value_decay, 0, batch, token, head, value));
      const float error = ptx::to_float(raw_v[c]) - decay * key_norm * column_dot(k, c);
      const float write = gate.beta * key_norm * error;
#pragma unroll
      for (int r = 0; r < kRows; ++r) state[r][c] = fmaf(k[r], write, decay * state[r][c]);
    }

    const Floats<kRows> q = widened(raw_q);
    const float query_norm = in.scale * inverse_norm(q);
    const int own = static_cast<int>(threadIdx.x % 32 / 4);
    float output = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float dot = column_dot(q, c);
      if (c == own && live) output = query_norm * dot;
    }
    if (own < 4 && first_value + own < in.value_size) {
      matrix_scan::write(params.out, output, batch, token, head, first_value + own);
    }
  }

  struct Load {
    __device__ __forceinline__ void operator()(const float* source, float& a) const { a = *source; }
    __device__ __forceinline__ void operator()(const float* source, float& a, float& b, float& c, float& d) const {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(source));
      a = four.x, b = four.y, c = four.z, d = four.w;
    }
  };

  struct Store {
    __device__ __forceinline__ void operator()(float* target, float a) const { *target = a; }
    __device__ __forceinline__ void operator()(float* target, float a, float b, float c, float d) const {
      __stcs(reinterpret_cast<float4*>(target), {a, b, c, d});
    }
  };

  static __device__ __forceinline__ void run(const StepParams& params) {
    const matrix_scan::Inputs& in = params.in;
    const uint32_t warp = blockIdx.x * (kStepThreads / 32) + threadIdx.x / 32;
    const uint32_t warps = ceil_div(in.value_size, kWarpValues);
    const uint32_t index = warp / warps / in.value_heads;
    ptx::wait_for_prior_grid();
    ptx::allow_next_grid();
    if (index >= in.sequences.count) return;

    const matrix_scan::Sequence sequence(in.sequences, index);
    int64_t slot = index;
    if (params.slot_of != nullptr) {
      slot = min(matrix_scan::read_index(params.slot_of, index * params.slot_stride, params.slots_are_64_bit),
                 params.slots - 1);
    }
    Step step{params, static_cast<int>(warp / warps % in.value_heads),
              static_cast<int>(warp % warps * kWarpValues + threadIdx.x % 4 * 4)};
    if (slot >= 0) step.transfer(params.initial_state, params.initial_runs, slot, Load{});
#pragma unroll 1
    for (int64_t token = 0; token < sequence.length; ++token)
      step.advance(sequence.batch, sequence.begin + token, slot >= 0);
    if (slot >= 0) step.transfer(params.final_state, params.final_runs, slot, Store{});
  }
};

#define SF_STEP_KERNEL(DTYPE, T, KEYS, BLOCKS)                                          \
  extern "C" __global__ void __launch_bounds__(kStepThreads, BLOCKS)                    \
      sf_delta_rule_step_##DTYPE##_k##KEYS(const __grid_constant__ StepParams params) { \
    Step<T, KEYS>::run(params);                                                         \
  }

// A state of 256 keys fills half the registers, and its kernels are not tuned.
// MAY_SPILL _k256
#define SF_STEP_KERNELS(DTYPE, T) \
  SF_STEP_KERNEL(DTYPE, T, 64, 3) SF_STEP_KERNEL(DTYPE, T, 128, 3) SF_STEP_KERNEL(DTYPE, T, 256, 2)
SF_STEP_KERNELS(bf16, BFloat16)
SF_STEP_KERNELS(f16, Float16)
SF_STEP_KERNELS(f32, float)

}  // namespace sf::cuda::delta_rule
