#include "simulator.hpp"

#include "ascend/causal_conv1d.hpp"

namespace sf::ascend::test {
namespace {

struct Case {
  std::vector<int> lengths;
  int channels = 40, width = 4, cores = kVectorCores;
  bool bias = true, silu = true, states = true;
  double range = 2;
};

template <class T>
void check(const Case& c) {
  std::mt19937 random(1);
  Batch batch(c.lengths);
  const int history = c.width - 1, state_rows = batch.count * history;
  auto x = Operand<T>(batch.tokens, c.channels).draw(random, -c.range, c.range);
  auto weight = Operand<float>(c.width, c.channels).draw(random, -1, 1);
  auto bias = Operand<float>(1, c.channels, c.bias).draw(random, -1, 1);
  auto initial = Operand<T>(state_rows, c.channels, c.states).draw(random, -2, 2);
  Operand<T> out(batch.tokens, c.channels), state(state_rows, c.channels, c.states);

  const ConvCall<T> call{batch.sequences(), c.channels,       c.width,      x.matrix(),     weight.matrix(),
                         bias.matrix(),     initial.matrix(), out.matrix(), state.matrix(), c.silu};
  launch(c.cores, [&](Core core) { causal_conv1d(call, core); });

  Operand<double> want_out(batch.tokens, c.channels), want_state(state_rows, c.channels);
  for (int s = 0; s < batch.count; ++s) {
    for (int d = 0; d < c.channels; ++d) {
      const auto input = [&](int t) { return t < 0 ? initial((s + 1) * history + t, d) : x(batch.starts[s] + t, d); };
      for (int t = 0; t < c.lengths[s]; ++t) {
        double sum = bias(0, d);
        for (int w = 0; w < c.width; ++w) sum += weight(w, d) * input(t - history + w);
        want_out.set(batch.starts[s] + t, d, c.silu ? exact_silu(sum) : sum);
      }
      for (int i = 0; i < history; ++i) want_state.set(s * history + i, d, input(c.lengths[s] - history + i));
    }
  }
  out.expect("out", want_out);
  state.expect("final_state", want_state);
}

template <class T>
class CausalConv1d : public testing::Test {};
TYPED_TEST_SUITE(CausalConv1d, Dtypes);

TYPED_TEST(CausalConv1d, EveryWidthAndLengthsAroundAChunk) {
  for (int width = 2; width <= 8; ++width) {
    SCOPED_TRACE(width);
    check<TypeParam>({.lengths = {1, 0, 2, 31, 32, 33, 70}, .width = width, .cores = 1});
  }
}

TYPED_TEST(CausalConv1d, CutsSequencesAmongAnyNumberOfCores) {
  for (const int cores : {1, 5, 40, kVectorCores}) {
    SCOPED_TRACE(cores);
    check<TypeParam>({.lengths = {321, 0, 65}, .channels = 257, .width = 8, .cores = cores});
  }
}

TYPED_TEST(CausalConv1d, WithoutItsOptions) {
  check<TypeParam>({.lengths = {97, 97}, .channels = 512, .cores = 2, .bias = false, .silu = false, .states = false});
}

TYPED_TEST(CausalConv1d, SiluOfLargeInputs) { check<TypeParam>({.lengths = {40}, .channels = 1, .range = 1000}); }

}  // namespace
}  // namespace sf::ascend::test
