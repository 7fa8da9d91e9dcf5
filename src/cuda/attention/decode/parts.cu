// Attention for a few query rows over many keys, which costs one read of the keys and values.
//
// All four warps copy tiles into a ring of stages. They share a tile's arithmetic by rows where there are enough, and
// otherwise by keys, 16 at a time, each with a softmax of its own; those meet in shared memory at the end of a part.
#include "cuda/attention/decode/merge.cuh"
#include "cuda/attention/decode/schedule.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/ptx/warpgroup.cuh"

namespace sf::cuda::attention::decode {

constexpr int kSliceKeys = 16;

using ptx::lane;
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / 32); }

// A stage is a tile of keys and then one of values. Rows are swizzled in 16-byte pieces, for ldmatrix.
template <int kWidth>
struct Stage {
  static constexpr int kKeys = tile_keys(kWidth);
  static constexpr int kValuesOffset = kStageBytes / 2;

  // Of one of the first eight pieces of the row that lies `key` after the one at `rows`, where key is under 8.
  static __device__ __forceinline__ uint32_t address(uint32_t rows, uint32_t key, uint32_t piece) {
    return (rows + key * 2 * kWidth + piece * 16) ^ key * 16;
  }
};

// One row of a part.
struct Row {
  int query;  // within the sequence
  int head;

  __device__ __forceinline__ Row(const Params& params, const Part& part, int row)
      : query(static_cast<int>(params.group.quotient(part.first_row + row))),
        head(static_cast<int>(part.kv_head * params.group.value + params.group.remainder(part.first_row + row))) {}
};

// A row of k and v.
struct Place {
  int item = 0;
  int row = 0;
};

// Where a row of a sequence's slot lies, which is elsewhere if the slot is made of pages.
__device__ __forceinline__ Place place_of(const Params& params, int sequence, Place in_slot) {
  if (!params.sequences.pages) return in_slot;
  return {params.sequences.pages.page(sequence, static_cast<int>(params.page_size.quotient(in_slot.row))),
          static_cast<int>(params.page_size.remainder(in_slot.row))};
}

// Copies a part's tiles in turn. Each lane finds one key of its warp's share, a tile ahead, and tells the others.
template <int kWidth>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, const Part& part)
      : params_(params), part_(part), tile_(part.key_begin) {
    locate();
  }

  __device__ __forceinline__ void copy_next(uint32_t stage) {
    if (tile_ < part_.key_end) part_.passing ? copy<true>(stage) : copy<false>(stage);
    ptx::commit_copies();
    tile_ += Stage<kWidth>::kKeys;
    locate();
  }

 private:
  static constexpr int kWarpKeys = Stage<kWidth>::kKeys / kWarps;

  // Eight lanes share a key. Those past the part's end become zeros, and their memory is not touched.
  template <bool kPassing>
  __device__ __forceinline__ void copy(uint32_t stage) const {
    const auto start = [](uint32_t target, const void* source, bool present) {
      if constexpr (kPassing) {
        ptx::copy_passing_async(target, source, present);
      } else {
        ptx::copy_async<16>(__cvta_shared_to_generic(target), source, present);
      }
    };
    const int first_key = warp() * kWarpKeys;
    const int keys = part_.key_end - tile_ - first_key;
    const int column = lane() % 8 * 8;
    const uint16_t* own_k = params_.k.at<uint16_t>(place_.item, place_.row, part_.kv_head);
    const uint16_t* own_v = params_.v.at<uint16_t>(place_.item, place_.row, part_.kv_head);
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / 4; ++pass) {
      const int key = 4 * pass + lane() / 8;
      const uint16_t* k = from_lane(own_k, key) + column;
      const uint16_t* v = from_lane(own_v, key) + column;
      const uint32_t target =
          Stage<kWidth>::address(stage + first_key * 2 * kWidth, pass % 2 * 4 + lane() / 8, lane() % 8) +
          pass / 2 * 8 * 2 * kWidth;
#pragma unroll
      for (int line = 0; line < kWidth; line += 64) {
        start(target + 2 * line, k + line, key < keys && line + column < params_.head_size);
      }
#pragma unroll
      for (int line = 0; line < kWidth; line += 64) {
        start(target + Stage<kWidth>::kValuesOffset + 2 * line, v + line,
              key < keys && line + column < params_.value_size);
      }
    }
  }

  static __device__ __forceinline__ const uint16_t* from_lane(const uint16_t* address, int source) {
    return reinterpret_cast<const uint16_t*>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(address), source));
  }

  __device__ __forceinline__ void locate() {
    const int key = tile_ + warp() * kWarpKeys + lane() % kWarpKeys;
    if (key < part_.key_end) place_ = place_of(params_, part_.sequence, {part_.keys.batch, part_.keys.first + key});
  }

  const Params& params_;
  const Part& part_;
  int tile_;  // the first key of the next
  Place place_;
};

