// The backward pass: span by span from the last, each strip replays the span's chunks from its checkpoint and then
// goes back through them. D is the gradient of the state after a chunk; the other names are those of task.hpp.
#include <algorithm>

#include "cpu/chunk/gates.hpp"
#include "cpu/chunk/task.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/rows.hpp"
#include "cpu/simd/subnormals.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int kChunkVectors = kChunk / kLanes;

void transpose_into(Matrix source, int64_t rows, int64_t columns, Matrix target) {
  load_tile({source.data, DType::kFloat32, 1, source.pitch}, columns, rows, target.data, target.pitch);
}

HWY_INLINE Mask before(int64_t token, int vector) {
  return hn::Iota(kF32, vector * kLanes) < splat(static_cast<float>(token));
}

// Turns the gradient of kChunk normalised columns into that of the columns as they came.
void differentiate_norms(Matrix unit, const float* norms, int64_t rows, Matrix gradient) {
  Vec along[kChunkVectors];
  SF_UNROLL for (Vec& part : along) part = zeros();
  for (int64_t row = 0; row < rows; ++row) {
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      along[j] = mul_add(load(unit[row] + j * kLanes), load(gradient[row] + j * kLanes), along[j]);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      float* target = gradient[row] + j * kLanes;
      store(hn::NegMulAdd(along[j], load(unit[row] + j * kLanes), load(target)) * load(norms + j * kLanes), target);
    }
  }
}

// One run's terms of dq (side 0) or dk (side 1), with a row for each token.
Matrix key_shares(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources, int side,
                  int64_t head, int64_t run) {
  return Matrix{resources[plan.dkey_shares], plan.key_pitch}.from(
      ((side * p.heads() + head) * plan.runs.count() + run) * p.tokens());
}

// The terms of a chunk's dg and dbeta. The gradient of g[t] gathers every path whose decay includes token t.
struct GateTerms {
  float dbeta[kChunk];
  float entering[kChunk] = {};  // paths from the state before the chunk to each token
  float leaving[kChunk];        // from each token to the state after it
  float passing = 0;            // from the one state to the other
  float dg[kChunk];
};

class BackwardTask : ChunkTask {
 public:
  BackwardTask(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources, int64_t index,
               int worker)
      : ChunkTask(p, plan, resources, index, worker),
        p_(p),
        plan_(plan),
        dout_(plan.drows.at(scratch_)),
        dupdates_(dout_.from(kChunk)),
        columns_(plan.dcolumns.at(scratch_)),
        products_(plan.dproducts.at(scratch_)),
        step_dkeys_(plan.dstep_keys.at(scratch_)) {}

  void run() {
    for (int64_t s = strips_.begin; s < strips_.end; ++s) {
      const Strip strip = strip_at(s);
      load_state(p_.dfinal_state, strip, strip.carried);
      if (p_.skip) std::fill_n(skip_share(strip), round_up(strip.width(), kLanes), 0.0F);
    }
    const Blocks spans{chunks(), kSpanChunks};
    for (int64_t span = spans.count() - 1; span >= 0; --span) {
      for (int64_t s = strips_.begin; s < strips_.end; ++s) {
        first_strip_ = s == strips_.begin;
        last_strip_ = s + 1 == strips_.end;
        const Strip strip = strip_at(s);
        replay(span, spans[span], strip);
        for (int64_t c = spans[span].end - 1; c >= spans[span].begin; --c) step_back(c, strip);
      }
    }
    for (int64_t s = strips_.begin; s < strips_.end; ++s) {
      store_state(strip_at(s).carried, strip_at(s), p_.dinitial_state);
    }
  }

 private:
  Matrix state_in(int64_t slot) const { return plan_.states.at(scratch_).from(slot * p_.key_size()); }
  Matrix dkeys_in(int64_t slot) const { return plan_.dkeys.at(scratch_).from(slot * p_.key_size()); }
  Matrix dgram_in(int64_t slot) const { return plan_.dgram.at(scratch_).from(slot * 2 * kChunk); }

  float* skip_share(const Strip& strip) const {
    return resources_[plan_.dskip_shares] + (sequence_index_ * p_.value_heads() + strip.head) * plan_.value_pitch +
           strip.columns.begin;
  }

