// A decaying recurrence ends up among the subnormal floats, and many x86 cores take a hundred cycles to make each.
#pragma once

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace sf::cpu {

// For its lifetime, this thread's arithmetic gives zero for results under 2^-126, on the CPUs where that is faster.
class FlushSubnormals {
 public:
  FlushSubnormals() { set_mode(saved_ | kFlushToZero); }
  ~FlushSubnormals() { set_mode(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  static constexpr unsigned kFlushToZero = 1U << 15;

#if defined(__x86_64__) || defined(_M_X64)
  static unsigned mode() { return _mm_getcsr(); }
  static void set_mode(unsigned bits) { _mm_setcsr(bits); }
#else
  static unsigned mode() { return 0; }
  static void set_mode(unsigned /*bits*/) {}
#endif

  unsigned saved_ = mode();
};

}  // namespace sf::cpu
