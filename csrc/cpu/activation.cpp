// The processor looks ahead too little to overlap the chains of several vectors by itself.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns")
#endif

#include "cpu/activation.h"

namespace fastnorm::cpu {
namespace {

template <class Function>
__attribute__((noinline)) void transform(float* values, int64_t count, Function function) {
  // What an earlier call left there might decay to subnormals, which are slow.
  store(values + count, Vec{}, All{});
  store(values + count + kLanes, Vec{}, All{});
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const Vec a = load(values + i, All{}), b = load(values + i + kLanes, All{});
    const Vec first = {function(a.low), function(a.high)};
    const Vec second = {function(b.low), function(b.high)};
    store(values + i, first, All{});
    store(values + i + kLanes, second, All{});
  }
}

template <class Math>
void activate(const Activation& activation, Direction direction, float* values, int64_t count) {
  with_activation(activation, [&](auto formulas) {
    if (direction == Direction::forward) {
      transform(values, count,
                [=](Register z) FASTNORM_LAMBDA { return formulas.value(Math(), z); });
    } else {
      transform(values, count, [=](Register z) FASTNORM_LAMBDA {
        return formulas.gradient(Math(), z, Register{} + 1.0f);
      });
    }
  });
}

}  // namespace

void activate(const Activation& activation, Direction direction, bool roughly, float* values,
              int64_t count) {
  roughly ? activate<Math<Half>>(activation, direction, values, count)
          : activate<Math<float>>(activation, direction, values, count);
}

}  // namespace fastnorm::cpu
