// The small, bandwidth-bound kernels around the portable path's main ones.
#include "cuda/attention/portable/dq.cuh"
#include "cuda/common/chunk.cuh"

namespace sf::cuda::attention::portable {

// Fills RowSums, and clears what the backward kernel adds to.
template <HalfWidth T>
__device__ __forceinline__ void prepare(const PrepareParams& params) {
  const int64_t thread = int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x;
  for (int64_t i = thread; i < params.zero_bytes / 16; i += int64_t{gridDim.x} * kRowKernelThreads) {
    static_cast<uint4*>(params.zeros)[i] = {};
  }

  // Neighbouring blocks take the same rows of neighbouring heads, which lie side by side in the usual layout.
  constexpr int kRows = kRowKernelThreads / kPrepareLanes;
  const int head = blockIdx.x % params.heads;
  const int row = blockIdx.x / params.heads % params.blocks * kRows + threadIdx.x / kPrepareLanes;
  const int batch = blockIdx.x / params.heads / params.blocks;
  const bool inside = batch < params.batch && row < params.queries;
  const float lse = inside ? *params.lse.at<const float>(batch, row, head) : 0;
  float delta = 0;
  for (int column = 8 * (threadIdx.x % kPrepareLanes); inside && column < params.value_size;
       column += 8 * kPrepareLanes) {
    Chunk<T, 8> out;
    Chunk<T, 8> dout;
    out.load(params.out.at<const T>(batch, row, head), column);
    dout.load(params.dout.at<const T>(batch, row, head), column);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta = fmaf(out.floats()[i], dout.floats()[i], delta);
  }
  delta = quad_sum(delta + __shfl_xor_sync(kWholeWarp, delta, 4));
  if (!inside || threadIdx.x % kPrepareLanes != 0) return;

  const bool counts = lse != -kInfinity;
  if (counts && params.dlse.data != nullptr) delta -= *params.dlse.at<const float>(batch, row, head);
  const int64_t index = int64_t{batch * params.heads + head} * params.queries + row;
  params.sums.delta[index] = counts ? delta : 0;
  params.sums.lse[index] = counts ? lse * params.lse_factor : kInfinity;
}

// Scales and rounds a tile of the sum of dq, a patch to each warp.
template <HalfWidth T>
__device__ __forceinline__ void round_dq(const RoundParams& params) {
  const DqSum& sum = params.sum;
  const Work work = sum.tiling.locate(params.side, params.sequences, blockIdx.x);
  for_each_spare_row(params.side, params.sequences, sum.tiling.rows, work.place,
                     [&](int64_t row) { clear_row(params.dq, row, work.head, params.head_size); });
  if (work.first < 0) return;

  const RowSpan<int> slot = params.side.slot(work.sequence);
  const int tile = sum.tiling.number(params.side, work.sequence, work.head) + work.first / sum.tiling.rows;
  for (int index = threadIdx.x / 32; index < sum.tiling.rows / 16 * sum.patches; index += kTeamWarps) {
    const int strip = index / sum.patches;
    const int across = index % sum.patches;
    WarpTile<16, DqSum::kPatchColumns> patch;
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const float4 values = read_group(sum.patch(tile, sum.tiling.rows / 16, strip, across), group);
      float* target = patch.strips[0].values + 4 * group;
      target[0] = values.x, target[1] = values.y, target[2] = values.z, target[3] = values.w;
    }
    Rows columns = params.dq;
    columns.data = static_cast<T*>(columns.data) + across * DqSum::kPatchColumns;
    store_rows<T>(columns, slot, work.first + 16 * strip, work.head, params.head_size - across * DqSum::kPatchColumns,
                  patch, [&](int) { return params.scale; });
  }
}

template <HalfWidth T>
__device__ __forceinline__ void sum_parts(const PartSumParams& params) {
  const int64_t thread = int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x;
  int64_t rest = thread;
  const auto [batch, key, head, chunk] = params.chunks.take_from(rest);
  if (rest > 0) return;
  const int of_dk = params.gradients[0].size / 8;
  const PartSumParams::Gradient& gradient = params.gradients[chunk < of_dk ? 0 : 1];
  const int column = 8 * (chunk < of_dk ? chunk : chunk - of_dk);
  const int64_t first = thread / params.chunks.of[3] * params.parts;

  Floats<8> sum{};
  for (int part = 0; part < params.parts; ++part) {
    Chunk<T, 8> values;
    values.load(gradient.parts, (first + part) * gradient.size + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += values.floats()[i];
  }
  Chunk<T, 8>::store(sum, gradient.target.at<T>(batch, key, head), column);
}

#define SF_KERNELS(NAME, PARAMS, THREADS)                                          \
  extern "C" __global__ void __launch_bounds__(THREADS)                            \
      sf_attention_##NAME##_portable_bf16(const __grid_constant__ PARAMS params) { \
    NAME<BFloat16>(params);                                                        \
  }                                                                                \
  extern "C" __global__ void __launch_bounds__(THREADS)                            \
      sf_attention_##NAME##_portable_f16(const __grid_constant__ PARAMS params) {  \
    NAME<Float16>(params);                                                         \
  }
