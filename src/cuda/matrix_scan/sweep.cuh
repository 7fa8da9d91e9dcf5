// What the kernels that carry a state from chunk to chunk share.
//
// The columns of a state evolve on their own, so a block takes one panel of 64 values. Its first warpgroup holds that
// part of the state transposed, values by keys, in accumulators. Every product of a chunk then has its left operand in
// registers, and the chain from one chunk to the next never leaves them. The others serve it: see Ring.
#pragma once

#include <type_traits>

#include "cuda/matrix_scan/precision.cuh"
#include "cuda/matrix_scan/ring.cuh"

namespace sf::cuda::matrix_scan {

// Where a block's part of a state lies in global memory.
struct StatePlace {
  float* origin;  // null if nowhere
  int64_t key_stride, value_stride;
  int keys, values;

  // visit(element, its place), for those of a panel of keys that have one.
  template <class Visit>
  __device__ __forceinline__ void for_each(Sums& sums, int panel, const Visit& visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int left = own_row(half) < values ? keys - panel * kChunk : 0;
      float* pair = origin + own_row(half) * value_stride + (panel * kChunk + own_column()) * key_stride;
#pragma unroll
      for (int key = 0; key < kChunk; key += 8, pair += 8 * key_stride) {
        if (key < left) {
          visit(sums.values[key / 2 + 2 * half], pair[0]);
          visit(sums.values[key / 2 + 2 * half + 1], pair[key_stride]);
        }
      }
    }
    __syncwarp();
  }
};

// A block's part of a state, or of a state's gradient. Work that most chunks do without is a loop over the panels, to
// keep the code small; the rest is unrolled.
template <int kPanels>
struct State {
  static constexpr bool kWide = kPanels > 2;  // it fills half the registers

  // Whether a step takes one product at a time, in the order that needs the fewest registers.
  static constexpr bool kSerial = kWide || !kHopperPath;

  Sums panels[kPanels];

  // visit(element, value, key), where `value` counts within the block's panel.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      panels[panel].for_each([&](float& element, int half, int column) {
        visit(element, own_row(half), panel * kChunk + own_column() + column);
      });
    }
  }

  // panels[index], which registers cannot be asked for.
  __device__ __forceinline__ Sums select(int index) const {
    Sums result = panels[0];
#pragma unroll
    for (int panel = 1; panel < kPanels; ++panel) choose(result, panels[panel], panel == index);
    return result;
  }

  static __device__ __forceinline__ void choose(Sums& target, const Sums& other, bool takes) {
    target.for_each(other, [&](float& element, float offered, int, int) { element = takes ? offered : element; });
  }

  // Changes nothing if there is no such place.
  __device__ __forceinline__ void load(const StatePlace& place) {
    if (place.origin == nullptr) return;
#pragma unroll 1
    for (int index = 0; index < kPanels; ++index) {
      Sums loaded{};
      place.for_each(loaded, index, [](float& element, const float& stored) { element = stored; });
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) choose(panels[panel], loaded, panel == index);
    }
  }

  __device__ __forceinline__ void store(const StatePlace& place) const {
    if (place.origin == nullptr) return;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      Sums sums = select(panel);
      place.for_each(sums, panel, [](const float& element, float& stored) { stored = element; });
    }
  }

  __device__ __forceinline__ void scale(float factor) {
    for_each([&](float& element, int, int) { element *= factor; });
  }

  // Starts result = rounded(state) * tiles^T, a product for each panel, and shows keep(rounded, panel) each operand.
  // There are registers for two at a time.
  template <HalfWidth T, class Keep>
  __device__ __forceinline__ void start_reading(Sums& result, const Tile<T>* tiles, const Keep& keep) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (kWide && panel > 0) finish<0>();
      Rounded<T> pairs = rounded<T>(panels[panel]);
      keep(pairs, panel);
      if constexpr (kWide) __syncwarp();  // or ptxas puts off keep()'s stores, and holds all four operands for them
      start_panel_product(result, pairs, tiles[panel].rows(), panel);
    }
  }

  template <HalfWidth T>
  __device__ __forceinline__ void start_reading(Sums& result, const Tile<T>* tiles) {
    start_reading(result, tiles, [](const Rounded<T>&, int) {});
  }

  // Starts state += left * tiles, with a tile of tokens by keys for each panel.
  template <HalfWidth T, bool kSplit>
  __device__ __forceinline__ void start_adding(Parts<T, kSplit> left, const auto* tiles) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) left.start_adding(panels[panel], tiles[panel].columns());
  }

  // The same from sums, in one part or in two.
  template <HalfWidth T, class Flag>
  __device__ __forceinline__ void start_adding(const Sums& left, const Tile<T>* tiles, Flag split) {
    if constexpr (AtRunTime<Flag>) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        if (part == 0 || split) {
          start_adding(Parts<T, false>(part == 0 ? left : residual<T>(left)), tiles);
          finish<0>(*this);
        }
      }
    } else {
      start_adding(Parts<T, Flag::value>(left), tiles);
    }
  }

  // The delta rule's step for one chunk, as step(whether to split operands). It reads the state rounded, in any chunk,
  // since the gradients cancel only if they see what the sweeps saw. So where an error would last, what the rounding
  // took goes through the chunk apart: state -= (((residual K^T) * before) T * after) K.
  template <HalfWidth T, class Step>
  __device__ __forceinline__ void solve(Precision precision, const Tile<T>* k, const float* before, auto inverse,
                                        const float* after, const Step& step) {
    if constexpr (!kSerial) {
      if (precision == Precision::kPlain) return step(std::false_type{});
    }
    // A serial step has no registers for it, so there it waits in memory.
    std::conditional_t<kSerial, volatile uint32_t, uint32_t> correction[Sums::kCount / 2];
    if (precision == Precision::kFull) {
      Sums sums{};
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        start_adding_product(sums, rounded<T>(residual<T>(select(panel))), k[panel].rows());
        finish<0>(sums);
      }
      start_product(sums, rounded<T>(ColumnNumbers(before).times(sums)), inverse);
      finish<0>(sums);
      const Rounded<T> found = rounded<T>(ColumnNumbers(after).times(sums, -1));
#pragma unroll
      for (int i = 0; i < Sums::kCount / 2; ++i) correction[i] = found.pairs[i / 4][i % 4];
    }
    if constexpr (kSerial) {
      step(precision != Precision::kPlain);
    } else {
      step(std::true_type{});
    }
    if (precision == Precision::kFull) {
      Parts<T, false> found;
#pragma unroll
      for (int i = 0; i < Sums::kCount / 2; ++i) found.high.pairs[i / 4][i % 4] = correction[i];
      start_adding(found, k);
      finish<0>(*this);
    }
  }

  // Whether a sweep keeps what the gradients need: all but a summary do, and a wide state has none.
  static __device__ __forceinline__ bool keeps(const Params& params) { return kWide || params.sweep.summarizes == 0; }

  // `residuals` are over [key panel][S, D], and start at the one that this is.
  template <HalfWidth T>
  __device__ __forceinline__ void keep_residuals(Residuals* residuals) const {
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) store_residuals<T>(residuals[2 * panel], select(panel));
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) panels[panel].pin();
  }
};

