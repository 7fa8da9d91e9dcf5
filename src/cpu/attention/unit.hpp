// Copies the rows and keys of one unit between the caller's tensors and scratch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/attention/plan.hpp"
#include "cpu/prefetcher.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu::SF_ISA {

class AttentionUnit {
 public:
  AttentionUnit(const Attention& p, int64_t unit)
      : batch_(unit / p.kv_heads), kv_head_(unit % p.kv_heads), group_(p.group()), head_size_(p.head_size) {}

  // For tensors like q.
  void load_rows(const Tensor& tensor, Range rows, Matrix target, float factor = 1) const {
    for_each_run(tensor, rows, [&](const Strided& run, int64_t first, int64_t count) {
      load_tile(run, count, head_size_, target[first], target.pitch, factor);
    });
  }

  void store_rows(Matrix source, Range rows, const Tensor& tensor, float factor = 1) const {
    for_each_run(tensor, rows, [&](const Strided& run, int64_t first, int64_t count) {
      store_tile(source[first], source.pitch, count, head_size_, run, factor);
    });
  }

  float& lse(const Tensor& tensor, int64_t row) const {
    return *tensor.at<float>(batch_, kv_head_ * group_ + row % group_, row / group_);
  }

  // For tensors like k.
  void load_keys(const Tensor& tensor, Range keys, Matrix target) const {
    load_tile(from_key(tensor, keys.begin), keys.size(), head_size_, target.data, target.pitch);
  }

  void load_keys_transposed(const Tensor& tensor, Range keys, Matrix target) const {
    load_tile(from_key(tensor, keys.begin).transposed(), head_size_, keys.size(), target.data, target.pitch);
  }

  void store_keys(Matrix source, Range keys, const Tensor& tensor) const {
    store_tile(source.data, source.pitch, keys.size(), head_size_, from_key(tensor, keys.begin));
  }

  // Where keys lie, for a Prefetcher. It is empty unless each is one run of bytes.
  Region region_of_keys(const Tensor& tensor, Range keys) const {
    if (tensor.strides[3] != 1) return {};
    const int64_t bytes = size_of(tensor.dtype);
    return {.first = from_key(tensor, keys.begin).data,
            .runs = keys.size(),
            .run_bytes = head_size_ * bytes,
            .stride_bytes = tensor.strides[1] * bytes};
  }

 private:
  Strided from_key(const Tensor& tensor, int64_t key) const { return strided(tensor, 1, 3, batch_, key, kv_head_); }

  // Rows are evenly spaced along the queries of a lone head, and otherwise along the heads of each query.
  template <class Visit>
  void for_each_run(const Tensor& tensor, Range rows, const Visit& visit) const {
    if (group_ == 1) return visit(strided(tensor, 1, 3, batch_, rows.begin, kv_head_), 0, rows.size());
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t member = row % group_;
      const int64_t count = std::min(group_ - member, rows.end - row);
      visit(strided(tensor, 2, 3, batch_, row / group_, kv_head_ * group_ + member), row - rows.begin, count);
      row += count;
    }
  }

  int64_t batch_;
  int64_t kv_head_;
  int64_t group_;
  int64_t head_size_;
};

}  // namespace sf::cpu::SF_ISA
