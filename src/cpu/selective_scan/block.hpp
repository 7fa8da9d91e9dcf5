// What a task of either pass does to bring the caller's tensors, in any dtype and layout, into vectors and back.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/selective_scan/recurrence.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// Consecutive tokens of one batch item.
struct Tokens {
  int64_t item, first, count;

  int64_t tiles() const { return ceil_div(count, kScanTile); }

  // Tiles are counted from where the scan starts, so only the last can be short.
  Tokens tile(int64_t index, bool reverse) const {
    const int64_t before = index * kScanTile;
    const int64_t size = std::min(kScanTile, count - before);
    return {item, first + (reverse ? count - before - size : before), size};
  }
};

// The tokens at the start of a batch item that belong to a sequence.
inline int64_t used_tokens(const SelectiveScan& p) {
  return p.cu_seqlens ? *p.cu_seqlens.at<int32_t>(p.sequences) : p.length;
}

// `tensor` from `elements` further on.
inline Strided shifted(Strided tensor, int64_t elements) {
  tensor.data = static_cast<char*>(tensor.data) + elements * size_of(tensor.dtype);
  return tensor;
}

// What a task is given: a block of one group's channels, over a band of sequences.
struct Assignment {
  Assignment(const SelectiveScan& p, const ScanPlan& plan, int64_t task)
      : block(task % plan.group_blocks),
        group(task / plan.group_blocks % p.groups),
        band(task / plan.group_blocks / p.groups),
        first_channel(group * p.group_channels() + block * plan.block_channels),
        channels(std::min(plan.block_channels, p.group_channels() - block * plan.block_channels)),
        vectors(ceil_div(channels, kLanes)),
        first_sequence(p.sequences * band / plan.bands),
        end_sequence(p.sequences * (band + 1) / plan.bands) {}

  int64_t channel(int64_t vector) const { return first_channel + vector * kLanes; }
  int64_t lanes(int64_t vector) const { return std::min<int64_t>(kLanes, channels - vector * kLanes); }

  int64_t block, group, band;
  int64_t first_channel, channels, vectors;
  int64_t first_sequence, end_sequence;
};

template <class Number>
Number* as_numbers(float* scratch) {
  return reinterpret_cast<Number*>(scratch);
}

// A panel is an array of Number, (vectors, state): a value for each state and channel of the block. Lanes past the
// last channel are zero.
template <class Number>
class Block : public Assignment {
 public:
  Block(const SelectiveScan& p, const ScanPlan& plan, const Resources& slab, int64_t task)
      : Assignment(p, plan, task), p_(p), a_(as_numbers<Number>(slab[plan.a])), b_(slab[plan.b]), c_(slab[plan.c]) {
    load_panel(strided(p.A, 1, 0), a_);
    if (!p.B.varying) load_panel(strided(p.B.values, 1, 0), as_numbers<Number>(b_));
    if (!p.C.varying) load_panel(strided(p.C.values, 1, 0), as_numbers<Number>(c_));
  }

  Tokens sequence(int64_t index) const {
    if (!p_.cu_seqlens) return {index, 0, p_.length};
    const int32_t* bounds = p_.cu_seqlens.at<int32_t>(index);
    return {0, bounds[0], bounds[1] - bounds[0]};
  }

  // The states on entry to a tile other than the first.
  Strided checkpoint(const Tokens& sequence, int64_t tile) const {
    const int64_t slot = sequence.item * checkpoints_per_item(p_) + sequence.first / kScanTile + tile - 1;
    const int64_t row = p_.channels * kParts<Number>;
    return {p_.checkpoints.at<float>(slot * p_.state * row), DType::kFloat32, row, kParts<Number>};
  }

  // `tensor` is (state, channels), over all channels, and an imaginary part follows its real one.
  void load_panel(const Strided& tensor, Number* panel) const {
    each_part(tensor, panel, [&](const Strided& part, int64_t lanes, float* floats) {
      load_tile(part, p_.state, lanes, floats, kParts<Number> * kLanes);
    });
  }

  void store_panel(Number* panel, const Strided& tensor) const {
    each_part(tensor, panel, [&](const Strided& part, int64_t lanes, float* floats) {
      store_tile(floats, kParts<Number> * kLanes, p_.state, lanes, part);
    });
  }

  // Into this band's part of float (bands, channels, state, parts).
  void store_share(Number* panel, float* shares) const {
    const int64_t width = p_.state * kParts<Number>;
    store_panel(panel, {shares + band * p_.channels * width, DType::kFloat32, kParts<Number>, width});
  }

  void clear_panel(Number* panel) const {
    std::fill_n(reinterpret_cast<float*>(panel), vectors * p_.state * kParts<Number> * kLanes, 0.0F);
  }

  // One sequence's entry of an optional (sequences, channels, state) tensor; zeros stand in for it.
  void load_states(const Tensor& tensor, int64_t sequence, Number* panel) const {
    tensor ? load_panel(strided(tensor, 2, 1, sequence), panel) : clear_panel(panel);
  }

  void store_states(Number* panel, const Tensor& tensor, int64_t sequence) const {
    if (tensor) store_panel(panel, strided(tensor, 2, 1, sequence));
  }

