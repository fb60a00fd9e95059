// See rows.h. A residual is added to a batch before it is reduced.
#include "cpu/rows.h"

namespace fastnorm::cpu::rows {
namespace {

// Stores the totals, and points the batch at them. If they are streamed, it is pointed at a `copy`.
template <class X, class Residual>
__attribute__((noinline)) void add_rows(const LayerForward& call, const Range& own, int64_t end,
                                        X* copy, Batch<X>& batch) {
  const int64_t width = call.problem.width;
  const Batch<Residual> residuals(call.residual, call.residual_rows, own, end);
  for (int64_t r = 0; r < own.count; ++r) {
    const X* const x = batch.rows[r].values;
    const Row<Residual> residual = residuals.rows[r];
    X* const total = static_cast<X*>(call.total) + (own.first + r) * width;
    X* const kept = copy ? copy + r * width : total;
    for_vectors(width, [&](int64_t i, auto lanes) FASTNORM_LAMBDA {
      prefetch(residual.next, i);
      const Vec sum = load(x + i, lanes) + load(residual.values + i, lanes);
      if (copy) {
        store(total + i, sum, lanes, true);
      } else {
        prefetch_to_write(total, i + own.count * width);
      }
      store(kept + i, sum, lanes);
    });
    batch.rows[r].values = kept;
  }
}

template <class X>
void add_residual(const LayerForward& call, const Range& own, int64_t end, X* copy,
                  Batch<X>& batch) {
  if constexpr (std::is_same_v<X, float>) {
    dispatch_dtypes(call.residual_dtype, Dtype::float32, [&](auto type, auto) {
      add_rows<X, typename decltype(type)::type>(call, own, end, copy, batch);
    });
  } else {
    add_rows<X, X>(call, own, end, copy, batch);
  }
}

// `y` is prefetched, unless it is null.
template <class X, class Y>
__attribute__((noinline)) void reduce(const LayerProblem& problem, const Batch<X>& x, int64_t count,
                                      const Y* y, const Arrays& moments) {
  const int64_t width = problem.width;
  float *const centres = moments[0], *const sums = moments[1], *const squares = moments[2];
  for (int64_t r = 0; r < count; ++r) {
    const X* const row = x.rows[r].values;
    const auto touch = [y, start = r * width](int64_t i) FASTNORM_LAMBDA {
      if (y) prefetch_to_write(y, start + i);
    };
    if (problem.centred) {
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
            const Vec value = only(load(row + i, lanes), lanes);
            sum += value * value;
          }).first;
    }
  }
}

template <Form kForm, class X, class Y>
void apply(const LayerForward& call, const Piece& piece, const Range& own, const Batch<X>& x,
           bool streamed) {
  const int64_t width = call.problem.width;
  const Activation activation = call.activation;
  const float *const weights = piece.weights, *const biases = piece.biases;
  Y* const y = static_cast<Y*>(call.y) + own.first * width;
  for_band_sizes<kForm == Form::activated>(own.count, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
    Row<X> xs[kBandRows];
    Normalizer<float> normalizers[kBandRows];
    for_rows(rows, [&](int i) FASTNORM_LAMBDA {
      xs[i] = x.rows[top + i];
      normalizers[i] = normalizer(call.statistics[own.first + top + i]);
    });
    for_vectors(width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
      const Vec weight = load(weights + column, All{});
      const Vec bias = kForm == Form::rms ? Vec{} : load(biases + column, All{});
      for_rows(rows, [&](int i) FASTNORM_LAMBDA {
        prefetch(xs[i].next, column);
        Vec z =
            normalized<kForm>(normalizers[i], load(xs[i].values + column, lanes)) * weight + bias;
        if constexpr (kForm == Form::activated) z = activate<Y>(activation, z);
        store(y + (top + i) * width + column, z, lanes, streamed);
      });
    });
  });
}

template <class X, class Y>
void forward(const LayerForward& call, const Piece& piece, bool may_stream) {
  const LayerProblem& problem = call.problem;
  const int64_t width = problem.width, size = batch_rows(problem, sizeof(X));
  const Y* const y = static_cast<Y*>(call.y);
  const bool streamed = may_stream && on_lines(y, width);
  const bool streams_total =
      may_stream && call.total && on_lines(static_cast<X*>(call.total), width);
  const Arrays moments(3, size), copy(streams_total, size * width * sizeof(X) / sizeof(float));
  const auto kernel = call.activation ? apply<Form::activated, X, Y>
                      : problem.centred || call.affine.bias || call.affine.shift
                          ? apply<Form::layer, X, Y>
                          : apply<Form::rms, X, Y>;
  const int64_t end = piece.tasks.end();
  for (int64_t first = piece.tasks.first; first < end; first += size) {
    const Range own = {first, lesser(size, end - first)};
    Batch<X> x(call.x, call.x_rows, own, end);
    if (call.residual) {
      add_residual(call, own, end, streams_total ? reinterpret_cast<X*>(copy[0]) : nullptr, x);
    }
    reduce(problem, x, own.count, streamed ? nullptr : y + first * width, moments);
    finish_statistics(call, moments, own.count, call.statistics + first);
    kernel(call, piece, own, x, streamed);
  }
}

}  // namespace
}  // namespace fastnorm::cpu::rows

namespace fastnorm::cpu {

void run_rows(const LayerForward& call, Runtime& runtime) {
  const LayerProblem& problem = call.problem;
  const auto traffic =
      Traffic::of(problem, call.residual ? 3 : 1, problem.outer, runtime.threads());
  dispatch_row_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    run_forward(call, runtime, traffic.workers, problem.outer, [&](const Piece& piece) {
      rows::forward<typename decltype(x)::type, typename decltype(y)::type>(call, piece,
                                                                            traffic.streamed);
    });
  });
}

}  // namespace fastnorm::cpu