  void replay(int64_t span, Range chunks, const Strip& strip) {
    const Matrix first = state_in(0);
    if (span == 0) {
      load_state(p_.initial_state, strip, first);
    } else {
      load_tile(checkpoint(span, strip), p_.key_size(), strip.width(), first.data, first.pitch);
    }
    for (int64_t slot = 0; slot < chunks.size(); ++slot) {
      const Chunk chunk = chunk_at(chunks.begin + slot, slot);
      const bool last = slot + 1 == chunks.size();
      const Range next = last ? Range{} : tokens_of(chunks.begin + slot + 1);
      const Range next_keys = first_strip_ ? next : Range{};
      if (first_strip_) load_keys(chunk);
      prefetcher_.list({last ? value_region(p_.dout, chunk.tokens, strip) : value_region(p_.v, next, strip),
                        key_region(p_.q, next_keys), key_region(p_.k, next_keys)});
      solve(chunk, strip, state_in(slot), /*query=*/false);
      if (last) return;
      for (int64_t row = 0; row < p_.key_size(); ++row) {
        copy_row(state_in(slot)[row], strip.width(), 1, state_in(slot + 1)[row]);
      }
      advance(chunk, strip, state_in(slot + 1));
    }
  }

  void step_back(int64_t index, const Strip& strip) {
    const int64_t slot = index % kSpanChunks;
    const Chunk chunk = chunk_at(index, slot);
    GateTerms terms;
    load_values(p_.dout, chunk, strip, dout_, p_.scale);
    if (p_.z) differentiate_z(chunk, strip, state_in(slot));
    prefetcher_.list({value_region(p_.dv, chunk.tokens, strip), value_region(p_.dout, tokens_of(index - 1), strip),
                      value_region(p_.z, tokens_of(index - 1), strip)});
    differentiate_updates(chunk, strip, terms);
    write_dv(chunk, strip, terms);
    differentiate_weights(chunk, strip, dgram_in(slot), terms);
    if (last_strip_ && plan_.runs.count() == 1) {
      prefetcher_.list({key_region(p_.dq, chunk.tokens), key_region(p_.dk, chunk.tokens)});
    }
    differentiate_state(chunk, strip, state_in(slot), dkeys_in(slot), terms);
    write_gate_shares(chunk, strip, terms);
    if (last_strip_) write_dkeys(chunk, dgram_in(slot), dkeys_in(slot));
  }

  // Forms the outputs again for dz, and takes dout back through the gate.
  void differentiate_z(const Chunk& chunk, const Strip& strip, Matrix state) {
    multiply(transposed(chunk.keys), state, recalled_,
             {.rows = kChunk, .columns = strip.width(), .depth = p_.key_size()});
    finish_outputs(chunk, strip);
    load_values(p_.z, chunk, strip, z_);
    for (int64_t i = 0; i < chunk.tokens.size(); ++i) {
      for (int64_t j = 0; j < strip.width(); j += kLanes) {
        const Vec z = load(z_[i] + j);
        const Vec open = sigmoid(z);
        const Vec passed = load(dout_[i] + j) * open;
        store(passed * load(recalled_[i] + j) * mul_add(z, splat(1) - open, splat(1)), z_[i] + j);
        store(passed * z, dout_[i] + j);
      }
    }
    store_values(z_, chunk, strip, p_.dz);
  }

  // Z = P' dO + e K D + L' Z, the gradient of beta R.
  void differentiate_updates(const Chunk& chunk, const Strip& strip, GateTerms& terms) {
    const int64_t width = strip.width();
    multiply(transposed(chunk.keys).from(kChunk), strip.carried, dupdates_,
             {.rows = kChunk, .columns = width, .depth = p_.key_size(), .prefetcher = &prefetcher_});
    for (int64_t i = 0; i < kChunk; ++i) {
      scale_row(dupdates_[i], width, chunk.remaining()[i]);
      terms.leaving[i] = dot(dupdates_[i], chunk.updates[i], width);
    }
    add_upper_product(transposed(chunk.scores), dout_, dupdates_, width);
    if (!p_.corrects) return;
    // With its rows and columns in reverse, L' is a lower triangle too.
    constexpr int64_t kLast = kChunk - 1;
    substitute({chunk.lower[kLast] + kLast, -1, -chunk.lower.pitch}, {dupdates_[kLast], -dupdates_.pitch}, width);
  }

  // dV = beta Z + skip dO
  void write_dv(const Chunk& chunk, const Strip& strip, GateTerms& terms) const {
    const int64_t width = strip.width();
    const float* skip = p_.skip ? load_skip(strip) : nullptr;
    for (int64_t i = 0; i < kChunk; ++i) {
      terms.dbeta[i] = dot(dupdates_[i], chunk.residuals[i], width);
      copy_row(dupdates_[i], width, chunk.beta[i], recalled_[i]);
      if (skip != nullptr) add_product_row(skip, dout_[i], width, recalled_[i]);
    }
    store_values(recalled_, chunk, strip, p_.dv);
    if (skip == nullptr) return;
    float* share = skip_share(strip);
    for (int64_t j = 0; j < width; j += kLanes) {
      Vec sum = zeros();
      for (int64_t i = 0; i < kChunk; ++i) sum = mul_add(load(dout_[i] + j), load(chunk.residuals[i] + j), sum);
      store(load(share + j) + sum, share + j);
    }
  }