// SSD's D for a thread's two values.
__device__ __forceinline__ RowPair skip_of(const Params& params, int head, int panel) {
  const auto at = [&](int half) {
    return read(params.skip, 0, head, min(panel * kChunk + own_row(half), params.in.value_size - 1));
  };
  return {{at(0), at(1)}};
}

// Which part of the work a block has. Panels vary fastest, then heads: neighbours share their loads in L2.
struct Share {
  int panel, head, segment;
  int64_t sequence;
  bool reverses;

  __device__ __forceinline__ Share(uint32_t block, const Params& params, uint32_t panels, bool reverses)
      : panel(block % panels),
        head(block / panels % params.in.value_heads),
        segment(block / panels / params.in.value_heads % params.split.segments),
        sequence(block / panels / params.in.value_heads / params.split.segments),
        reverses(reverses) {}

  __device__ __forceinline__ int64_t stream(const Inputs& in) const { return sequence * in.value_heads + head; }

  __device__ __forceinline__ StatePlace in_tensor(const Operand<4>& tensor, const Inputs& in) const {
    float* origin = tensor.data == nullptr ? nullptr : address_of<float>(tensor, sequence, head, 0, panel * kChunk);
    return {origin, tensor.strides[2], tensor.strides[3], in.key_size, in.value_size - panel * kChunk};
  }

  __device__ __forceinline__ StatePlace in_summary(const Params& params) const {
    const Inputs& in = params.in;
    const int64_t row = params.split.summary(stream(in), segment, reverses) * in.value_size + panel * kChunk;
    return {params.work.segment_states + row * in.key_size, 1, in.key_size, in.key_size,
            in.value_size - panel * kChunk};
  }

  // The state that the block starts from.
  __device__ __forceinline__ StatePlace start(const Params& params) const {
    if (params.split.links()) return in_summary(params);
    return in_tensor(reverses ? params.dfinal_state : params.initial_state, params.in);
  }
};

// A block's chunks, in the order that it meets them.
struct Range {
  int count;
  int silent;   // the first so many have no outputs
  bool closes;  // its sequence

