#include "cpu/attention/gradients.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/attention/scores.hpp"
#include "cpu/attention/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

void multiply_elements(Matrix factors, Matrix values, int64_t rows, int64_t keys) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t key = 0; key < keys; key += kLanes) {
      store(load(values[row] + key) * load(factors[row] + key), values[row] + key);
    }
  }
}

// Kahan's sum, in each lane.
class CompensatedSum {
 public:
  HWY_INLINE CompensatedSum() : sums_(zeros()), lost_(zeros()) {}

  HWY_INLINE void add(Vec x) {
    const Vec before = sums_;
    lost_ += x;
    sums_ += lost_;
    lost_ -= sums_ - before;
  }

  HWY_INLINE double total() const {
    float lanes[kLanes];
    store(sums_, lanes);
    return std::accumulate(lanes, lanes + kLanes, double{sum_of_lanes(lost_)});
  }

 private:
  Vec sums_, lost_;
};

// Replaces a row's scores by the softmax's weights, and the gradient of the weights by that of the scores.
HWY_INLINE void differentiate_row(float* scores, float* gradient, int64_t keys, RowTerms terms) {
  const Vec mean = splat(terms.mean_gradient);
  weigh_row(scores, keys, splat(terms.lse),
            [&](int64_t key, Vec weight) HWY_ATTR { store(weight * (load(gradient + key) - mean), gradient + key); });
  if (terms.factor == 1) return;
  scale_row(scores, keys, terms.factor);
  scale_row(gradient, keys, terms.factor);
}

// The same for a row whose keys are all here. With few keys, the rounding of lse and of dout . out would outweigh all
// other errors, so the softmax and the mean gradient are taken afresh. Returns the gradient of the sink.
//
// An lse that exceeds the row's own by more than rounding covers keys outside this call, as in ring attention. Then the
// given terms hold.
float differentiate_whole_row(float* scores, float* gradient, int64_t keys, RowTerms terms, float sink, float dlse) {
  const float maximum = row_maximum(scores, keys, std::max(sink, kNoScore));
  CompensatedSum sums, dots;
  weigh_row(scores, keys, splat(maximum), [&](int64_t key, Vec weight) HWY_ATTR {
    sums.add(weight);
    dots.add(weight * load(gradient + key));
  });
  const float sink_weight = sink == -kInfinity ? 0 : std::exp(sink - maximum);
  const double sum = std::max<double>(sums.total() + sink_weight, std::numeric_limits<float>::min());
  const bool is_part =
      terms.lse - maximum - std::log(static_cast<float>(sum)) > kLseRounding * std::max(std::abs(terms.lse), 1.0F);
  const double mean = is_part ? terms.mean_gradient + dlse : dots.total() / sum;
  const double factor = is_part ? std::exp(maximum - terms.lse) : 1 / sum;
  const auto rounded_mean = static_cast<float>(mean);
  const Vec rest = splat(static_cast<float>(dlse - (mean - rounded_mean)));
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Vec weight = load(scores + key) * splat(static_cast<float>(factor));
    store(weight, scores + key);
    store(weight * (load(gradient + key) - splat(rounded_mean) + rest), gradient + key);
  }
  return static_cast<float>(sink_weight * factor * (dlse - mean));
}

}  // namespace

ScoreGradients::ScoreGradients(const AttentionBackward& p, const AttentionBackwardPlan& plan, const AttentionUnit& unit,
                               Range block, const RowTerms* terms, float* scratch)
    : products(p, plan, unit, block, scratch),
      weights(plan.weights.at(scratch)),
      dscores(plan.dscores.at(scratch)),
      p_(p),
      unit_(unit),
      terms_(terms),
      cap_slopes_(plan.cap_slopes.at(scratch)),
      keeps_(plan.keeps.at(scratch)) {}

bool ScoreGradients::find(Range rows, Range keys, float* sink_terms) {
  if (is_hidden(unit_, rows, keys)) return false;
  products.score(rows, keys, weights, dscores);
  finish_scores(unit_, rows, keys, weights, cap_slopes_);
  if (p_.dropout_share > 0) {
    std::fill(keeps_[0], keeps_[rows.size()], 1.0F);
    apply_dropout(unit_, rows, keys, keeps_);
    multiply_elements(keeps_, dscores, rows.size(), keys.size());
  }

  const Range seen = unit_.keys_of(rows);
  const bool whole_rows = keys.begin <= seen.begin && seen.end <= keys.end;
  for (const UnitRow row : unit_.each(rows)) {
    if (!whole_rows) {
      differentiate_row(weights[row.place], dscores[row.place], keys.size(), terms_[unit_.number_of(row)]);
      continue;
    }
    const float dsink =
        differentiate_whole_row(weights[row.place], dscores[row.place], keys.size(), terms_[unit_.number_of(row)],
                                sink_of(p_, row), dlse_of(p_, unit_, row));
    if (sink_terms != nullptr) sink_terms[unit_.number_of(row)] = dsink;
  }
  return true;
}

void ScoreGradients::unwind(int64_t rows, int64_t keys) const {
  if (p_.softcap > 0) multiply_elements(cap_slopes_, dscores, rows, keys);
  if (p_.dropout_share > 0) multiply_elements(keeps_, weights, rows, keys);
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