  // Adds H = dO N' * G and F = -beta Z N' * G, the gradients of Q K' and K K', to dgram. Leaves N' in columns_.
  void differentiate_weights(const Chunk& chunk, const Strip& strip, Matrix dgram, GateTerms& terms) const {
    transpose_into(chunk.updates, kChunk, strip.width(), columns_);
    multiply_lower_half(plain(dout_), columns_, products_, strip.width());
    if (p_.corrects) multiply_lower_half(plain(dupdates_), columns_, products_.from(kChunk), strip.width());

    const auto add = [first = first_strip_](Vec term, float* sum)
                         HWY_ATTR { store(first ? term : load(sum) + term, sum); };
    Vec starting[kChunkVectors];  // the paths from each token that end at token i or later
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) starting[j] = load(terms.leaving + j * kLanes);
    for (int64_t i = kChunk - 1; i >= 0; --i) {
      Vec dg = zeros();
      Vec dbeta = zeros();
      SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
        const int64_t at = j * kLanes;
        const Vec decay = load(chunk.decay[i] + at);
        const Vec h = load(products_[i] + at) * decay;
        add(h, dgram[i] + at);
        starting[j] = mul_add(h, load(chunk.gram[i] + at), starting[j]);
        if (p_.corrects) {
          const Vec e = hn::IfThenElseZero(before(i, j), hn::Neg(load(products_[kChunk + i] + at) * decay));
          const Vec paths = e * load(chunk.gram[kChunk + i] + at);
          add(e * splat(chunk.beta[i]), dgram[kChunk + i] + at);
          starting[j] = mul_add(paths, splat(chunk.beta[i]), starting[j]);
          dbeta += paths;
        }
        dg += hn::IfThenElseZero(before(i, j), starting[j]);
      }
      terms.dg[i] = sum_of_lanes(dg);
      terms.dbeta[i] += sum_of_lanes(dbeta);
    }
  }

  // With U = gamma dO over -gamma beta Z, the gradient of Q S over K S: adds S U' + [0, D (e N)'] to dkeys, and moves
  // D to the chunk's start.
  void differentiate_state(const Chunk& chunk, const Strip& strip, Matrix state, Matrix dkeys, GateTerms& terms) {
    const int64_t size = p_.key_size();
    const int64_t width = strip.width();
    const int64_t rows = p_.corrects ? 2 * kChunk : kChunk;
    for (int64_t row = 0; row < width; ++row) {
      for (int64_t i = 0; i < kChunk; i += kLanes) {
        store(load(columns_[row] + i) * load(chunk.remaining() + i), columns_[row] + i);
      }
    }
    multiply(
        plain(strip.carried), columns_, dkeys.from(0, kChunk),
        {.rows = size, .columns = kChunk, .depth = width, .accumulate = !first_strip_, .prefetcher = &prefetcher_});

    for (int64_t i = 0; i < kChunk; ++i) {
      scale_row(dout_[i], width, chunk.gamma[i]);
      if (p_.corrects) scale_row(dupdates_[i], width, -chunk.gamma[i] * chunk.beta[i]);
    }
    transpose_into(dout_, rows, width, columns_);
    multiply(plain(state), columns_, step_dkeys_,
             {.rows = size, .columns = rows, .depth = width, .prefetcher = &prefetcher_});
    gather_dkeys(chunk, 0, first_strip_, dkeys, terms);
    if (p_.corrects) gather_dkeys(chunk, kChunk, /*overwrite=*/false, dkeys, terms);

    Vec passing = zeros();
    for (int64_t row = 0; row < size; ++row) passing += dot_by_lanes(state[row], strip.carried[row], width);
    terms.passing = chunk.total_decay() * sum_of_lanes(passing);
    multiply(plain(chunk.keys), dout_, strip.carried,
             {.rows = size,
              .columns = width,
              .depth = rows,
              .accumulate = true,
              .decay = chunk.total_decay(),
              .prefetcher = &prefetcher_});
  }

  // Takes kChunk columns of step_dkeys_ into dkeys, and their dot products with the keys into the entering paths.
  void gather_dkeys(const Chunk& chunk, int64_t column, bool overwrite, Matrix dkeys, GateTerms& terms) const {
    Vec sums[kChunkVectors];
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) sums[j] = load(terms.entering + j * kLanes);
    for (int64_t row = 0; row < p_.key_size(); ++row) {
      SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
        const int64_t at = column + j * kLanes;
        const Vec term = load(step_dkeys_[row] + at);
        sums[j] = mul_add(term, load(chunk.keys[row] + at), sums[j]);
        store(overwrite ? term : load(dkeys[row] + at) + term, dkeys[row] + at);
      }
    }
    SF_UNROLL for (int j = 0; j < kChunkVectors; ++j) store(sums[j], terms.entering + j * kLanes);
  }

  void write_gate_shares(const Chunk& chunk, const Strip& strip, const GateTerms& terms) const {
    const int64_t offset = strip.block * p_.value_heads() * p_.tokens() + gate_offset(strip, chunk);
    float from_state = terms.passing;
    for (int64_t i = chunk.tokens.size() - 1; i >= 0; --i) {
      from_state += terms.entering[i];
      resources_[plan_.dg_shares][offset + i] = terms.dg[i] + from_state;
      resources_[plan_.dbeta_shares][offset + i] = terms.dbeta[i];
    }
  }

  // Adds K' H' to dQ' and Q' H + K' (F + F') to dK', and writes both.
  void write_dkeys(const Chunk& chunk, Matrix dgram, Matrix dkeys) const {
    const int64_t size = p_.key_size();
    if (p_.corrects) {
      transpose_into(dgram.from(kChunk), kChunk, kChunk, products_);
      for (int64_t i = 0; i < kChunk; ++i) add_row(products_[i], kChunk, 1, dgram[kChunk + i]);
    }
    transpose_into(dgram, kChunk, kChunk, products_);
    multiply(plain(chunk.keys.from(0, kChunk)), products_, dkeys,
             {.rows = size, .columns = kChunk, .depth = kChunk, .accumulate = true});
    multiply(plain(chunk.keys), dgram, dkeys.from(0, kChunk),
             {.rows = size, .columns = kChunk, .depth = p_.corrects ? 2 * kChunk : kChunk, .accumulate = true});

    for (int side = 0; side < 2; ++side) {
      const Matrix gradient = dkeys.from(0, side * kChunk);
      if (p_.normalize_qk) {
        differentiate_norms(chunk.keys.from(0, side * kChunk), chunk.norms + side * kChunk, size, gradient);
      }
      if (plan_.runs.count() > 1) {
        const Matrix shares = key_shares(p_, plan_, resources_, side, head_, run_);
        transpose_into(gradient, size, chunk.tokens.size(),
                       shares.from(sequence_.item * p_.length + chunk.tokens.begin));
      } else {
        store_tile(gradient.data, gradient.pitch, size, chunk.tokens.size(),
                   rows_of(side == 0 ? p_.dq : p_.dk, chunk.tokens, head_).transposed());
      }
    }
  }

  const ChunkBackward& p_;
  const ChunkBackwardPlan& plan_;
  Matrix dout_, dupdates_;  // dO, and Z straight under it
  Matrix columns_, products_, step_dkeys_;
  bool first_strip_ = false;
  bool last_strip_ = false;
};

