// The forward causal convolution of seqfuse/causal_conv1d.h on a 910B's vector cores.
#pragma once

#include "ascend/pipeline.hpp"

namespace sf::ascend {

template <class T>
struct ConvCall {
  Sequences sequences;
  int64_t channels;
  int64_t width;            // 2 to 8
  Matrix<T> x;              // (tokens, channels)
  Matrix<float> weight;     // (width, channels)
  Matrix<float> bias;       // optional; (1, channels)
  Matrix<T> initial_state;  // optional; (sequences * (width - 1), channels)
  Matrix<T> out;            // like x
  Matrix<T> final_state;    // optional; like initial_state
  bool silu;
};

// One work item: up to 256 channels of a stretch of one sequence.
template <class T>
class Conv {
 public:
  static constexpr int kTokens = 32;
  static constexpr int kChannels = 256;  // 512 bytes of a 16-bit row in each burst

  AICORE Conv(const ConvCall<T>& call, int64_t channel)
      : call_(call),
        channel_(channel),
        channels_(at_most(call.channels - channel, kChannels)),
        history_(call.width - 1) {}

  AICORE void run(int64_t sequence, Span whole, Span part) const {
    load(ub_.weight, call_.weight.from(0, channel_), call_.width, channels_);
    if (call_.bias.data) load(ub_.bias, call_.bias.from(0, channel_), 1, channels_);
    if (part.begin > whole.begin) {
      load(ub_.state, call_.x.from(part.begin - history_, channel_), history_, channels_);
    } else if (call_.initial_state.data) {
      load(ub_.state, call_.initial_state.from(sequence * history_, channel_), history_, channels_);
    } else {
      clear(ub_.state);
    }
    drain();
    const auto past = ub_.window.template rows<kMaxHistory>(0);
    convert(past, ub_.state);

    stream(*this, part);

    if (call_.final_state.data && part.end == whole.end) {
      convert(ub_.state, past);
      drain();
      store(call_.final_state.from(sequence * history_, channel_), ub_.state, history_, channels_);
      drain();
    }
  }

  AICORE void fetch(int64_t first, int count) const { load(ub_.in, call_.x.from(first, channel_), count, channels_); }
  AICORE void widen() const { convert(shifted(history_), ub_.in); }

  AICORE void compute(int count) const {
    mul_by_column(ub_.sum, shifted(0), ub_.weight.row(0));
    for (int tap = 1; tap <= history_; ++tap) {
      mul_by_column(ub_.term, shifted(tap), ub_.weight.row(tap));
      add(ub_.sum, ub_.sum, ub_.term);
    }
    if (call_.bias.data) add_by_column(ub_.sum, ub_.sum, ub_.bias);
    if (call_.silu) silu(ub_.sum, ub_.term);
    // Row by row, since the two ranges overlap after a short chunk.
    for (int i = 0; i < history_; ++i) convert(ub_.window.row(i), ub_.window.row(count + i));
  }

  AICORE void narrow() const { convert(ub_.out, ub_.sum); }
  AICORE void emit(int64_t first, int count) const {
    store(call_.out.from(first, channel_), ub_.out, count, channels_);
  }

 private:
  static constexpr int kMaxHistory = 7;

  struct Buffer {
    Block<T, kTokens, kChannels> in{0}, out{in.end()};
    Block<T, kMaxHistory, kChannels> state{out.end()};
    Floats<kMaxHistory + kTokens, kChannels> window{state.end()};  // width - 1 earlier tokens, then the chunk
    Floats<kTokens, kChannels> sum{window.end()}, term{sum.end()};
    Floats<kMaxHistory + 1, kChannels> weight{term.end()};
    Floats<1, kChannels> bias{weight.end()};
  };
  static_assert(Buffer{}.bias.end() <= kBufferBytes);

  AICORE Floats<kTokens, kChannels> shifted(int tap) const { return ub_.window.template rows<kTokens>(tap); }

  const ConvCall<T>& call_;
  const int64_t channel_;
  const int channels_, history_;
  const Buffer ub_{};
};

template <class T>
AICORE void causal_conv1d(const ConvCall<T>& call, Core core) {
  constexpr int kTokens = Conv<T>::kTokens, kChannels = Conv<T>::kChannels;
  const int64_t blocks = pieces(call.channels, kChannels), strips = call.sequences.count * blocks;
  if (strips == 0) return;
  // Sequences are cut along their length until each core has about four items, which evens out the last round.
  const int64_t parts = pieces(4 * core.count, strips);
  for (int64_t item = core.index; item < strips * parts; item += core.count) {
    const int64_t sequence = item % strips / blocks, part = item / strips;
    const Span whole = call.sequences[sequence];
    const int64_t length = pieces(whole.end - whole.begin, parts * kTokens) * kTokens;
    const int64_t begin = whole.begin + part * length;
    if (part > 0 && begin >= whole.end) continue;  // part 0 of an empty sequence still hands its state on
    Conv<T>(call, item % blocks * kChannels).run(sequence, whole, {begin, at_most(begin + length, whole.end)});
  }
}

}  // namespace sf::ascend
