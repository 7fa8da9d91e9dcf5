// The forward selective scan of seqfuse/selective_scan.h on a 910B's vector cores.
#pragma once

#include "ascend/pipeline.hpp"

namespace sf::ascend {

template <class T>
struct ScanCall {
  Sequences sequences;
  int64_t channels;
  int64_t groups;               // divides channels
  int64_t states;               // 1 to the kernel's kStates
  Matrix<T> u, delta;           // (tokens, channels)
  Matrix<float> A;              // (states, channels)
  Matrix<T> B, C;               // (tokens, groups * states)
  Matrix<float> D, delta_bias;  // optional; (1, channels)
  Matrix<T> z;                  // optional; like u
  Matrix<float> initial_state;  // optional; (sequences * states, channels)
  Matrix<T> out;                // like u
  Matrix<float> final_state;    // optional; like initial_state
  bool delta_softplus;
};

// One work item: up to 64 channels of one group, over one sequence. A lane is a channel and a row is a state.
template <class T, int kStates>
class Scan {
 public:
  static constexpr int kTokens = kStates > 64 ? 16 : 32;

  AICORE Scan(const ScanCall<T>& call, int64_t group, int64_t channel, int channels)
      : call_(call), group_(group), channel_(channel), channels_(channels) {}

  AICORE void run(int64_t sequence) const {
    // States past the call's have A = B = C = 0, and stay zero.
    clear(ub_.A);
    clear(ub_.h);
    clear(ub_.in_B);
    clear(ub_.in_C);
    drain();
    const int64_t state_row = sequence * call_.states;
    load(ub_.A, call_.A.from(0, channel_), call_.states, channels_);
    if (call_.D.data) load(ub_.D, call_.D.from(0, channel_), 1, channels_);
    if (call_.delta_bias.data) load(ub_.bias, call_.delta_bias.from(0, channel_), 1, channels_);
    if (call_.initial_state.data) load(ub_.h, call_.initial_state.from(state_row, channel_), call_.states, channels_);

    stream(*this, call_.sequences[sequence]);

    if (call_.final_state.data) store(call_.final_state.from(state_row, channel_), ub_.h, call_.states, channels_);
    drain();
  }

  AICORE void fetch(int64_t first, int count) const {
    load(ub_.in_u, call_.u.from(first, channel_), count, channels_);
    load(ub_.in_delta, call_.delta.from(first, channel_), count, channels_);
    load(ub_.in_B, call_.B.from(first, group_ * call_.states), count, call_.states);
    load(ub_.in_C, call_.C.from(first, group_ * call_.states), count, call_.states);
    if (call_.z.data) load(ub_.in_z, call_.z.from(first, channel_), count, channels_);
  }

  AICORE void widen() const {
    convert(ub_.u, ub_.in_u);
    convert(ub_.step, ub_.in_delta);
    convert(ub_.B, ub_.in_B);
    convert(ub_.C, ub_.in_C);
    if (call_.z.data) convert(ub_.z, ub_.in_z);
  }

  AICORE void compute(int count) const {
    if (call_.delta_bias.data) add_by_column(ub_.step, ub_.step, ub_.bias);
    if (call_.delta_softplus) softplus(ub_.step, ub_.drive, ub_.y, ub_.spare);
    mul(ub_.drive, ub_.step, ub_.u);
    for (int t = 0; t < count; ++t) {
      mul_by_column(ub_.term, ub_.A, ub_.step.row(t));
      exp(ub_.term, ub_.term);
      mul(ub_.h, ub_.h, ub_.term);
      outer(ub_.term, ub_.B.row(t), ub_.drive.row(t));
      add(ub_.h, ub_.h, ub_.term);
      mul_by_row(ub_.term, ub_.h, ub_.C.row(t));
      sum_columns(ub_.y.row(t), ub_.term);
    }
    if (call_.D.data) {
      mul_by_column(ub_.u, ub_.u, ub_.D);
      add(ub_.y, ub_.y, ub_.u);
    }
    if (call_.z.data) {
      silu(ub_.z, ub_.spare);
      mul(ub_.y, ub_.y, ub_.z);
    }
  }

  AICORE void narrow() const { convert(ub_.out, ub_.y); }
  AICORE void emit(int64_t first, int count) const {
    store(call_.out.from(first, channel_), ub_.out, count, channels_);
  }

 private:
  struct Buffer {
    Block<T, kTokens, kLanes> in_u{0}, in_delta{in_u.end()}, in_z{in_delta.end()}, out{in_z.end()};
    Block<T, kTokens, kStates> in_B{out.end()}, in_C{in_B.end()};
    Floats<kTokens, kStates> B{in_C.end()}, C{B.end()};
    Floats<kTokens, kLanes> u{C.end()}, step{u.end()}, z{step.end()}, drive{z.end()}, y{drive.end()}, spare{y.end()};
    Floats<kStates, kLanes> A{spare.end()}, h{A.end()}, term{h.end()};
    Floats<1, kLanes> D{term.end()}, bias{D.end()};
  };
  static_assert(Buffer{}.bias.end() <= kBufferBytes);

  const ScanCall<T>& call_;
  const int64_t group_, channel_;
  const int channels_;
  const Buffer ub_{};
};

// kStates is 16, 32, 64 or 128.
template <int kStates, class T>
AICORE void selective_scan(const ScanCall<T>& call, Core core) {
  const int64_t per_group = call.channels / call.groups, blocks = pieces(per_group, kLanes);
  for (int64_t item = core.index; item < call.sequences.count * call.groups * blocks; item += core.count) {
    const int64_t first = item % blocks * kLanes, group = item / blocks % call.groups;
    Scan<T, kStates>(call, group, group * per_group + first, at_most(per_group - first, kLanes))
        .run(item / blocks / call.groups);
  }
}

}  // namespace sf::ascend
