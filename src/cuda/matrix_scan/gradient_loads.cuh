// The gradients kernel's shared memory, and the order in which it fills.
//
// A block stays for the whole launch and takes every gridDim.x-th unit: one chunk of one key head. For each pass over
// a pair of key panels, a unit has an item for each value head and panel of values. On Hopper's path the items load
// ahead, from one unit into the next.
#pragma once

#include "cuda/matrix_scan/copies.cuh"

namespace sf::cuda::matrix_scan {

inline constexpr int kGroups = 2;  // warpgroups, each with a panel of keys

template <HalfWidth T, bool kSolves>
struct GradientStage;

template <HalfWidth T>
struct GradientStage<T, true> {
  Tile<T> dout, dv;
  PlainTile<T> writes, states[kGroups], state_gradients[kGroups];

  template <int kCount>
  __device__ __forceinline__ auto writes_of(int first_token) const {
    return writes.template columns<kCount>(first_token);
  }
};

template <HalfWidth T>
struct GradientStage<T, false> {
  Tile<T> dout, x;
  PlainTile<T> states[kGroups], state_gradients[kGroups];

  template <int kCount>
  __device__ __forceinline__ auto writes_of(int first_token) const {
    return x.template rows<kCount>(first_token);
  }
};

template <HalfWidth T, bool kSolves>
class GradientLoads {
 public:
  using Stage = GradientStage<T, kSolves>;
  static constexpr int kStages = !kHopperPath ? 1 : kSolves ? 2 : 3;

  // These outlast their item's stage.
  struct Numbers {
    Scalars scalars;
    TokenNumbers query_norms;
  };
  // The warpgroups' halves of H and F meet here, in a high and a low part.
  struct Exchange {
    PlainTile<T> h[kSolves ? 2 : 1], f[kSolves ? 2 : 1];
  };
  // The shares of a head's GateTerms.
  struct Terms {
    float rows[kGroups][kChunk], written[kGroups][kChunk], everywhere[kGroups][kChunk], diagonal[kGroups][kChunk];
    float columns[kWarpgroupWarps][kChunk];
  };
  struct Unit {
    Place place;  // has no tokens once the block has no more units
    int64_t first_record;
    int key_head;
  };
  // The item to load next.
  struct Cursor {
    uint32_t next_unit;  // of the launch
    uint32_t unit;       // of the block
    int pass, member, panel;
  };
  struct Shared {
    Tile<T> q[kGroups], k[kGroups];
    Stage stages[kStages];
    union {
      PlainTile<T> low_writes;
      Terms terms;
    };
    Numbers numbers[kHopperPath ? kStages + 1 : 1];
    float query_dots[kGroups][kChunk], key_dots[kGroups][kChunk];  // rowsum(dq * q) and rowsum(dk * k) so far
    Unit units[kStages + 1];
    Cursor cursor;
    ptx::Barrier landed[kStages], keys_landed;
  };
  // Where there is room, the delta rule's dq waits here while the next head's products need its registers.
  static constexpr bool kParks = kHopperPath && kSolves;
  using Parked = float4[Sums::kCount / 4][kGradientThreads];
  static_assert(sizeof(Shared) + (kHopperPath ? sizeof(Exchange) : 0) + (kParks ? sizeof(Parked) : 0) ==
                gradient_bytes(kSolves, kHopperPath));

  static __device__ __forceinline__ Shared& shared() { return shared_memory<Shared>(); }

  // The portable path has no room but in the stage, which is free by then.
  static __device__ __forceinline__ Exchange& exchange() {
    return *(kHopperPath ? reinterpret_cast<Exchange*>(&shared() + 1) : reinterpret_cast<Exchange*>(shared().stages));
  }

  static __device__ __forceinline__ Parked& parked() { return *reinterpret_cast<Parked*>(&exchange() + 1); }

  // Four panels of keys take two passes. The norms' gradients need dots over all four, so then the first pair comes
  // round again.
  static __device__ __forceinline__ int passes(const Inputs& in) {
    return in.key_pairs() == 1 ? 1 : in.normalize ? 3 : 2;
  }
  static __device__ __forceinline__ int first_panel(int pass) { return pass % 2 * kGroups; }
  static __device__ __forceinline__ int panels(const Inputs& in) { return min(in.key_panels(), kGroups); }

