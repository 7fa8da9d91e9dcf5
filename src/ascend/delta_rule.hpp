// The forward gated delta rule of seqfuse/delta_rule.h on a 910B's vector cores, in its recurrent form.
#pragma once

#include "ascend/pipeline.hpp"

namespace sf::ascend {

template <class T>
struct DeltaCall {
  Sequences sequences;
  int64_t heads;
  int64_t value_heads;  // a multiple of heads
  int64_t key_size;     // 1 to the kernel's kKeys
  int64_t value_size;
  Matrix<T> q, k;               // (tokens, heads * key_size)
  Matrix<T> v;                  // (tokens, value_heads * value_size)
  Matrix<float> g, beta;        // optional; (tokens, value_heads)
  Matrix<float> initial_state;  // optional; (sequences * value_heads * key_size, value_size)
  Matrix<T> out;                // like v
  Matrix<float> final_state;    // optional; like initial_state
  float scale;
  bool normalize_qk;
};

// One work item: up to 64 columns of one value head's state, over one sequence. Columns never mix.
template <class T, int kKeys>
class Delta {
 public:
  static constexpr int kTokens = 32;

  AICORE Delta(const DeltaCall<T>& call, int64_t head, int64_t column)
      : call_(call), head_(head), column_(column), columns_(at_most(call.value_size - column, kLanes)) {}

  AICORE void run(int64_t sequence) const {
    // Rows past key_size have q = k = 0, and stay zero. An absent g is zero too.
    clear(ub_.S);
    clear(ub_.in_q);
    clear(ub_.in_k);
    clear(ub_.in_g);
    drain();
    const int64_t state_row = (sequence * call_.value_heads + head_) * call_.key_size;
    if (call_.initial_state.data) load(ub_.S, call_.initial_state.from(state_row, column_), call_.key_size, columns_);

    stream(*this, call_.sequences[sequence]);

    if (call_.final_state.data) store(call_.final_state.from(state_row, column_), ub_.S, call_.key_size, columns_);
    drain();
  }

  AICORE void fetch(int64_t first, int count) const {
    const int64_t key_column = head_ / (call_.value_heads / call_.heads) * call_.key_size;
    load(ub_.in_q, call_.q.from(first, key_column), count, call_.key_size);
    load(ub_.in_k, call_.k.from(first, key_column), count, call_.key_size);
    load(ub_.in_v, call_.v.from(first, value_column()), count, columns_);
    if (call_.g.data) load(ub_.in_g, call_.g.from(first, head_), count, 1);
    if (call_.beta.data) load(ub_.in_beta, call_.beta.from(first, head_), count, 1);
  }

  AICORE void widen() const {
    convert(ub_.q, ub_.in_q);
    convert(ub_.k, ub_.in_k);
    convert(ub_.v, ub_.in_v);
    // A gate arrives as one value and seven zeros per token, so summing rows packs it.
    const Floats<kTokens, kLine> scratch{ub_.term.offset};
    sum_rows(ub_.g, ub_.in_g, scratch);
    if (call_.beta.data) sum_rows(ub_.beta, ub_.in_beta, scratch);
  }

  AICORE void compute(int count) const {
    if (call_.normalize_qk) {
      normalize(ub_.q);
      normalize(ub_.k);
    }
    // The gates are spread over the lanes here: reading them as scalars would stall the vector pipe at every token.
    exp(ub_.g, ub_.g);
    fill(ub_.decay, 1.0f);
    mul_by_row(ub_.decay, ub_.decay, ub_.g);
    fill(ub_.rate, 1.0f);
    if (call_.beta.data) mul_by_row(ub_.rate, ub_.rate, ub_.beta);

    for (int t = 0; t < count; ++t) {
      mul_by_column(ub_.S, ub_.S, ub_.decay.row(t));
      read(ub_.error, ub_.k.row(t));
      sub(ub_.error, ub_.v.row(t), ub_.error);
      mul(ub_.error, ub_.error, ub_.rate.row(t));
      outer(ub_.term, ub_.k.row(t), ub_.error);
      add(ub_.S, ub_.S, ub_.term);
      read(ub_.v.row(t), ub_.q.row(t));  // the output takes the value's place
    }
    mul(ub_.v, ub_.v, call_.scale);
  }

  AICORE void narrow() const { convert(ub_.out, ub_.v); }
  AICORE void emit(int64_t first, int count) const {
    store(call_.out.from(first, value_column()), ub_.out, count, columns_);
  }

 private:
  static constexpr int kLine = 8;  // the floats in 32 bytes

  struct Buffer {
    Block<T, kTokens, kKeys> in_q{0}, in_k{in_q.end()};
    Block<T, kTokens, kLanes> in_v{in_k.end()}, out{in_v.end()};
    Floats<kTokens, kLine> in_g{out.end()}, in_beta{in_g.end()};
    Floats<kTokens, kKeys> q{in_beta.end()}, k{q.end()};
    Floats<kTokens, kLanes> v{k.end()}, decay{v.end()}, rate{decay.end()};
    Floats<kKeys, kLanes> S{rate.end()}, term{S.end()};
    Floats<1, kTokens> g{term.end()}, beta{g.end()}, norm{beta.end()};
    Floats<1, kLanes> error{norm.end()};
  };
  static_assert(Buffer{}.error.end() <= kBufferBytes);

  AICORE int64_t value_column() const { return head_ * call_.value_size + column_; }

  // out = S'x
  AICORE void read(Floats<1, kLanes> out, Floats<1, kKeys> x) const {
    mul_by_row(ub_.term, ub_.S, x);
    sum_columns(out, ub_.term);
  }

  AICORE void normalize(Floats<kTokens, kKeys> x) const {
    static_assert(2 * kTokens <= kLanes, "both scratch blocks lie in term");
    const Floats<kTokens, kKeys> squares{ub_.term.offset}, scratch{squares.end()};
    mul(squares, x, x);
    sum_rows(ub_.norm, squares, scratch);
    add(ub_.norm, ub_.norm, 1e-6f);
    sqrt(ub_.norm, ub_.norm);
    div_by_row(x, x, ub_.norm);
  }

  const DeltaCall<T>& call_;
  const int64_t head_, column_;
  const int columns_;
  const Buffer ub_{};
};

// kKeys is 64 or 128.
template <int kKeys, class T>
AICORE void delta_rule(const DeltaCall<T>& call, Core core) {
  const int64_t blocks = pieces(call.value_size, kLanes);
  for (int64_t item = core.index; item < call.sequences.count * call.value_heads * blocks; item += core.count) {
    const int64_t head = item / blocks % call.value_heads;
    Delta<T, kKeys>(call, head, item % blocks * kLanes).run(item / blocks / call.value_heads);
  }
}

}  // namespace sf::ascend
