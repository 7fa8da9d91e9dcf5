// Hints that a line of memory will soon be needed. The address may be invalid.
#pragma once

#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#endif

namespace sf::cpu {

inline constexpr int64_t kLineBytes = 64;

// prefetch_for_later() stops at the second level, and so leaves alone what the kernel is working on.
#if defined(_MSC_VER) && !defined(__clang__)
inline void prefetch_to_read(const void* address) { _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0); }
inline void prefetch_to_write(const void* address) { prefetch_to_read(address); }
inline void prefetch_for_later(const void* address) { _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1); }
#else
inline void prefetch_to_read(const void* address) { __builtin_prefetch(address); }
inline void prefetch_to_write(const void* address) { __builtin_prefetch(address, /*write=*/1); }
inline void prefetch_for_later(const void* address) { __builtin_prefetch(address, /*write=*/0, /*locality=*/2); }
#endif

}  // namespace sf::cpu
