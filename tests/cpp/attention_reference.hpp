// Attention and its gradients, stated plainly in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/attention/dropout.hpp"

namespace sf::test {

using Sizes = std::vector<int64_t>;

struct AttentionShape {
  int64_t batch = 1;  // the sequences, if a side is packed
  int64_t queries = 5;
  int64_t keys = 7;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t head_size = 8;
  bool causal = false;
  int64_t value_size = head_size;
};

// As in the C header. What is empty or false is left out.
struct AttentionOptions {
  Sizes cu_seqlens_q, cu_seqlens_k, query_lengths, key_lengths, key_starts;
  bool top_left = false;
  int64_t window_left = -1;
  int64_t window_right = -1;
  int64_t chunk = 0;
  double softcap = 0;
  double dropout = 0;
  bool alibi = false;
  bool sinks = false;
  bool dlse = false;
  Sizes mask_shape, bias_shape;
  bool blocks = false;  // the mask, and the bias by minus infinity, hide large blocks and not scattered scores
  int64_t splits = 0;
  bool batch_invariant = false;
};

inline constexpr int64_t kDropoutSeed = -1234567;

// The rows that a sequence uses on one side, counted through all batch items.
struct UsedRows {
  UsedRows(int64_t sequence, int64_t rows, const Sizes& bounds, const Sizes& starts, const Sizes& ends) {
    const int64_t slot = bounds.empty() ? sequence * rows : bounds[sequence];
    const int64_t slot_end = bounds.empty() ? slot + rows : bounds[sequence + 1];
    first = slot + (starts.empty() ? 0 : starts[sequence]);
    count = (ends.empty() ? slot_end : slot + ends[sequence]) - first;
  }

  int64_t first, count;
};

// Tensors are row-major, in the C header's shapes; the slopes are (sequences, heads).
struct AttentionReference {
  AttentionShape shape;
  AttentionOptions options;
  double scale;
  std::vector<double> q, k, v, dout, dlse, slopes, sinks, mask, bias;
  std::vector<double> out, lse, dq, dk, dv, dsinks, dbias;

  // The backward pass may take a row's dout . out from `given_out`, which was rounded to its dtype. This is the most
  // that doing so can move each element of a gradient.
  std::vector<double> dq_slack, dk_slack, dsinks_slack, dbias_slack;

  // The relative error with which the weights and the scores' gradients enter products. It adds to the slacks.
  double factor_roundoff = 0;
  std::vector<double> out_slack, dv_slack;

  void compute(const std::vector<double>& given_out) {
    for (auto* like_q : {&dq, &dq_slack}) like_q->assign(q.size(), 0);
    for (auto* like_k : {&dk, &dk_slack}) like_k->assign(k.size(), 0);
    for (auto* like_sinks : {&dsinks, &dsinks_slack}) like_sinks->assign(sinks.size(), 0);
    for (auto* like_bias : {&dbias, &dbias_slack}) like_bias->assign(bias.size(), 0);
    for (auto* like_out : {&out, &out_slack}) like_out->assign(dout.size(), 0);
    for (auto* like_v : {&dv, &dv_slack}) like_v->assign(v.size(), 0);
    lse.assign(q.size() / shape.head_size, kNothing);
    for (int64_t sequence = 0; sequence < shape.batch; ++sequence) {
      const UsedRows queries(sequence, shape.queries, options.cu_seqlens_q, {}, options.query_lengths);
      const UsedRows keys(sequence, shape.keys, options.cu_seqlens_k, options.key_starts, options.key_lengths);
      for (int64_t head = 0; head < shape.heads; ++head) {
        for (int64_t i = 0; i < queries.count; ++i) compute_row({sequence, head, i, queries, keys}, given_out);
      }
    }
  }

 private:
  static constexpr double kNothing = -std::numeric_limits<double>::infinity();

  struct Row {
    int64_t sequence, head, i;
    UsedRows queries, keys;
  };

  struct Score {
    int64_t k_place, v_place, bias_place;
    double value, cap_slope, keep;
  };

  static double dot(const double& a, const double& b, int64_t size) {
    return std::inner_product(&a, &a + size, &b, 0.0);
  }

  int64_t place_in(const Sizes& sizes, const Row& row, int64_t j) const {
    const int64_t query = row.queries.first + row.i;
    const int64_t indices[] = {query / shape.queries, row.head, query % shape.queries,
                               (row.keys.first + j) % shape.keys};
    int64_t place = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis) place = place * sizes[axis] + indices[axis] % sizes[axis];
    return place;
  }

  bool in_band(int64_t p, int64_t j) const {
    if (shape.causal && j > p) return false;
    if (options.window_left >= 0 && j < p - options.window_left) return false;
    if (options.window_right >= 0 && j > p + options.window_right) return false;
    return options.chunk == 0 || (p >= 0 && j / options.chunk == p / options.chunk);
  }

