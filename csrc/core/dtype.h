// The element types, and exact conversions that need no hardware support.
//
// The conversions are templates over the bit and float types, so that one text serves scalars and
// the vectors of the baseline CPU kernels. They round to nearest even and keep NaN.
#pragma once

#include <stdexcept>

#include "core/common.h"

namespace fastnorm {

enum class Dtype : int { float32, float16, bfloat16 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

FASTNORM_INLINE constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

template <class Float, class Bits>
FASTNORM_INLINE Float from_half_bits(Bits half) {
  const Bits shifted = (half & 0x7fffu) << 13;
  const Bits exponent = half & 0x7c00u;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(shifted + (113u << 23)) - 0x1p-14f);
  const Bits normal = exponent == 0x7c00u ? shifted + (224u << 23) : shifted + (112u << 23);
  return bit_cast<Float>((exponent == 0u ? subnormal : normal) | (half & 0x8000u) << 16);
}

template <class Bits, class Float>
FASTNORM_INLINE Bits to_half_bits(Float value) {
  const Bits bits = bit_cast<Bits>(value);
  const Bits size = bits & 0x7fffffffu;
  // Adding one half makes the floating-point unit round to a subnormal's last place.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(size) + 0.5f) - 0x3f000000u;
  const Bits normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const Bits special = size > 0x7f800000u ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
  const Bits finite = size < (113u << 23) ? subnormal : normal;
  return (size >= (143u << 23) ? special : finite) | (bits >> 16 & 0x8000u);
}

template <class Bits, class Float>
FASTNORM_INLINE Bits to_bfloat16_bits(Float value) {
  const Bits bits = bit_cast<Bits>(value);
  return value == value ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : Bits{} + 0x7fc0u;
}

// A vector such as a weight or a running mean, possibly absent. Its dtype is a run-time
// value: it is read once per channel, which does not justify more kernel instantiations.
struct Parameter {
  void* data = nullptr;
  int64_t stride = 1;
  Dtype dtype = Dtype::float32;
  int64_t set_stride = 0;  // for one with a row per set of samples

  FASTNORM_INLINE explicit operator bool() const { return data != nullptr; }

  FASTNORM_INLINE Parameter of(int64_t set) const {
    return {static_cast<char*>(data) + set * set_stride * size_of(dtype), stride, dtype};
  }

  // Reading has two halves, so that a GPU thread can start several loads before it waits for any.
  FASTNORM_INLINE uint32_t fetch(int64_t index) const {
    if (!data) return 0;
    if (dtype == Dtype::float32)
      return bit_cast<uint32_t>(static_cast<const float*>(data)[index * stride]);
    return static_cast<const uint16_t*>(data)[index * stride];
  }

  FASTNORM_INLINE float decode(uint32_t bits, float if_absent = 0.0f) const {
    if (!data) return if_absent;
    if (dtype == Dtype::float16) return from_half_bits<float>(bits);
    return bit_cast<float>(dtype == Dtype::float32 ? bits : bits << 16);
  }

  FASTNORM_INLINE float get(int64_t index, float if_absent = 0.0f) const {
    return decode(fetch(index), if_absent);
  }

  FASTNORM_INLINE void set(int64_t index, float value) const {
    if (!data) return;
    index *= stride;
    if (dtype == Dtype::float32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16_t*>(data)[index] =
          static_cast<uint16_t>(dtype == Dtype::float16 ? to_half_bits<uint32_t>(value)
                                                        : to_bfloat16_bits<uint32_t>(value));
    }
  }
};

// Calls `body(Type<X>, Type<Y>)` for an output that has the input's dtype or is float32.
template <class Body>
void dispatch_dtypes(Dtype input, Dtype output, Body&& body) {
  const auto with_input = [&](auto x) { output == input ? body(x, x) : body(x, Type<float>{}); };
  if (output != input && output != Dtype::float32) {
    throw std::invalid_argument("fastnorm: the output must have the input's dtype or be float32");
  }
  switch (input) {
    case Dtype::float32:
      return with_input(Type<float>{});
    case Dtype::float16:
      return with_input(Type<Half>{});
    case Dtype::bfloat16:
      return with_input(Type<BFloat16>{});
  }
}

// The same, and also for a 16-bit output of a float32 input.
template <class Body>
void dispatch_row_dtypes(Dtype input, Dtype output, Body&& body) {
  if (input != Dtype::float32) return dispatch_dtypes(input, output, body);
  dispatch_dtypes(output, output, [&](auto y, auto) { body(Type<float>{}, y); });
}

}  // namespace fastnorm
