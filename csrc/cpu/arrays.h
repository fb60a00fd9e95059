// Scratch arrays of floats, and parameters converted to and from them.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/simd.h"

namespace fastnorm::cpu {

// Zeroed arrays, each aligned to a cache line. A whole vector can be read or written at any index.
class Arrays {
 public:
  Arrays(int64_t arrays, int64_t length)
      // An odd number of lines keeps the arrays from competing for the same cache sets.
      : pitch_((ceil_div(length + kLanes, kLineFloats) | 1) * kLineFloats),
        storage_(new float[arrays * pitch_ + kLineFloats]()),
        data_(storage_.get() + elements_to_next_line(storage_.get())) {}

  float* operator[](int64_t array) const { return data_ + array * pitch_; }

 private:
  static constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

  int64_t pitch_;
  std::unique_ptr<float[]> storage_;
  float* data_;
};

template <class Body>
void with_typed_data(const Parameter& parameter, Body body) {
  dispatch_dtypes(parameter.dtype, parameter.dtype, [&](auto type, auto) {
    body(static_cast<typename decltype(type)::type*>(parameter.data));
  });
}

inline void read_parameter(const Parameter& from, int64_t length, float if_absent, float* to) {
  if (!from) {
    std::fill_n(to, length, if_absent);
  } else if (from.stride != 1) {
    for (int64_t i = 0; i < length; ++i) to[i] = from.get(i);
  } else {
    with_typed_data(from, [&](const auto* data) {
      for_vectors(length,
                  [&](int64_t i, auto lanes) { store(to + i, load(data + i, lanes), lanes); });
    });
  }
}

// `to` is contiguous or absent.
inline void write_parameter(const float* from, int64_t length, const Parameter& to) {
  if (!to) return;
  with_typed_data(to, [&](auto* data) {
    for_vectors(length,
                [&](int64_t i, auto lanes) { store(data + i, load(from + i, lanes), lanes); });
  });
}

}  // namespace fastnorm::cpu
