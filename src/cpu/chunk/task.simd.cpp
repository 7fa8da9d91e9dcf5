#include "cpu/chunk/task.hpp"

#include <algorithm>

#include "cpu/simd/math.hpp"
#include "cpu/simd/rows.hpp"
#include "ops/delta_rule/problem.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int kChunkVectors = kChunk / kLanes;
constexpr int64_t kStairRows = 6;  // those of the product's register tile

void zero_rows(Matrix matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kLanes) store(zeros(), matrix[row] + i);
  }
}

// Scales each of kChunk columns to unit length, and keeps the factors.
void normalize_columns(Matrix matrix, int64_t rows, float* norms) {
  Vec factors[kChunkVectors];
  SF_UNROLL for (Vec& factor : factors) factor = zeros();
  for (int64_t row = 0; row < rows; ++row) {
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      const Vec x = load(matrix[row] + j * kLanes);
      factors[j] = mul_add(x, x, factors[j]);
    }
  }
  SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
    factors[j] = splat(1) / hn::Sqrt(factors[j] + splat(kDeltaNormEpsilon));
    store(factors[j], norms + j * kLanes);
  }
  for (int64_t row = 0; row < rows; ++row) {
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      store(load(matrix[row] + j * kLanes) * factors[j], matrix[row] + j * kLanes);
    }
  }
}

// Each row of G is the one above times the token's own decay. Unlike a difference of running sums, that keeps its
// accuracy after a huge g, and an infinite g is simply a factor of zero.
void form_weights(const Chunk& chunk, const float* decays, bool corrects) {
  Vec row[kChunkVectors];
  SF_UNROLL for (Vec& part : row) part = zeros();
  for (int64_t i = 0; i < kChunk; ++i) {
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      const Mask diagonal = hn::Iota(kF32, j * kLanes) == splat(static_cast<float>(i));
      row[j] = hn::IfThenElse(diagonal, splat(1), row[j] * splat(decays[i]));
      store(row[j], chunk.decay[i] + j * kLanes);
      store(row[j] * load(chunk.gram[i] + j * kLanes), chunk.scores[i] + j * kLanes);
      if (!corrects) continue;
      store(row[j] * load(chunk.gram[kChunk + i] + j * kLanes) * splat(-chunk.beta[i]), chunk.lower[i] + j * kLanes);
    }
  }
}

// Solves kVectors columns of vectors, four rows at a time: first the terms of earlier rows, then those among the four.
template <int kVectors>
HWY_INLINE void substitute_panel(LeftFactor lower, Matrix x) {
  constexpr int kRows = 4;
  for (int64_t row = 0; row < kChunk; row += kRows) {
    Vec sums[kRows][kVectors];
    const auto add = [&](int i, int64_t depth, const Vec(&solved)[kVectors]) HWY_ATTR {
      const Vec factor = splat(*lower.from(row + i, depth).data);
      SF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = mul_add(factor, solved[j], sums[i][j]);
    };
    SF_UNROLL for (int i = 0; i < kRows; ++i) {
      SF_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = load(x[row + i] + j * kLanes);
    }
    for (int64_t depth = 0; depth < row; ++depth) {
      Vec solved[kVectors];
      SF_UNROLL for (int j = 0; j < kVectors; ++j) solved[j] = load(x[depth] + j * kLanes);
      SF_UNROLL for (int i = 0; i < kRows; ++i) add(i, depth, solved);
    }
    SF_UNROLL for (int done = 0; done < kRows; ++done) {
      SF_UNROLL for (int j = 0; j < kVectors; ++j) store(sums[done][j], x[row + done] + j * kLanes);
      SF_UNROLL for (int i = done + 1; i < kRows; ++i) add(i, row + done, sums[done]);
    }
  }
}

}  // namespace

void substitute(LeftFactor lower, Matrix x, int64_t columns) {
  int64_t column = 0;
  for (; column + kLanes < columns; column += 2 * kLanes) substitute_panel<2>(lower, x.from(0, column));
  if (column < columns) substitute_panel<1>(lower, x.from(0, column));
}

void multiply_lower_half(LeftFactor a, Matrix b, Matrix c, int64_t depth) {
  constexpr int64_t kHalf = kChunk / 2;
  multiply(a, b, c, {.rows = kHalf, .columns = kHalf, .depth = depth});
  zero_rows(c.from(0, kHalf), kHalf, kHalf);
  multiply(a.from(kHalf), b, c.from(kHalf), {.rows = kHalf, .columns = kChunk, .depth = depth});
}

void add_lower_product(LeftFactor a, Matrix b, Matrix c, int64_t columns) {
  for (int64_t end = kChunk; end > 0; end -= kStairRows) {
    const int64_t row = std::max<int64_t>(end - kStairRows, 0);
    multiply(a.from(row), b, c.from(row), {.rows = end - row, .columns = columns, .depth = end, .accumulate = true});
  }
}

