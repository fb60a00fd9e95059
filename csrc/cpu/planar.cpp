// The planar family: a channel's values are contiguous, so a vector holds neighbouring positions
// of one slot and coefficients are the same in every lane.
#include "cpu/runs.h"
#include "cpu/steps.h"

namespace fastnorm::cpu {
namespace {

template <class X, class Y>
class Planar final : public TypedFamily<Planar<X, Y>, X, Y> {
  using Base = TypedFamily<Planar, X, Y>;
  using Base::problem_;

 public:
  Planar(const ChannelProblem& problem, const Tensors& tensors, int64_t slots)
      : Base(problem, tensors), slots_(slots) {}

  int64_t table_length() const override { return slots_; }

  void moments(const Box& box, int64_t cell, Moments<double>* out) override {
    const bool whole_planes = box.positions.count == problem_.positions;
    int64_t slot = box.slots.first;
    for (int64_t end = (slot / cell + 1) * cell; slot < box.slots.end(); end += cell, ++out) {
      const int64_t stop = lesser(end, box.slots.end());
      Runs runs = plane(box, slot);
      if (whole_planes) {
        runs.length *= stop - slot;
        *out = moments_of(runs, box);
        slot = stop;
      } else {
        for (*out = {}; slot < stop; ++slot) *out = merge(*out, moments_of(plane(box, slot), box));
      }
    }
  }

  template <class Upstream>
  void reduce(const Box& box, const Maps maps, const Upstream upstream, const SlotSums out) const {
    const X* const dx = this->template result_to_prefetch<X>(box);
    const bool from_memory = box.far && !box.ahead;
    const int64_t positions = problem_.positions;
    Runs runs = plane(box, box.slots.first);
    for (int64_t slot = 0, slots = box.slots.count; slot < slots; ++slot, runs.start += positions) {
      const auto map = output_maps(maps, [&](const float* array) { return splat(array[slot]); });
      const Pair total = sum_runs<Upstream::kFused>(
          runs, [&](int64_t i, auto lanes, Vec& first, Vec& second) FASTNORM_LAMBDA {
            if (dx) prefetch_to_write(dx, i);
            if (from_memory) upstream.prefetch(i + kLookahead<X>);
            upstream.add_terms(map, i, lanes, first, second);
          });
      out.dy[slot] = total.first;
      out.dy_deviation[slot] = total.second;
    }
  }

  // A run's vectors overlap at its ends, which is cheaper than partial ones.
  template <class Step>
  void apply(const Box& box, const Maps maps, const Step step) const {
    const Runs runs = plane(box, box.slots.first);
    const int64_t positions = problem_.positions, slots = box.slots.count;
    const int64_t ahead = box.ahead ? box.ahead : kLookahead<X>;
    const bool prefetches = box.ahead || box.streamed, aligns = runs.length >= kLongRun;
    const bool whole_planes = runs.length == positions;
    Writing writing = {aligns && box.streamed, {}};
    for (int64_t row = 0; row < runs.rows; ++row) {
      int64_t start = runs.start + row * runs.pitch;
      writing.own = {start, whole_planes ? slots * positions : 0};
      for (int64_t slot = 0; slot < slots; ++slot, start += positions) {
        const auto map = Step::map(maps, [&](const float* array) { return splat(array[slot]); });
        const auto visit = [&](int64_t i, auto lanes) FASTNORM_LAMBDA {
          if (prefetches) step.prefetch(i + ahead);
          step(map, i, lanes, writing);
        };
        if (runs.length < kLanes) {
          visit(start, First(runs.length));
          continue;
        }
        const int64_t last = start + runs.length - kLanes;
        const int64_t head = aligns ? elements_to_next_line(step.result, start) % kLanes : 0;
        for (int64_t i = start, next = start + (head ? head : kLanes);; next += kLanes) {
          visit(i, All{});
          if (i == last) break;
          i = lesser(next, last);
        }
      }
    }
  }

 private:
  FASTNORM_INLINE Runs plane(const Box& box, int64_t slot) const {
    const int64_t pitch = problem_.channels * problem_.positions;
    return {box.rows.first * pitch + slot * problem_.positions + box.positions.first, pitch,
            box.rows.count, box.positions.count};
  }

  Moments<double> moments_of(const Runs& runs, const Box& box) const {
    const X* const x = this->x();
    const Y* const y = this->template result_to_prefetch<Y>(box);
    const bool from_memory = box.far && !box.ahead;
    return cpu::moments_of(x, runs, [=](int64_t i) FASTNORM_LAMBDA {
      if (y) prefetch_to_write(y, i);
      if (from_memory) prefetch(x, i + kLookahead<X>);
    });
  }

  const int64_t slots_;
};

}  // namespace

std::unique_ptr<Family> planar_family(const ChannelProblem& problem, const Tensors& tensors,
                                      int64_t slots) {
  return make_family<Planar>(problem, tensors, slots);
}

}  // namespace fastnorm::cpu