  // One vector of an optional (channels) tensor.
  Vec load_channels(const Tensor& tensor, int64_t vector) const {
    return tensor ? load(tensor.at<float>(channel(vector)), lanes(vector), tensor.strides[0]) : zeros();
  }

  // Fills one field of each step from a (batch, channels, length) tensor.
  template <class AnyStep>
  void load_steps(const Tensor& tensor, const Tokens& tile, int64_t vector, Steps<AnyStep>& steps,
                  Vec AnyStep::* field) const {
    const auto [floats, pitch] = in_memory_order(steps, field);
    load_tile(strided(tensor, 2, 1, tile.item, channel(vector), tile.first), tile.count, lanes(vector), floats, pitch);
  }

  template <class AnyStep>
  void store_steps(Steps<AnyStep>& steps, Vec AnyStep::* field, const Tensor& tensor, const Tokens& tile,
                   int64_t vector) const {
    const auto [floats, pitch] = in_memory_order(steps, field);
    store_tile(floats, pitch, tile.count, lanes(vector), strided(tensor, 2, 1, tile.item, channel(vector), tile.first));
  }

  // Lists these optional tensors' lines for the vector after `vector`, which may be the first of `next_tile`.
  void look_ahead(std::initializer_list<const Tensor*> tensors, const Tokens& tile, int64_t vector,
                  const Tokens& next_tile, Prefetcher& ahead) const {
    const int64_t next = (vector + 1) % vectors;
    const Tokens& where = next > 0 ? tile : next_tile;
    ahead.finish();
    if (where.count <= 0) return;
    for (const Tensor* tensor : tensors) {
      if (*tensor)
        ahead.add({strided(*tensor, 2, 1, where.item, channel(next), where.first), where.count, lanes(next)});
    }
  }

  // Stages whichever of B and C vary, for all of the task's vectors to share.
  void load_couplings(const Tokens& tile) const {
    load_coupling(p_.B, tile, b_);
    load_coupling(p_.C, tile, c_);
  }

  Coefficients<Number> coefficients(int64_t vector, int64_t state) const {
    return {a_ + vector * p_.state + state, coupling(p_.B, b_, vector, state), coupling(p_.C, c_, vector, state)};
  }

  // Zeroes the task's channels of an optional output past the last packed sequence, if the task has that sequence.
  void clear_spare_tokens(const Tensor& tensor) const {
    static constexpr float kZeros[kMaxScanBlock] = {};
    const int64_t used = used_tokens(p_);
    if (!tensor || used == p_.length || end_sequence != p_.sequences) return;
    store_tile(kZeros, 0, p_.length - used, channels, strided(tensor, 2, 1, 0, first_channel, used));
  }

 private:
  template <class Copy>
  void each_part(const Strided& tensor, Number* panel, const Copy& copy) const {
    for (int64_t vector = 0; vector < vectors; ++vector) {
      for (int64_t part = 0; part < kParts<Number>; ++part) {
        copy(shifted(tensor, channel(vector) * tensor.column_stride + part), lanes(vector),
             reinterpret_cast<float*>(panel + vector * p_.state) + part * kLanes);
      }
    }
  }

  // The field of the step that comes first in memory, and the floats from one token's to the next.
  template <class AnyStep>
  std::pair<float*, int64_t> in_memory_order(Steps<AnyStep>& steps, Vec AnyStep::* field) const {
    constexpr int64_t kPitch = sizeof(AnyStep) / sizeof(float);
    return {reinterpret_cast<float*>(&(steps[p_.reverse ? steps.count - 1 : 0].*field)), p_.reverse ? -kPitch : kPitch};
  }

  void load_coupling(const ScanCoupling& source, const Tokens& tile, float* target) const {
    if (!source.varying) return;
    const Strided values = strided(source.values, 2, 3, tile.item, group, 0, tile.first);
    for (int64_t part = 0; part < kParts<Number>; ++part) {
      load_tile(shifted(values, part * source.imaginary), p_.state, tile.count, target + part * kScanTile,
                kParts<Number> * kScanTile);
    }
    if (!p_.reverse) return;
    for (int64_t row = 0; row < p_.state * kParts<Number>; ++row) {
      std::reverse(target + row * kScanTile, target + row * kScanTile + tile.count);
    }
  }

  Coupling<Number> coupling(const ScanCoupling& source, float* staged, int64_t vector, int64_t state) const {
    if (source.varying) return {staged + state * kParts<Number> * kScanTile, nullptr};
    return {nullptr, as_numbers<Number>(staged) + vector * p_.state + state};
  }

  const SelectiveScan& p_;
  Number* const a_;
  float* const b_;
  float* const c_;
};

// Runs every task of a pass. Task<Number> is constructed from (problem, plan, resources, slab, index).
template <template <class> class Task, class Problem, class AnyPlan>
void run_tasks(const Problem& p, const AnyPlan& plan, const Resources& resources) {
  parallel_for(plan.threads, plan.bands * p.groups * plan.group_blocks, [&](int64_t index, int worker) HWY_ATTR {
    const FlushSubnormals flush;
    if (p.is_complex) {
      Task<Complex>(p, plan, resources, plan.slab(resources, worker), index).run();
    } else {
      Task<Vec>(p, plan, resources, plan.slab(resources, worker), index).run();
    }
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
