// What the kernels that carry a state from chunk to chunk share.
//
// The columns of a state evolve on their own, so a block takes one panel of 64 values. Its warpgroup holds that part
// of the state transposed, values by keys, in accumulators. Every product of a chunk then has its left operand in
// registers, and the chain from one chunk to the next never leaves them. Two more warps do the loads.
#pragma once

#include "cuda/matrix_scan/tiles.cuh"

namespace sf::cuda::matrix_scan {

using Loader = Copier<kLoaderThreads>;

// A ring of params.stages buffers. The last tile exists only with kHasThird.
template <HalfWidth T, int kPanels, bool kHasThird>
struct Ring {
  struct Stage {
    Weights weights;
    Tile<T> k[kPanels], q[kPanels], values, scores, third;
  };
  static constexpr int kStageBytes = sweep_stage_bytes(kPanels, kHasThird);
  static_assert(sizeof(Stage) == sweep_stage_bytes(kPanels, true));

  int stages;
  int index = 0;

  static __device__ __forceinline__ void meet() { ptx::named_wait(1, kSweepThreads); }

  __device__ __forceinline__ Stage& advance() {
    auto& stage = *reinterpret_cast<Stage*>(&shared_memory<char>() + index * kStageBytes);
    index = index + 1 == stages ? 0 : index + 1;
    return stage;
  }

  // The loading warps: load(loader, stage, item) for each of `items`.
  template <class Load>
  __device__ __forceinline__ void fill(int items, const Load& load) {
    const Loader loader{static_cast<int>(threadIdx.x) - kGroupThreads};
#pragma unroll 1
    for (int item = 0; item < items + max(stages - 2, 0); ++item) {
      if (stages == 1) meet();
      if (item < items) load(loader, advance(), item);
      ptx::commit_copies();
      if (stages > 2 && item == 0) continue;
      if (stages > 2) {
        ptx::wait_for_copy_groups<1>();
      } else {
        ptx::wait_for_copy_groups<0>();
      }
      fence_for_products();
      meet();
    }
  }

  // The warpgroup: the next item, for which it gives up the one before.
  __device__ __forceinline__ Stage& next() {
    if (stages == 1) meet();
    meet();
    return advance();
  }
};

// A block's part of a state, or of a state's gradient.
template <int kPanels>
struct State {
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

  // Rounds each panel for use(rounded, index), which starts products on it. There are registers for two at a time.
  template <HalfWidth T, class Use>
  __device__ __forceinline__ void read(const Use& use) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (kPanels > 2 && panel > 0) finish<0>();
      Rounded<T> pairs = rounded<T>(panels[panel]);
      use(pairs, panel);
    }
  }

  // Starts state += left * tiles, with a tile of tokens by keys for each panel.
  template <HalfWidth T>
  __device__ __forceinline__ void start_adding(Rounded<T> left, const Tile<T>* tiles) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) start_adding_product(panels[panel], left, tiles[panel].columns());
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (Sums& panel : panels) panel.pin();
  }
};

__device__ __forceinline__ Sums scaled_by_token(Sums sums, const float* factors, float sign = 1) {
  sums.for_each([&](float& value, int, int column) { value *= sign * of_column(factors, column); });
  return sums;
}

// result = or += left * right, by whether this is a state's first panel.
__device__ __forceinline__ void start_panel_product(Sums& result, auto& left, auto right, int panel) {
  if (panel == 0) {
    start_product(result, left, right);
  } else {
    start_adding_product(result, left, right);
  }
}

// Turns a tile of values by tokens back, and calls emit(token, column, eight elements) for what lies inside the
// tensor. Each warp passes through its own columns of `staging`, which it alone has read.
template <HalfWidth T, class Emit>
__device__ __forceinline__ void emit_rows(const Sums& transposed, Tile<T>& staging, const Place& place, int panel,
                                          int value_size, const Emit& emit) {
  __syncwarp();
  cuda::store_transposed(staging, 0, rounded<T>(transposed));
  __syncwarp();
  const int column = 16 * ptx::warp_in_group() + ptx::lane() % 2 * 8;
  const int tokens = panel * kChunk + column < value_size ? place.tokens : 0;
#pragma unroll
  for (int first = 0; first < kChunk; first += 16) {
    const int row = first + ptx::lane() / 2;
    const uint4 elements = staging.template at<uint4>(row, column);
    if (row < tokens) emit(place.first + row, panel * kChunk + column, elements);
  }
  __syncwarp();
}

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

  __device__ __forceinline__ int64_t record(const Inputs& in, const Place& place) const {
    return place.slot * in.value_heads + head;
  }
};

}  // namespace sf::cuda::matrix_scan
