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

// A block's part of a state, or of a state's gradient.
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

  // visit(element, its place in the tensor), for those that have one.
  template <class Visit>
  __device__ __forceinline__ void for_each_in(const Operand<4>& tensor, const Inputs& in, int64_t sequence, int head,
                                              int panel, const Visit& visit) {
    if (tensor.data == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int value = panel * kChunk + own_row(half);
      const int keys = value < in.value_size ? in.key_size : 0;
      float* pair = address_of<float>(tensor, sequence, head, own_column(), value);
#pragma unroll
      for (int key = 0; key < kPanels * kChunk; key += 8, pair += 8 * tensor.strides[2]) {
        float* elements = panels[key / kChunk].values + key % kChunk / 2 + 2 * half;
        if (key < keys) {
          visit(elements[0], pair[0]);
          visit(elements[1], pair[tensor.strides[2]]);
        }
      }
    }
    __syncwarp();
  }

  // Zeros if the tensor is absent.
  __device__ __forceinline__ void load(const Operand<4>& tensor, const Inputs& in, int64_t sequence, int head,
                                       int panel) {
    for_each([](float& element, int, int) { element = 0; });
    for_each_in(tensor, in, sequence, head, panel, [](float& element, const float& stored) { element = stored; });
  }

  __device__ __forceinline__ void store(const Operand<4>& tensor, const Inputs& in, int64_t sequence, int head,
                                        int panel) {
    for_each_in(tensor, in, sequence, head, panel, [](const float& element, float& stored) { stored = element; });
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

  // The delta rule's step for one chunk, as step(whether to split operands). It reads the state rounded, in any chunk,
  // since the gradients cancel only if they see what the sweeps saw. So where an error would last, what the rounding
  // took goes through the chunk apart: state -= (((residual K^T) * before) T * after) K.
  template <HalfWidth T, class Step>
  __device__ __forceinline__ void solve(Precision precision, const Tile<T>* k, const float* before, auto inverse,
                                        const float* after, const Step& step) {
    if (precision == Precision::kPlain) return step(std::false_type{});
    // A serial step has no registers for it, so there it waits in memory.
    std::conditional_t<kSerial, volatile uint32_t, uint32_t> correction[Sums::kCount / 2];
    if (precision == Precision::kFull) {
      Sums sums;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        Rounded<T> pairs = rounded<T>(residual<T>(panels[panel]));
        start_panel_product(sums, pairs, k[panel].rows(), panel);
        finish<0>(sums);
      }
      start_product(sums, rounded<T>(ColumnNumbers(before).times(sums)), inverse);
      finish<0>(sums);
      const Rounded<T> found = rounded<T>(ColumnNumbers(after).times(sums, -1));
#pragma unroll
      for (int i = 0; i < Sums::kCount / 2; ++i) correction[i] = found.pairs[i / 4][i % 4];
    }
    step(std::true_type{});
    if (precision == Precision::kFull) {
      Parts<T, false> found;
#pragma unroll
      for (int i = 0; i < Sums::kCount / 2; ++i) found.high.pairs[i / 4][i % 4] = correction[i];
      start_adding(found, k);
      finish<0>(*this);
    }
  }

  // `residuals` are over [key panel][S, D], and start at the one that this is.
  template <HalfWidth T>
  __device__ __forceinline__ void keep_residuals(Residuals* residuals) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) store_residuals<T>(residuals[2 * panel], panels[panel]);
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

  __device__ __forceinline__ Share(uint32_t block, const Inputs& in, uint32_t panels, uint32_t segments)
      : panel(block % panels),
        head(block / panels % in.value_heads),
        segment(block / panels / in.value_heads % segments),
        sequence(block / panels / in.value_heads / segments) {}
};

// A block's chunks, in the order that it meets them. A sequence is cut into equal segments; late ones may be empty.
template <bool kReversed>
struct Range {
  int count;
  bool closes;  // its sequence

  __device__ __forceinline__ Range(const Params& params, const Share& share) : heads_(params.in.value_heads) {
    const Sequence sequence(params.in.sequences, share.sequence);
    const int each = ceil_div(sequence.chunks(), params.segments);
    const int first = share.segment * each;
    count = ptx::uniform(min(each, sequence.chunks() - first));
    closes = first + count == sequence.chunks();
    earliest_ = sequence.chunk(first);
    latest_tokens_ = sequence.chunk(first + count - 1).tokens;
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
  __device__ __forceinline__ int chunk(int item) const { return kReversed ? count - 1 - item : item; }

  int heads_;
  Place earliest_;
  int latest_tokens_;
  uint32_t earliest_record_;
};

// Loads a range's chunks in turn. Panels past the last of v load as zeros.
template <HalfWidth T, int kPanels, bool kSolves, bool kReversed, bool kQueries>
class Feed {
 public:
  __device__ __forceinline__ Feed(const Params& params, const Share& share, const Range<kReversed>& range)
      : params_(params), share_(share), range_(range), key_head_(share.head / params.group) {}

  __device__ __forceinline__ void load(auto& stage, int item) {
    if (kHopperPath && kSolves && item % 32 == 0) look_ahead(item);
    const bool trims = is_trimmed(item);
    Loader::start(trims ? stage.untrimmed : stage.landed, [&](Loader& loader) { list(loader, stage, item); });
    if (trims) {  // at most once in a range
      stage.untrimmed.wait(0);
      Loader::trim(stage.k, 2 * kPanels + (kReversed && !kSolves ? 2 : 1), range_[item].tokens);
      if constexpr (kQueries) ptx::named_arrive(kTrimBarrier, 2 * kGroupThreads);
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
      if constexpr (kQueries) copier.panel(stage.q[panel], in.q, maps.q, place, key_head_, panel, in.key_size);
    }
    copier.panel(stage.values, kReversed ? params_.dout : in.v, kReversed ? maps.dout : maps.v, place, share_.head,
                 share_.panel, in.value_size);
    copier.whole(&stage.scalars, params_.work.scalars + record);
    if constexpr (kSolves) {
      copier.whole(stage.inverse, params_.work.inverse + 2 * record, 1 + (splits_ >> item % 32 & 1));
    } else if (kReversed && params_.skip.data != nullptr) {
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
  const Range<kReversed>& range_;
  int key_head_;
  uint32_t splits_ = 0;  // a bit for each of 32 items
};

}  // namespace sf::cuda::matrix_scan
