// The rows family: one statistic per contiguous row, with the parameters along it.
//
// A thread takes a batch of rows that fits in L1. It reduces them all before it applies any, so
// that one row's square root overlaps the next row's sums. Applying walks bands of rows, which
// loads the parameters, and the sums of their gradients, once per band. Reducing prefetches the
// result and applying prefetches the next batch, so that memory is busy throughout.
#include "cpu/bands.h"
#include "cpu/layer.h"
#include "cpu/runs.h"

namespace fastnorm::cpu {
namespace {

constexpr int64_t kBatchBytes = 12 * 1024;
constexpr int64_t kMostBatchRows = 64;

int64_t batch_rows(const LayerProblem& problem, int64_t read_bytes) {
  const int64_t fitting = kBatchBytes / (problem.width * read_bytes) / kBandRows * kBandRows;
  return std::clamp<int64_t>(fitting, kBandRows, kMostBatchRows);
}

// The rows of a batch, and of the one after it.
template <class T>
struct Batch {
  const T* rows[2 * kMostBatchRows];

  FASTNORM_INLINE Batch(const void* data, const RowOffsets& offsets, int64_t first, int64_t count,
                        int64_t end) {
    for (int64_t i = 0; i < 2 * count; ++i) {
      rows[i] = static_cast<const T*>(data) + offsets(lesser(first + i, end - 1));
    }
  }
};

FASTNORM_INLINE Normalizer<Vec> in_every_lane(const Normalizer<float>& one) {
  return {splat(one.mean), splat(one.inverse_std), splat(one.offset)};
}

// What applying needs of one row. Local copies let the compiler keep them in registers.
template <class T>
struct Row {
  const T* values;
  const T* next;  // the same row of the next batch
};

template <bool kCentred, class X, class Y>
void forward_rows(const LayerForward& call, const Range own, const float* weights,
                  const float* biases, bool may_stream) {
  const int64_t width = call.problem.width, size = batch_rows(call.problem, sizeof(X));
  const bool streamed = may_stream && on_lines(static_cast<Y*>(call.y), width);
  const Arrays moments(3, size);
  float *const centres = moments[0], *const sums = moments[1], *const squares = moments[2];
  for (int64_t first = own.first; first < own.end(); first += size) {
    const int64_t count = lesser(size, own.end() - first);
    const Batch<X> x(call.x, call.x_rows, first, count, own.end());
    Y* const y = static_cast<Y*>(call.y) + first * width;
    Statistic* const statistics = call.statistics + first;

    for (int64_t r = 0; r < count; ++r) {
      const X* const row = x.rows[r];
      const auto touch = [streamed, result = y + r * width](int64_t i) FASTNORM_LAMBDA {
        if (!streamed) prefetch_to_write(result, i);
      };
      if constexpr (kCentred) {
        const Moments<float> found =
            width <= kBlock ? short_moments(row, width, touch)
                            : moments_of(row, {0, 0, 1, width}, touch).template as<float>();
        centres[r] = found.centre;
        sums[r] = found.sum;
        squares[r] = found.squares;
      } else {
        squares[r] =
            sum_runs({0, 0, 1, width}, [&](int64_t i, auto lanes, Vec& sum, Vec&) FASTNORM_LAMBDA {
              touch(i);
              const Vec value = load(row + i, lanes);
              sum += value * value;
            }).first;
      }
    }
    finish_statistics(call, moments, count, statistics);

    for_band_sizes(count, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      constexpr int kRows = decltype(rows)::value;
      Row<X> xs[kRows];
      Normalizer<float> normalize[kRows];
      for (int i = 0; i < kRows; ++i) {
        xs[i] = {x.rows[top + i], x.rows[top + i + count]};
        normalize[i] = normalizer(statistics[top + i]);
      }
      for_vectors(width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Vec weight = load(weights + column, All{});
        const Vec bias = biases ? load(biases + column, All{}) : Vec{};
        with_store(lanes, streamed, [&](auto how) FASTNORM_LAMBDA {
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) {
            prefetch(xs[i].next, column);
            const Vec value = load(xs[i].values + column, lanes);
            const Vec normalized =
                kCentred ? in_every_lane(normalize[i])(value) : value * normalize[i].inverse_std;
            store(y + (top + i) * width + column, normalized * weight + bias, how);
          }
        });
      });
    });
  }
  finish_streaming();
}

