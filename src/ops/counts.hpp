// The limit on sizes that come from different tensors, which no one tensor's limit holds together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/error.hpp"

namespace sf {

// Plans may multiply any of these sizes, and by a little more, in 64 bits. So an empty axis excuses no other.
inline void expect_countable(const char* name, const char* what, std::initializer_list<int64_t> sizes) {
  double count = 1;
  for (const int64_t size : sizes) count *= static_cast<double>(std::max<int64_t>(size, 1));
  if (count >= 0x1p56) unsupported(name, "got ", count, " ", what, ", expected under 2^56");
}

}  // namespace sf
