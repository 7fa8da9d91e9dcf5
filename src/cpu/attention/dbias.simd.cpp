// The gradient of attention's bias. A task owns a tile of it and recomputes every score that the tile is broadcast to,
// so the sums need no turns and no workspace of the bias's size.
#include <algorithm>

#include "cpu/attention/gradients.hpp"
#include "cpu/attention/plan.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/simd/vec.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// A tile along one axis of dbias.
struct Extent {
  Range own;
  Range covered;  // of the scores

  bool is_broadcast() const { return covered.size() != own.size(); }
  int64_t place_of(int64_t index) const { return is_broadcast() ? 0 : index - own.begin; }

  // The covered rows that a sequence uses, counted from its first.
  Range within(RowSpan<int64_t> used) const {
    return overlap({covered.begin - used.first, covered.end - used.first}, {0, used.length});
  }
};

struct BiasTile {
  const AttentionBackward& p;
  const AttentionBackwardPlan& plan;
  const Resources& resources;
  Extent batch, heads, queries, keys;
  float* scratch;
  double* sums;  // (query, key)

  void add_sequence(const AttentionSequence& sequence) const {
    const Range all_rows = queries.within(sequence.queries);
    if (all_rows.size() == 0) return;
    const Range all_keys = overlap(keys.within(sequence.keys), sequence.keys_of(all_rows));
    for (int64_t head = heads.covered.begin; head < heads.covered.end; ++head) {
      const AttentionUnit unit(sequence, head / sequence.call.group, {head, head + 1});
      for (int64_t key = all_keys.begin; key < all_keys.end; key += plan.keys.size) {
        add_keys(unit, all_rows, overlap(all_keys, {key, key + plan.keys.size}));
      }
    }
  }

  void add_keys(const AttentionUnit& unit, Range all_rows, Range block) const {
    const AttentionSequence& sequence = unit.sequence();
    ScoreGradients gradients(p, plan, unit, block, resources[plan.row_terms], scratch);
    for (int64_t first = all_rows.begin; first < all_rows.end; first += plan.rows.size) {
      const Range rows = overlap(all_rows, {first, first + plan.rows.size});
      const Range seen = unit.keys_of(rows, block);
      if (seen.size() == 0 || !gradients.find(rows, seen)) continue;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* from = gradients.dscores[row - rows.begin];
        double* to = sums + queries.place_of(sequence.queries.first + row) * plan.keys.size +
                     keys.place_of(sequence.keys.first + seen.begin);
        if (keys.is_broadcast()) {
          for (int64_t i = 0; i < seen.size(); ++i) *to += from[i];
        } else {
          for (int64_t i = 0; i < seen.size(); ++i) to[i] += from[i];
        }
      }
    }
  }

  void write() const {
    const Matrix rounded = plan.dscores.at(scratch);
    for (int64_t row = 0; row < queries.own.size(); ++row) {
      std::copy_n(sums + row * plan.keys.size, keys.own.size(), rounded[row]);
    }
    store_tile(rounded.data, rounded.pitch, queries.own.size(), keys.own.size(),
               strided(p.dbias, 2, 3, batch.own.begin, heads.own.begin, queries.own.begin, keys.own.begin));
  }
};

}  // namespace

void attention_dbias(const AttentionBackward& p, const AttentionBackwardPlan& plan, const Resources& resources) {
  const AttentionCall call(p, plan.matrix_unit);
  const int64_t lengths[] = {p.batch, p.heads, p.queries, p.keys};
  const Blocks tiles[] = {{p.dbias.shape[0], 1},
                          {p.dbias.shape[1], 1},
                          {p.dbias.shape[2], plan.rows.size},
                          {p.dbias.shape[3], plan.keys.size}};
  const int64_t tasks = tiles[0].count() * tiles[1].count() * tiles[2].count() * tiles[3].count();
  parallel_for(plan.threads, tasks, [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    Extent extents[4];
    for (int axis = 3; axis >= 0; index /= tiles[axis--].count()) {
      const Range own = tiles[axis][index % tiles[axis].count()];
      extents[axis] = {own, tiles[axis].length == 1 ? Range{0, lengths[axis]} : own};
    }
    double* sums = resources[plan.dbias_sums] + worker * plan.rows.size * plan.keys.size;
    std::fill_n(sums, extents[2].own.size() * plan.keys.size, 0.0);
    const BiasTile tile{
        p, plan, resources, extents[0], extents[1], extents[2], extents[3], plan.scratch.of(worker, resources), sums};
    const Range sequences = p.cu_seqlens_q ? Range{0, p.sequences} : tile.batch.covered;
    for (int64_t i = sequences.begin; i < sequences.end; ++i) tile.add_sequence(AttentionSequence(call, i));
    tile.write();
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
