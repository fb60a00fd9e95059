#pragma once

#include "core/common.h"

namespace fastnorm {

// Division of a value below 2^31 by a constant, as one multiplication and a shift.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;

  static Divisor of(int64_t value) {
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }

  FASTNORM_INLINE int divide(int dividend) const {
    const uint32_t n = dividend;
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }
};

}  // namespace fastnorm
