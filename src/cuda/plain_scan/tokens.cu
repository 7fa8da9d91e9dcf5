// What comes before and after the sweeps of the token-by-token kernels: all that depends on the caller's dtypes and
// strides, the gates, the norms and their gradients. A block takes one chunk of one head, and a warp a token at a time.
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/plain_scan/params.hpp"

namespace sf::cuda::plain_scan {

using matrix_scan::Gate;
using matrix_scan::Inputs;
using matrix_scan::read;
using matrix_scan::warp_sum;
using matrix_scan::write;

constexpr int kLaneKeys = 256 / 32;

// A token that keeps less of the state than this has no gradient for its decay, which would be all rounding error.
constexpr float kLeastDecay = 0x1p-60F;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// The chunk and head of a block.
struct Block {
  int head;
  matrix_scan::Place place;
  int64_t first;  // its first token, among those of the whole batch

  __device__ __forceinline__ Block(const Inputs& in, int heads)
      : head(static_cast<int>(blockIdx.x % heads)),
        place(matrix_scan::place_of_slot(in.sequences, blockIdx.x / heads)),
        first(place.batch * in.sequences.length + place.first) {}

  // Calls visit(token within the chunk) for this warp's tokens.
  template <class Visit>
  __device__ __forceinline__ void each_token(const Visit& visit) const {
#pragma unroll 1
    for (int token = static_cast<int>(threadIdx.x / 32); token < place.tokens; token += kThreads / 32) visit(token);
  }
};

// A row of q or k across a warp, divided by its norm if the call asks for that.
struct KeyRow {
  float elements[kLaneKeys];
  float inverse_norm = 1;

  __device__ __forceinline__ KeyRow(const Inputs& in, const Operand<4>& tensor, int64_t batch, int64_t token,
                                    int head) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      elements[i] = 32 * i + lane() < in.key_size ? read(tensor, 0, batch, token, head, 32 * i + lane()) : 0;
      squares = fmaf(elements[i], elements[i], squares);
    }
    if (in.normalize) inverse_norm = rsqrtf(warp_sum(squares) + matrix_scan::kNormEpsilon);
#pragma unroll
    for (float& element : elements) element *= inverse_norm;
  }

  __device__ __forceinline__ float dot(const float (&other)[kLaneKeys]) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) sum = fmaf(elements[i], other[i], sum);
    return warp_sum(sum);
  }
};

__device__ __forceinline__ bool changes_id(const Operand<3>& ids, int64_t batch, int64_t token) {
  const auto id = [&](int64_t at) { return *matrix_scan::address_of<const int32_t>(ids, batch, at); };
  return ids.data != nullptr && id(token) != id(token - 1);
}

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

extern "C" __global__ void __launch_bounds__(kThreads, 4) sf_plain_scan_prepare(const __grid_constant__ Params params) {
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const Workspace& work = params.work;
  const Block block(in, in.value_heads);
  const int head = block.head;
  const int key_head = head / in.group();
  const int64_t batch = block.place.batch;
  block.each_token([&](int index) {
    const int64_t token = block.place.first + index;
    const int64_t row = (block.first + index) * in.value_heads + head;
    const KeyRow q(in, in.q, batch, token, key_head);
    const KeyRow k(in, in.k, batch, token, key_head);
    const float overlap = in.scale * q.dot(k.elements);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if (head % in.group() != 0 || 32 * i + lane() >= work.k.width) break;
      const int64_t key_row = (block.first + index) * in.heads + key_head;
      work.q[key_row][32 * i + lane()] = in.scale * q.elements[i];
      work.k[key_row][32 * i + lane()] = k.elements[i];
    }
#pragma unroll 1
    for (int value = lane(); value < work.r.width; value += 32) {
      const auto at = [&](const Operand<4>& tensor) {
        return value < in.value_size ? read(tensor, 0, batch, token, head, value) : 0;
      };
      work.r[row][value] = at(in.v);
      if (work.dy.data != nullptr) {
        work.dy[row][value] = at(call.dout) * (call.z.data != nullptr ? silu(at(call.z)) : 1);
      }
    }
    if (lane() > 0) return;
    const Gate gate(in.gates, batch, token, head);
    const bool resets = (index > 0 || !block.place.opens) && changes_id(in.gates.seq_idx, batch, token);
    const float log_decay = resets ? -kInfinity : gate.rate * gate.step;
    const bool near_one = log_decay > -0.5F;
    work.scalars[row] = {near_one ? 1 : expf(log_decay), near_one ? expm1f(log_decay) : 0, gate.beta, overlap};
  });
}

