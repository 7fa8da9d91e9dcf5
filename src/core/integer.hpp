// Integer helpers for host and device code alike.
#pragma once

#ifdef __CUDACC__
#define SF_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SF_HOST_DEVICE inline
#endif

namespace sf {

template <class Int, class Divisor>
SF_HOST_DEVICE constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + static_cast<Int>(divisor) - 1) / static_cast<Int>(divisor);
}

template <class Int, class Multiple>
SF_HOST_DEVICE constexpr Int round_up(Int value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Int>(multiple);
}

}  // namespace sf
