// Forward and backward as steps that a kernel family takes.
//
// A family knows which thread owns which elements. A pass knows what is read there, what is
// accumulated, how a tile's partial results are combined and which map is applied. So each family
// has one text for both directions, and no family knows which norm it serves.
#pragma once

#include "core/channel_norm.h"
#include "cuda/reduce.cuh"

namespace fastnorm::cuda {

struct Element {
  float x;
  float dy;
};

// N neighbouring elements of the tensors that a pass reads.
template <class Pass, int N>
struct Vector {
  Pack<typename Pass::X, N> x;
  Pack<typename Pass::Y, N> dy;

  FASTNORM_DEVICE Element operator[](int i) const { return {x[i], dy[i]}; }
};

// The two places that kernels read from. What is not needed is not read, and is zero.
//
// Offsets are multiples of the vector length, even where part of the vector is a neighbour's.
// `load` takes one instruction per tensor, and needs `is_whole`. That fails only for the tensors'
// incomplete last vector, or throughout if one of them is misaligned; `gather` serves those.
template <class Pass>
struct GlobalSource {
  using X = typename Pass::X;
  using Y = typename Pass::Y;
  static constexpr int kLanes = Pass::kLanes;
  // Loads that a thread issues before it uses the first: 64 bytes and more in flight.
  static constexpr int kBatch = !Pass::kBackward && sizeof(X) * kLanes < kVectorBytes ? 8 : 4;

  const X* x;
  const Y* dy;
  int64_t size;
  int64_t whole_end;
  bool skip_x;

  static GlobalSource of(const void* x, const void* dy, int64_t size) {
    const bool aligned = reinterpret_cast<uintptr_t>(x) % (sizeof(X) * kLanes) == 0 &&
                         reinterpret_cast<uintptr_t>(dy) % (sizeof(Y) * kLanes) == 0;
    return {static_cast<const X*>(x), static_cast<const Y*>(dy), size,
            aligned ? size / kLanes * kLanes : 0, false};
  }

  FASTNORM_DEVICE bool is_whole(int64_t offset) const { return offset < whole_end; }

  template <int N>
  FASTNORM_DEVICE Vector<Pass, N> load(int64_t offset) const {
    Vector<Pass, N> vector = {};
    if (!(Pass::kBackward && skip_x)) vector.x = Pack<X, N>::load(x + offset);
    if constexpr (Pass::kBackward) vector.dy = Pack<Y, N>::load(dy + offset);
    return vector;
  }

  template <int N>
  FASTNORM_DEVICE Vector<Pass, N> gather(int64_t offset) const {
    if (is_whole(offset)) return load<N>(offset);
    const int count = static_cast<int>(lesser<int64_t>(size - offset, N));
    Vector<Pass, N> vector = {};
    if (!(Pass::kBackward && skip_x)) vector.x = Pack<X, N>::gather(x + offset, 0, count);
    if constexpr (Pass::kBackward) vector.dy = Pack<Y, N>::gather(dy + offset, 0, count);
    return vector;
  }
};

template <class Pass>
struct SharedSource {
  using X = typename Pass::X;
  using Y = typename Pass::Y;
  static constexpr int kBatch = 4;

  X* x;
  Y* dy;
  bool skip_x;

  FASTNORM_DEVICE static SharedSource of(const TileMemory& memory) {
    return {shared_memory<X>(), shared_memory<Y>(memory.dy), false};
  }

  // Copies the vector `at` of global memory. See finish_staging.
  FASTNORM_DEVICE void stage(int offset, const GlobalSource<Pass>& from, int64_t at) const {
    constexpr int kLanes = Pass::kLanes;
    if (from.is_whole(at)) {
      stage_vector<kLanes>(x + offset, from.x + at);
      if constexpr (Pass::kBackward) stage_vector<kLanes>(dy + offset, from.dy + at);
    } else {
      const Vector<Pass, kLanes> vector = from.template gather<kLanes>(at);
      vector.x.store(x + offset);
      if constexpr (Pass::kBackward) vector.dy.store(dy + offset);
    }
  }

  FASTNORM_DEVICE bool is_whole(int64_t) const { return true; }

