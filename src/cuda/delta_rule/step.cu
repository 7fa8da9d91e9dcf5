// The delta rule token by token, for decoding: one read and one write of the state, which is all that it costs.
//
// A block holds 8,192 elements of one state in registers: all its keys, for as many columns as fit. A thread has four
// squares of 4 x 4, so either state layout moves 16 bytes at a time. With S the decayed state, a token needs S'k and
// S'q, which are summed in one pass:
//
//     write = beta (v - S'k)      out = S'q + (k . q) write      S += k write'
#include "cuda/delta_rule/params.hpp"
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::delta_rule {

using matrix_scan::address_of;

constexpr int kWarps = kStepThreads / 32;
constexpr int kRows = kStepElements / kStepThreads / 4;  // a thread's keys
constexpr int kMostColumns = 128;
constexpr int kMostKeys = 256;
constexpr int kMostKeyGroups = kMostKeys / kRows;
constexpr int kOwnKeys = kMostKeys / kStepThreads;

struct alignas(16) Shared {
  float k[kMostKeys], q[kMostKeys], key_decay[kMostKeys];
  float dots[2][4 * (kStepThreads + kMostKeyGroups)];  // of k and of q: [key group][column], each row padded by 4
  float write[kMostColumns], decay[kMostColumns];
  float4 products[kWarps];  // each warp's part of k . k, q . q and k . q
  float gates[kWarps];      // g, beta, A_log, dt_bias
};

// One element of any float dtype. Nothing waits for it until its value is asked for.
struct Pending : AnyChunk<1> {
  template <int kRank, class... Index>
  __device__ __forceinline__ void request(const Operand<kRank>& tensor, Index... index) {
    if (tensor.data != nullptr) load(tensor, matrix_scan::offset_of(tensor, index...));
  }

  __device__ __forceinline__ float value(const auto& tensor) const { return floats(tensor)[0]; }
};

__device__ __forceinline__ Floats<4> four_at(const float* source) {
  Chunk<float, 4> chunk;
  chunk.load(source, 0);
  return chunk.floats();
}

// Besides its part of the state, thread i looks after keys i and i + 128, and column i of the block, where those exist.
struct Step {
  const StepParams& params;
  Shared& shared;
  int head;
  int first_value;  // the block's
  int key_group;
  int column;  // the first of this thread's four, within the block
  float state[kRows][4] = {};
  Pending k[kOwnKeys], q[kOwnKeys], key_decay[kOwnKeys], v, value_decay;
  Pending gate;  // each warp fetches one of the gates' inputs

  __device__ __forceinline__ int key_groups() const { return 1 << params.log2_key_groups; }
  __device__ __forceinline__ int columns() const { return params.columns(); }
  __device__ __forceinline__ int key_of(int row) const { return 4 * (row / 4 * key_groups() + key_group) + row % 4; }
  __device__ __forceinline__ int own_value() const { return first_value + static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ bool has_value() const {
    return threadIdx.x < columns() && own_value() < params.in.value_size;
  }

  // Calls move(address, elements...) with one element of the state, or four that lie side by side.
  template <class Move>
  __device__ __forceinline__ void transfer(const Operand<4>& tensor, Runs runs, int64_t slot, const Move& move) {
    if (tensor.data == nullptr) return;
    const int keys = params.in.key_size - key_of(0);
    const int values = params.in.value_size - first_value - column;
    if (values <= 0) return;
    const int64_t down = tensor.strides[2];
    const int64_t across = tensor.strides[3];
    const auto each_square = [&](const auto& visit) {
      float* corner = address_of<float>(tensor, slot, head, key_of(0), first_value + column);
#pragma unroll
      for (int top = 0; top < kRows; top += 4, corner += 4 * key_groups() * down) {
        visit(state + top, corner, keys - top * key_groups());
      }
    };
    if (runs == Runs::kValues) {
      each_square([&](auto* s, float* at, int rows) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          if (r < rows) move(at + r * down, s[r][0], s[r][1], s[r][2], s[r][3]);
        }
      });
    } else if (runs == Runs::kKeys) {
      each_square([&](auto* s, float* at, int rows) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (rows > 0 && c < values) move(at + c * across, s[0][c], s[1][c], s[2][c], s[3][c]);
        }
      });
    } else {
      each_square([&](auto* s, float* at, int rows) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (i / 4 < rows && i % 4 < values) move(at + i % 4 * across, s[i / 4][i % 4]);
          if (i % 4 == 3) at += down;
        }
      });
    }
  }

  __device__ __forceinline__ void request(int64_t batch, int64_t token) {
    const matrix_scan::Inputs& in = params.in;
    const int key_head = static_cast<int>(params.group.quotient(head));
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const uint32_t key = i * kStepThreads + threadIdx.x;
      if (key >= in.key_size) break;
      k[i].request(in.k, batch, token, key_head, key);
      q[i].request(in.q, batch, token, key_head, key);
      key_decay[i].request(params.key_decay, batch, token, head, key);
    }
    if (has_value()) {
      v.request(in.v, batch, token, head, own_value());
      value_decay.request(params.value_decay, batch, token, head, own_value());
    }
    const uint32_t warp = threadIdx.x / 32;
    if (warp < 2) {
      gate.request(warp == 0 ? in.gates.g : in.gates.beta, batch, token, head);
    } else {
      gate.request(warp == 2 ? in.gates.rate : in.gates.bias, head);
    }
  }

  __device__ __forceinline__ void share_token() const {
    float4 products{};
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const float key = shared.k[i * kStepThreads + threadIdx.x] = k[i].value(params.in.k);
      const float query = shared.q[i * kStepThreads + threadIdx.x] = q[i].value(params.in.q);
      shared.key_decay[i * kStepThreads + threadIdx.x] = ptx::exp2(kLog2E * key_decay[i].value(params.key_decay));
      products = {fmaf(key, key, products.x), fmaf(query, query, products.y), fmaf(key, query, products.z), 0};
    }
    using matrix_scan::warp_sum;
    products = {warp_sum(products.x), warp_sum(products.y), warp_sum(products.z), 0};
    if (threadIdx.x % 32 != 0) return;
    const uint32_t warp = threadIdx.x / 32;
    const matrix_scan::Gates& gates = params.in.gates;
    shared.products[warp] = products;
    if (warp < 2) {
      shared.gates[warp] = gate.value(warp == 0 ? gates.g : gates.beta);
    } else {
      shared.gates[warp] = gate.value(warp == 2 ? gates.rate : gates.bias);
    }
  }

  __device__ __forceinline__ void share_dots() {
    if (params.key_decay.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) state[i / 4][i % 4] *= shared.key_decay[key_of(i / 4)];
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Floats<4> dots{};
#pragma unroll
      for (int top = 0; top < kRows; top += 4) {
        const Floats<4> x = four_at((which == 0 ? shared.k : shared.q) + key_of(top));
#pragma unroll
        for (int i = 0; i < 16; ++i) dots[i % 4] = fmaf(state[top + i / 4][i % 4], x[i / 4], dots[i % 4]);
      }
      Chunk<float, 4>::store(dots, shared.dots[which], key_group * (columns() + 4) + column);
    }
  }

  // Shares what the token does to this thread's own column, and returns that column's output.
  __device__ __forceinline__ float finish_column() const {
    const matrix_scan::Inputs& in = params.in;
    const matrix_scan::Gates& gates = in.gates;
    float4 products{};
#pragma unroll
    for (const float4& part : shared.products) {
      products = {products.x + part.x, products.y + part.y, products.z + part.z, 0};
    }
    float key_dot = 0;
    float query_dot = 0;
#pragma unroll 4
    for (int group = 0; group < key_groups(); ++group) {
      key_dot += shared.dots[0][group * (columns() + 4) + threadIdx.x];
      query_dot += shared.dots[1][group * (columns() + 4) + threadIdx.x];
    }
    const float key_norm = in.normalize ? rsqrtf(products.x + matrix_scan::kNormEpsilon) : 1;
    const float query_norm = in.normalize ? rsqrtf(products.y + matrix_scan::kNormEpsilon) : 1;

    const auto [g, beta, A_log, dt_bias] = four_at(shared.gates);
    const float log_decay = gates.softplus ? -ptx::exp2(kLog2E * A_log) * softplus(g + dt_bias) : g;
    const float decay = ptx::exp2(kLog2E * (log_decay + value_decay.value(params.value_decay)));
    float strength = gates.beta.data != nullptr ? beta : 1;
    if (gates.sigmoid_gain != 0) strength = gates.sigmoid_gain * sigmoid(strength);

    const float write = strength * key_norm * (v.value(in.v) - decay * key_norm * key_dot);
    shared.write[threadIdx.x] = write;
    shared.decay[threadIdx.x] = decay;
    return in.scale * query_norm * fmaf(products.z, write, decay * query_dot);
  }

  __device__ __forceinline__ void update() {
    const Floats<4> write = four_at(shared.write + column);
    const Floats<4> decay = four_at(shared.decay + column);
#pragma unroll
    for (int top = 0; top < kRows; top += 4) {
      const Floats<4> keys = four_at(shared.k + key_of(top));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& element = state[top + i / 4][i % 4];
        element = fmaf(keys[i / 4], write[i % 4], decay[i % 4] * element);
      }
    }
  }
};

