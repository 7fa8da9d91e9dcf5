// What a checked call amounts to: its cost, and the plain structs that kernels read.
#include "ops/attention/problem.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace sf {
namespace {

// The pairs (i, j) of a rows x columns matrix with j <= i + diagonal.
double pairs_up_to(int64_t diagonal, int64_t rows, int64_t columns) {
  const auto triangle = [](int64_t side) {
    return side > 0 ? static_cast<double>(side) * static_cast<double>(side + 1) / 2 : 0.0;
  };
  return triangle(rows + diagonal) - triangle(diagonal) - triangle(rows + diagonal - columns) +
         triangle(diagonal - columns);
}

}  // namespace

IndexTable table_of(const Tensor& tensor) {
  if (tensor.elements() == 0) return {};
  return {.data = tensor.data,
          .strides = {tensor.strides[0], tensor.strides[1]},
          .is_int64 = tensor.dtype == DType::kInt64 ? 1 : 0};
}

double Attention::scores() const {
  const int64_t n = typical_queries();
  const int64_t m = typical_keys();
  const auto bound = [&](int64_t side) {
    const int64_t most = chunk > 0 ? chunk / 2 : std::max(n, m);  // a chunk reaches half its size, on average
    return side < 0 ? most : std::min(side, most);
  };
  const int64_t diagonal = top_left ? 0 : m - n;
  const double each =
      pairs_up_to(diagonal + bound(window_right), n, m) - pairs_up_to(diagonal - bound(window_left) - 1, n, m);
  return std::max(each, 0.0) * static_cast<double>(sequences * heads);
}

double Attention::input_bytes() const {
  const int64_t key_rows = cu_seqlens_k ? keys : sequences * keys;
  const int64_t key_bytes = key_rows * kv_heads * (head_size + value_size) * size_of(k.dtype);
  return static_cast<double>(q.bytes() + key_bytes + mask.bytes() + bias.bytes());
}

template <class Int>
Reach<Int> Attention::reach() const {
  const int64_t longest = std::max(queries, keys);
  return {.left = static_cast<Int>(window_left < 0 ? longest : window_left),
          .right = static_cast<Int>(window_right < 0 ? longest : window_right),
          .chunk = static_cast<Int>(chunk),
          .top_left = top_left ? 1 : 0};
}

template <class Int>
Sequences<Int> Attention::placement() const {
  return {.queries = {.bounds = table_of(cu_seqlens_q),
                      .starts = {},
                      .ends = table_of(query_lengths),
                      .items = {},
                      .batch = static_cast<Int>(batch),
                      .rows = static_cast<Int>(queries)},
          .keys = {.bounds = table_of(cu_seqlens_k),
                   .starts = table_of(key_starts),
                   .ends = table_of(key_lengths),
                   .items = table_of(cache_rows),
                   .batch = static_cast<Int>(k.shape[0]),
                   .rows = static_cast<Int>(keys)},
          .pages = {.table = table_of(page_table),
                    .size = static_cast<Int>(k.shape[1]),
                    .count = static_cast<Int>(k.shape[0])},
          .count = static_cast<Int>(sequences)};
}

template Reach<int32_t> Attention::reach() const;
template Reach<int64_t> Attention::reach() const;
template Sequences<int32_t> Attention::placement() const;
template Sequences<int64_t> Attention::placement() const;

Dropout Attention::dropout() const {
  if (dropout_share == 0) return {.seed = nullptr, .threshold = 0, .gain = 1};
  return {.seed = dropout_seed.at<const int64_t>(),
          .threshold = static_cast<uint32_t>(std::ldexp(dropout_share, 32)),
          .gain = static_cast<float>(1 / (1 - dropout_share))};
}

}  // namespace sf