// Where warps leave their results at the end of a part, in place of the stages.
template <int kWidth>
struct Results {
  float sums[kItemRows][kWidth + 8];
  Totals totals[kItemRows];
};

// A warp's 16 rows. In mma's layout a lane has two of them, 8 apart, and two neighbouring columns of every 8.
template <class T, int kWidth>
class WarpRows {
 public:
  // Rows past the part's last repeat it.
  __device__ __forceinline__ WarpRows(const Params& params, const Part& part, int first_row)
      : params_(params), part_(part), first_row_(first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = own_row(half);
      const T* q = params.q.at<T>(part.queries.batch, part.queries.first + row.query, row.head) + own_column();
#pragma unroll
      for (int column = 0; column < kWidth; column += 8) {
        q_[column / 16][column / 8 % 2 * 2 + half] =
            column < params.head_size ? *reinterpret_cast<const uint32_t*>(q + column) : 0;
      }
      begin_[half] = band().key_begin(row.query);
      end_[half] = min(band().key_end(row.query), part.key_end);
    }
  }

  // `slice` is the shared address of the 16 keys from `first_key`.
  __device__ __forceinline__ void attend(uint32_t slice, int first_key) {
    // Even and odd steps are summed apart, which halves the chain of dependent products.
    float products[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      uint32_t k[4];
      ptx::load_matrices<false>(k, slice + offset_of(step, lane() / 16, lane() / 8 % 2));
      ptx::mma<T>(products[step % kChains][0], q_[step], k[0], k[1]);
      ptx::mma<T>(products[step % kChains][1], q_[step], k[2], k[3]);
    }
    Floats<4> scores[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float product = products[0][i / 4][i % 4] + (kChains > 1 ? products[1][i / 4][i % 4] : -0.0F);
      scores[i % 4 / 2][i / 4 * 2 + i % 2] = params_.scale * product;
    }

    const int key = first_key + own_column();
    if (params_.shapes_scores) {
      shape(scores[0], own_row(0), key);
      shape(scores[1], own_row(1), key);
    }
    uint32_t weights[4];
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<4>& own = scores[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (key + key_offset(i) < begin_[half] || key + key_offset(i) >= end_[half]) own[i] = -kInfinity;
      }
      rescale[half] = exponentiate(own, totals_[half]);
      weights[half] = ptx::pack<T>(own[0], own[1]);
      weights[2 + half] = ptx::pack<T>(own[2], own[3]);
    }
    if (__any_sync(kWholeWarp, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums_[i / 4][i % 4] *= rescale[i % 4 / 2];
    }

#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      uint32_t v[4];
      ptx::load_matrices<true>(v, slice + Stage<kWidth>::kValuesOffset + offset_of(step, lane() / 8 % 2, lane() / 16));
      ptx::mma<T>(sums_[2 * step], weights, v[0], v[1]);
      ptx::mma<T>(sums_[2 * step + 1], weights, v[2], v[3]);
    }
  }

  __device__ __forceinline__ void leave(Results<kWidth>& results) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + lane() / 4;
      totals_[half].sum += __shfl_xor_sync(kWholeWarp, totals_[half].sum, 1);
      totals_[half].sum += __shfl_xor_sync(kWholeWarp, totals_[half].sum, 2);
      if (first_row_ + row >= part_.rows) continue;
      if (own_column() == 0) results.totals[warp() * kWarpRows + row] = totals_[half];
      auto* pairs = reinterpret_cast<float2*>(results.sums[warp() * kWarpRows + row] + own_column());
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) pairs[4 * i] = {sums_[i][2 * half], sums_[i][2 * half + 1]};
    }
  }

 private:
  static constexpr int kChains = kWidth < 256 ? 2 : 1;

  // Of this lane's row of an 8 x 8 matrix, in one of the four that a step of 16 columns takes from a slice.
  static __device__ __forceinline__ uint32_t offset_of(int step, int key_half, int column_half) {
    return Stage<kWidth>::address(8 * key_half * 2 * kWidth, lane() % 8, step % 4 * 2 + column_half) + step / 4 * 128;
  }

  static __device__ __forceinline__ int own_column() { return lane() % 4 * 2; }
  static __device__ __forceinline__ int key_offset(int score) { return score / 2 * 8 + score % 2; }

  __device__ __forceinline__ Row own_row(int half) const {
    const int row = first_row_ + 8 * half + static_cast<int>(ptx::fresh_thread_index() % 32 / 4);
    return {params_, part_, min(row, part_.rows - 1)};
  }
  __device__ __forceinline__ Band<int> band() const { return {params_.reach, part_.queries.length, part_.keys.length}; }

  // What the options add to a row's scaled products. Scores that the mask hides become -inf.
  __device__ __forceinline__ void shape(Floats<4>& scores, Row row, int key) const {
    if (params_.softcap != 0) {
#pragma unroll
      for (float& score : scores) score = params_.softcap * tanhf(__fdividef(score, params_.softcap));
    }
    const auto offset = [&](const Operand<4>& tensor, int i) {
      const int column = part_.keys.first + min(key + key_offset(i), part_.key_end - 1);
      return part_.queries.batch * tensor.strides[0] + row.head * tensor.strides[1] +
             (part_.queries.first + row.query) * tensor.strides[2] + column * tensor.strides[3];
    };
    if (const Operand<4>& bias = params_.bias; bias.data != nullptr) {
      AnyChunk<1> terms[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) terms[i].load(bias, offset(bias, i));
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] += terms[i].floats(bias)[0];
    }
    if (const Operand<2>& slopes = params_.slopes; slopes.data != nullptr) {
      const float slope =
          static_cast<const float*>(slopes.data)[part_.sequence * slopes.strides[0] + row.head * slopes.strides[1]];
      const int distance = band().position(row.query) - key;
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] -= slope * static_cast<float>(abs(distance - key_offset(i)));
    }
    if (const Operand<4>& mask = params_.mask; mask.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (static_cast<const uint8_t*>(mask.data)[offset(mask, i)] == 0) scores[i] = -kInfinity;
      }
    }
  }

  // Turns scores into weights, and returns the factor for what was summed with the earlier ones.
  static __device__ __forceinline__ float exponentiate(Floats<4>& scores, Totals& totals) {
    float maximum = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, 1));
    maximum = fmaxf(fmaxf(maximum, totals.maximum), __shfl_xor_sync(kWholeWarp, maximum, 2));
    const float rescale = weight_of(totals.maximum, maximum);
    totals = {maximum, totals.sum * rescale};
