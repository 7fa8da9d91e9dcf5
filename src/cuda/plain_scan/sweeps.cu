// The recurrences of the token-by-token kernels. Each carries a matrix whose lines do not depend on each other, so a
// warp takes a few lines through the whole sequence in registers, and needs nothing of any other warp.
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/plain_scan/params.hpp"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::plain_scan {

enum class Pass {
  kOutputs,           // S by columns: r and y
  kValueGradients,    // D by columns: z
  kStateProducts,     // S by rows: P dy and P z
  kGradientProducts,  // D by rows: D r
};

using Line = Floats<kLaneElements>;
using Across = Floats<kLaneLines>;  // an element for each of a lane's lines

template <Pass kPass>
struct Sweep {
  static constexpr bool kReverse = kPass == Pass::kValueGradients || kPass == Pass::kGradientProducts;
  static constexpr bool kByRows = kPass == Pass::kStateProducts || kPass == Pass::kGradientProducts;
  static constexpr int kPrefetchedTokens = 8;

  // What a lane needs of a token: its part of the vectors along a line, and its lines' elements of those across.
  struct Token {
    Scalars scalars;
    Line along[kByRows ? 3 : 2];     // r, z and dy; or k and q
    Across across[kByRows ? 2 : 1];  // k and q; or r, which in reverse is dy
  };

  const Params& params;
  int size, lines, lanes;
  int head, key_head;
  int lane;  // among those that share its lines
  int first_line;
  Line state[kLaneLines] = {};

  __device__ __forceinline__ int element_of(int index) const { return (index / 4 * lanes + lane) * 4 + index % 4; }
  __device__ __forceinline__ int64_t row_of(int64_t token) const { return token * params.call.in.value_heads + head; }

  // Calls visit(address, element) for this lane's part of a caller's state.
  template <class Visit>
  __device__ __forceinline__ void each_element(const Operand<4>& tensor, int64_t sequence, const Visit& visit) {
    if (tensor.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kLaneLines * kLaneElements; ++i) {
      const int line = first_line + i / kLaneElements;
      const int element = element_of(i % kLaneElements);
      if (line >= lines || element >= size) continue;
      visit(matrix_scan::address_of<float>(tensor, sequence, head, kByRows ? line : element, kByRows ? element : line),
            state[i / kLaneElements][i % kLaneElements]);
    }
  }

  __device__ __forceinline__ Line load_line(const float* row) const {
    Line result;
#pragma unroll
    for (int i = 0; i < kLaneElements; i += 4) {
      const float4 four = element_of(i) < size ? *reinterpret_cast<const float4*>(row + element_of(i)) : float4{};
      result[i] = four.x, result[i + 1] = four.y, result[i + 2] = four.z, result[i + 3] = four.w;
    }
    return result;
  }

  // Also asks L2 for the token that is `ahead` tokens on.
  __device__ __forceinline__ Token load(int64_t token, int ahead) const {
    const Workspace& work = params.work;
    const matrix_scan::Inputs& in = params.call.in;
    const int64_t row = row_of(token);
    const int64_t key_row = token * in.heads + key_head;
    const auto along = [&](const Rows& rows, int64_t index, int64_t heads) {
      if (lane * kLaneElements < size) ptx::prefetch_to_l2(rows[index + ahead * heads] + lane * kLaneElements);
      return load_line(rows[index]);
    };
    const auto across = [&](const Rows& rows, int64_t index, int64_t heads) {
      Chunk<float, kLaneLines> chunk;
      if (first_line < lines) {
        ptx::prefetch_to_l2(rows[index + ahead * heads] + first_line);
        chunk.load(rows[index], first_line);
      }
      return chunk.floats();
    };
    const int64_t heads = in.value_heads;
    ptx::prefetch_to_l2(work.scalars + row + ahead * heads);
    if constexpr (kByRows) {
      return {work.scalars[row],
              {along(work.r, row, heads), along(work.z, row, heads), along(work.dy, row, heads)},
              {across(work.k, key_row, in.heads), across(work.q, key_row, in.heads)}};
    } else {
      return {work.scalars[row],
              {along(work.k, key_row, in.heads), along(work.q, key_row, in.heads)},
              {across(kReverse ? work.dy : work.r, row, heads)}};
    }
  }

  // The product of each of this lane's lines with its own vector.
  template <class Vectors>
  __device__ __forceinline__ Across dots(const Vectors& vector_of) const {
    Across sums{};
#pragma unroll
    for (int line = 0; line < kLaneLines; ++line) {
      const Line& vector = vector_of(line);
#pragma unroll
      for (int i = 0; i < kLaneElements; ++i) sums[line] = fmaf(state[line][i], vector[i], sums[line]);
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    return sums;
  }

  __device__ __forceinline__ Across dots(const Line& vector) const {
    return dots([&](int) { return vector; });
  }

  // state += gain * factors vector'
  __device__ __forceinline__ void add(const Line& vector, const Across& factors, float gain) {
#pragma unroll
    for (int i = 0; i < kLaneLines * kLaneElements; ++i) {
      float& element = state[i / kLaneElements][i % kLaneElements];
      element = fmaf(vector[i % kLaneElements], gain * factors[i / kLaneElements], element);
    }
  }

  __device__ __forceinline__ void decay(const Scalars& scalars) {
#pragma unroll
    for (int i = 0; i < kLaneLines * kLaneElements; ++i) {
      float& element = state[i / kLaneElements][i % kLaneElements];
      element = fmaf(element, scalars.decay_rest, element * scalars.decay);
    }
  }

  __device__ __forceinline__ void store(const Rows& rows, int64_t row, const Across& values) const {
    if (lane == 0 && first_line < lines) Chunk<float, kLaneLines>::store(values, rows[row], first_line);
  }

  // a * factor + b
  static __device__ __forceinline__ Across combined(const Across& a, float factor, Across b) {
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) b[i] = fmaf(a[i], factor, b[i]);
    return b;
  }

