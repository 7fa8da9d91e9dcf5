// Loads into shared memory: by the copy engine on Hopper's path, and by cp.async elsewhere.
#pragma once

#include "cuda/matrix_scan/tiles.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::matrix_scan {

// kThreads threads use this together: a warpgroup, or the whole block. They meet at the named barrier kBarrier.
template <int kThreads, int kBarrier>
class Copier {
 public:
  // True in one thread, the same one each time. On Hopper's path it starts all the copies.
  static __device__ __forceinline__ bool leads() {
    if constexpr (kHopperPath) return ptx::uniform(own_thread() / 32) == kThreads / 32 - 1 && ptx::elect_one();
    return own_thread() == kThreads - 1;
  }

  // Starts the copies that list(copier) names.
  template <class List>
  static __device__ __forceinline__ void start(ptx::Barrier& landed, const List& list) {
    Copier copier(landed);
    if constexpr (kHopperPath) {
      if (leads()) {
        list(copier);
        landed.arrive_expecting(copier.bytes_);
      }
      __syncwarp();
    } else {
      list(copier);
    }
  }

  // Waits for those on `landed` or, on the portable path, for all.
  static __device__ __forceinline__ void wait(ptx::Barrier& landed, uint32_t parity) {
    if constexpr (kHopperPath) {
      landed.wait(parity);
    } else {
      ptx::wait_for_copies();
      meet();
    }
  }

  static __device__ __forceinline__ void meet() { ptx::named_wait(kBarrier, kThreads); }

  // The copy engine stops at a tensor's end, but not at a packed sequence's. This zeroes what it brought of the next.
  template <HalfWidth T>
  static __device__ __forceinline__ void trim(Tile<T>* tiles, int count, int tokens) {
    if (!kHopperPath || tokens == kChunk) return;
    constexpr int kRowWords = kPanelRowBytes / 16;
#pragma unroll 1
    for (int i = own_thread(); i < count * kChunk * kRowWords; i += kThreads) {
      if (i / kRowWords % kChunk >= tokens) reinterpret_cast<uint4*>(tiles)[i] = {};
    }
    fence_for_products();
    meet();
  }

  // A panel of a (batch, length, heads, size) tensor, with zeros past `size` and, once trimmed, past the chunk's
  // tokens.
  template <HalfWidth T>
  __device__ __forceinline__ void panel(Tile<T>& tile, const Operand<4>& tensor, const TensorMap& map,
                                        const Place& place, int head, int index, int size) {
    if constexpr (kHopperPath) {
      const ptx::Corner corner{index * kChunk, static_cast<int>(place.first), head, static_cast<int>(place.batch)};
      ptx::load_box(&tile, map, corner, landed_);
      bytes_ += kTileBytes;
    } else {
      constexpr int kRows = kThreads / 8;
      const int column = thread_ % 8 * 8;
      const int row = thread_ / 8;
      const int rows = index * kChunk + column < size ? place.tokens - row : 0;
      const T* source = address_of<const T>(tensor, place.batch, place.first + row, head) + index * kChunk + column;
      char* target = &tile.template at<char>(row, column);
#pragma unroll
      for (int i = 0; i < kChunk; i += kRows) {
        ptx::copy_async<16>(target + i * kPanelRowBytes, source, i < rows);
        source += kRows * tensor.strides[1];
      }
    }
  }

  // `count` structs of the workspace, as they lie.
  template <class Struct>
  __device__ __forceinline__ void whole(void* target, const Struct* source, int count = 1) {
    const int bytes = count * static_cast<int>(sizeof(Struct));
    if constexpr (kHopperPath) {
      ptx::load_bytes(target, source, bytes, landed_);
      bytes_ += bytes;
    } else {
#pragma unroll 4
      for (int i = thread_; i < bytes / 16; i += kThreads) {
        ptx::copy_async<16>(static_cast<uint4*>(target) + i, reinterpret_cast<const uint4*>(source) + i, true);
      }
    }
  }

 private:
  __device__ __forceinline__ explicit Copier(ptx::Barrier& landed) : thread_(own_thread()), landed_(landed) {}

  static __device__ __forceinline__ int own_thread() { return static_cast<int>(ptx::fresh_thread_index() % kThreads); }

  int thread_;
  ptx::Barrier& landed_;
  int bytes_ = 0;
};

// For the portable path, whose ring is too short to hide memory's latency: takes the same lists as a Copier, and brings
// what they name as far as L2. A warpgroup uses this together.
class Prefetcher {
 public:
  template <HalfWidth T>
  __device__ __forceinline__ void panel(const Tile<T>&, const Operand<4>& tensor, const TensorMap&, const Place& place,
                                        int head, int index, int size) const {
    if (thread_ >= place.tokens || index * kChunk >= size) return;
    ptx::prefetch_to_l2(address_of<const T>(tensor, place.batch, place.first + thread_, head) + index * kChunk);
  }

  template <class Struct>
  __device__ __forceinline__ void whole(const void*, const Struct* source, int count = 1) const {
    constexpr int kLineBytes = 128;
    if (thread_ * kLineBytes >= count * static_cast<int>(sizeof(Struct))) return;
    ptx::prefetch_to_l2(reinterpret_cast<const char*>(source) + thread_ * kLineBytes);
  }

 private:
  int thread_ = static_cast<int>(ptx::fresh_thread_index() % kGroupThreads);
};

}  // namespace sf::cuda::matrix_scan