void add_upper_product(LeftFactor a, Matrix b, Matrix c, int64_t columns) {
  for (int64_t row = 0; row < kChunk; row += kStairRows) {
    const int64_t left = kChunk - row;
    multiply(a.from(row, row), b.from(row), c.from(row),
             {.rows = std::min(left, kStairRows), .columns = columns, .depth = left, .accumulate = true});
  }
}

void zero_tokens(const Tensor& tensor, const Sequence& sequence) {
  static constexpr float kZeros[kMaxValueSize] = {};
  if (!tensor || sequence.tokens.size() == 0) return;
  for (int64_t token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
    store_tile(kZeros, 0, tensor.shape[2], tensor.rank > 3 ? tensor.shape[3] : 1,
               strided(tensor, 2, 3, sequence.item, token));
  }
}

ChunkTask::ChunkTask(const ChunkScan& scan, const ChunkPlan& plan, const Resources& resources, int64_t index,
                     int worker)
    : scan_(scan),
      shared_plan_(plan),
      resources_(resources),
      scratch_(plan.scratch_of(worker, resources)),
      sequence_index_(index / plan.runs.count() / scan.heads()),
      head_(index / plan.runs.count() % scan.heads()),
      run_(index % plan.runs.count()),
      sequence_(sequence_at(scan, sequence_index_)),
      strips_(plan.runs[run_]),
      recalled_(plan.recalled.at(scratch_)),
      z_(plan.z.at(scratch_)) {}

Range ChunkTask::tokens_of(int64_t chunk) const {
  if (chunk < 0 || chunk >= chunks()) return {};
  const int64_t begin = sequence_.tokens.begin + chunk * kChunk;
  return {begin, std::min(begin + kChunk, sequence_.tokens.end)};
}

Chunk ChunkTask::chunk_at(int64_t index, int64_t slot) const {
  const ChunkPlan& plan = shared_plan_;
  const Matrix factors = plan.factors.at(scratch_).from(slot * 2);
  const Matrix weights = plan.weights.at(scratch_).from(slot * 3 * kChunk);
  return {.tokens = tokens_of(index),
          .keys = plan.keys.at(scratch_).from(slot * scan_.key_size()),
          .norms = plan.norms.at(scratch_)[slot],
          .gram = plan.gram.at(scratch_).from(slot * 2 * kChunk),
          .gamma = factors[0],
          .beta = factors[1],
          .decay = weights,
          .scores = weights.from(kChunk),
          .lower = weights.from(2 * kChunk),
          .residuals = plan.residuals.at(scratch_).from(slot * kChunk),
          .updates = plan.updates.at(scratch_).from(slot * kChunk)};
}

Strip ChunkTask::strip_at(int64_t index) const {
  const Blocks& columns = shared_plan_.columns;
  return {.head = head_ * scan_.group() + index / columns.count(),
          .block = index % columns.count(),
          .columns = columns[index % columns.count()],
          .carried = shared_plan_.carried.at(scratch_).from((index - strips_.begin) * scan_.key_size())};
}

Region ChunkTask::region(const Tensor& tensor, Range tokens, int64_t head, Range columns) const {
  if (!tensor || tokens.size() == 0) return {};
  return {rows_of(tensor, tokens, head, columns.begin), tokens.size(), columns.size()};
}

Region ChunkTask::key_region(const Tensor& tensor, Range tokens) const {
  return region(tensor, tokens, head_, {0, scan_.key_size()});
}

Region ChunkTask::value_region(const Tensor& tensor, Range tokens, const Strip& strip) const {
  return region(tensor, tokens, strip.head, strip.columns);
}

void ChunkTask::load_values(const Tensor& tensor, const Chunk& chunk, const Strip& strip, Matrix target,
                            float factor) const {
  const int64_t rows = chunk.tokens.size();
  load_tile(rows_of(tensor, chunk.tokens, strip.head, strip.columns.begin), rows, strip.width(), target.data,
            target.pitch, factor);
  zero_rows(target.from(rows), kChunk - rows, strip.width());
}

void ChunkTask::store_values(Matrix source, const Chunk& chunk, const Strip& strip, const Tensor& tensor,
                             float factor) const {
  store_tile(source.data, source.pitch, chunk.tokens.size(), strip.width(),
             rows_of(tensor, chunk.tokens, strip.head, strip.columns.begin), factor);
}

void ChunkTask::load_state(const Tensor& tensor, const Strip& strip, Matrix target) const {
  if (!tensor) return zero_rows(target, scan_.key_size(), strip.width());
  load_tile(strided(tensor, 2, 3, sequence_index_, strip.head, 0, strip.columns.begin), scan_.key_size(), strip.width(),
            target.data, target.pitch);
}

void ChunkTask::store_state(Matrix source, const Strip& strip, const Tensor& tensor) const {
  if (!tensor) return;
  store_tile(source.data, source.pitch, scan_.key_size(), strip.width(),
             strided(tensor, 2, 3, sequence_index_, strip.head, 0, strip.columns.begin));
}

