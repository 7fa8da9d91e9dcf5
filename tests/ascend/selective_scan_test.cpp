#include "simulator.hpp"

#include "ascend/selective_scan.hpp"

namespace sf::ascend::test {
namespace {

struct Case {
  std::vector<int> lengths;
  int channels = 70, groups = 1, states = 16, cores = kVectorCores;
  bool options = true;  // D, z, delta_bias and the initial state
  bool softplus = true;
  double low = -5, high = 1;  // of delta
};

template <class T, int kStates = 16>
void check(const Case& c) {
  std::mt19937 random(2);
  Batch batch(c.lengths);
  const int state_rows = batch.count * c.states;
  auto u = Operand<T>(batch.tokens, c.channels).draw(random, -2, 2);
  auto delta = Operand<T>(batch.tokens, c.channels).draw(random, c.low, c.high);
  auto A = Operand<float>(c.states, c.channels).draw(random, -8, -0.1);
  auto B = Operand<T>(batch.tokens, c.groups * c.states).draw(random, -1, 1);
  auto C = Operand<T>(batch.tokens, c.groups * c.states).draw(random, -1, 1);
  auto D = Operand<float>(1, c.channels, c.options).draw(random, -1, 1);
  auto bias = Operand<float>(1, c.channels, c.options).draw(random, -1, 1);
  auto z = Operand<T>(batch.tokens, c.channels, c.options).draw(random, -3, 3);
  auto initial = Operand<float>(state_rows, c.channels, c.options).draw(random, -1, 1);
  Operand<T> out(batch.tokens, c.channels);
  Operand<float> state(state_rows, c.channels);

  const ScanCall<T> call{batch.sequences(), c.channels,   c.groups,       c.states,   u.matrix(),    delta.matrix(),
                         A.matrix(),        B.matrix(),   C.matrix(),     D.matrix(), bias.matrix(), z.matrix(),
                         initial.matrix(),  out.matrix(), state.matrix(), c.softplus};
  launch(c.cores, [&](Core core) { selective_scan<kStates>(call, core); });

  Operand<double> want_out(batch.tokens, c.channels), want_state(state_rows, c.channels);
  for (int s = 0; s < batch.count; ++s) {
    for (int d = 0; d < c.channels; ++d) {
      const int group = d / (c.channels / c.groups) * c.states;
      std::vector<double> h(c.states);
      for (int n = 0; n < c.states; ++n) h[n] = initial(s * c.states + n, d);
      for (int t = batch.starts[s]; t < batch.starts[s + 1]; ++t) {
        const double raw = delta(t, d) + bias(0, d), step = c.softplus ? std::log1p(std::exp(raw)) : raw;
        double y = D(0, d) * u(t, d);
        for (int n = 0; n < c.states; ++n) {
          h[n] = std::exp(step * A(n, d)) * h[n] + step * B(t, group + n) * u(t, d);
          y += C(t, group + n) * h[n];
        }
        want_out.set(t, d, c.options ? y * exact_silu(z(t, d)) : y);
      }
      for (int n = 0; n < c.states; ++n) want_state.set(s * c.states + n, d, h[n]);
    }
  }
  out.expect("out", want_out);
  state.expect("final_state", want_state);
}

template <class T>
class SelectiveScan : public testing::Test {};
TYPED_TEST_SUITE(SelectiveScan, Dtypes);

TYPED_TEST(SelectiveScan, LengthsAroundAChunkOnAnyNumberOfCores) {
  for (const int cores : {1, 5, kVectorCores}) check<TypeParam>({.lengths = {1, 0, 31, 32, 33, 100}, .cores = cores});
}

TYPED_TEST(SelectiveScan, GroupsAndPaddedStates) {
  for (const int states : {1, 5})
    check<TypeParam>({.lengths = {40, 40}, .channels = 195, .groups = 3, .states = states});
}

TYPED_TEST(SelectiveScan, LargeStates) {
  for (const int states : {70, 128}) check<TypeParam, 128>({.lengths = {15, 16, 35}, .states = states, .cores = 2});
}

TYPED_TEST(SelectiveScan, WithoutItsOptions) {
  check<TypeParam>({.lengths = {1000}, .channels = 64, .options = false, .softplus = false, .low = 0, .high = 0.1});
}

TEST(SelectiveScanInFloat32, MiddlingStates) {
  check<float, 32>({.lengths = {40}, .states = 17});
  check<float, 64>({.lengths = {40}, .states = 64});
}

TEST(SelectiveScanInFloat32, SoftplusKeepsTinyAndHugeSteps) {
  check<float>({.lengths = {40}, .options = false, .low = -20, .high = -12});
  check<float>({.lengths = {40}, .options = false, .low = -200, .high = 200});
}

}  // namespace
}  // namespace sf::ascend::test
