// The planar family: a channel's values are contiguous, so a vector holds neighbouring positions
// of one slot and coefficients are the same in every lane.
#include "cpu/steps.h"

namespace fastnorm::cpu {
namespace {

// Elements that are summed in float32 before the total goes on in double.
constexpr int64_t kBlock = 128 * kLanes;

// A run of this length repays more accumulators, and a partial first vector that aligns its stores.
constexpr int64_t kLongRun = 512;

// `rows` runs of `length` elements.
struct Runs {
  int64_t start;
  int64_t pitch;
  int64_t rows;
  int64_t length;
};

// Cuts runs into blocks of about kBlock elements.
template <class Body>
FASTNORM_INLINE void for_blocks(const Runs& runs, Body body) {
  if (runs.rows * runs.length <= kBlock) return body(runs);
  const int64_t rows = greater<int64_t>(kBlock / round_up(runs.length, kLanes), 1);
  for (int64_t row = 0; row < runs.rows; row += rows) {
    for (int64_t i = 0; i < runs.length; i += kBlock) {
      body(Runs{runs.start + row * runs.pitch + i, runs.pitch, lesser(rows, runs.rows - row),
                lesser(kBlock, runs.length - i)});
    }
  }
}

// Sums what `terms(offset, lanes, first, second)` adds to its two accumulators.
template <class Terms>
FASTNORM_INLINE Pair sum_block(const Runs& runs, Terms terms) {
  Vec first[2] = {}, second[2] = {};
  for (int64_t row = 0, start = runs.start; row < runs.rows; ++row, start += runs.pitch) {
    for_vectors_two_ways(runs.length, [&](int64_t i, auto lanes, int way) FASTNORM_LAMBDA {
      terms(start + i, lanes, first[way], second[way]);
    });
  }
  return sums(first[0] + first[1], second[0] + second[1]);
}

template <class X, class Y>
class Planar final : public TypedFamily<Planar<X, Y>, X, Y> {
  using Base = TypedFamily<Planar, X, Y>;
  using Base::dy_;
  using Base::problem_;
  using Base::x_;

 public:
  Planar(const ChannelProblem& problem, const Tensors& tensors, int64_t slots)
      : Base(problem, tensors), slots_(slots) {}

  int64_t table_length() const override { return slots_; }