extern "C" __global__ void __launch_bounds__(kThreads) sf_plain_scan_finish(const __grid_constant__ Params params) {
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const Block block(in, in.value_heads);
  block.each_token([&](int index) {
    const int64_t token = block.place.first + index;
    const float* y = params.work.y[(block.first + index) * in.value_heads + block.head];
#pragma unroll 1
    for (int value = lane(); value < in.value_size; value += 32) {
      const auto at = [&](const Operand<4>& tensor) {
        return read(tensor, 0, block.place.batch, token, block.head, value);
      };
      float out = y[value];
      if (call.skip.data != nullptr) out = fmaf(read(call.skip, 0, block.head, value), at(in.v), out);
      if (call.z.data != nullptr) out *= silu(at(call.z));
      write(call.out, out, block.place.batch, token, block.head, value);
    }
  });
}

// What one token of a value head adds to the gradients of its gates.
struct GateTerms {
  float dbeta;
  float dlog;  // to that of the log decay of this token and all before it
};

// Writes dv and dz.
__device__ __forceinline__ GateTerms token_gradients(const Params& params, const Block& block, int index) {
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const Workspace& work = params.work;
  const int64_t token = block.place.first + index;
  const int64_t row = (block.first + index) * in.value_heads + block.head;
  const int64_t key_row = (block.first + index) * in.heads + block.head / in.group();
  const float beta = work.scalars[row].beta;
  float dbeta = 0;
  float r_dy = 0;
#pragma unroll 1
  for (int value = lane(); value < in.value_size; value += 32) {
    const auto at = [&](const Operand<4>& tensor) {
      return read(tensor, 0, block.place.batch, token, block.head, value);
    };
    const float r = work.r[row][value];
    const float z = work.z[row][value];
    const float dy = work.dy[row][value];
    const float skip = read(call.skip, 0, block.head, value);
    dbeta = fmaf(z, r, dbeta);
    r_dy = fmaf(r, dy, r_dy);
    write(call.dv, fmaf(skip, dy, beta * z), block.place.batch, token, block.head, value);
    if (call.z.data == nullptr) continue;
    const float gate = at(call.z);
    const float slope = sigmoid(gate) * fmaf(gate, sigmoid(-gate), 1);
    write(call.dz, at(call.dout) * fmaf(skip, r, work.y[row][value]) * slope, block.place.batch, token, block.head,
          value);
  }
  float dlog = 0;
#pragma unroll 1
  for (int key = lane(); key < in.key_size; key += 32) {
    const float through_k = work.d_r[row][key] + (params.solves ? work.p_z[row][key] : 0);
    dlog += work.q[key_row][key] * work.p_dy[row][key] - beta * work.k[key_row][key] * through_k;
  }
  r_dy = warp_sum(r_dy);
  if (lane() == 0) work.r_dy[row] = beta * r_dy;
  return {warp_sum(dbeta), warp_sum(dlog)};
}

