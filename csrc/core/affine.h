// Weight, bias, scale and shift as one line per (set, index), and their gradients from the two sums
// that every norm takes. The index is a channel or a column. Derived in docs/numerics.md.
#pragma once

#include "core/combine.h"

namespace fastnorm {

// output = normalized * weight + bias
struct alignas(8) Line {
  float weight;
  float bias;

  FASTNORM_INLINE Line modulated(float scale, float shift) const {
    return {weight * (1.0f + scale), bias * (1.0f + scale) + shift};
  }
};

struct Affine {
  Parameter weight;
  Parameter bias;
  Parameter scale;
  Parameter shift;
  float weight_offset = 0;  // zero if there is no weight

  FASTNORM_INLINE bool modulated() const { return scale || shift; }

  // See Parameter::fetch.
  struct Bits {
    uint32_t weight, bias, scale, shift;
  };

  FASTNORM_INLINE Bits fetch(int64_t set, int64_t index) const {
    return {weight.fetch(index), bias.fetch(index), scale.of(set).fetch(index),
            shift.of(set).fetch(index)};
  }

  FASTNORM_INLINE Line decode(const Bits& bits) const {
    const Line line = unmodulated(bits);
    return modulated() ? line.modulated(scale.decode(bits.scale), shift.decode(bits.shift)) : line;
  }

  FASTNORM_INLINE Line at(int64_t set, int64_t index) const { return decode(fetch(set, index)); }

  FASTNORM_INLINE Line unmodulated(const Bits& bits) const {
    return {weight.decode(bits.weight, 1.0f) + weight_offset, bias.decode(bits.bias)};
  }

  FASTNORM_INLINE Line unmodulated(int64_t index) const {
    return unmodulated(Bits{weight.fetch(index), bias.fetch(index), 0, 0});
  }
};

// Something for each of the small tensors that have gradients.
template <class T>
struct PerParameter {
  static constexpr int kCount = 5;

  T weight;
  T bias;
  T pre_bias;
  T scale;
  T shift;

  // The index must be a compile-time constant after unrolling.
  FASTNORM_INLINE const T& operator[](int i) const {
    return i == 0 ? weight : i == 1 ? bias : i == 2 ? pre_bias : i == 3 ? scale : shift;
  }
};

// Where they go. Each is optional, and has a row per set or is summed over the sets.
struct Gradients : PerParameter<Parameter> {
  FASTNORM_INLINE explicit operator bool() const {
    return weight || bias || pre_bias || scale || shift;
  }

  // Where there are no others, these two are just the sums.
  FASTNORM_INLINE void set(int64_t index, const Sums& total) const {
    weight.set(index, total.weight);
    bias.set(index, total.bias);
  }

  FASTNORM_INLINE bool depend_on_x() const { return weight || pre_bias || scale; }
};

// One (set, index)'s terms of the gradients. `dx` is the sum of the input's gradient there.
FASTNORM_INLINE PerParameter<float> gradient_terms(const Line& unmodulated, float scale,
                                                   const Sums& sums, float dx) {
  return {sums.weight * (1.0f + scale), sums.bias * (1.0f + scale), dx,
          unmodulated.weight * sums.weight + unmodulated.bias * sums.bias, sums.bias};
}

}  // namespace fastnorm