#pragma unroll
    for (float& score : scores) totals.sum += score = weight_of(score, maximum);
    return rescale;
  }

  const Params& params_;
  const Part& part_;
  int first_row_;
  int begin_[2], end_[2];  // the keys that each row sees
  uint32_t q_[kWidth / 16][4];
  float sums_[kWidth / 8][4] = {};
  Totals totals_[2] = {{-kInfinity, 0}, {-kInfinity, 0}};  // until the end, a sum is of this lane's columns
};

// Joins the warps' results. They are the output if the item has no other part.
template <int kWidth>
__device__ __forceinline__ void write_part(const Params& params, const Part& part, const Results<kWidth>& results,
                                           int rows_at_once) {
  constexpr int kRowThreads = kWidth / 4;
  const Workspace& work = params.work;
  const uint32_t thread = ptx::fresh_thread_index();
  const int column = static_cast<int>(thread % kRowThreads * 4);
  if (column >= params.value_size) return;
#pragma unroll 1
  for (int index = static_cast<int>(thread / kRowThreads); index < part.rows; index += kThreads / kRowThreads) {
    const auto of_warp = [&](int copy) -> Partial {
      return {*reinterpret_cast<const float4*>(results.sums[copy] + column), results.totals[copy]};
    };
    Partial result = of_warp(index);
    Partial others[kWarps - 1];
#pragma unroll
    for (int i = 1; i < kWarps; ++i) {
      if (index + i * rows_at_once < kItemRows) others[i - 1] = of_warp(index + i * rows_at_once);
    }
    result.add(others);
    const Row row(params, part, index);
    const int query = part.queries.first + row.query;
    const int output_row = (part.queries.batch * params.sequences.queries.rows + query) * params.heads + row.head;
    const int first =
        params.splits > 0 ? output_row : part.first_slot * work.stride + part.kv_head * params.item_rows + index;
    if (work.parts != nullptr && part.index == 0 && column == 0) {
      work.parts[output_row] = {first, part.count};
    }
    if (part.count == 1) {
      result.add_sink(params, row.head);
      result.finish(params, {params, part.queries.batch, query, row.head, column});
    } else {
      const int64_t part_row = first + int64_t{part.index} * work.stride;
      *reinterpret_cast<float4*>(work.sums + part_row * params.value_size + column) = result.sums;
      if (column == 0) work.totals[part_row] = result.totals;
    }
  }
}