  template <int N>
  FASTNORM_DEVICE Vector<Pass, N> load(int64_t offset) const {
    Vector<Pass, N> vector = {};
    const int at = static_cast<int>(offset);
    if (!(Pass::kBackward && skip_x)) vector.x = Pack<X, N>::load(x + at);
    if constexpr (Pass::kBackward) vector.dy = Pack<Y, N>::load(dy + at);
    return vector;
  }

  template <int N>
  FASTNORM_DEVICE Vector<Pass, N> gather(int64_t offset) const {
    return load<N>(offset);
  }
};

// The whole statistics that a block of a read-once kernel owns.
struct Tile {
  int64_t first_statistic;
  int statistics;
  int group_channels;
  int cell_parts;  // partial results per cell, neighbours in the array
  int statistic_cells;

  FASTNORM_DEVICE int slots() const { return statistics * group_channels; }
  FASTNORM_DEVICE int64_t first_slot() const { return first_statistic * group_channels; }
};

template <class InputType, class OutputType>
struct Forward {
  using X = InputType;
  using Y = OutputType;
  using Result = Y;
  using Partial = Moments<float>;
  using Map = OutputMap<float>;
  static constexpr bool kBackward = false;
  static constexpr int kLanes = kLanesOf<Y>;

  ChannelForward call;
  GlobalSource<Forward> source;

  static Forward of(const ChannelForward& call) {
    return {call, GlobalSource<Forward>::of(call.x, nullptr, call.problem.elements())};
  }

  struct Accumulator {
    Partial moments = {};

    FASTNORM_DEVICE void start(float) {}

    // Adds run[first .. end), which is not empty. A thread's first run is taken about its own
    // first element and every later one about the mean so far.
    template <int N>
    FASTNORM_DEVICE void add(const Element (&run)[N], int first, int end) {
      float own = run[0].x;
#pragma unroll
      for (int i = 1; i < N; ++i) own = i == first ? run[i].x : own;
      const float centre = moments.count == 0 ? own : moments.centre;
      float sum = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float deviation = first <= i && i < end ? run[i].x - centre : 0.0f;
        sum += deviation;
        squares += deviation * deviation;
      }
      const float count = moments.count + static_cast<float>(end - first);
      moments = Partial{count, centre, moments.sum + sum, moments.squares + squares}.centred();
    }

    FASTNORM_DEVICE Partial partial() const { return moments; }
  };

  FASTNORM_DEVICE Result* result() const { return static_cast<Result*>(call.y); }
  FASTNORM_DEVICE static float apply(const Map& map, const Element& at) { return map(at.x); }
  FASTNORM_DEVICE float centre(int64_t) const { return 0; }
  FASTNORM_DEVICE bool applies_without_x() const { return false; }

  FASTNORM_DEVICE Map map(const Statistic& statistic, int64_t channel) const {
    return output_map(statistic, call.weight.get(channel, 1.0f), call.bias.get(channel));
  }

  // For an apply kernel, once the statistics are in global memory.
  FASTNORM_DEVICE Map map(int64_t statistic, int64_t channel) const {
    return map(call.frozen ? call.running.statistic(statistic, call.eps)
                           : load_record(call.statistics + statistic),
               channel);
  }

  // An apply kernel is the only launch of a frozen call, so it saves the statistics for backward.
  FASTNORM_DEVICE void begin_apply() const {
    if (!call.frozen) return;
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
    for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < call.problem.groups;
         i += threads) {
      call.statistics[i] = call.running.statistic(i, call.eps);
    }
  }

  // From a tile's partial results to a map per slot. The two arrays may share memory.
  template <class Partials, class Maps>
  FASTNORM_DEVICE void combine(const Tile& tile, const TileMemory& memory, Partials partials,
                               Maps maps) const {
    Statistic* statistics = shared_memory<Statistic>(memory.results);
    const int terms = tile.statistic_cells * tile.cell_parts;
    merge_each<Partial>(
        tile.statistics, terms, [&](int s, int i) { return partials[s * terms + i]; },
        [&](int s, const Partial& moments) {
          statistics[s] = call.finish(tile.first_statistic + s, moments);
        });
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot < tile.slots(); slot += blockDim.x) {
      maps[slot] = map(statistics[slot / tile.group_channels],
                       (tile.first_slot() + slot) % call.problem.channels);
    }
  }
};

