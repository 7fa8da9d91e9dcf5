// Every pass copies a span of a block of channels into a float tile with one row a token, works down each column of
// vectors with that column's filter in registers, and copies the result out. Layout and dtype end at the copies.
#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/causal_conv1d/plan.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

using conv::Sequence;
using conv::Span;

// Bit w says whether weight w counts. 0 is a token that is ignored.
using Taps = uint8_t;
using TapList = std::array<Taps, ConvPlan::kMaxSpan + kMaxConvWidth>;

// Where the width - 1 tokens before a sequence are: in columns `oldest` and up, cyclically, of a row of a state.
struct History {
  const Tensor& state;
  int64_t row;
  int64_t oldest = 0;
};

template <int kWidth, class Visit>
HWY_INLINE void for_each_tap(unsigned taps, const Visit& visit) {
  if (HWY_LIKELY(taps == (1U << kWidth) - 1)) {
    SF_UNROLL for (int w = 0; w < kWidth; ++w) visit(w);
  } else {
    SF_UNROLL for (int w = 0; w < kWidth; ++w) {
      if ((taps >> w & 1U) != 0) visit(w);
    }
  }
}

// One column of a worker's scratch. Row 0 of x is width - 1 tokens before the span.
struct Column {
  const float* filter;  // the weights, then the bias
  float* x;
  int64_t pitch;
  const Taps* taps;
  bool silu;
};

// The output of token t replaces row t of x, which no later token reads.
template <int kWidth>
void convolve(const Column c, int64_t tokens) {
  Vec filter[kWidth + 1];
  SF_UNROLL for (int w = 0; w <= kWidth; ++w) filter[w] = load(c.filter + w * c.pitch);
  for (int64_t t = 0; t < tokens; ++t) {
    float* x = c.x + t * c.pitch;
    Vec z = c.taps[t] != 0 ? filter[kWidth] : zeros();
    for_each_tap<kWidth>(c.taps[t], [&](int w) HWY_ATTR { z = mul_add(filter[w], load(x + w * c.pitch), z); });
    store(c.silu ? silu(z) : z, x);
  }
}

// Moves as much of `part` into the sum at `total` as fits its precision, and returns the rest. Summing short runs this
// way makes the filter's gradient as accurate for a million tokens as for a hundred.
HWY_INLINE Vec carry(Vec part, float* total) {
  const Vec before = load(total);
  const Vec after = before + part;
  store(after, total);
  return part - (after - before);
}

struct Gradients {
  float* dz;    // comes in as dout; row 0 is the span's first token
  float* sums;  // rows of totals and of what is yet to be carried into them, alternately
  int64_t sums_pitch;
  int64_t tokens;  // the span's own
  int64_t reach;   // with the later ones that read them
};

// Adds the span's share to the sums, and replaces x by dx.
template <int kWidth>
void differentiate(const Column c, const Gradients g) {
  Vec filter[kWidth + 1];
  SF_UNROLL for (int w = 0; w <= kWidth; ++w) filter[w] = load(c.filter + w * c.pitch);
  for (int64_t t = 0; c.silu && t < g.reach; ++t) {
    const float* x = c.x + t * c.pitch;
    Vec z = filter[kWidth];
    for_each_tap<kWidth>(c.taps[t], [&](int w) HWY_ATTR { z = mul_add(filter[w], load(x + w * c.pitch), z); });
    const Vec s = sigmoid(z);
    store(load(g.dz + t * c.pitch) * mul_add(z * s, splat(1) - s, s), g.dz + t * c.pitch);
  }

  // Token t adds to rows t to t + width - 1 of dx, and completes the first of them.
  constexpr int kRun = 8;
  const auto total = [&](int w) { return g.sums + 2 * g.sums_pitch * w; };
  Vec sums[kWidth + 1];
  Vec dx[kWidth];
  SF_UNROLL for (int w = 0; w <= kWidth; ++w) sums[w] = load(total(w) + g.sums_pitch);
  SF_UNROLL for (int w = 0; w < kWidth; ++w) dx[w] = zeros();
  for (int64_t t = 0; t < g.tokens + kWidth - 1; ++t) {
    float* x = c.x + t * c.pitch;
    if (HWY_LIKELY(t < g.reach && c.taps[t] != 0)) {
      const Vec dz = load(g.dz + t * c.pitch);
      const Vec own = t < g.tokens ? dz : zeros();
      sums[kWidth] += own;
      for_each_tap<kWidth>(c.taps[t], [&](int w) HWY_ATTR {
        sums[w] = mul_add(own, load(x + w * c.pitch), sums[w]);
        dx[w] = mul_add(dz, filter[w], dx[w]);
      });
    }
    store(dx[0], x);
    SF_UNROLL for (int w = 1; w < kWidth; ++w) dx[w - 1] = dx[w];
    dx[kWidth - 1] = zeros();
    if (t % kRun == kRun - 1) {
      SF_UNROLL for (int w = 0; w <= kWidth; ++w) sums[w] = carry(sums[w], total(w));
    }
  }
  SF_UNROLL for (int w = 0; w <= kWidth; ++w) store(carry(sums[w], total(w)), total(w) + g.sums_pitch);
}

