// Attention and its gradients, stated plainly in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

namespace sf::test {

struct AttentionShape {
  int64_t batch = 1;
  int64_t queries = 5;
  int64_t keys = 7;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t head_size = 8;
  bool causal = false;
};

// Tensors are row-major (batch, length, heads, head_size), and lse is (batch, heads, queries).
struct AttentionReference {
  AttentionShape shape;
  double scale;
  std::vector<double> q, k, v, dout;
  std::vector<double> out, lse, dq, dk, dv;

  // The backward pass may take a row's dout . out from `given_out`, which was rounded to its dtype. This is the most
  // that doing so can move each element of dq and dk.
  std::vector<double> dq_slack, dk_slack;

  void compute(const std::vector<double>& given_out) {
    for (auto* like_q : {&out, &dq, &dq_slack}) like_q->assign(q.size(), 0);
    for (auto* like_k : {&dk, &dv, &dk_slack}) like_k->assign(k.size(), 0);
    lse.clear();
    for (int64_t item = 0; item < shape.batch; ++item) {
      for (int64_t head = 0; head < shape.heads; ++head) {
        for (int64_t query = 0; query < shape.queries; ++query) compute_row(item, head, query, given_out);
      }
    }
  }

 private:
  void compute_row(int64_t item, int64_t head, int64_t query, const std::vector<double>& given_out) {
    const int64_t size = shape.head_size;
    const int64_t seen = shape.causal ? std::max<int64_t>(query + shape.keys - shape.queries + 1, 0) : shape.keys;
    const int64_t row = ((item * shape.queries + query) * shape.heads + head) * size;
    const int64_t kv_head = head / (shape.heads / shape.kv_heads);
    const auto row_of = [&](int64_t key) { return ((item * shape.keys + key) * shape.kv_heads + kv_head) * size; };
    const auto dot = [&](const double& a, const double& b) { return std::inner_product(&a, &a + size, &b, 0.0); };

    std::vector<double> scores(seen);
    for (int64_t key = 0; key < seen; ++key) scores[key] = scale * dot(q[row], k[row_of(key)]);
    const double maximum = seen > 0 ? std::ranges::max(scores) : -std::numeric_limits<double>::infinity();
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - maximum);
    lse.push_back(maximum + std::log(sum));

    for (int64_t key = 0; key < seen; ++key) {
      const double weight = std::exp(scores[key] - maximum) / sum;
      for (int64_t i = 0; i < size; ++i) out[row + i] += weight * v[row_of(key) + i];
    }

    const double mean = dot(dout[row], out[row]);
    const double slack = scale * std::abs(dot(dout[row], given_out[row]) - mean);
    for (int64_t key = 0; key < seen; ++key) {
      const int64_t other = row_of(key);
      const double weight = std::exp(scores[key] - maximum) / sum;
      const double dscore = scale * weight * (dot(dout[row], v[other]) - mean);
      for (int64_t i = 0; i < size; ++i) {
        dv[other + i] += weight * dout[row + i];
        dq[row + i] += dscore * k[other + i];
        dk[other + i] += dscore * q[row + i];
        dq_slack[row + i] += slack * weight * std::abs(k[other + i]);
        dk_slack[other + i] += slack * weight * std::abs(q[row + i]);
      }
    }
  }
};

}  // namespace sf::test