template <bool kCentred, class X, class Y>
void backward_rows(const LayerBackward& call, const Range own, const float* weights,
                   ParameterSums& parameters, bool may_stream) {
  const int64_t width = call.problem.width, size = batch_rows(call.problem, sizeof(X) + sizeof(Y));
  const bool streamed = may_stream && on_lines(static_cast<X*>(call.dx), width);
  const bool needs_dx = call.dx, needs_parameters = call.needs_parameters();
  const Sums factors = call.means({1, 1});
  float *const dbias = parameters.dbias(), *const dweight = parameters.dweight();
  Pair raw[kMostBatchRows] = {};
  for (int64_t first = own.first; first < own.end(); first += size) {
    const int64_t count = lesser(size, own.end() - first);
    const Batch<X> x(call.x, call.x_rows, first, count, own.end());
    const Batch<Y> dy(call.dy, call.dy_rows, first, count, own.end());
    X* const dx = needs_dx ? static_cast<X*>(call.dx) + first * width : nullptr;
    const Statistic* const statistics = call.statistics + first;

    for (int64_t r = 0; r < count && needs_dx; ++r) {
      const Vec centre = splat(statistics[r].mean);
      raw[r] = sum_runs({0, 0, 1, width}, [&, x = x.rows[r], dy = dy.rows[r]](
                                              int64_t i, auto lanes, Vec& flows,
                                              Vec& products) FASTNORM_LAMBDA {
        if (!streamed) prefetch_to_write(dx, r * width + i);
        const Vec flow = load(dy + i, lanes) * load(weights + i, All{}), value = load(x + i, lanes);
        if constexpr (kCentred) flows += flow;
        products += flow * (kCentred ? value - centre : value);
      });
    }

    for_band_sizes(count, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      constexpr int kRows = decltype(rows)::value;
      Row<X> xs[kRows];
      Row<Y> dys[kRows];
      Normalizer<float> normalizers[kRows];
      Sums means[kRows];
      for (int i = 0; i < kRows; ++i) {
        const int64_t r = top + i;
        xs[i] = {x.rows[r], x.rows[r + count]};
        dys[i] = {dy.rows[r], dy.rows[r + count]};
        normalizers[i] = normalizer(statistics[r]);
        const Sums sums = Sums::of(raw[r].first, raw[r].second, statistics[r]);
        means[i] = {sums.bias * factors.bias, sums.weight * factors.weight};
      }
      for_vectors(width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Vec weight = load(weights + column, All{});
        Vec bias_sum = {}, weight_sum = {};
        with_store(lanes, streamed, [&](auto how) FASTNORM_LAMBDA {
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) {
            prefetch(xs[i].next, column);
            prefetch(dys[i].next, column);
            const Normalizer<Vec> normalize = in_every_lane(normalizers[i]);
            const Vec value = load(xs[i].values + column, lanes),
                      gradient = load(dys[i].values + column, lanes);
            const Vec normalized = kCentred ? normalize(value) : value * normalize.inverse_std;
            bias_sum = i ? bias_sum + gradient : gradient;
            weight_sum += gradient * normalized;
            if (!needs_dx) continue;
            const Vec mean_flow = kCentred ? splat(means[i].bias) : Vec{};
            store(dx + (top + i) * width + column,
                  normalize.input_gradient(gradient * weight, normalized, mean_flow,
                                           splat(means[i].weight)),
                  how);
          }
        });
        if (!needs_parameters) return;
        store(dweight + column, load(dweight + column, All{}) + weight_sum, All{});
        if (kCentred) store(dbias + column, load(dbias + column, All{}) + bias_sum, All{});
      });
    });
    parameters.added(ceil_div(count, kBandRows));
  }
}

}  // namespace

void run_rows(const LayerForward& call, Runtime& runtime) {
  const LayerProblem& problem = call.problem;
  const auto traffic = Traffic::of(problem, Direction::forward, problem.outer, runtime.threads());
  const Arrays parameters = read_parameters(call.weight, call.bias, problem.width);
  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    using X = typename decltype(x)::type;
    using Y = typename decltype(y)::type;
    const auto kernel = problem.centred ? forward_rows<true, X, Y> : forward_rows<false, X, Y>;
    runtime.parallel(traffic.workers, [&](int64_t worker) {
      kernel(call, Range{0, problem.outer}.part(worker, traffic.workers), parameters[0],
             call.bias ? parameters[1] : nullptr, traffic.streamed);
    });
  });
}

void run_rows(const LayerBackward& call, Runtime& runtime) {
  const LayerProblem& problem = call.problem;
  const auto traffic = Traffic::of(problem, Direction::backward, problem.outer, runtime.threads());
  const Arrays parameters = read_parameters(call.weight, {}, problem.width);
  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    using X = typename decltype(x)::type;
    using Y = typename decltype(y)::type;
    // The general kernel also serves an RMS norm that has a bias.
    const auto kernel =
        problem.centred || call.dbias ? backward_rows<true, X, Y> : backward_rows<false, X, Y>;
    run_backward(call, runtime, traffic.workers, [&](int64_t worker, ParameterSums& sums) {
      kernel(call, Range{0, problem.outer}.part(worker, traffic.workers), parameters[0], sums,
             traffic.streamed);
    });
  });
}

}  // namespace fastnorm::cpu
