// Recomputes the weights of a block of scores, and finds the scores' gradients.
#pragma once

#include <limits>

#include "cpu/attention/plan.hpp"
#include "cpu/attention/products.hpp"
#include "cpu/attention/unit.hpp"

namespace sf::cpu::SF_ISA {

// An lse that exceeds a row's own by more than this share of its size covers keys outside the call.
inline constexpr float kLseRounding = 4e-6F;

inline float sink_of(const Attention& p, UnitRow row) {
  return p.sinks ? *p.sinks.at<float>(row.head) : -std::numeric_limits<float>::infinity();
}

inline float dlse_of(const AttentionBackward& p, const AttentionUnit& unit, UnitRow row) {
  return p.dlse && unit.element(p.lse, row) != -std::numeric_limits<float>::infinity() ? unit.element(p.dlse, row) : 0;
}

// One block of a unit's keys, in one thread's scratch.
class ScoreGradients {
 public:
  ScoreGradients(const AttentionBackward& p, const AttentionBackwardPlan& plan, const AttentionUnit& unit, Range block,
                 const RowTerms* terms, float* scratch);

  // Fills the matrices below for some rows and for unit.keys_of(rows, block), unless the mask or the bias hides them
  // all. The scores have the very bits that they had in the forward pass. Rows whose keys are all here get more
  // precise `sink_terms`, if given.
  bool find(Range rows, Range keys, float* sink_terms = nullptr);

  // Brings what find() left back through softcap and dropout, to what the products need.
  void unwind(int64_t rows, int64_t keys) const;

  BackwardProducts products;
  const Matrix weights, dscores;

 private:
  const AttentionBackward& p_;
  const AttentionUnit& unit_;
  const RowTerms* terms_;
  Matrix cap_slopes_, keeps_;
};

}  // namespace sf::cpu::SF_ISA