  __device__ __forceinline__ Range(const Params& params, const Share& share)
      : reverses_(share.reverses), heads_(params.in.value_heads) {
    const Sequence sequence(params.in.sequences, share.sequence);
    const Segment segment(sequence.chunks(), params.split, share.segment);
    count = ptx::uniform(segment.count);
    silent = ptx::uniform(segment.silent);
    closes = segment.first + count == sequence.chunks();
    earliest_ = sequence.chunk(segment.first);
    latest_tokens_ = sequence.chunk(segment.first + count - 1).tokens;
    earliest_record_ = static_cast<uint32_t>(earliest_.slot * heads_ + share.head);
  }

  // Without a slot. An item before the first has no tokens.
  __device__ __forceinline__ Place operator[](int item) const {
    const int tokens = item < 0 ? 0 : chunk(item) == count - 1 ? latest_tokens_ : kChunk;
    return {.batch = earliest_.batch, .first = earliest_.first + int64_t{chunk(item)} * kChunk, .tokens = tokens};
  }

  // The chunk's and head's index in the workspace.
  __device__ __forceinline__ uint32_t record(int item) const { return earliest_record_ + chunk(item) * heads_; }

 private:
  __device__ __forceinline__ int chunk(int item) const { return reverses_ ? count - 1 - item : item; }

  bool reverses_;
  int heads_;
  Place earliest_;
  int latest_tokens_;
  uint32_t earliest_record_;
};

// Loads a range's chunks in turn, with queries from item `first_query` on. Panels past the last of v load as zeros.
template <HalfWidth T, int kPanels, bool kSolves>
class Feed {
 public:
  __device__ __forceinline__ Feed(const Params& params, const Share& share, const Range& range, int first_query)
      : params_(params),
        share_(share),
        range_(range),
        key_head_(share.head / params.group),
        first_query_(first_query) {}

  __device__ __forceinline__ void load(auto& stage, int item) {
    if (kHopperPath && kSolves && item % 32 == 0 && !params_.sweep.prepares) look_ahead(item);
    const bool trims = is_trimmed(item);
    Loader::start(trims ? stage.untrimmed : stage.landed, [&](Loader& loader) { list(loader, stage, item); });
    if (trims) {  // at most once in a range
      stage.untrimmed.wait(0);
      Loader::trim(stage.k, 2 * kPanels + (share_.reverses && !kSolves ? 2 : 1), range_[item].tokens);
      if (item >= first_query_) ptx::named_arrive(kTrimBarrier, 2 * kGroupThreads);
      if (Loader::leads()) stage.landed.arrive();
    }
    if constexpr (!kHopperPath) {
      if (item + 1 < range_.count) list(Prefetcher(), stage, item + 1);
    }
  }

  // For the scorers, so that they hear from each thread that trimmed and not only, through `landed`, from one.
  __device__ __forceinline__ void wait_for_trim(int item) const {
    if (is_trimmed(item)) ptx::named_wait(kTrimBarrier, 2 * kGroupThreads);
  }

 private:
  static constexpr int kTrimBarrier = 4;

  __device__ __forceinline__ bool is_trimmed(int item) const {
    return kHopperPath && range_[item].tokens < kChunk && params_.in.sequences.bounds != nullptr;
  }

  __device__ __forceinline__ void list(auto&& copier, auto& stage, int item) const {
    const Inputs& in = params_.in;
    const Maps& maps = params_.maps;
    const Place place = range_[item];
    const uint32_t record = range_.record(item);
#pragma unroll(kHopperPath ? kPanels : 1)
    for (int panel = 0; panel < kPanels; ++panel) {
      copier.panel(stage.k[panel], in.k, maps.k, place, key_head_, panel, in.key_size);
      if (item >= first_query_) copier.panel(stage.q[panel], in.q, maps.q, place, key_head_, panel, in.key_size);
    }
    copier.panel(stage.values, share_.reverses ? params_.dout : in.v, share_.reverses ? maps.dout : maps.v, place,
                 share_.head, share_.panel, in.value_size);
    if (can_prepare(kPanels, kHopperPath) && params_.sweep.prepares) return;
    copier.whole(&stage.scalars, params_.work.scalars + record);
    if constexpr (kSolves) {
      copier.whole(stage.inverse, params_.work.inverse + 2 * record, 1 + (splits_ >> item % 32 & 1));
    } else if (share_.reverses && params_.skip.data != nullptr) {
      copier.panel(stage.x, in.v, maps.v, place, share_.head, share_.panel, in.value_size);
    }
  }

  // Hopper's path loads T's low part with the chunk, so it has to know before whether there is one.
  __device__ __forceinline__ void look_ahead(int first) {
    const int item = min(first + ptx::lane(), range_.count - 1);
    splits_ = __ballot_sync(kWholeWarp, params_.work.scalars[range_.record(item)].precision != Precision::kPlain);
  }

  const Params& params_;
  const Share& share_;
  const Range& range_;
  int key_head_;
  int first_query_;
  uint32_t splits_ = 0;  // a bit for each of 32 items
};

}  // namespace sf::cuda::matrix_scan
