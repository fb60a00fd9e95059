// Annotations and integer helpers shared by host and device code.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define FASTNORM_INLINE __host__ __device__ __forceinline__
#else
#define FASTNORM_INLINE inline __attribute__((always_inline))
#endif

namespace fastnorm {

template <class To, class From>
FASTNORM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
FASTNORM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FASTNORM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
FASTNORM_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
FASTNORM_INLINE constexpr T round_up(T a, U multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The coefficients are in rising order.
template <class Real, class... Rest>
FASTNORM_INLINE Real polynomial(Real x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 1) {
    return first + x * (rest, ...);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

enum class Direction { forward, backward };

// Carries a type into a generic lambda.
template <class T>
struct Type {
  using type = T;
};

}  // namespace fastnorm