SF_KERNELS(prepare, PrepareParams, kRowKernelThreads)
SF_KERNELS(sum_parts, PartSumParams, kRowKernelThreads)
SF_KERNELS(round_dq, RoundParams, kTeamThreads)

// A sink is a key without a value, so its dS is -P delta. A block sums that over one head.
extern "C" __global__ void __launch_bounds__(kSinkThreads)
    sf_attention_sink_gradient_portable(const __grid_constant__ SinkGradientParams params) {
  __shared__ float of_warp[kSinkThreads / 32];
  const int head = blockIdx.x;
  const float sink = static_cast<const float*>(params.sinks.data)[head * params.sinks.strides[0]];
  const auto over_warp = [](float value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
    return value;
  };
  float sum = 0;
  for (int64_t i = threadIdx.x; i < int64_t{params.batch} * params.queries; i += kSinkThreads) {
    const int64_t batch = i / params.queries;
    const int64_t row = i % params.queries;
    const float lse = *params.lse.at<const float>(batch, row, head);
    const float delta = params.delta[(batch * params.heads + head) * params.queries + row];
    sum -= lse == -kInfinity ? 0 : expf(sink - lse) * delta;
  }
  sum = over_warp(sum);
  if (ptx::lane() == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = over_warp(of_warp[ptx::lane()]);
  if (threadIdx.x == 0) static_cast<float*>(params.dsinks.data)[head * params.dsinks.strides[0]] = sum;
}

// The flags of a cell, whose `rows` x `columns` units flags_of() judges. It stops once it has found all of `wanted`, so
// most cells of a bias or of a random mask cost one load.
template <class Unit, class FlagsOf>
__device__ __forceinline__ uint32_t scan_cell(const void* origin, int rows, int columns, int64_t row_bytes,
                                              int64_t column_bytes, uint32_t wanted, const FlagsOf& flags_of) {
  uint32_t found = 0;
  const auto look = [&](int first) {
    const uint32_t i = min(first + ptx::lane(), rows * columns - 1);
    const auto* unit = static_cast<const std::byte*>(origin) + i / columns * row_bytes + i % columns * column_bytes;
    return flags_of(__ldg(reinterpret_cast<const Unit*>(unit)));
  };
  found = __reduce_or_sync(kWholeWarp, look(0));
#pragma unroll 1
  for (int first = 32; first < rows * columns && found != wanted; first += 4 * 32) {
    found |= __reduce_or_sync(kWholeWarp, look(first) | look(first + 32) | look(first + 64) | look(first + 96));
  }
  return found;
}

// Fills a Summary, with a warp to a cell.
extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    sf_attention_summary_portable(const __grid_constant__ SummaryParams params) {
  constexpr uint32_t kSeen = Summary::kSomeSeen;
  constexpr uint32_t kMasked = Summary::kSomeMasked;
  const int64_t index = (int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x) / 32;
  int64_t rest = index;
  const auto cell = params.cells.take_from(rest);
  if (rest > 0) return;

  const Operand<4>& tensor = params.tensor;
  const int query = cell[2] * params.cell_queries;
  const int key = cell[3] * params.cell_keys;
  const int rows = min(params.cell_queries, params.queries - query);
  const int columns = min(params.cell_keys, params.keys - key);
  const int64_t offset =
      cell[0] * tensor.strides[0] + cell[1] * tensor.strides[1] + query * tensor.strides[2] + key * tensor.strides[3];
  const auto scan_elements = [&]<class Element>(uint32_t wanted, Element hidden) {
    return scan_cell<Element>(static_cast<const Element*>(tensor.data) + offset, rows, columns,
                              tensor.strides[2] * sizeof(Element), tensor.strides[3] * sizeof(Element), wanted,
                              [&](Element value) { return (value == hidden ? kMasked : kSeen) & wanted; });
  };

  uint32_t flags;
  if (params.source == SummaryParams::kMaskInChunks) {
    flags = scan_cell<uint4>(static_cast<const uint8_t*>(tensor.data) + offset, rows, columns / 16, tensor.strides[2],
                             16, kSeen | kMasked, [](uint4 v) {
                               constexpr uint32_t kAllTrue = 0x01010101;
                               return ((v.x | v.y | v.z | v.w) != 0 ? kSeen : 0) |
                                      ((v.x & v.y & v.z & v.w) != kAllTrue ? kMasked : 0);
                             });
  } else if (params.source == SummaryParams::kMask) {
    flags = scan_elements(kSeen | kMasked, uint8_t{0});
  } else if (tensor.type == FloatType::kFloat32) {
    flags = scan_elements(kSeen, -kInfinity);
  } else {
    flags = scan_elements(kSeen, static_cast<uint16_t>(tensor.type == FloatType::kFloat16 ? 0xfc00 : 0xff80));
  }
  if (ptx::lane() == 0) params.flags[index] = static_cast<uint8_t>(flags);
}

}  // namespace sf::cuda::attention::portable