template <class InputType, class OutputType>
struct Backward {
  using X = InputType;
  using Y = OutputType;
  using Result = X;
  using Partial = Sums;
  using Map = GradientMap<float>;
  static constexpr bool kBackward = true;
  static constexpr int kLanes = kLanesOf<Y>;

  ChannelBackward call;
  GlobalSource<Backward> source;
  const Feedback* feedback;  // for an apply kernel: per statistic, absent if frozen
  Sums* tile_sums;           // from a read-once kernel: [rows][channels], absent for a single row
  int tile_sets;             // sets that one of those rows covers

  static Backward of(const ChannelBackward& call) {
    const auto source = GlobalSource<Backward>::of(call.x, call.dy, call.problem.elements());
    return {call, source, nullptr, nullptr, 1};
  }

  struct Accumulator {
    float centre = 0;
    float dy = 0;
    float dy_deviation = 0;

    FASTNORM_DEVICE void start(float mean) { centre = mean; }

    template <int N>
    FASTNORM_DEVICE void add(const Element (&run)[N], int first, int end) {
      float run_dy = 0, run_dy_deviation = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < first || i >= end) continue;
        run_dy += run[i].dy;
        run_dy_deviation += run[i].dy * (run[i].x - centre);
      }
      dy += run_dy;
      dy_deviation += run_dy_deviation;
    }

    // Still raw: Sums::of is applied once the threads have been merged.
    FASTNORM_DEVICE Partial partial() const { return {dy, dy_deviation}; }
  };

  FASTNORM_DEVICE Result* result() const { return static_cast<Result*>(call.dx); }
  FASTNORM_DEVICE static float apply(const Map& map, const Element& at) { return map(at.x, at.dy); }
  // What an accumulator of this statistic starts with.
  FASTNORM_DEVICE float centre(int64_t statistic) const { return call.statistics[statistic].mean; }
  FASTNORM_DEVICE bool applies_without_x() const { return call.frozen; }

  FASTNORM_DEVICE Map map(int64_t statistic, int64_t channel) const {
    return gradient_map(load_record(call.statistics + statistic), call.weight.get(channel, 1.0f),
                        feedback ? load_record(feedback + statistic) : Feedback{});
  }

  FASTNORM_DEVICE void begin_apply() const {}

  template <class Partials, class Maps>
  FASTNORM_DEVICE void combine(const Tile& tile, const TileMemory& memory, Partials partials,
                               Maps maps) const {
    Sums* totals = shared_memory<Sums>(memory.totals);
    Feedback* feedbacks = shared_memory<Feedback>(memory.results);
    const Statistic* statistics = call.statistics + tile.first_statistic;
    const int group = tile.group_channels;
    const auto weight = [&](int slot) {
      return call.weight.get((tile.first_slot() + slot) % call.problem.channels, 1.0f);
    };

    merge_each<Sums>(
        tile.slots(), tile.cell_parts,
        [&](int slot, int i) { return partials[slot * tile.cell_parts + i]; },
        [&](int slot, const Sums& raw) {
          totals[slot] = Sums::of(raw.bias, raw.weight, statistics[slot / group]);
        });
    __syncthreads();
    if (call.needs_parameters()) publish(tile, totals);
    merge_each<Sums>(
        tile.statistics, group,
        [&](int s, int i) { return totals[s * group + i].times(weight(s * group + i)); },
        [&](int s, const Sums& weighted) {
          feedbacks[s] =
              call.frozen ? Feedback{} : Feedback::of(weighted, statistics[s], call.count());
        });
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot < tile.slots(); slot += blockDim.x) {
      maps[slot] = gradient_map(statistics[slot / group], weight(slot), feedbacks[slot / group]);
    }
  }

 private:
  // Hands the tile's sums on to the parameters' gradients, added over the sets that it holds.
  FASTNORM_DEVICE void publish(const Tile& tile, const Sums* totals) const {
    const int width = static_cast<int>(lesser<int64_t>(tile.slots(), call.problem.channels));
    const int64_t first = tile.first_slot() / tile_sets;
    merge_each<Sums>(
        width, tile.slots() / width, [&](int c, int set) { return totals[set * width + c]; },
        [&](int c, const Sums& sums) {
          if (tile_sums) {
            store_record(tile_sums + first + c, sums);
          } else {
            call.finish(first + c, sums);
          }
        });
  }
};

}  // namespace fastnorm::cuda
