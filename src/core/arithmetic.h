// Integer helpers for host and device code.
#pragma once

#ifdef __CUDACC__
#define TRINE_HOST_DEVICE __host__ __device__
#else
#define TRINE_HOST_DEVICE
#endif

namespace trine {

template <class A, class B>
TRINE_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
TRINE_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace trine
