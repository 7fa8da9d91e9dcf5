#include "cpu/chunk/gates.hpp"

#include <algorithm>

#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kGatesPerThread = 1 << 14;

// A block of tokens, counted over all batch items, and a vector of heads. Values have a row for each token.
class Patch {
 public:
  using Values = float[kGateTokens][kLanes];

  Patch(const ChunkScan& p, Range tokens, int64_t head)
      : p_(p), tokens_(tokens), head_(head), heads_(std::min<int64_t>(kLanes, p.value_heads() - head)) {}

  Vec per_head(const Tensor& tensor, float otherwise) const {
    if (!tensor) return splat(otherwise);
    float lanes[kLanes];
    load_row(strided(tensor, 0, 0, head_), heads_, lanes);
    return load(lanes);
  }

  void read(const Tensor& tensor, float otherwise, Values& values) const {
    if (!tensor) {
      for (int64_t row = 0; row < tokens_.size(); ++row) store(splat(otherwise), values[row]);
      return;
    }
    by_item(tensor, [&](const Strided& source, int64_t row, int64_t rows) {
      load_tile(source, rows, heads_, values[row], kLanes);
    });
  }

  void write(const Values& values, const Tensor& tensor) const {
    if (!tensor) return;
    by_item(tensor, [&](const Strided& target, int64_t row, int64_t rows) {
      store_tile(values[row], kLanes, rows, heads_, target);
    });
  }

  // The same for an array of (value_heads, tokens).
  void write(const Values& values, float* array) const {
    store_tile(values[0], kLanes, tokens_.size(), heads_, within(array));
  }

  // The sum of `count` such arrays, one after another.
  void read_sum(float* arrays, int64_t count, Values& values) const {
    load_tile(within(arrays), tokens_.size(), heads_, values[0], kLanes);
    for (int64_t index = 1; index < count; ++index) {
      Values terms;
      load_tile(within(arrays + index * p_.value_heads() * p_.tokens()), tokens_.size(), heads_, terms[0], kLanes);
      for (int64_t row = 0; row < tokens_.size(); ++row) store(load(values[row]) + load(terms[row]), values[row]);
    }
  }

 private:
  Strided within(float* array) const {
    return {array + head_ * p_.tokens() + tokens_.begin, DType::kFloat32, 1, p_.tokens()};
  }

  template <class Visit>
  void by_item(const Tensor& tensor, const Visit& visit) const {
    for (int64_t token = tokens_.begin, rows = 0; token < tokens_.end; token += rows) {
      rows = std::min(tokens_.end - token, p_.length - token % p_.length);
      visit(strided(tensor, 1, 2, token / p_.length, token % p_.length, head_), token - tokens_.begin, rows);
    }
  }

  const ChunkScan& p_;
  Range tokens_;
  int64_t head_, heads_;
};

Vec rate_of(const Gates& gates, const Patch& patch) {
  const Vec given = patch.per_head(gates.rate, 1);
  return gates.rate_is_log ? hn::Neg(exp(given)) : given;
}

HWY_INLINE Vec clamped(const Gates& gates, Vec t) {
  return at_most(at_least(t, splat(gates.least)), splat(gates.most));
}

void compute_patch(const ChunkScan& p, const GatedPlan& plan, const Resources& resources, Range tokens, int64_t head) {
  const Gates& gates = p.gates;
  const Patch patch(p, tokens, head);
  const Vec rate = rate_of(gates, patch);
  const Vec bias = patch.per_head(gates.bias, 0);
  Patch::Values g;
  Patch::Values beta;
  patch.read(gates.step, 0, g);
  patch.read(gates.beta, 1, beta);
  for (int64_t row = 0; row < tokens.size(); ++row) {
    const Vec raw = load(g[row]) + bias;
    const Vec t = clamped(gates, gates.softplus ? softplus(raw) : raw);
    store(rate * t, g[row]);
    if (gates.step_is_beta) store(t, beta[row]);
    if (gates.beta_sigmoid) store(splat(gates.beta_gain) * sigmoid(load(beta[row])), beta[row]);
  }
  patch.write(g, resources[plan.g]);
  patch.write(beta, resources[plan.beta]);
}

