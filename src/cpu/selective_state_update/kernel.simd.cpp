// One token of the selective scan. The scalars of a run of channels are worked out with the channels in the lanes, and
// then each channel's state with its columns in the lanes.
#include <algorithm>

#include "cpu/selective_state_update/plan.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kRows = 128;
constexpr int64_t kColumns = 256;

// Up to kRows consecutive channels of one head.
struct Run {
  int64_t item, slot, head, first_row, rows;

  // Each fills `values` with the run's elements, or leaves it alone if the tensor was left out.
  void load_token(const Tensor& tensor, float* values) const {
    if (tensor) load_row(strided(tensor, 1, 2, item, head, first_row), rows, values);
  }
  void load_parameter(const Tensor& tensor, float* values) const {
    if (tensor) load_row(strided(tensor, 0, 1, head, first_row), rows, values);
  }
};

// Takes up to kColumns columns of the run's states one token on, and adds to each channel's sum(C h).
template <class State>
void advance(const StateUpdate& p, const Run& run, int64_t first_column, const float* log2_steps, const float* drives,
             float* readouts) {
  const int64_t columns = std::min(kColumns, p.state_size - first_column);
  HWY_ALIGN float B[kColumns], C[kColumns];
  load_row(strided(p.B, 1, 2, run.item, run.head / p.heads_per_group, first_column), columns, B);
  load_row(strided(p.C, 1, 2, run.item, run.head / p.heads_per_group, first_column), columns, C);

  const int64_t state_step = p.state.strides[3];
  const int64_t rate_step = p.A.strides[2];
  State* state = p.state.at<State>(run.slot, run.head, run.first_row, first_column);
  const float* rates = p.A.at<float>(run.head, run.first_row, first_column);
  for (int64_t row = 0; row < run.rows; ++row, state += p.state.strides[2], rates += p.A.strides[1]) {
    const Vec log2_step = splat(log2_steps[row]);
    const Vec drive = splat(drives[row]);
    Vec decay = rate_step == 0 ? exp2(log2_step * splat(*rates)) : zeros();
    Vec readout = zeros();
    for (int64_t i = 0; i < columns; i += kLanes) {
      if (rate_step != 0) decay = exp2(log2_step * load(rates + i * rate_step, columns - i, rate_step));
      const Vec h = mul_add(decay, load(state + i * state_step, columns - i, state_step), drive * load(B + i));
      store(h, state + i * state_step, columns - i, state_step);
      readout = mul_add(h, load(C + i), readout);
    }
    readouts[row] += sum_of_lanes(readout);
  }
}

// Adds the run's outputs to `out`, which holds zeros.
void update_run(const StateUpdate& p, const Run& run, float* out) {
  HWY_ALIGN float u[kRows], steps[kRows], drives[kRows], z[kRows], D[kRows], delta_bias[kRows];
  run.load_token(p.u, u);
  run.load_token(p.delta, steps);
  run.load_token(p.z, z);
  run.load_parameter(p.D, D);
  run.load_parameter(p.delta_bias, delta_bias);
  for (int64_t i = 0; i < run.rows; i += kLanes) {
    Vec step = p.delta_bias ? load(steps + i) + load(delta_bias + i) : load(steps + i);
    if (p.delta_softplus) step = softplus(step);
    store(step * load(u + i), drives + i);
    store(step * splat(kLog2E), steps + i);
  }

  for (int64_t column = 0; column < p.state_size; column += kColumns) {
    with_element(p.state.dtype, [&]<class State>(State) { advance<State>(p, run, column, steps, drives, out); });
  }

  for (int64_t i = 0; i < run.rows; i += kLanes) {
    const Vec sum = p.D ? mul_add(load(D + i), load(u + i), load(out + i)) : load(out + i);
    store(p.z ? sum * silu(load(z + i)) : sum, out + i);
  }
}

}  // namespace

void update_states(const StateUpdate& p, int64_t first, int64_t last) {
  const FlushSubnormals flush;
  while (first < last) {
    Run run{
        .item = first / p.head_size / p.heads, .head = first / p.head_size % p.heads, .first_row = first % p.head_size};
    run.slot = p.state_indices ? index_at(p.state_indices, run.item * p.state_indices.strides[0]) : run.item;
    run.rows = std::min({kRows, p.head_size - run.first_row, last - first});
    HWY_ALIGN float out[kRows] = {};
    if (run.slot >= 0) update_run(p, run, out);
    store_row(out, run.rows, strided(p.out, 1, 2, run.item, run.head, run.first_row));
    first += run.rows;
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
