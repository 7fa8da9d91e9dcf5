#include "cpu/attention/products.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/attention/thin.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/pack.hpp"
#include "cpu/simd/rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// The channels of a score that are summed at a time. One long sum rounds more than float32 results can hide, and twice
// as often without fused multiply-adds. With few queries or keys there is no averaging over them either, and the time
// goes into copies. Wide heads take longer runs, since joining each to the score costs them the most time.
int64_t score_run(const AttentionSequence& sequence) {
  constexpr int64_t kFew = 32;
  const Attention& p = sequence.call.p;
  if (p.q.dtype != DType::kFloat32) return kMaxAttentionHeadSize;
  const bool has_few = std::min(sequence.queries.length, sequence.keys.length) < kFew;
  return HWY_NATIVE_FMA && !has_few && p.head_size > 64 ? 32 : 16;
}

// The keys or rows that are summed at a time into the output or a gradient. A whole block's sum would be most of a
// float32 result's error.
int64_t block_run(const Attention& p) {
  return p.q.dtype == DType::kFloat32 ? 32 : std::numeric_limits<int64_t>::max();
}

// Sums each score in the order of the forward kernel for few rows.
void score_as_streamed(Matrix q, int64_t rows, Matrix k, int64_t keys, int64_t head_size, Matrix scores) {
  int64_t offsets[kLineFloats];
  for (int64_t key = 0; key < keys; key += kLineFloats) {
    const ScatteredRows some = scatter(k.from(key), std::min(keys - key, kLineFloats), head_size, offsets);
    score_keys(q, rows, some, scores.from(0, key), some);
  }
}

void scale_scores(Matrix scores, int64_t rows, int64_t keys, float factor) {
  for (int64_t row = 0; factor != 1 && row < rows; ++row) scale_row(scores[row], keys, factor);
}

// An input is packed from floats, a few rows at a time, which stay in the L1 cache. Calls visit(some, place), where
// place counts from the first of all.
template <class Visit>
void for_each_stage(Range all, const Visit& visit) {
  for (int64_t place = 0; place < all.size(); place += kStagedRows) {
    visit(overlap(all, {all.begin + place, all.begin + place + kStagedRows}), place);
  }
}

// Packs rows of k or v as the right factor of their dot products with rows of q or dout.
void pack_transposed_keys(Matrix source, int64_t keys, int64_t size, Packed target) {
  pack_left(source, keys, size, Floats::kExact, target);
  transpose_tiles(target, keys, size);
}

}  // namespace

ScaleParts::ScaleParts(float scale, const MatrixUnit* matrix_unit) : of_q(scale), of_scores(1) {
  int exponent = 0;
  if (matrix_unit != nullptr && std::frexp(scale, &exponent) != 0.5F) std::swap(of_q, of_scores);
}

ForwardProducts::ForwardProducts(const AttentionUnit& unit, const TiledPlan& plan, Range rows, float* scratch)
    : p_(unit.problem()), unit_(unit), plan_(plan), scratch_(scratch), rows_(rows) {
  if (matrix_unit_ == nullptr) {
    unit.load_rows(p_.q, rows, plan.q.at(scratch), p_.scale);
    return;
  }
  const Matrix stage = plan.stage.at(scratch);
  for_each_stage(rows, [&](Range some, int64_t place) {
    unit.load_rows(p_.q, some, stage, scale_.of_q);
    pack_left(stage, some.size(), p_.head_size, Floats::kExact, plan.packed.q.at(scratch).from(place));
  });
}

void ForwardProducts::load_keys(Range block, Range next) {
  block_ = block;
  if (plan_.prefetch_keys) {
    unit_.locate_keys(block,
                      [](Region keys) { for_each_line(keys, [](const char* line) { prefetch_for_later(line); }); });
  }
  if (matrix_unit_ == nullptr) {
    unit_.load_keys_transposed(p_.k, block, plan_.k_transposed.at(scratch_));
    return unit_.load_keys(p_.v, block, plan_.v.at(scratch_));
  }
  const Matrix stage = plan_.stage.at(scratch_);
  for_each_stage(block, [&](Range some, int64_t place) {
    unit_.load_keys(p_.k, some, stage);
    pack_transposed_keys(stage, some.size(), p_.head_size, plan_.packed.k_transposed.at(scratch_).from(place));
    unit_.load_keys(p_.v, some, stage);
    pack_right(stage, some.size(), p_.value_size, Floats::kExact, plan_.packed.v.at(scratch_).from(0, place));
  });
  prefetcher_.list({});
  if (next.size() > 0) unit_.locate_keys(next, [&](Region keys) { prefetcher_.add(keys); });
}