void differentiate_patch(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources,
                         Range tokens, int64_t head) {
  const Gates& gates = p.gates;
  const Patch patch(p, tokens, head);
  const Vec rate = rate_of(gates, patch);
  const Vec bias = patch.per_head(gates.bias, 0);
  Patch::Values step;
  Patch::Values beta;
  Patch::Values dstep;
  Patch::Values dbeta;
  patch.read(gates.step, 0, step);
  patch.read(gates.beta, 1, beta);
  patch.read_sum(resources[plan.dg_shares], plan.columns.count(), dstep);
  patch.read_sum(resources[plan.dbeta_shares], plan.columns.count(), dbeta);

  Vec drate = zeros();
  Vec dbias = zeros();
  for (int64_t row = 0; row < tokens.size(); ++row) {
    const Vec raw = load(step[row]) + bias;
    const Vec t = gates.softplus ? softplus(raw) : raw;
    const Vec dg = load(dstep[row]);
    Vec dt = gates.step_is_beta ? mul_add(dg, rate, load(dbeta[row])) : dg * rate;
    dt = hn::IfThenZeroElse(hn::Or(t<splat(gates.least), t> splat(gates.most)), dt);
    if (gates.softplus) dt *= sigmoid(raw);
    store(dt, dstep[row]);
    drate = mul_add(dg, clamped(gates, t), drate);
    dbias += dt;
    if (!gates.beta_sigmoid) continue;
    const Vec logit = load(beta[row]);
    store(load(dbeta[row]) * splat(gates.beta_gain) * sigmoid(logit) * sigmoid(hn::Neg(logit)), dbeta[row]);
  }
  patch.write(dstep, p.dstep);
  patch.write(dbeta, p.dbeta);
  const int64_t share = tokens.begin / kGateTokens * p.value_heads() + head;
  store(gates.rate_is_log ? drate * rate : drate, resources[plan.drate_shares] + share, p.value_heads() - head);
  store(dbias, resources[plan.dbias_shares] + share, p.value_heads() - head);
}

template <class Visit>
void for_each_patch(const ChunkScan& p, const GatedPlan& plan, const Visit& visit) {
  const Blocks blocks{used_tokens(p), kGateTokens};
  const int64_t threads = std::min<int64_t>(plan.threads, blocks.length * p.value_heads() / kGatesPerThread);
  parallel_for(static_cast<int>(threads), blocks.count(), [&](int64_t block, int /*worker*/) {
    for (int64_t head = 0; head < p.value_heads(); head += kLanes) visit(blocks[block], head);
  });
}

void add_up(const float* shares, int64_t blocks, const Tensor& total) {
  for (int64_t head = 0; head < total.elements(); ++head) {
    double sum = 0;
    for (int64_t block = 0; block < blocks; ++block) sum += shares[block * total.elements() + head];
    const float lanes[kLanes] = {static_cast<float>(sum)};
    store_row(lanes, 1, strided(total, 0, 0, head));
  }
}

}  // namespace

void compute_gates(const ChunkScan& p, const GatedPlan& plan, const Resources& resources) {
  for_each_patch(p, plan, [&](Range tokens, int64_t head) { compute_patch(p, plan, resources, tokens, head); });
}

void differentiate_gates(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources) {
  for_each_patch(p, plan, [&](Range tokens, int64_t head) { differentiate_patch(p, plan, resources, tokens, head); });
  const int64_t blocks = ceil_div(used_tokens(p), kGateTokens);
  add_up(resources[plan.drate_shares], blocks, p.drate);
  add_up(resources[plan.dbias_shares], blocks, p.dbias);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