  __device__ __forceinline__ void advance(const Token& token, int64_t row) {
    const Workspace& work = params.work;
    const float beta = token.scalars.beta;
    if constexpr (!kReverse) decay(token.scalars);
    if constexpr (kPass == Pass::kOutputs) {
      const auto& [k, q] = token.along;
      Across r = token.across[0];
      if (params.solves) {
        r = combined(dots(k), -1, r);
        store(work.r, row, r);
      }
      store(work.y, row, combined(r, beta * token.scalars.overlap, dots(q)));
      add(k, r, beta);
    } else if constexpr (kPass == Pass::kValueGradients) {
      const auto& [k, q] = token.along;
      const Across z = combined(token.across[0], token.scalars.overlap, dots(k));
      store(work.z, row, z);
      add(q, token.across[0], 1);
      if (params.solves) add(k, z, -beta);
    } else if constexpr (kPass == Pass::kStateProducts) {
      const auto& [r, z, dy] = token.along;
      store(work.p_dy, row, dots(dy));
      if (params.solves) store(work.p_z, row, dots(z));
      add(r, token.across[0], beta);
    } else {
      const auto& [r, z, dy] = token.along;
      store(work.d_r, row, dots(r));
      add(dy, token.across[1], 1);
      if (params.solves) add(z, token.across[0], -beta);
    }
    if constexpr (kReverse) decay(token.scalars);
  }

  // The forward sweep leaves the state at a chunk's end, and the reverse one multiplies it by its gradient.
  __device__ __forceinline__ void meet_at_chunk_end(int64_t slot) const {
    const Workspace& work = params.work;
    if (work.states.data == nullptr) return;
    const auto saved = [&](int line) { return work.states[row_of(slot) * lines + min(first_line + line, lines - 1)]; };
    if constexpr (kReverse) {
      store(work.anchors, row_of(slot), dots([&](int line) { return load_line(saved(line)); }));
    } else {
#pragma unroll
      for (int i = 0; i < kLaneLines * kLaneElements; i += 4) {
        const float* four = &state[i / kLaneElements][i % kLaneElements];
        const int element = element_of(i % kLaneElements);
        if (first_line + i / kLaneElements >= lines || element >= size) continue;
        Chunk<float, 4>::store({four[0], four[1], four[2], four[3]}, saved(i / kLaneElements), element);
      }
    }
  }

  static __device__ __forceinline__ void run(const Params& params) {
    const matrix_scan::Params& call = params.call;
    const matrix_scan::Inputs& in = call.in;
    const int size = kByRows ? in.value_size : in.key_size;
    const int lines = kByRows ? in.key_size : in.value_size;
    const int lanes = lanes_for(size);
    const int warps = warps_for(lines, size);
    const int64_t warp = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
    const auto stream = static_cast<uint32_t>(warp / warps);
    const uint32_t index = stream / in.value_heads;
    if (index >= in.sequences.count) return;
    const int head = static_cast<int>(stream % in.value_heads);
    const int thread = static_cast<int>(warp % warps * 32 + threadIdx.x % 32);
    Sweep sweep{params, size, lines, lanes, head, head / in.group(), thread % lanes, thread / lanes * kLaneLines};

    const matrix_scan::Sequence sequence(in.sequences, index);
    const int64_t first = sequence.batch * in.sequences.length + sequence.begin;
    const auto position_of = [&](int64_t step) { return kReverse ? sequence.length - 1 - step : step; };
    const auto load = [&](int64_t step) {
      const int ahead = step + kPrefetchedTokens < sequence.length ? kPrefetchedTokens : 0;
      return sweep.load(first + position_of(step), kReverse ? -ahead : ahead);
    };
    sweep.each_element(kReverse ? call.dfinal_state : call.initial_state, index,
                       [](const float* source, float& element) { element = *source; });
    Token next{};
    if (sequence.length > 0) next = load(0);
#pragma unroll 1
    for (int64_t step = 0; step < sequence.length; ++step) {
      const Token token = next;
      if (step + 1 < sequence.length) next = load(step + 1);
      __syncwarp();  // every lane has asked for v before one of them writes r in its place
      const int64_t position = position_of(step);
      const bool ends_chunk = !kByRows && (position % kChunk == kChunk - 1 || position == sequence.length - 1);
      if (kReverse && ends_chunk) sweep.meet_at_chunk_end(sequence.first_slot + position / kChunk);
      sweep.advance(token, sweep.row_of(first + position));
      if (!kReverse && ends_chunk) sweep.meet_at_chunk_end(sequence.first_slot + position / kChunk);
    }
    if constexpr (!kByRows) {
      sweep.each_element(kReverse ? call.dinitial_state : call.final_state, index,
                         [](float* target, float element) { *target = element; });
    }
  }
};

#define SF_SWEEP_KERNEL(NAME, PASS)                                                                                    \
  extern "C" __global__ void __launch_bounds__(kThreads) sf_plain_scan_##NAME(const __grid_constant__ Params params) { \
    Sweep<Pass::PASS>::run(params);                                                                                    \
  }

SF_SWEEP_KERNEL(outputs, kOutputs)
SF_SWEEP_KERNEL(value_gradients, kValueGradients)
SF_SWEEP_KERNEL(state_products, kStateProducts)
SF_SWEEP_KERNEL(gradient_products, kGradientProducts)

}  // namespace sf::cuda::plain_scan