void ForwardProducts::score(Range rows, Range keys, Matrix scores) {
  const int64_t row = rows.begin - rows_.begin;
  const int64_t key = keys.begin - block_.begin;
  if (matrix_unit_ == nullptr) {
    return multiply_in_runs(plain(plan_.q.at(scratch_).from(row)), plan_.k_transposed.at(scratch_).from(0, key), scores,
                            {.rows = rows.size(), .columns = keys.size(), .depth = p_.head_size},
                            score_run(unit_.sequence()));
  }
  matrix_unit_->multiply(
      plan_.packed.q.at(scratch_).from(row), plan_.packed.k_transposed.at(scratch_).from(key), scores,
      {.rows = rows.size(), .columns = keys.size(), .depth = p_.head_size, .prefetcher = &prefetcher_});
  scale_scores(scores, rows.size(), keys.size(), scale_.of_scores);
}

void ForwardProducts::add_values(Matrix weights, int64_t rows, Range keys, Matrix out) {
  const int64_t key = keys.begin - block_.begin;
  if (matrix_unit_ == nullptr) {
    return multiply_in_runs(plain(weights), plan_.v.at(scratch_).from(key), out,
                            {.rows = rows, .columns = p_.value_size, .depth = keys.size(), .accumulate = true},
                            block_run(p_));
  }
  const Packed packed = plan_.packed.weights.at(scratch_);
  pack_left(weights, rows, keys.size(), Floats::kRounded, packed);
  matrix_unit_->multiply(
      packed, plan_.packed.v.at(scratch_).from(0, key), out,
      {.rows = rows, .columns = p_.value_size, .depth = keys.size(), .accumulate = true, .prefetcher = &prefetcher_});
}

BackwardProducts::BackwardProducts(const AttentionBackward& p, const AttentionBackwardPlan& plan,
                                   const AttentionUnit& unit, Range block, float* scratch)
    : p_(p), unit_(unit), plan_(plan), scratch_(scratch), block_(block) {}

void BackwardProducts::load_keys() const {
  if (matrix_unit_ == nullptr) {
    unit_.load_keys(p_.k, block_, plan_.k.at(scratch_));
    if (!unit_.sequence().streamed()) unit_.load_keys_transposed(p_.k, block_, plan_.k_transposed.at(scratch_));
    return unit_.load_keys_transposed(p_.v, block_, plan_.v_transposed.at(scratch_));
  }
  const Matrix stage = plan_.q.at(scratch_);
  for_each_stage(block_, [&](Range some, int64_t place) {
    unit_.load_keys(p_.k, some, stage);
    pack_right(stage, some.size(), p_.head_size, Floats::kExact, plan_.packed.k.at(scratch_).from(0, place));
    pack_transposed_keys(stage, some.size(), p_.head_size, plan_.packed.k_transposed.at(scratch_).from(place));
    unit_.load_keys(p_.v, some, stage);
    pack_transposed_keys(stage, some.size(), p_.value_size, plan_.packed.v_transposed.at(scratch_).from(place));
  });
}

void BackwardProducts::score(Range rows, Range keys, Matrix scores, Matrix dweights) {
  if (!std::exchange(loaded_, true)) load_keys();
  matrix_unit_ == nullptr ? score_floats(rows, keys, scores, dweights) : score_packed(rows, keys, scores, dweights);
}

void BackwardProducts::score_floats(Range rows, Range keys, Matrix scores, Matrix dweights) const {
  const Matrix q = plan_.q.at(scratch_);
  const Matrix dout = plan_.dout.at(scratch_);
  unit_.load_rows(p_.q, rows, q, p_.scale);
  unit_.load_rows(p_.dout, rows, dout);

  const int64_t key = keys.begin - block_.begin;
  const int64_t run = score_run(unit_.sequence());
  if (unit_.sequence().streamed()) {
    score_as_streamed(q, rows.size(), plan_.k.at(scratch_).from(key), keys.size(), p_.head_size, scores);
  } else {
    multiply_in_runs(plain(q), plan_.k_transposed.at(scratch_).from(0, key), scores,
                     {.rows = rows.size(), .columns = keys.size(), .depth = p_.head_size}, run);
  }
  multiply_in_runs(plain(dout), plan_.v_transposed.at(scratch_).from(0, key), dweights,
                   {.rows = rows.size(), .columns = keys.size(), .depth = p_.value_size}, run);
}

