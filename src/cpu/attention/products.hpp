// The matrix products of the kernels for many rows, on copies of the inputs in one thread's scratch. Each has two
// forms: in float32 on the vector units, and in bfloat16 if the plan has a matrix unit.
//
// The `keys` of a product are unit.keys_of(rows, block), for the block that was loaded.
#pragma once

#include "cpu/attention/plan.hpp"
#include "cpu/attention/unit.hpp"
#include "cpu/matrix_unit.hpp"

namespace sf::cpu::SF_ISA {

// Where the scale goes in. A bfloat16 q can take only a power of two without rounding.
struct ScaleParts {
  ScaleParts(float scale, const MatrixUnit* matrix_unit);

  float of_q, of_scores;
};

class ForwardProducts {
 public:
  // Loads the rows. Those of a product start at a multiple of the plan's strip.
  ForwardProducts(const AttentionUnit& unit, const TiledPlan& plan, Range rows, float* scratch);

  // `next` is the block that is likely to follow, and may be empty.
  void load_keys(Range block, Range next);

  // scores = scale q k^T
  void score(Range rows, Range keys, Matrix scores);

  // out += weights v
  void add_values(Matrix weights, int64_t rows, Range keys, Matrix out);

 private:
  const Attention& p_;
  const AttentionUnit& unit_;
  const TiledPlan& plan_;
  float* scratch_;
  const MatrixUnit* matrix_unit_ = plan_.matrix_unit;
  MatrixUnitLease lease_{matrix_unit_};
  ScaleParts scale_{p_.scale, matrix_unit_};
  Range rows_, block_;
  Prefetcher prefetcher_;  // of the next block, for a matrix unit, which is too fast to wait for memory
};

class BackwardProducts {
 public:
  BackwardProducts(const AttentionBackward& p, const AttentionBackwardPlan& plan, const AttentionUnit& unit,
                   Range block, float* scratch);

  // scores = scale q k^T, to the same bits as in the forward pass, and dweights = dout v^T. The products below are for
  // the rows that were scored last.
  void score(Range rows, Range keys, Matrix scores, Matrix dweights);

  // The block's dk and dv are in the plan's parts of those names once the sums are finished.
  void start_dk_and_dv() const;
  void add_to_dk_and_dv(Matrix weights, Matrix dscores, int64_t rows, Range keys);
  void finish_dk_and_dv() const;

  // Has the products until add_to_dq() prefetch its sums.
  void expect_dq(Matrix sums, int64_t rows);

  // sums = dscores k, or sums += dscores k
  void add_to_dq(Matrix dscores, int64_t rows, Range keys, Matrix sums, bool accumulate) const;

 private:
  void load_keys() const;
  void score_floats(Range rows, Range keys, Matrix scores, Matrix dweights) const;
  void score_packed(Range rows, Range keys, Matrix scores, Matrix dweights);

  const AttentionBackward& p_;
  const AttentionUnit& unit_;
  const AttentionBackwardPlan& plan_;
  float* scratch_;
  const MatrixUnit* matrix_unit_ = unit_.sequence().streamed() ? nullptr : plan_.matrix_unit;
  MatrixUnitLease lease_{matrix_unit_};
  ScaleParts scale_{p_.scale, matrix_unit_};
  Range block_;
  bool loaded_ = false;
  Prefetcher prefetcher_;
};

}  // namespace sf::cpu::SF_ISA
