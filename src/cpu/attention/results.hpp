// What both forward kernels do with the running softmax of some rows: start it, join its splits and write it out.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/attention/plan.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/attention/unit.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

inline RunningSoftmax running_softmax(const RowsPlan& plan, float* scratch) {
  return {plan.out.at(scratch), plan.statistics.at(scratch)[0], plan.statistics.at(scratch)[1]};
}

inline void start_rows(RunningSoftmax state, int64_t rows) {
  std::fill(state.out[0], state.out[rows], 0.0F);
  std::fill_n(state.maxima, rows, kNoScore);
  std::fill_n(state.sums, rows, 0.0F);
}

inline void save_rows(RunningSoftmax state, int64_t rows, int64_t value_size, Matrix partials) {
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(state.out[row], value_size, partials[row]);
    std::fill(partials[row] + value_size, partials[row + 1], 0.0F);
    partials[row + 1][-2] = state.maxima[row];
    partials[row + 1][-1] = state.sums[row];
  }
}

// Takes in what save_rows() left from other keys.
inline void merge_rows(RunningSoftmax state, int64_t rows, int64_t value_size, Matrix partials) {
  for (int64_t row = 0; row < rows; ++row) {
    const float their_maximum = partials[row + 1][-2];
    const float their_sum = partials[row + 1][-1];
    const float maximum = std::max(state.maxima[row], their_maximum);
    const float ours = std::exp(state.maxima[row] - maximum);
    const float theirs = std::exp(their_maximum - maximum);
    scale_row(state.out[row], value_size, ours);
    add_row(partials[row], value_size, theirs, state.out[row]);
    state.sums[row] = ours * state.sums[row] + theirs * their_sum;
    state.maxima[row] = maximum;
  }
}

// The sink joins here, and lse is rounded just once, since every gradient inherits its error.
inline void write_rows(RunningSoftmax state, const AttentionUnit& unit, Range rows) {
  const Attention& p = unit.problem();
  for (const UnitRow row : unit.each(rows)) {
    double maximum = state.maxima[row.place];
    double sum = state.sums[row.place];
    double decay = 1;
    if (p.sinks) {
      const double sink = *p.sinks.at<float>(row.head);
      decay = std::exp(std::min(maximum - sink, 0.0));
      maximum = std::max(maximum, sink);
      sum = sum * decay + std::exp(sink - maximum);
    }
    if (state.sums[row.place] == 0) {
      std::fill_n(state.out[row.place], p.value_size, 0.0F);
    } else {
      scale_row(state.out[row.place], p.value_size, static_cast<float>(decay / sum));
    }
    if (p.lse) unit.element(p.lse, row) = sum == 0 ? -kInfinity : static_cast<float>(maximum + std::log(sum));
  }
  unit.store_rows(state.out, rows, p.out);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