void add_up_dkeys(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources, int side,
                  int64_t head, Range tokens) {
  const Matrix sums = key_shares(p, plan, resources, side, head, 0).from(tokens.begin);
  for (int64_t run = 1; run < plan.runs.count(); ++run) {
    const Matrix terms = key_shares(p, plan, resources, side, head, run).from(tokens.begin);
    for (int64_t row = 0; row < tokens.size(); ++row) add_row(terms[row], p.key_size(), 1, sums[row]);
  }
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    store_row(sums[token - tokens.begin], p.key_size(),
              strided(side == 0 ? p.dq : p.dk, 1, 3, token / p.length, token % p.length, head));
  }
}

void add_up_dskip(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources, int64_t head) {
  const Matrix shares{resources[plan.dskip_shares] + head * plan.value_pitch, p.value_heads() * plan.value_pitch};
  double sums[kMaxValueSize] = {};
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    for (int64_t j = 0; j < p.value_size(); ++j) sums[p.skip_per_head ? 0 : j] += shares[sequence][j];
  }
  float row[kMaxValueSize];
  std::copy_n(sums, kMaxValueSize, row);
  store_row(row, p.skip_per_head ? 1 : p.value_size(), strided(p.dskip, 0, 1, head));
}

}  // namespace

void chunk_backward(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources) {
  compute_gates(p, plan, resources);
  parallel_for(plan.threads, plan.tasks(p), [&](int64_t index, int worker) {
    const FlushSubnormals flush;
    BackwardTask(p, plan, resources, index, worker).run();
  });
  differentiate_gates(p, plan, resources);
  if (plan.runs.count() > 1) {
    const Blocks blocks{used_tokens(p), kChunk};
    parallel_for(plan.threads, blocks.count() * p.heads(), [&](int64_t index, int /*worker*/) {
      for (int side = 0; side < 2; ++side) {
        add_up_dkeys(p, plan, resources, side, index % p.heads(), blocks[index / p.heads()]);
      }
    });
  }
  for (int64_t head = 0; p.skip && head < p.value_heads(); ++head) add_up_dskip(p, plan, resources, head);
  for (const Tensor* gradient : {&p.dq, &p.dk, &p.dv, &p.dz, &p.dstep, &p.dbeta})
    zero_tokens(*gradient, spare_tokens(p));
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