// `meanwhile` runs while the first tile is on its way.
template <class T, int kWidth, class Meanwhile>
__device__ __forceinline__ void run_part(const Params& params, const Part& part, unsigned char* memory,
                                         const Meanwhile& meanwhile) {
  constexpr int kKeys = Stage<kWidth>::kKeys;
  static_assert(sizeof(Results<kWidth>) <= kSharedBytes);
  const auto stages = static_cast<uint32_t>(__cvta_generic_to_shared(memory));
  Loader<kWidth> loader(params, part);
#pragma unroll 1
  for (int stage = 0; stage < params.lookahead; ++stage) loader.copy_next(stages + stage * kStageBytes);
  meanwhile();

  const int log2_row_warps = part.rows <= kWarpRows ? 0 : part.rows <= 2 * kWarpRows ? 1 : 2;
  const int rows_at_once = kWarpRows << log2_row_warps;
  WarpRows<T, kWidth> rows(params, part, warp() * kWarpRows & (rows_at_once - 1));
  const int first_slice = (warp() >> log2_row_warps) * kSliceKeys;
  const int slice_step = (kWarps >> log2_row_warps) * kSliceKeys;
  int stage = 0;
#pragma unroll 1
  for (int tile = part.key_begin; tile < part.key_end; tile += kKeys) {
    if (params.lookahead > 1) {
      ptx::wait_for_copy_groups<1>();
    } else {
      ptx::wait_for_copy_groups<0>();
    }
    __syncthreads();  // this tile has arrived, and the one before has been used
    loader.copy_next(stages + (stage + params.lookahead) % kStages * kStageBytes);
#pragma unroll 1
    for (int key = first_slice; key < min(kKeys, part.key_end - tile); key += slice_step) {
      rows.attend(stages + stage * kStageBytes + key * 2 * kWidth, tile + key);
    }
    stage = stage + 1 < kStages ? stage + 1 : 0;
  }

  auto& results = *reinterpret_cast<Results<kWidth>*>(memory);
  __syncthreads();
  rows.leave(results);
  __syncthreads();
  write_part(params, part, results, rows_at_once);
}

