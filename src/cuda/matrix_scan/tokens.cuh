// Where sequences and chunks lie, and what a token's gates are.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/chunk.cuh"
#include "cuda/matrix_scan/params.hpp"

namespace sf::cuda::matrix_scan {

// The offset of the element or row that the leading indices name.
template <int kRank, class... Index>
__device__ __forceinline__ int64_t offset_of(const Operand<kRank>& tensor, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += static_cast<int64_t>(index) * tensor.strides[axis++]), ...);
  return offset;
}

template <class T, int kRank, class... Index>
__device__ __forceinline__ T* address_of(const Operand<kRank>& tensor, Index... index) {
  return static_cast<T*>(tensor.data) + offset_of(tensor, index...);
}

// One element of any float dtype, or `absent`.
template <int kRank, class... Index>
__device__ __forceinline__ float read(const Operand<kRank>& tensor, float absent, Index... index) {
  if (tensor.data == nullptr) return absent;
  AnyChunk<1> element;
  element.load(tensor, offset_of(tensor, index...));
  return element.floats(tensor)[0];
}

template <int kRank, class... Index>
__device__ __forceinline__ void write(const Operand<kRank>& tensor, float value, Index... index) {
  if (tensor.data != nullptr) AnyChunk<1>::store({value}, tensor, offset_of(tensor, index...));
}

__device__ __forceinline__ int64_t read_index(const void* data, int64_t offset, bool is_64_bit) {
  return is_64_bit ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
}

// Clamped, so that wrong bounds reach nothing outside the tensors.
__device__ __forceinline__ int64_t bound(const Sequences& all, int64_t index) {
  return min(max(read_index(all.bounds, index * all.bounds_stride, all.bounds_are_64_bit), int64_t{0}), all.length);
}

// The tokens of one chunk.
struct Place {
  int64_t slot;
  int64_t batch;
  int64_t first;
  int tokens;  // 0 or less for a slot that is not in use
  bool opens;  // its sequence
};

struct Sequence {
  int64_t batch;
  int64_t begin;
  int64_t length;
  int64_t first_slot;

  __device__ __forceinline__ Sequence(const Sequences& all, int64_t index) {
    const bool packed = all.bounds != nullptr;
    batch = packed ? 0 : index;
    begin = packed ? bound(all, index) : 0;
    length = packed ? max(bound(all, index + 1) - begin, int64_t{0}) : all.length;
    first_slot = packed ? begin / kChunk + index : index * ceil_div(all.length, kChunk);
  }

  __device__ __forceinline__ int chunks() const { return static_cast<int>(ceil_div(length, kChunk)); }

  __device__ __forceinline__ Place chunk(int64_t index) const {
    const int64_t left = index < 0 ? 0 : length - index * kChunk;
    return {first_slot + index, batch, begin + index * kChunk, static_cast<int>(min(left, int64_t{kChunk})),
            index == 0};
  }
};

// Some of a sequence's chunks. Late segments may be empty.
struct Segment {
  int first, count;
  int silent = 0;  // how many of them it only catches up on

  __device__ __forceinline__ Segment(int chunks, const Split& split, int index) {
    const int each = ceil_div(chunks, split.segments);
    first = min(index * each, chunks);
    count = min(each, chunks - first);
    if (split.lead > 0) {
      const int boundary = chunks * split.lead / Split::kShares;
      first = 0;
      count = index == 0 ? boundary : chunks;
      silent = index == 0 ? 0 : boundary;
    }
  }
};

__device__ __forceinline__ Place place_of_slot(const Sequences& all, uint32_t slot) {
  uint32_t low = 0;
  if (all.bounds == nullptr) {
    low = slot / static_cast<uint32_t>(ceil_div(all.length, kChunk));
  } else {
    for (auto high = static_cast<uint32_t>(all.count); high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      (bound(all, middle) / kChunk + middle <= slot ? low : high) = middle;
    }
  }
  const Sequence sequence(all, low);
  return sequence.chunk(slot - sequence.first_slot);
}

// One element of any float dtype, on its way in. Nothing waits for the load until get() is called, so that many can be
// under way at once.
class Incoming {
 public:
  template <int kRank, class... Index>
  __device__ __forceinline__ explicit Incoming(const Operand<kRank>& tensor, Index... index) {
    const int64_t offset = offset_of(tensor, index...);
    const bool is_wide = tensor.type == FloatType::kFloat32;
    if (tensor.data != nullptr && is_wide) wide_ = static_cast<const uint32_t*>(tensor.data)[offset];
    if (tensor.data != nullptr && !is_wide) half_ = static_cast<const uint16_t*>(tensor.data)[offset];
  }

  template <int kRank>
  __device__ __forceinline__ float get(const Operand<kRank>& tensor, float absent) const {
    const float wide = __uint_as_float(half_ << 16 | wide_);
    const float half = ptx::to_float(Float16{static_cast<uint16_t>(half_)});
    return tensor.data == nullptr ? absent : tensor.type == FloatType::kFloat16 ? half : wide;
  }

 private:
  uint32_t half_ = 0;
  uint32_t wide_ = 0;
};

struct GateInputs {
  Incoming g, bias, beta, rate;

  __device__ __forceinline__ GateInputs(const Gates& gates, int64_t batch, int64_t token, int head)
      : g(gates.g, batch, token, head),
        bias(gates.bias, head),
        beta(gates.beta, batch, token, head),
        rate(gates.rate, head) {}
};

struct Gate {
  float rate, step, beta;
  float step_slope;  // d step / d g
  float beta_slope;  // d beta / d its input

  __device__ __forceinline__ Gate(const Gates& gates, int64_t batch, int64_t token, int head)
      : Gate(gates, GateInputs(gates, batch, token, head)) {}

  __device__ __forceinline__ Gate(const Gates& gates, const GateInputs& inputs) {
    const float raw = inputs.g.get(gates.g, 0) + inputs.bias.get(gates.bias, 0);
    const float raw_beta = inputs.beta.get(gates.beta, 1);
    rate = inputs.rate.get(gates.rate, 1);
    if (gates.rate_is_log) rate = -ptx::exp2(rate * kLog2E);
    const float free = gates.softplus ? softplus(raw) : raw;
    step = free < gates.least ? gates.least : free > gates.most ? gates.most : free;
    step_slope = step != free ? 0 : gates.softplus ? sigmoid(raw) : 1;
    const bool squashed = gates.sigmoid_gain != 0;
    beta = gates.beta_is_step ? step : squashed ? gates.sigmoid_gain * sigmoid(raw_beta) : raw_beta;
    beta_slope = squashed ? beta * sigmoid(-raw_beta) : 1;
  }

  __device__ __forceinline__ float log2_decay() const { return rate * step * kLog2E; }
};

// Those of the two neighbouring tokens that a lane has when a warp takes a chunk. Tokens past the end repeat the last.
struct LaneGates {
  GateInputs of[2];

  __device__ __forceinline__ LaneGates(const Gates& gates, const Place& place, int head)
      : of{{gates, place.batch, token(place, 0), head}, {gates, place.batch, token(place, 1), head}} {}

  static __device__ __forceinline__ int64_t token(const Place& place, int which) {
    return place.first + min(static_cast<int>(threadIdx.x % 32) * 2 + which, place.tokens - 1);
  }
};

// combine() over the lanes up to this one.
template <class Value, class Combine>
__device__ __forceinline__ Value scan_lanes(Value value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Value earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace sf::cuda::matrix_scan