// Checkpoints lie at least kSpan tokens apart, within a sequence and between two, so their tokens give their slots.
Strided ChunkTask::checkpoint(int64_t span, const Strip& strip) const {
  const int64_t slot = sequence_.item * checkpoints_per_item(scan_) + sequence_.tokens.begin / kSpan + span - 1;
  const int64_t state = (slot * scan_.value_heads() + strip.head) * scan_.key_size() * scan_.value_size();
  return {static_cast<float*>(scan_.checkpoints.data) + state + strip.columns.begin, DType::kFloat32,
          scan_.value_size()};
}

const float* ChunkTask::load_skip(const Strip& strip) const {
  float* skip = shared_plan_.skip.at(scratch_).data;
  load_row(strided(scan_.skip, 0, 1, strip.head, strip.columns.begin), strip.width(), skip);
  return skip;
}

void ChunkTask::load_keys(const Chunk& chunk) const {
  const int64_t size = scan_.key_size();
  const Matrix k = chunk.keys.from(0, kChunk);
  if (chunk.tokens.size() < kChunk) zero_rows(chunk.keys, size, 2 * kChunk);
  load_tile(rows_of(scan_.q, chunk.tokens, head_).transposed(), size, chunk.tokens.size(), chunk.keys.data, k.pitch);
  load_tile(rows_of(scan_.k, chunk.tokens, head_).transposed(), size, chunk.tokens.size(), k.data, k.pitch);
  if (scan_.normalize_qk) {
    normalize_columns(chunk.keys, size, chunk.norms);
    normalize_columns(k, size, chunk.norms + kChunk);
  }
  multiply_lower_half(transposed(chunk.keys), k, chunk.gram, size);
  if (scan_.corrects) multiply_lower_half(transposed(k), k, chunk.gram.from(kChunk), size);
}

void ChunkTask::load_gates(const Chunk& chunk, const Strip& strip) const {
  const int64_t count = chunk.tokens.size();
  float g[kChunk] = {};
  std::copy_n(resources_[shared_plan_.g] + gate_offset(strip, chunk), count, g);
  std::copy_n(resources_[shared_plan_.beta] + gate_offset(strip, chunk), count, chunk.beta);
  std::fill(chunk.beta + count, chunk.beta + kChunk, 0.0F);
  if (scan_.seq_idx) {
    const auto id = [&](int64_t token) { return *scan_.seq_idx.at<int32_t>(sequence_.item, token); };
    for (int64_t token = std::max(chunk.tokens.begin, sequence_.tokens.begin + 1); token < chunk.tokens.end; ++token) {
      if (id(token) != id(token - 1)) g[token - chunk.tokens.begin] = -kInfinity;
    }
  }

  // The state's own decay comes from a sum, since the rounding of a product of factors near 1 would build up.
  float sum = 0;
  for (int64_t i = 0; i < kChunk; ++i) chunk.gamma[i] = sum += g[i];
  for (int64_t i = 0; i < kChunk; i += kLanes) {
    store(exp(load(chunk.gamma + i)), chunk.gamma + i);
    store(exp(load(g + i)), g + i);
  }
  form_weights(chunk, g, scan_.corrects);
}

void ChunkTask::solve(const Chunk& chunk, const Strip& strip, Matrix state, bool query) {
  const int64_t width = strip.width();
  load_gates(chunk, strip);
  load_values(scan_.v, chunk, strip, chunk.residuals);
  const Range rows{query ? 0 : kChunk, scan_.corrects ? 2 * kChunk : kChunk};
  multiply(transposed(chunk.keys).from(rows.begin), state, recalled_.from(rows.begin),
           {.rows = rows.size(), .columns = width, .depth = scan_.key_size(), .prefetcher = &prefetcher_});

  for (int64_t i = 0; i < kChunk; ++i) {
    if (scan_.corrects) add_row(recalled_[kChunk + i], width, -chunk.gamma[i], chunk.residuals[i]);
    copy_row(chunk.residuals[i], width, chunk.beta[i], chunk.updates[i]);
  }
  if (scan_.corrects) substitute(plain(chunk.lower), chunk.updates, width);
}

void ChunkTask::finish_outputs(const Chunk& chunk, const Strip& strip) const {
  for (int64_t i = 0; i < kChunk; ++i) scale_row(recalled_[i], strip.width(), chunk.gamma[i]);
  add_lower_product(plain(chunk.scores), chunk.updates, recalled_, strip.width());
  if (!scan_.skip) return;
  const float* skip = load_skip(strip);
  for (int64_t i = 0; i < kChunk; ++i) add_product_row(skip, chunk.residuals[i], strip.width(), recalled_[i]);
}

void ChunkTask::advance(const Chunk& chunk, const Strip& strip, Matrix state) {
  const Matrix surviving = recalled_.from(kChunk);
  for (int64_t i = 0; i < kChunk; ++i) copy_row(chunk.updates[i], strip.width(), chunk.remaining()[i], surviving[i]);
  multiply(plain(chunk.keys.from(0, kChunk)), surviving, state,
           {.rows = scan_.key_size(),
            .columns = strip.width(),
            .depth = chunk.tokens.size(),
            .accumulate = true,
            .decay = chunk.total_decay(),
            .prefetcher = &prefetcher_});
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