struct Load {
  __device__ __forceinline__ void operator()(const float* source, float& a) const { a = *source; }
  __device__ __forceinline__ void operator()(const float* source, float& a, float& b, float& c, float& d) const {
    const float4 four = *reinterpret_cast<const float4*>(source);
    a = four.x, b = four.y, c = four.z, d = four.w;
  }
};

struct Store {
  __device__ __forceinline__ void operator()(float* target, float a) const { *target = a; }
  __device__ __forceinline__ void operator()(float* target, float a, float b, float c, float d) const {
    *reinterpret_cast<float4*>(target) = {a, b, c, d};
  }
};

// The part of a state that a block holds.
struct Place {
  uint32_t sequence;
  int head;
  int first_value;
};

__device__ __forceinline__ Place place_of(const StepParams& params, uint32_t block) {
  const uint32_t state = params.panels.quotient(block);
  return {params.value_heads.quotient(state), static_cast<int>(params.value_heads.remainder(state)),
          static_cast<int>(params.panels.remainder(block)) * params.columns()};
}

// A block asks memory for nothing while it computes. So it has L2 fetch the part of a block that is about to start.
__device__ __forceinline__ void prefetch_later_state(const StepParams& params) {
  constexpr int kLineElements = 32;
  const uint32_t block = blockIdx.x + params.prefetch_distance;
  if (params.prefetch_distance == 0 || block >= gridDim.x) return;
  const Place place = place_of(params, block);
  const bool along_keys = params.initial_runs == Runs::kKeys;
  const int run = along_keys ? kRows << params.log2_key_groups : params.columns();
#pragma unroll
  for (int first = 0; first < kStepElements; first += kStepThreads * kLineElements) {
    const int element = first + static_cast<int>(threadIdx.x) * kLineElements;
    const int inner = element & (run - 1);
    const int outer = element >> (__ffs(run) - 1);
    const int key = along_keys ? inner : outer;
    const int value = place.first_value + (along_keys ? outer : inner);
    if (key >= params.in.key_size || value >= params.in.value_size) continue;
    ptx::prefetch_to_l2(address_of<float>(params.initial_state, place.sequence, place.head, key, value));
  }
}