  void moments(const Box& box, Moments<double>* out) override {
    const int64_t group = problem_.group_channels();
    const bool whole_planes = box.positions.count == problem_.positions;
    int64_t slot = box.slots.first;
    for (int64_t end = (slot / group + 1) * group; slot < box.slots.end(); end += group, ++out) {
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

  void sums(const Box& box, float* centres, const SlotSums& out) override {
    const X* const x = x_;
    const Y* const dy = dy_;
    const X* const dx = this->template result_to_prefetch<X>(box);
    const bool from_memory = box.far && !box.ahead;
    const int64_t positions = problem_.positions;
    Runs runs = plane(box, box.slots.first);
    const auto terms_of = [&](int64_t slot) FASTNORM_LAMBDA {
      return [=, centre = splat(centres[slot])](int64_t i, auto lanes, Vec& first, Vec& second)
                 FASTNORM_LAMBDA {
                   if (dx) prefetch_to_write(dx, i);
                   if (from_memory) {
                     prefetch(x, i + kLookahead<X>);
                     prefetch(dy, i + kLookahead<X>);
                   }
                   const Vec gradient = load(dy + i, lanes);
                   first += gradient;
                   second += gradient * (load(x + i, lanes) - centre);
                 };
    };
    const auto each_slot = [&, out = out, slots = box.slots.count](auto total) FASTNORM_LAMBDA {
      for (int64_t slot = 0; slot < slots; ++slot, runs.start += positions) {
        const Pair pair = total(terms_of(slot));
        out.dy[slot] = pair.first;
        out.dy_deviation[slot] = pair.second;
      }
    };
    if (runs.rows == 1 && runs.length < kLongRun) {
      return each_slot([&](auto terms) FASTNORM_LAMBDA {
        Vec first = {}, second = {};
        for_vectors(runs.length, [&](int64_t i, auto lanes) FASTNORM_LAMBDA {
          terms(runs.start + i, lanes, first, second);
        });
        return cpu::sums(first, second);
      });
    }
    each_slot([&](auto terms) FASTNORM_LAMBDA {
      double first = 0, second = 0;
      for_blocks(runs, [&](const Runs& block) FASTNORM_LAMBDA {
        const Pair pair = sum_block(block, terms);
        first += pair.first;
        second += pair.second;
      });
      return Pair{static_cast<float>(first), static_cast<float>(second)};
    });
  }

  template <class Step>
  void apply(const Box& box, const Maps maps, const Step step) const {
    const Runs runs = plane(box, box.slots.first);
    const int64_t positions = problem_.positions, slots = box.slots.count;
    const int64_t ahead = box.ahead ? box.ahead : kLookahead<X>;
    const bool prefetches = box.ahead || box.streamed;
    const bool aligns = runs.length >= kLongRun, streamed = box.streamed;
    for (int64_t row = 0; row < runs.rows; ++row) {
      int64_t start = runs.start + row * runs.pitch;
      for (int64_t slot = 0; slot < slots; ++slot, start += positions) {
        const auto map = Step::map(maps, [&](const float* array) { return splat(array[slot]); });
        const auto visit = [&](int64_t i, auto lanes) FASTNORM_LAMBDA {
          if (prefetches) step.prefetch(i + ahead);
          step(map, i, lanes);
        };
        int64_t i = start;
        const int64_t end = start + runs.length;
        if (aligns) {
          for_vectors(elements_to_next_line(step.result + i),
                      [&](int64_t j, auto lanes) FASTNORM_LAMBDA { visit(i + j, lanes); });
          i += elements_to_next_line(step.result + i);
          for (; streamed && i + kLanes <= end; i += kLanes) visit(i, Streamed{});
        }
        for (; i + kLanes <= end; i += kLanes) visit(i, All{});
        if (i < end) visit(i, First(end - i));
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
    const X* const x = x_;
    const Y* const y = this->template result_to_prefetch<Y>(box);
    const bool from_memory = box.far && !box.ahead;
    Moments<double> total = {};
    total.centre = first_guess(x + runs.start, runs.length);
    double recentre_at = 0;
    for_blocks(runs, [&](const Runs& block) FASTNORM_LAMBDA {
      const double count = static_cast<double>(block.rows * block.length);
      Pair pair;
      for (bool may_retry = total.count == 0;; may_retry = false) {
        const Vec centre = splat(static_cast<float>(total.centre));
        pair = sum_block(block, [&](int64_t i, auto lanes, Vec& sum, Vec& squares) FASTNORM_LAMBDA {
          if (y) prefetch_to_write(y, i);
          if (from_memory) prefetch(x, i + kLookahead<X>);
          const Vec deviation = only(load(x + i, lanes) - centre, lanes);
          sum += deviation;
          squares += deviation * deviation;
        });
        // If most of the squares are the guess's error, go over the block again while it is in L1.
        if (!may_retry || !(double{pair.first} * pair.first > 0.75 * count * pair.second)) break;
        total.centre = static_cast<float>(total.centre + pair.first / count);
      }
      total = {total.count + count, total.centre, total.sum + pair.first,
               total.squares + pair.second};
      // The mean of half the data is as good a centre as the mean itself.
      if (total.count < recentre_at) return;
      total = total.about(static_cast<float>(total.centre + total.sum / total.count));
      recentre_at = 2 * total.count;
    });
    return total;
  }

  // The mean of the first vector, which is exact for constant values.
  static float first_guess(const X* x, int64_t length) {
    const float first = load(x, First(1)).low[0];
    return length < kLanes ? first : first + sum(load(x, All{}) - first) / kLanes;
  }

  const int64_t slots_;
};

}  // namespace

std::unique_ptr<Family> planar_family(const ChannelProblem& problem, const Tensors& tensors,
                                      int64_t slots) {
  return make_family<Planar>(problem, tensors, slots);
}

}  // namespace fastnorm::cpu