// The schedule reads them only after some hundred instructions. L2 is where writers meet too, so this need not wait.
__device__ __forceinline__ void prefetch_lengths(const Params& params) {
  const IndexTable& lengths = params.sequences.keys.ends;
  if (!lengths || threadIdx.x >= params.sequences.count) return;
  const int64_t offset = threadIdx.x * lengths.strides[0] * (lengths.is_int64 != 0 ? 8 : 4);
  ptx::prefetch_to_l2(static_cast<const char*>(lengths.data) + offset);
}

// Memory would stand idle while blocks find their shares. Whatever its length, a sequence is likely to use its first
// keys, so each block brings a tile of those into L2 meanwhile, for whichever block gets it.
template <int kWidth>
__device__ __forceinline__ void prefetch_first_keys(const Params& params) {
  constexpr int kLines = kWidth / 64;  // of a row
  const uint32_t share = params.kv_heads.quotient(blockIdx.x);
  const uint32_t kv_head = params.kv_heads.remainder(blockIdx.x);
  const int sequence = static_cast<int>(params.sequence_count.remainder(share)) * params.head_start;
  const int key = static_cast<int>(params.sequence_count.quotient(share) * tile_keys(kWidth) + threadIdx.x / kLines);
  const int column = static_cast<int>(threadIdx.x % kLines * 64);
  const Side<int>& keys = params.sequences.keys;
  if (key >= keys.rows) return;
  const int item = keys.items ? keys.items.read(0, keys.batch - 1, sequence) : sequence;
  const Place place = place_of(params, sequence, {item, key});
  if (column < params.head_size) ptx::prefetch_to_l2(params.k.at<uint16_t>(place.item, place.row, kv_head) + column);
  if (column < params.value_size) ptx::prefetch_to_l2(params.v.at<uint16_t>(place.item, place.row, kv_head) + column);
}

template <class T, int kWidth>
__device__ __forceinline__ void run_share(const Params& params) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ Schedule<tile_keys(kWidth)> schedule;
  __shared__ Part parts[2];
  prefetch_lengths(params);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (params.head_start > 0) prefetch_first_keys<kWidth>(params);
  const bool moves = schedule.start(params);
  if (moves) schedule.next(params, parts[0]);
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; parts[turn].rows > 0; turn ^= 1) {
    const auto find_next = [&] {
      if (threadIdx.x == 0) schedule.next(params, parts[turn ^ 1]);
    };
    run_part<T, kWidth>(params, parts[turn], memory, find_next);
    __syncthreads();
  }
}

#define SF_DECODE_KERNEL(DTYPE, T, WIDTH)                                             \
  extern "C" __global__ void __launch_bounds__(kThreads, 2)                           \
      sf_attention_decode_##DTYPE##_d##WIDTH(const __grid_constant__ Params params) { \
    run_share<T, WIDTH>(params);                                                      \
  }

#define SF_DECODE_KERNELS(DTYPE, T) \
  SF_DECODE_KERNEL(DTYPE, T, 64) SF_DECODE_KERNEL(DTYPE, T, 128) SF_DECODE_KERNEL(DTYPE, T, 256)

// Queries and sums of 256 columns fill the registers, and a few addresses, used once a tile, may not fit.
// MAY_SPILL _d256
SF_DECODE_KERNELS(bf16, BFloat16)
SF_DECODE_KERNELS(f16, Float16)

}  // namespace sf::cuda::attention::decode