// By width - kMinConvWidth.
constexpr std::array kConvolve = {convolve<2>, convolve<3>, convolve<4>, convolve<5>,
                                  convolve<6>, convolve<7>, convolve<8>};
constexpr std::array kDifferentiate = {differentiate<2>, differentiate<3>, differentiate<4>, differentiate<5>,
                                       differentiate<6>, differentiate<7>, differentiate<8>};

void add_rows(const float* source, int64_t count, float* target) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(target + i) + load(source + i), target + i);
}

// A task's filter and its tile of x.
class Block {
 public:
  Block(const Conv& problem, const ConvPlan& plan, const ConvTask& task)
      : p_(problem),
        task_(task),
        pitch_(plan.pitch),
        past_(problem.width - 1),
        x_(task.scratch + (problem.width + 1) * pitch_) {
    load_tile(strided(p_.weight, 1, 0, task.channel), p_.width, task.channels, task.scratch, pitch_);
    float* bias = task.scratch + p_.width * pitch_;
    if (p_.bias) {
      load_row(strided(p_.bias, 0, 0, task.channel), task.channels, bias);
    } else {
      std::fill_n(bias, pitch_, 0.0F);
    }
  }

  float* row(int64_t index) const { return x_ + index * pitch_; }

  Column column(int64_t channel) const {
    return {task_.scratch + channel, x_ + channel, pitch_, taps_.data(), p_.silu};
  }

  // The block's channels of a tensor like x, from a token of a sequence on.
  Strided tokens(const Tensor& tensor, const Sequence& sequence, int64_t token) const {
    return strided(tensor, 2, 1, sequence.item, task_.channel, sequence.begin + token);
  }

  Strided columns(const Tensor& state, int64_t index, int64_t first = 0) const {
    return strided(state, 2, 1, index, task_.channel, first);
  }

  // Fills the tile with `count` tokens from `first` on and the width - 1 before them.
  void read(const Sequence& sequence, const History& history, int64_t first, int64_t count) {
    const int64_t missing = std::max<int64_t>(past_ - first, 0);
    for (int64_t i = 0; i < missing; ++i) {
      if (history.state && !sequence.spare) {
        const int64_t position = (history.oldest + first + i) % history.state.shape[2];
        load_row(columns(history.state, history.row, position), task_.channels, row(i));
      } else {
        std::fill_n(row(i), pitch_, 0.0F);
      }
    }
    load_tile(tokens(p_.x, sequence, first - past_ + missing), past_ - missing + count, task_.channels, row(missing),
              pitch_);
    find_taps(sequence, first, count);
  }

  // Spends the tile.
  void write_output(const Span& span, const Tensor& out) const {
    for (int64_t channel = 0; channel < task_.channels; channel += kLanes) {
      kConvolve[p_.width - kMinConvWidth](column(channel), span.count);
    }
    store_tile(x_, pitch_, span.count, task_.channels, tokens(out, span.sequence, span.first));
  }

 private:
  void find_taps(const Sequence& sequence, int64_t first, int64_t count) {
    if (!p_.seq_idx) {
      std::fill_n(taps_.begin(), count, sequence.spare ? 0 : (1U << p_.width) - 1);
      return;
    }
    const auto id = [&](int64_t token) { return *p_.seq_idx.at<int32_t>(sequence.item, std::max<int64_t>(token, 0)); };
    for (int64_t t = 0; t < count; ++t) {
      const int32_t own = id(first + t);
      unsigned taps = 0;
      for (int w = 0; w < p_.width; ++w) taps |= static_cast<unsigned>(id(first + t - past_ + w) == own) << w;
      taps_[t] = own < 0 ? 0 : taps;
    }
  }

  const Conv& p_;
  const ConvTask& task_;
  int64_t pitch_;
  int64_t past_;
  float* x_;
  TapList taps_;
};

// Whether a span is the one that finishes its sequence. An empty sequence has one such span too.
bool ends_sequence(const Span& span) {
  return !span.sequence.spare && span.first + span.count == span.sequence.length && (span.count > 0 || span.first == 0);
}

