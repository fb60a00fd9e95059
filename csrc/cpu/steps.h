// The elementwise steps, which each family walks over its own kind of memory.
//
// `map(maps, fetch)` makes a step's coefficients, where `fetch` turns one of the arrays into a
// vector: one slot's entry in every lane (planar), or neighbouring slots' (interleaved).
//
// Each step is compiled twice. The fused form does whatever the call has besides the norm, and
// decides at run time. A step may be taken twice on the same elements.
#pragma once

#include "cpu/activation.h"
#include "cpu/family.h"
#include "cpu/mask.h"

namespace fastnorm::cpu {

// How far ahead, in elements, a stream that comes from memory is prefetched.
template <class X>
constexpr int64_t kLookahead = 5 * 1024 / sizeof(X);

template <class Fetch>
FASTNORM_INLINE OutputMap<Vec> output_maps(const Maps& maps, Fetch fetch) {
  return {fetch(maps.centre), fetch(maps.scale), fetch(maps.offset)};
}

// How a step's results are written.
struct Writing {
  bool streamed;
  Range own;  // elements around the step's that no other thread writes
};

template <class X, class Y, bool kIsFused>
struct Normalize {
  static constexpr bool kFused = kIsFused;

  const X* x;
  const Y* post_add;
  uint32_t* mask;
  Activation activation;
  Y* result;

  explicit Normalize(const Tensors& tensors)
      : x(static_cast<const X*>(tensors.x)),
        post_add(static_cast<const Y*>(tensors.post_add)),
        mask(tensors.mask),
        activation(tensors.activation),
        result(static_cast<Y*>(tensors.result)) {}

  template <class Fetch>
  FASTNORM_INLINE static OutputMap<Vec> map(const Maps& maps, Fetch fetch) {
    return output_maps(maps, fetch);
  }

  template <class Lanes>
  FASTNORM_INLINE void operator()(const OutputMap<Vec>& map, int64_t i, Lanes lanes,
                                  const Writing& writing) const {
    Vec z = map(load(x + i, lanes));
    if constexpr (kFused) {
      if (post_add) z += load(post_add + i, lanes);
      if (mask) store_signs(mask, i, z, lanes, writing.own);
      z = activate<Y>(activation, z);
    }
    store(result + i, z, lanes, writing.streamed);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const {
    cpu::prefetch(x, i);
    if (kFused && post_add) cpu::prefetch(post_add, i);
  }
};

// What both backward steps read.
template <class X, class Y, bool kIsFused>
struct Upstream {
  static constexpr bool kFused = kIsFused;

  const X* x;
  const Y* dy;
  const Y* post_add;
  const uint32_t* mask;
  Activation activation;

  explicit Upstream(const Tensors& tensors)
      : x(static_cast<const X*>(tensors.x)),
        dy(static_cast<const Y*>(tensors.dy)),
        post_add(static_cast<const Y*>(tensors.post_add)),
        mask(tensors.mask),
        activation(tensors.activation) {}

  // dy behind the activation, as exact as a Result can show. `value` is x.
  template <class Result, class Lanes>
  FASTNORM_INLINE Vec gradient(const OutputMap<Vec>& map, Vec value, int64_t i, Lanes lanes) const {
    const Vec given = load(dy + i, lanes);
    if constexpr (!kFused) return given;
    Vec z = mask ? load_signs(mask, i, lanes) : map(value);
    if (post_add) z += load(post_add + i, lanes);
    return only(pass_back<Result>(activation, z, given), lanes);
  }

  // The sums also give the parameters' gradients, which may be float32 whatever x is.
  template <class Lanes>
  FASTNORM_INLINE void add_terms(const OutputMap<Vec>& map, int64_t i, Lanes lanes, Vec& first,
                                 Vec& second) const {
    const Vec value = load(x + i, lanes), g = gradient<float>(map, value, i, lanes);
    first += g;
    second += g * (value - map.centre);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const {
    cpu::prefetch(x, i);
    cpu::prefetch(dy, i);
    if (kFused && post_add) cpu::prefetch(post_add, i);
  }
};

// The fused form also serves frozen statistics, and may have no dx.
template <class X, class Y, bool kFused>
struct InputGradient : Upstream<X, Y, kFused> {
  struct Map {
    OutputMap<Vec> forward;
    GradientMap<Vec> backward;
  };

  X* result;
  Y* dpost_add;
  bool frozen;
  bool reads_x;

  explicit InputGradient(const Tensors& tensors)
      : Upstream<X, Y, kFused>(tensors),
        result(static_cast<X*>(tensors.result)),
        dpost_add(static_cast<Y*>(tensors.dpost_add)),
        frozen(tensors.frozen),
        reads_x(!frozen || (tensors.activation && !tensors.mask)) {}

  template <class Fetch>
  FASTNORM_INLINE static Map map(const Maps& maps, Fetch fetch) {
    const OutputMap<Vec> forward = output_maps(maps, fetch);
    return {forward,
            {forward.centre, forward.scale, fetch(maps.feedback_slope),
             fetch(maps.feedback_offset)}};
  }

  template <class Lanes>
  FASTNORM_INLINE void operator()(const Map& map, int64_t i, Lanes lanes,
                                  const Writing& writing) const {
    const Vec value = !kFused || reads_x ? load(this->x + i, lanes) : Vec{};
    const Vec g = this->template gradient<Y>(map.forward, value, i, lanes);
    if constexpr (kFused) {
      if (dpost_add) store(dpost_add + i, g, lanes, writing.streamed);
      if (!result) return;
    }
    const Vec dx = kFused && frozen ? g * map.backward.scale : map.backward(value, g);
    store(result + i, dx, lanes, writing.streamed);
  }

  FASTNORM_INLINE void prefetch(int64_t i) const {
    if (kFused && !reads_x) return cpu::prefetch(this->dy, i);
    Upstream<X, Y, kFused>::prefetch(i);
  }
};

// The base of a family `Walker`, which supplies `moments`, `apply(box, maps, step)` and
// `reduce(box, maps, upstream, out)`.
template <class Walker, class X, class Y>
class TypedFamily : public Family {
 public:
  TypedFamily(const ChannelProblem& problem, const Tensors& tensors)
      : problem_(problem), tensors_(tensors) {}

  ~TypedFamily() override { finish_streaming(); }

  void sums(const Box& box, const Maps& maps, const SlotSums& out) final {
    tensors_.activation ? walker().reduce(box, maps, Upstream<X, Y, true>(tensors_), out)
                        : walker().reduce(box, maps, Upstream<X, Y, false>(tensors_), out);
  }

  void normalize(const Box& box, const Maps& maps) final {
    tensors_.activation || tensors_.post_add
        ? walker().apply(box, maps, Normalize<X, Y, true>(tensors_))
        : walker().apply(box, maps, Normalize<X, Y, false>(tensors_));
  }

  void input_gradient(const Box& box, const Maps& maps) final {
    tensors_.activation || tensors_.frozen
        ? walker().apply(box, maps, InputGradient<X, Y, true>(tensors_))
        : walker().apply(box, maps, InputGradient<X, Y, false>(tensors_));
  }

 protected:
  const X* x() const { return static_cast<const X*>(tensors_.x); }

  template <class Result>
  const Result* result_to_prefetch(const Box& box) const {
    return box.ahead && !box.streamed ? static_cast<const Result*>(tensors_.result) : nullptr;
  }

  const ChannelProblem problem_;

 private:
  Walker& walker() { return static_cast<Walker&>(*this); }

  const Tensors tensors_;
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
