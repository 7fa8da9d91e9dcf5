#include "simulator.hpp"

#include "ascend/delta_rule.hpp"

namespace sf::ascend::test {
namespace {

struct Case {
  std::vector<int> lengths;
  int heads = 1, value_heads = 1, key_size = 64, value_size = 64, cores = kVectorCores;
  bool options = true;  // g, beta, normalize_qk and the initial state
  double lowest_g = -0.2, range = 1;
};

template <class T, int kKeys = 64>
void check(const Case& c) {
  std::mt19937 random(3);
  Batch batch(c.lengths);
  const int keys = c.key_size, values = c.value_size, state_rows = batch.count * c.value_heads * keys;
  const float scale = 0.3f;
  auto q = Operand<T>(batch.tokens, c.heads * keys).draw(random, -c.range, c.range);
  auto k = Operand<T>(batch.tokens, c.heads * keys).draw(random, -c.range, c.range);
  auto v = Operand<T>(batch.tokens, c.value_heads * values).draw(random, -2, 2);
  auto g = Operand<float>(batch.tokens, c.value_heads, c.options).draw(random, c.lowest_g, 0);
  auto beta = Operand<float>(batch.tokens, c.value_heads, c.options).draw(random, 0, 2);
  auto initial = Operand<float>(state_rows, values, c.options).draw(random, -1, 1);
  Operand<T> out(batch.tokens, c.value_heads * values);
  Operand<float> state(state_rows, values);

  const DeltaCall<T> call{batch.sequences(), c.heads,      c.value_heads,  keys,       values,
                          q.matrix(),        k.matrix(),   v.matrix(),     g.matrix(), beta.matrix(),
                          initial.matrix(),  out.matrix(), state.matrix(), scale,      c.options};
  launch(c.cores, [&](Core core) { delta_rule<kKeys>(call, core); });

  const auto vector_of = [&](const Operand<T>& x, int t, int value_head) {
    std::vector<double> result(keys);
    double squares = 1e-6;
    for (int i = 0; i < keys; ++i) {
      result[i] = x(t, value_head * c.heads / c.value_heads * keys + i);
      squares += result[i] * result[i];
    }
    for (double& value : result) value /= c.options ? std::sqrt(squares) : 1;
    return result;
  };
  Operand<double> want_out(batch.tokens, c.value_heads * values), S(state_rows, values);
  for (int i = 0; i < state_rows * values; ++i) S.set(i / values, i % values, initial(i / values, i % values));
  for (int s = 0; s < batch.count; ++s) {
    for (int h = 0; h < c.value_heads; ++h) {
      const int top = (s * c.value_heads + h) * keys;
      for (int t = batch.starts[s]; t < batch.starts[s + 1]; ++t) {
        const auto query = vector_of(q, t, h), key = vector_of(k, t, h);
        const double decay = std::exp(g(t, h)), rate = c.options ? beta(t, h) : 1;
        for (int j = 0; j < values; ++j) {
          double error = v(t, h * values + j), y = 0;
          for (int i = 0; i < keys; ++i) error -= decay * S(top + i, j) * key[i];
          for (int i = 0; i < keys; ++i) {
            S.set(top + i, j, decay * S(top + i, j) + key[i] * rate * error);
            y += S(top + i, j) * query[i];
          }
          want_out.set(t, h * values + j, scale * y);
        }
      }
    }
  }
  out.expect("out", want_out);
  state.expect("final_state", S);
}

template <class T>
class DeltaRule : public testing::Test {};
TYPED_TEST_SUITE(DeltaRule, Dtypes);

TYPED_TEST(DeltaRule, LengthsAroundAChunkOnAnyNumberOfCores) {
  for (const int cores : {1, kVectorCores}) check<TypeParam>({.lengths = {1, 0, 31, 32, 33, 100}, .cores = cores});
}

TYPED_TEST(DeltaRule, SharedKeyHeadsAndOddSizes) {
  check<TypeParam>({.lengths = {35, 35}, .heads = 2, .value_heads = 4, .key_size = 21, .value_size = 67, .cores = 5});
}

TYPED_TEST(DeltaRule, LargeHeads) {
  for (const int keys : {96, 128}) check<TypeParam, 128>({.lengths = {70}, .key_size = keys, .value_size = 128});
}

TYPED_TEST(DeltaRule, WithoutItsOptions) { check<TypeParam>({.lengths = {500}, .options = false, .range = 0.2}); }

TYPED_TEST(DeltaRule, DecayThatUnderflows) { check<TypeParam>({.lengths = {70}, .lowest_g = -200}); }

TYPED_TEST(DeltaRule, KeysOfZero) { check<TypeParam>({.lengths = {5}, .range = 0}); }

}  // namespace
}  // namespace sf::ascend::test