  __device__ __forceinline__ explicit GradientLoads(const Params& params) : params_(params) {
    if (Loader::leads()) {
      shared().cursor = {.next_unit = blockIdx.x};
      find_unit();
      if constexpr (kHopperPath) {
        for (ptx::Barrier& barrier : shared().landed) barrier.init(1);
        shared().keys_landed.init(1);
      }
    }
    if constexpr (kHopperPath) {
      ptx::publish_barriers();
#pragma unroll 1
      for (int item = 0; item < kStages; ++item) {
        if (item > 0) look_ahead();
        load(item);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ const Unit& unit() const { return shared().units[unit_ % (kStages + 1)]; }
  __device__ __forceinline__ int tokens() const { return ptx::uniform(unit().place.tokens); }
  __device__ __forceinline__ void end_unit() { ++unit_; }

  // Starts a pass's q and k, once the whole block is done with the last.
  __device__ __forceinline__ void load_keys(int pass) {
    const Inputs& in = params_.in;
    __syncthreads();
    Loader::start(shared().keys_landed, [&](Loader& loader) {
      const Unit here = unit();
#pragma unroll(kHopperPath ? kGroups : 1)
      for (int i = 0; i < kGroups; ++i) {
        loader.panel(shared().q[i], in.q, params_.maps.q, here.place, here.key_head, first_panel(pass) + i,
                     in.key_size);
        loader.panel(shared().k[i], in.k, params_.maps.k, here.place, here.key_head, first_panel(pass) + i,
                     in.key_size);
      }
    });
  }

  __device__ __forceinline__ void wait_for_keys(int pass) const {
    Loader::wait(shared().keys_landed, (unit_ * passes(params_.in) + pass) % 2);
    Loader::trim(shared().q, 2 * kGroups, tokens());
  }

  __device__ __forceinline__ Stage& next() {
    if constexpr (!kHopperPath) {
      __syncthreads();
      load(item_);
    }
    Stage& stage = shared().stages[item_ % kStages];
    Loader::wait(shared().landed[item_ % kStages], item_ / kStages % 2);
    Loader::trim(&stage.dout, 2, tokens());
    ++item_;
    return stage;
  }

  // Of the item that next() gave last.
  __device__ __forceinline__ const Numbers& numbers() const { return numbers_of(item_ - 1); }

  // Comes once between next() and release(), best while the tensor cores are at work.
  __device__ __forceinline__ void look_ahead() const {
    if (Loader::leads()) {
      const Inputs& in = params_.in;
      Cursor& cursor = shared().cursor;
      const auto carries = [](int& digit, int base) {
        digit = digit + 1 == base ? 0 : digit + 1;
        return digit == 0;
      };
      if (carries(cursor.panel, in.value_panels()) && carries(cursor.member, params_.group) &&
          carries(cursor.pass, passes(in))) {
        ++cursor.unit;
        find_unit();
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void release() {
    __syncthreads();
    if constexpr (kHopperPath) load(item_ - 1 + kStages);
  }

 private:
  using Loader = Copier<kGradientThreads, 0>;

  static __device__ __forceinline__ Numbers& numbers_of(uint32_t item) {
    return shared().numbers[kHopperPath ? item % (kStages + 1) : 0];
  }

  // Passes over the slots that are not in use.
  __device__ __forceinline__ void find_unit() const {
    const Inputs& in = params_.in;
    Cursor& cursor = shared().cursor;
    Unit found{};
    uint32_t index = cursor.next_unit;
#pragma unroll 1
    for (; found.place.tokens <= 0 && index < in.sequences.slots() * in.heads; index += gridDim.x) {
      found = {place_of_slot(in.sequences, index / in.heads), int64_t{index} * params_.group,
               static_cast<int>(index % in.heads)};
    }
    cursor.next_unit = index;
    shared().units[cursor.unit % (kStages + 1)] = found;
  }

  __device__ __forceinline__ void load(uint32_t item) const {
    const Inputs& in = params_.in;
    const Workspace& work = params_.work;
    Stage& stage = shared().stages[item % kStages];
    Loader::start(shared().landed[item % kStages], [&](Loader& loader) {
      const Cursor cursor = shared().cursor;
      const auto [place, first_record, key_head] = shared().units[cursor.unit % (kStages + 1)];
      if (place.tokens <= 0) return;
      const int panel = cursor.panel;
      const int first_key_panel = first_panel(cursor.pass);
      const int head = key_head * params_.group + cursor.member;
      const int64_t record = first_record + cursor.member;
      const int64_t index = record * in.value_panels() + panel;

      loader.whole(stage.states, work.states + index * in.key_panels() + first_key_panel, panels(in));
      loader.whole(stage.state_gradients, work.state_gradients + index * in.key_panels() + first_key_panel, panels(in));
      loader.panel(stage.dout, params_.dout, params_.maps.dout, place, head, panel, in.value_size);
      loader.whole(&numbers_of(item).scalars, work.scalars + record);
      if constexpr (kSolves) {
        loader.panel(stage.dv, params_.dv, params_.maps.dv, place, head, panel, in.value_size);
        loader.whole(&stage.writes, work.writes + index);
        loader.whole(&numbers_of(item).query_norms, work.query_norms + record);
      } else {
        loader.panel(stage.x, in.v, params_.maps.v, place, head, panel, in.value_size);
      }
    });
  }

  const Params& params_;
  uint32_t unit_ = 0;
  uint32_t item_ = 0;
};

}  // namespace sf::cuda::matrix_scan