extern "C" __global__ void __launch_bounds__(kStepThreads, 4)
    sf_delta_rule_recurrent(const __grid_constant__ StepParams params) {
  __shared__ Shared shared;
  const matrix_scan::Inputs& in = params.in;
  const auto [index, head, first_value] = place_of(params, blockIdx.x);

  // Neighbouring lanes lie along the axis on which the state is dense.
  const int thread = static_cast<int>(threadIdx.x);
  const int key_groups = 1 << params.log2_key_groups;
  const int column_groups = params.columns() / 4;
  const bool along_keys = params.final_runs == Runs::kKeys || params.initial_runs == Runs::kKeys;
  Step step{.params = params,
            .shared = shared,
            .head = head,
            .first_value = first_value,
            .key_group = along_keys ? thread & (key_groups - 1) : thread * key_groups / kStepThreads,
            .column = 4 * (along_keys ? thread >> params.log2_key_groups : thread & (column_groups - 1))};
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  int64_t slot = index;
  if (params.slot_of != nullptr) {
    slot = min(matrix_scan::read_index(params.slot_of, index * params.slot_stride, params.slots_are_64_bit),
               params.slots - 1);
  }
  if (slot >= 0) step.transfer(params.initial_state, params.initial_runs, slot, Load{});
  const matrix_scan::Sequence sequence(in.sequences, index);
  int64_t token = sequence.begin;
  const int64_t end = token + sequence.length;
  if (token < end) step.request(sequence.batch, token);
  prefetch_later_state(params);
#pragma unroll 1
  while (token < end) {
    step.share_token();
    __syncthreads();
    step.share_dots();
    __syncthreads();
    if (step.has_value()) {
      const float output = step.finish_column();
      matrix_scan::write(params.out, slot >= 0 ? output : 0, sequence.batch, token, step.head, step.own_value());
    }
    if (++token < end) step.request(sequence.batch, token);
    __syncthreads();
    step.update();
    if (token < end) __syncthreads();
  }
  if (slot >= 0) step.transfer(params.final_state, params.final_runs, slot, Store{});
}

}  // namespace sf::cuda::delta_rule