void BackwardProducts::score_packed(Range rows, Range keys, Matrix scores, Matrix dweights) {
  const auto& packed = plan_.packed;
  const Matrix stage = plan_.q.at(scratch_);
  const auto pack = [&](const Tensor& tensor, float factor, Packed plain, Packed transposed) {
    const int64_t size = tensor.shape[3];
    for_each_stage(rows, [&](Range some, int64_t place) {
      unit_.load_rows(tensor, some, stage, factor);
      pack_left(stage, some.size(), size, Floats::kExact, plain.from(place));
      pack_right(stage, some.size(), size, Floats::kExact, transposed.from(0, place));
      transpose_tiles(transposed.from(0, place), size, some.size());
    });
  };
  pack(p_.q, scale_.of_q, packed.q.at(scratch_), packed.q_transposed.at(scratch_));
  pack(p_.dout, 1, packed.dout.at(scratch_), packed.dout_transposed.at(scratch_));

  // A task goes from the last rows up.
  const Range next{std::max<int64_t>(rows.begin - plan_.rows.size, 0), rows.begin};
  prefetcher_.list({});
  for (const Tensor* tensor : {&p_.q, &p_.dout}) {
    unit_.locate_rows(*tensor, next, [&](Region some) { prefetcher_.add(some); });
  }

  const int64_t key = keys.begin - block_.begin;
  matrix_unit_->multiply(
      packed.q.at(scratch_), packed.k_transposed.at(scratch_).from(key), scores,
      {.rows = rows.size(), .columns = keys.size(), .depth = p_.head_size, .prefetcher = &prefetcher_});
  scale_scores(scores, rows.size(), keys.size(), scale_.of_scores);
  matrix_unit_->multiply(
      packed.dout.at(scratch_), packed.v_transposed.at(scratch_).from(key), dweights,
      {.rows = rows.size(), .columns = keys.size(), .depth = p_.value_size, .prefetcher = &prefetcher_});
}

// A matrix unit sums their transposes, since q and dout are smaller to transpose than the scores.
void BackwardProducts::start_dk_and_dv() const {
  const auto clear = [&](ScratchLayout::Part part, int64_t rows) {
    std::fill_n(part.at(scratch_).data, rows * part.pitch, 0.0F);
  };
  const bool floats = matrix_unit_ == nullptr;
  floats ? clear(plan_.dk, block_.size()) : clear(plan_.dk_transposed, p_.head_size);
  floats ? clear(plan_.dv, block_.size()) : clear(plan_.dv_transposed, p_.value_size);
}

void BackwardProducts::add_to_dk_and_dv(Matrix weights, Matrix dscores, int64_t rows, Range keys) {
  const int64_t key = keys.begin - block_.begin;
  if (matrix_unit_ == nullptr) {
    multiply_in_runs(transposed(weights), plan_.dout.at(scratch_), plan_.dv.at(scratch_).from(key),
                     {.rows = keys.size(), .columns = p_.value_size, .depth = rows, .accumulate = true}, block_run(p_));
    return multiply_in_runs(transposed(dscores), plan_.q.at(scratch_), plan_.dk.at(scratch_).from(key),
                            {.rows = keys.size(), .columns = p_.head_size, .depth = rows, .accumulate = true},
                            block_run(p_));
  }
  const auto add = [&](PackedPart left, int64_t size, Matrix right, ScratchLayout::Part sums) {
    const Packed packed = plan_.packed.scores_right.at(scratch_);
    pack_right(right, rows, keys.size(), Floats::kRounded, packed);
    matrix_unit_->multiply(
        left.at(scratch_), packed, sums.at(scratch_).from(0, key),
        {.rows = size, .columns = keys.size(), .depth = rows, .accumulate = true, .prefetcher = &prefetcher_});
  };
  add(plan_.packed.dout_transposed, p_.value_size, weights, plan_.dv_transposed);
  add(plan_.packed.q_transposed, p_.head_size, dscores, plan_.dk_transposed);
}

void BackwardProducts::finish_dk_and_dv() const {
  if (matrix_unit_ == nullptr) return;
  const auto finish = [&](ScratchLayout::Part sums, int64_t size, float factor, ScratchLayout::Part result) {
    load_tile({.data = sums.at(scratch_).data, .row_stride = 1, .column_stride = sums.pitch}, block_.size(), size,
              result.at(scratch_).data, result.pitch, factor);
  };
  finish(plan_.dk_transposed, p_.head_size, scale_.of_scores, plan_.dk);
  finish(plan_.dv_transposed, p_.value_size, 1, plan_.dv);
}

void BackwardProducts::expect_dq(Matrix sums, int64_t rows) {
  if (matrix_unit_ != nullptr) prefetcher_.add({{.data = sums.data, .row_stride = sums.pitch}, rows, p_.head_size});
}

void BackwardProducts::add_to_dq(Matrix dscores, int64_t rows, Range keys, Matrix sums, bool accumulate) const {
  const int64_t key = keys.begin - block_.begin;
  if (matrix_unit_ == nullptr) {
    return multiply_in_runs(plain(dscores), plan_.k.at(scratch_).from(key), sums,
                            {.rows = rows, .columns = p_.head_size, .depth = keys.size(), .accumulate = accumulate},
                            block_run(p_));
  }
  // The unit writes whole tiles, and the rows of `sums` after these are another task's.
  const Matrix share = plan_.q.at(scratch_);
  const Packed packed = plan_.packed.scores_left.at(scratch_);
  pack_left(dscores, rows, keys.size(), Floats::kRounded, packed);
  matrix_unit_->multiply(packed, plan_.packed.k.at(scratch_).from(0, key), share,
                         {.rows = rows, .columns = p_.head_size, .depth = keys.size()});
  for (int64_t row = 0; row < rows; ++row) {
    accumulate ? add_row(share[row], p_.head_size, 1, sums[row]) : copy_row(share[row], p_.head_size, 1, sums[row]);
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
