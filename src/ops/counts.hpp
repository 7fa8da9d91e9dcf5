// Counts that come from several tensors together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace sf {

// The batch items of `lead`, or the sequences that `cu_seqlens` packs into its only one.
inline int64_t count_sequences(const Tensor& lead, const Tensor& cu_seqlens) {
  const int64_t batch = lead.shape[0];
  if (!cu_seqlens) return batch;
  if (cu_seqlens.shape[0] == 0) invalid(cu_seqlens.name, "got no entries, expected one more than the sequences");
  if (batch != 1) invalid(lead.name, "got batch ", batch, ", expected 1 when cu_seqlens packs the sequences");
  return cu_seqlens.shape[0] - 1;
}

// Plans may multiply any of these sizes, and by a little more, in 64 bits. So an empty axis excuses no other.
inline void expect_countable(const char* name, const char* what, std::initializer_list<int64_t> sizes) {
  double count = 1;
  for (const int64_t size : sizes) count *= static_cast<double>(std::max<int64_t>(size, 1));
  if (count >= 0x1p56) unsupported(name, "got ", count, " ", what, ", expected under 2^56");
}

}  // namespace sf