// The gradients of everything that a value head has of its own, and a chunk's terms for those of its parameters.
extern "C" __global__ void __launch_bounds__(kThreads)
    sf_plain_scan_head_gradients(const __grid_constant__ Params params) {
  __shared__ GateTerms terms[kChunk];
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const Workspace& work = params.work;
  const Block block(in, in.value_heads);
  const matrix_scan::Place& place = block.place;
  const auto row_of = [&](int index) { return (block.first + index) * in.value_heads + block.head; };
  block.each_token([&](int index) {
    const GateTerms own = token_gradients(params, block, index);
    if (lane() == 0) terms[index] = own;
  });
  for (int value = static_cast<int>(threadIdx.x); value < in.value_size && call.dskip.data != nullptr;
       value += kThreads) {
    float sum = 0;
#pragma unroll 4
    for (int index = 0; index < place.tokens; ++index) {
      sum = fmaf(work.r[row_of(index)][value], work.dy[row_of(index)][value], sum);
    }
    work.skip_terms[blockIdx.x][value] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  float anchor = 0;
  for (int value = lane(); value < in.value_size && place.tokens > 0; value += 32)
    anchor += work.anchors[blockIdx.x][value];
  anchor = warp_sum(anchor);
  float drate = 0;
  float dbias = 0;
#pragma unroll 1
  for (int index = lane(); index < place.tokens; index += 32) {
    float dlog = anchor;
#pragma unroll 4
    for (int later = place.tokens - 1; later >= index; --later) dlog += terms[later].dlog;
    const bool resets = work.scalars[row_of(index)].decay < kLeastDecay;
    const Gate gate(in.gates, place.batch, place.first + index, block.head);
    const float dbeta = terms[index].dbeta;
    const float dg = ((resets ? 0 : dlog * gate.rate) + (in.gates.beta_is_step ? dbeta : 0)) * gate.step_slope;
    write(call.dg, dg, place.batch, place.first + index, block.head);
    write(call.dbeta, dbeta * gate.beta_slope, place.batch, place.first + index, block.head);
    drate += resets ? 0 : dlog * gate.step * (in.gates.rate_is_log ? gate.rate : 1);
    dbias += dg;
  }
  const float2 totals{warp_sum(drate), warp_sum(dbias)};
  if (lane() == 0) reinterpret_cast<float2*>(work.rate_terms)[blockIdx.x] = totals;
}

// dq and dk, summed over the value heads of a key head.
extern "C" __global__ void __launch_bounds__(kThreads)
    sf_plain_scan_key_gradients(const __grid_constant__ Params params) {
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const Workspace& work = params.work;
  const Block block(in, in.heads);
  block.each_token([&](int index) {
    const int64_t token = block.place.first + index;
    const KeyRow q(in, in.q, block.place.batch, token, block.head);
    const KeyRow k(in, in.k, block.place.batch, token, block.head);
    float dq[kLaneKeys] = {};
    float dk[kLaneKeys] = {};
#pragma unroll 1
    for (int member = 0; member < in.group(); ++member) {
      const int64_t row = (block.first + index) * in.value_heads + block.head * in.group() + member;
      const float beta = work.scalars[row].beta;
      const float r_dy = work.r_dy[row];
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        const int key = 32 * i + lane();
        if (key >= in.key_size) break;
        const float through_state = work.d_r[row][key] - (params.solves ? work.p_z[row][key] : 0);
        dq[i] += fmaf(k.elements[i], r_dy, work.p_dy[row][key]);
        dk[i] += fmaf(in.scale * q.elements[i], r_dy, beta * through_state);
      }
    }
    const auto finish = [&](const KeyRow& row, const float(&gradient)[kLaneKeys], float scale, const Operand<4>& to) {
      const float radial = in.normalize ? row.dot(gradient) : 0;
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if (32 * i + lane() >= in.key_size) break;
        const float value = scale * row.inverse_norm * fmaf(-radial, row.elements[i], gradient[i]);
        write(to, value, block.place.batch, token, block.head, 32 * i + lane());
      }
    };
    finish(q, dq, in.scale, call.dq);
    finish(k, dk, 1, call.dk);
  });
}

// The gradients of a head's parameters, summed in a fixed order by one warp.
extern "C" __global__ void __launch_bounds__(32)
    sf_plain_scan_parameter_gradients(const __grid_constant__ Params params) {
  const matrix_scan::Params& call = params.call;
  const Inputs& in = call.in;
  const int head = static_cast<int>(blockIdx.x);
  const int64_t slots = in.sequences.slots();
  float2 sums{};
  for (int64_t slot = lane(); slot < slots; slot += 32) {
    const float2 terms = reinterpret_cast<const float2*>(params.work.rate_terms)[slot * in.value_heads + head];
    sums = {sums.x + terms.x, sums.y + terms.y};
  }
  float dskip = 0;
  for (int value = lane(); value < in.value_size && call.dskip.data != nullptr; value += 32) {
    double sum = 0;
    for (int64_t slot = 0; slot < slots; ++slot) sum += params.work.skip_terms[slot * in.value_heads + head][value];
    dskip += static_cast<float>(sum);
    if (!call.skip_per_head) write(call.dskip, static_cast<float>(sum), head, value);
  }
  sums = {warp_sum(sums.x), warp_sum(sums.y)};
  dskip = warp_sum(dskip);
  if (lane() > 0) return;
  write(call.drate, sums.x, head);
  write(call.dbias, sums.y, head);
  if (call.skip_per_head) write(call.dskip, dskip, head);
}

}  // namespace sf::cuda::plain_scan