// `Bits` is an integer of the elements' size: a state holds raw inputs.
template <class Bits>
void advance_state(const ConvUpdate& p, const ConvTask& task, int64_t item, int64_t slot, int64_t cursor) {
  const int64_t fresh = std::min(p.length, p.columns);
  const int64_t kept = p.cache_seqlens ? 0 : p.columns - fresh;
  const int64_t start = p.cache_seqlens ? (cursor + p.length - fresh) % p.columns : kept;
  const int64_t step = p.state.strides[2];
  for (int64_t channel = task.channel; channel < task.channel + task.channels; ++channel) {
    Bits* state = p.state.at<Bits>(slot, channel);
    const Bits* x = p.x.at<Bits>(item, channel, p.length - fresh);
    for (int64_t i = 0; i < kept; ++i) state[i * step] = state[(i + fresh) * step];
    for (int64_t i = 0, column = start; i < fresh; ++i, column = column + 1 == p.columns ? 0 : column + 1) {
      state[column * step] = x[i * p.x.strides[2]];
    }
  }
}

}  // namespace

void conv_forward(const ConvForward& p, const ConvPlan& plan, const ConvTask& task) {
  Block block(p, plan, task);
  for (int64_t index = task.first_span; index < task.end_span; ++index) {
    const Span span = plan.spans.locate(index);
    block.read(span.sequence, {p.initial_state, span.sequence.index}, span.first, span.count);
    if (p.final_state && ends_sequence(span)) {
      store_tile(block.row(span.count), plan.pitch, p.width - 1, task.channels,
                 block.columns(p.final_state, span.sequence.index));
    }
    block.write_output(span, p.out);
  }
}

void conv_backward(const ConvBackward& p, const ConvPlan& plan, const ConvTask& task, float* sums) {
  const int64_t past = p.width - 1;
  Block block(p, plan, task);
  float* dz = block.row(std::min<int64_t>(plan.spans.size, p.length) + 2 * past);
  std::fill_n(sums, plan.task_sums, 0.0F);

  for (int64_t index = task.first_span; index < task.end_span; ++index) {
    const Span span = plan.spans.locate(index);
    const Sequence& sequence = span.sequence;
    const int64_t left = sequence.length - span.first;
    const int64_t reach = std::min(span.count + past, left);
    block.read(sequence, {p.initial_state, sequence.index}, span.first, reach);
    load_tile(block.tokens(p.dout, sequence, span.first), reach, task.channels, dz, plan.pitch);
    for (int64_t channel = 0; channel < task.channels; channel += kLanes) {
      kDifferentiate[p.width - kMinConvWidth](block.column(channel),
                                              {dz + channel, sums + channel, plan.block, span.count, reach});
    }

    // The final state is the tile's rows from `left` on. Rows before the span's own matter only at a sequence's start,
    // where they are the gradient of the initial state.
    for (int64_t i = 0; p.dfinal_state && !sequence.spare && i < past && left + i < past + span.count; ++i) {
      load_row(block.columns(p.dfinal_state, sequence.index, i), task.channels, dz);
      add_rows(dz, task.channels, block.row(left + i));
    }
    if (p.dinitial_state && !sequence.spare && span.first == 0) {
      store_tile(block.row(0), plan.pitch, past, task.channels, block.columns(p.dinitial_state, sequence.index));
    }
    store_tile(block.row(past), plan.pitch, span.count, task.channels, block.tokens(p.dx, sequence, span.first));
  }
}

void conv_filter_gradient(const ConvBackward& p, const ConvPlan& plan, const ConvTask& task, float* sums) {
  const int64_t pitch = int64_t{2} * plan.block;
  for (int w = 0; w <= p.width; ++w) {
    for (int64_t channel = 0; channel < task.channels; channel += kLanes) {
      float* total = sums + w * pitch + channel;
      Vec rest = zeros();
      for (int64_t part = 1; part < plan.parts; ++part) rest = carry(rest + load(total + part * plan.task_sums), total);
    }
  }
  store_tile(sums, pitch, p.width, task.channels, strided(p.dweight, 1, 0, task.channel));
  if (p.dbias) store_row(sums + p.width * pitch, task.channels, strided(p.dbias, 0, 0, task.channel));
}

void conv_update(const ConvUpdate& p, const ConvPlan& plan, const ConvTask& task) {
  const auto advance = p.x.dtype == DType::kFloat32 ? advance_state<uint32_t> : advance_state<uint16_t>;
  Block block(p, plan, task);
  for (int64_t index = task.first_span; index < task.end_span; ++index) {
    Span span = plan.spans.locate(index);
    const int64_t item = span.sequence.item;
    const int64_t slot = p.state_indices ? index_list(p.state_indices)[item] : item;
    const int64_t cursor = p.cache_seqlens ? index_list(p.cache_seqlens)[item] % p.columns : 0;
    span.sequence.spare = slot < 0;
    block.read(span.sequence, {p.state, slot, cursor + p.columns - (p.width - 1)}, span.first, span.count);
    block.write_output(span, p.out);
    if (ends_sequence(span)) advance(p, task, item, slot, cursor);
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
