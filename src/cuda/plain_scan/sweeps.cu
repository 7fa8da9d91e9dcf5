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

template <Pass kPass>
struct Sweep {
  static constexpr bool kReverse = kPass == Pass::kValueGradients || kPass == Pass::kGradientProducts;
  static constexpr bool kByRows = kPass == Pass::kStateProducts || kPass == Pass::kGradientProducts;
  static constexpr int kPrefetchedTokens = 8;

  // What a lane needs of a token: its part of the vectors along a line, and its lines' elements of those across.
  struct Token {
    Scalars scalars;
    Line along[kByRows ? 3 : 2];                 // r, z and dy; or k and q
    Floats<kLaneLines> across[kByRows ? 2 : 1];  // k and q; or r, which in reverse is dy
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
      Chunk<float, kLaneLines> pair;
      if (first_line < lines) {
        ptx::prefetch_to_l2(rows[index + ahead * heads] + first_line);
        pair.load(rows[index], first_line);
      }
      return pair.floats();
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

  __device__ __forceinline__ float dot(const Line& a, const Line& b) const {
    float parts[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) parts[i % 2] = fmaf(a[i], b[i], parts[i % 2]);
    float sum = parts[0] + parts[1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, sum, distance);
      if (distance < lanes) sum += other;
    }
    return sum;
  }

  static __device__ __forceinline__ void add(Line& line, const Line& vector, float factor) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) line[i] = fmaf(vector[i], factor, line[i]);
  }

  static __device__ __forceinline__ void decay(Line& line, const Scalars& scalars) {
#pragma unroll
    for (float& element : line) element = fmaf(element, scalars.decay_rest, element * scalars.decay);
  }

  __device__ __forceinline__ void store(const Rows& rows, int64_t row, int line, float value) const {
    if (lane == 0 && first_line + line < rows.width) rows[row][first_line + line] = value;
  }

  __device__ __forceinline__ void advance(const Token& token, int64_t row) {
    const Workspace& work = params.work;
    const float beta = token.scalars.beta;
    const bool solves = params.solves != 0;
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) {
      Line& line = state[i];
      if constexpr (!kReverse) decay(line, token.scalars);
      if constexpr (kPass == Pass::kOutputs) {
        const auto& [k, q] = token.along;
        const float recalled = dot(line, k);
        const float r = token.across[0][i] - (solves ? recalled : 0);
        store(work.y, row, i, fmaf(token.scalars.overlap, beta * r, dot(line, q)));
        if (solves) store(work.r, row, i, r);
        add(line, k, beta * r);
      } else if constexpr (kPass == Pass::kValueGradients) {
        const auto& [k, q] = token.along;
        const float dy = token.across[0][i];
        const float z = fmaf(token.scalars.overlap, dy, dot(line, k));
        store(work.z, row, i, z);
        add(line, q, dy);
        add(line, k, solves ? -beta * z : 0);
      } else if constexpr (kPass == Pass::kStateProducts) {
        const auto& [r, z, dy] = token.along;
        store(work.p_dy, row, i, dot(line, dy));
        const float p_z = dot(line, z);
        if (solves) store(work.p_z, row, i, p_z);
        add(line, r, beta * token.across[0][i]);
      } else {
        const auto& [r, z, dy] = token.along;
        store(work.d_r, row, i, dot(line, r));
        add(line, dy, token.across[1][i]);
        add(line, z, solves ? -beta * token.across[0][i] : 0);
      }
      if constexpr (kReverse) decay(line, token.scalars);
    }
  }

  // The forward sweep leaves the state at a chunk's end, and the reverse one multiplies it by its gradient.
  __device__ __forceinline__ void meet_at_chunk_end(int64_t slot) const {
    const Workspace& work = params.work;
    if (work.states.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) {
      float* saved = work.states[row_of(slot) * lines + min(first_line + i, lines - 1)];
      if constexpr (kReverse) {
        store(work.anchors, row_of(slot), i, dot(state[i], load_line(saved)));
      } else if (first_line + i < lines) {
#pragma unroll
        for (int e = 0; e < kLaneElements; e += 4) {
          const float4 four{state[i][e], state[i][e + 1], state[i][e + 2], state[i][e + 3]};
          if (element_of(e) < size) *reinterpret_cast<float4*>(saved + element_of(e)) = four;
        }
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
