// See rows.h. The gradient of a residual's total is added as dx is stored.
#include "cpu/rows.h"

namespace fastnorm::cpu::rows {
namespace {

template <Form kForm, class X, class Y>
void backward(const LayerBackward& call, const Piece& piece, ParameterSums& parameters,
              bool may_stream) {
  constexpr bool kCentred = kForm != Form::rms, kActivated = kForm == Form::activated;
  const int64_t width = call.problem.width, size = batch_rows(call.problem, sizeof(X) + sizeof(Y));
  const bool streamed = may_stream && !call.dresidual && on_lines(static_cast<X*>(call.dx), width);
  const bool needs_dx = call.dx, adds = call.dtotal;
  const bool needs_parameters = static_cast<bool>(call.gradients);
  const Activation activation = call.activation;
  const Sums factors = call.means({1, 1});
  const float *const weights = piece.weights, *const biases = piece.biases;
  float *const dbias = parameters.dbias(), *const dweight = parameters.dweight();
  Pair raw[kMostBatchRows] = {};
  const int64_t end = piece.tasks.end();
  for (int64_t first = piece.tasks.first; first < end; first += size) {
    const Range own = {first, lesser(size, end - first)};
    const Batch<X> x(call.x, call.x_rows, own, end),
        dtotal(call.dtotal, call.dtotal_rows, own, end);
    const Batch<Y> dy(call.dy, call.dy_rows, own, end);
    X* const dx = needs_dx ? static_cast<X*>(call.dx) + first * width : nullptr;
    const Statistic* const statistics = call.statistics + first;

    for (int64_t r = 0; r < own.count && needs_dx; ++r) {
      const Normalizer<float> normalize = normalizer(statistics[r]);
      const X *const values = x.rows[r].values, *const added =
                                                    adds ? dtotal.rows[r].values : nullptr;
      const Y* const given = dy.rows[r].values;
      raw[r] = sum_runs<kActivated>(
          {0, 0, 1, width}, [&](int64_t i, auto lanes, Vec& flows, Vec& products) FASTNORM_LAMBDA {
            if (!streamed) prefetch_to_write(dx, r * width + i);
            if (added) prefetch(added, i);
            const Vec value = load(values + i, lanes), weight = load(weights + i, All{});
            Vec g = load(given + i, lanes);
            if constexpr (kActivated) {
              const Vec z = normalized<kForm>(normalize, value) * weight + load(biases + i, All{});
              g = pass_back<X>(activation, z, g);
            }
            g = only(g, lanes);
            if constexpr (kCentred) flows += g * weight;
            products += g * weight * (kCentred ? value - normalize.mean : value);
          });
    }

    for_band_sizes<kActivated>(own.count, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      Row<X> xs[kBandRows];
      Row<Y> dys[kBandRows];
      Normalizer<float> normalizers[kBandRows];
      Sums means[kBandRows];
      for_rows(rows, [&](int i) FASTNORM_LAMBDA {
        const int64_t r = top + i;
        xs[i] = x.rows[r];
        dys[i] = dy.rows[r];
        normalizers[i] = normalizer(statistics[r]);
        const Sums sums = Sums::of(raw[r].first, raw[r].second, statistics[r]);
        means[i] = {sums.bias * factors.bias, sums.weight * factors.weight};
      });
      for_vectors(width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Vec weight = load(weights + column, All{});
        Vec bias_sum = {}, weight_sum = {};
        for_rows(rows, [&](int i) FASTNORM_LAMBDA {
          prefetch(xs[i].next, column);
          prefetch(dys[i].next, column);
          const Vec value = normalized<kForm>(normalizers[i], load(xs[i].values + column, lanes));
          Vec g = load(dys[i].values + column, lanes);
          if constexpr (kActivated) {
            g = pass_back<float>(activation, value * weight + load(biases + column, All{}), g);
          }
          bias_sum += g;
          weight_sum += g * value;
          if (!needs_dx) return;
          Vec result = Normalizer<Vec>{{}, splat(normalizers[i].inverse_std), {}}.input_gradient(
              g * weight, value, kCentred ? splat(means[i].bias) : Vec{}, splat(means[i].weight));
          if (adds) result += load(dtotal.rows[top + i].values + column, lanes);
          store(dx + (top + i) * width + column, result, lanes, streamed);
        });
        if (!needs_parameters) return;
        store(dweight + column, load(dweight + column, All{}) + weight_sum, All{});
        if (kCentred) store(dbias + column, load(dbias + column, All{}) + bias_sum, All{});
      });
    });
    parameters.added(ceil_div(own.count, kBandRows));
    if constexpr (std::is_same_v<X, float>) {
      if (!call.dresidual) continue;
      const Parameter copy = {call.dresidual, 1, call.residual_dtype, width};
      write_parameter(dx, own.count * width, copy.of(first));
    }
  }
}

}  // namespace
}  // namespace fastnorm::cpu::rows

namespace fastnorm::cpu {

void run_rows(const LayerBackward& call, Runtime& runtime) {
  using namespace rows;
  const LayerProblem& problem = call.problem;
  const auto traffic = Traffic::of(problem, call.dtotal ? 3 : 2, problem.outer, runtime.threads());
  const bool needs_dbias = call.gradients.bias || call.gradients.shift || call.affine.bias;
  dispatch_row_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    using X = typename decltype(x)::type;
    using Y = typename decltype(y)::type;
    const auto kernel = call.activation                  ? backward<Form::activated, X, Y>
                        : problem.centred || needs_dbias ? backward<Form::layer, X, Y>
                                                         : backward<Form::rms, X, Y>;
    run_backward(call, runtime, traffic.workers, problem.outer,
                 [&](const Piece& piece, ParameterSums& sums) {
                   kernel(call, piece, sums, traffic.streamed);
                 });
  });
}

}  // namespace fastnorm::cpu
