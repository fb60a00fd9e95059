// The elementwise steps, which each family walks over its own kind of memory.
//
// `map(maps, fetch)` makes a step's coefficients, where `fetch` turns one of the arrays into a
// vector: one slot's entry in every lane (planar), or neighbouring slots' (interleaved).
#pragma once

#include "cpu/family.h"
#include "cpu/simd.h"

namespace fastnorm::cpu {

// How far ahead, in elements, a stream that comes from memory is prefetched.
template <class X>
constexpr int64_t kLookahead = 5 * 1024 / sizeof(X);

template <class X, class Y>
struct Normalize {
  const X* x;
  Y* result;

  template <class Fetch>
  FASTNORM_INLINE static OutputMap<Vec> map(const Maps& maps, Fetch fetch) {
    return {fetch(maps.centre), fetch(maps.scale), fetch(maps.offset)};
  }

  template <class Lanes>
  FASTNORM_INLINE void operator()(const OutputMap<Vec>& map, int64_t i, Lanes lanes) const {
    store(result + i, map(load(x + i, lanes)), lanes);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const { cpu::prefetch(x, i); }
};

template <class X, class Y>
struct InputGradient {
  const X* x;
  const Y* dy;
  X* result;

  template <class Fetch>
  FASTNORM_INLINE static GradientMap<Vec> map(const Maps& maps, Fetch fetch) {
    return {fetch(maps.centre), fetch(maps.scale), fetch(maps.slope), fetch(maps.offset)};
  }

  template <class Lanes>
  FASTNORM_INLINE void operator()(const GradientMap<Vec>& map, int64_t i, Lanes lanes) const {
    store(result + i, map(load(x + i, lanes), load(dy + i, lanes)), lanes);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const {
    cpu::prefetch(x, i);
    cpu::prefetch(dy, i);
  }
};

template <class X, class Y>
struct FrozenInputGradient {
  const Y* dy;
  X* result;

  template <class Fetch>
  FASTNORM_INLINE static Vec map(const Maps& maps, Fetch fetch) {
    return fetch(maps.scale);
  }

  template <class Lanes>
  FASTNORM_INLINE void operator()(Vec scale, int64_t i, Lanes lanes) const {
    store(result + i, load(dy + i, lanes) * scale, lanes);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const { cpu::prefetch(dy, i); }
};

// The base of a family `Walker`, which supplies `apply(box, maps, step)` and the reductions.
template <class Walker, class X, class Y>
class TypedFamily : public Family {
 public:
  TypedFamily(const ChannelProblem& problem, const Tensors& tensors)
      : problem_(problem),
        x_(static_cast<const X*>(tensors.x)),
        dy_(static_cast<const Y*>(tensors.dy)),
        result_(tensors.result) {}

  ~TypedFamily() override { finish_streaming(); }

  void normalize(const Box& box, const Maps& maps) final {
    walker().apply(box, maps, Normalize<X, Y>{x_, static_cast<Y*>(result_)});
  }

  void input_gradient(const Box& box, const Maps& maps) final {
    walker().apply(box, maps, InputGradient<X, Y>{x_, dy_, static_cast<X*>(result_)});
  }

  void frozen_input_gradient(const Box& box, const Maps& maps) final {
    walker().apply(box, maps, FrozenInputGradient<X, Y>{dy_, static_cast<X*>(result_)});
  }

 protected:
  template <class Result>
  const Result* result_to_prefetch(const Box& box) const {
    return box.ahead && !box.streamed ? static_cast<const Result*>(result_) : nullptr;
  }

  const ChannelProblem problem_;
  const X* const x_;
  const Y* const dy_;
  void* const result_;

 private:
  Walker& walker() { return static_cast<Walker&>(*this); }
};

template <template <class, class> class Walker>
std::unique_ptr<Family> make_family(const ChannelProblem& problem, const Tensors& tensors,
                                    int64_t slots) {
  std::unique_ptr<Family> family;
  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    using Typed = Walker<typename decltype(x)::type, typename decltype(y)::type>;
    family = std::make_unique<Typed>(problem, tensors, slots);
  });
  return family;
}

}  // namespace fastnorm::cpu