  double keep_of(const Row& row, int64_t j) const {
    if (options.dropout == 0) return 1;
    const Dropout dropout{&kDropoutSeed, static_cast<uint32_t>(options.dropout * 0x1p32), 1};
    const DropoutDraw draw(dropout, row.sequence * shape.heads + row.head);
    return draw.keeps(draw.query_word(row.i), draw.key_word(j)) ? 1 / (1 - options.dropout) : 0;
  }

  // Those of the keys that the row sees.
  std::vector<Score> scores_of(const Row& row, int64_t q_place) const {
    const int64_t p = options.top_left ? row.i : row.i + row.keys.count - row.queries.count;
    std::vector<Score> scores;
    scores.reserve(row.keys.count);
    for (int64_t j = 0; j < row.keys.count; ++j) {
      if (!in_band(p, j) || (!mask.empty() && mask[place_in(options.mask_shape, row, j)] == 0)) continue;
      const int64_t key = (row.keys.first + j) * shape.kv_heads + row.head / (shape.heads / shape.kv_heads);
      Score s{key * shape.head_size, key * shape.value_size, 0, 0, 1, keep_of(row, j)};
      s.value = scale * dot(q[q_place], k[s.k_place], shape.head_size);
      if (options.softcap > 0) {
        s.cap_slope = std::pow(std::cosh(s.value / options.softcap), -2);
        s.value = options.softcap * std::tanh(s.value / options.softcap);
      }
      if (!bias.empty()) {
        s.bias_place = place_in(options.bias_shape, row, j);
        s.value += bias[s.bias_place];
      }
      if (!slopes.empty())
        s.value -= slopes[row.sequence * shape.heads + row.head] * static_cast<double>(std::abs(p - j));
      if (s.value != kNothing) scores.push_back(s);
    }
    return scores;
  }

  void compute_row(const Row& row, const std::vector<double>& given_out) {
    const int64_t query = row.queries.first + row.i;
    const int64_t q_place = (query * shape.heads + row.head) * shape.head_size;
    const int64_t out_place = (query * shape.heads + row.head) * shape.value_size;
    const int64_t lse_place = (query / shape.queries * shape.heads + row.head) * shape.queries + query % shape.queries;
    const std::vector<Score> scores = scores_of(row, q_place);
    const double sink = sinks.empty() ? kNothing : sinks[row.head];

    double maximum = sink;
    for (const Score& s : scores) maximum = std::max(maximum, s.value);
    if (maximum == kNothing) return;
    double sum = std::exp(sink - maximum);
    for (const Score& s : scores) sum += std::exp(s.value - maximum);
    lse[lse_place] = maximum + std::log(sum);
    for (const Score& s : scores) {
      const double weight = std::exp(s.value - maximum) / sum * s.keep;
      for (int64_t c = 0; c < shape.value_size; ++c) {
        out[out_place + c] += weight * v[s.v_place + c];
        dv[s.v_place + c] += weight * dout[out_place + c];
        if (factor_roundoff == 0) continue;
        out_slack[out_place + c] += factor_roundoff * std::abs(weight * v[s.v_place + c]);
        dv_slack[s.v_place + c] += factor_roundoff * std::abs(weight * dout[out_place + c]);
      }
    }

    const double dout_dot_out = dot(dout[out_place], out[out_place], shape.value_size);
    const double slack = std::abs(dot(dout[out_place], given_out[out_place], shape.value_size) - dout_dot_out);
    const double mean = dout_dot_out - (dlse.empty() ? 0 : dlse[lse_place]);
    if (!sinks.empty()) {
      dsinks[row.head] -= std::exp(sink - maximum) / sum * mean;
      dsinks_slack[row.head] += std::exp(sink - maximum) / sum * slack;
    }
    for (const Score& s : scores) {
      const double weight = std::exp(s.value - maximum) / sum;
      const double dscore = weight * (s.keep * dot(dout[out_place], v[s.v_place], shape.value_size) - mean);
      if (!bias.empty()) {
        dbias[s.bias_place] += dscore;
        dbias_slack[s.bias_place] += weight * slack;
      }
      const double dscore_slack = scale * (slack * weight + factor_roundoff * (std::abs(dscore) + slack * weight));
      for (int64_t c = 0; c < shape.head_size; ++c) {
        dq[q_place + c] += scale * s.cap_slope * dscore * k[s.k_place + c];
        dk[s.k_place + c] += scale * s.cap_slope * dscore * q[q_place + c];
        dq_slack[q_place + c] += dscore_slack * std::abs(k[s.k_place + c]);
        dk_slack[s.k_place + c] += dscore_slack * std::abs(q[q_place + c]);
      }
    }
  }
};

}  // namespace sf::test
