// The columns family: one statistic per position, across the planes of the channels.
//
// A tile is a run of positions in all channels of one sample, and stays in cache between its two
// steps. A vector holds neighbouring positions, so each lane has a statistic of its own and nothing
// is transposed.
#include "cpu/bands.h"
#include "cpu/layer.h"

namespace fastnorm::cpu {
namespace {

// A tile shares L2 with the next one and with its result, but its runs must be long enough to be
// read at speed, and its per-position arrays short enough for L1.
constexpr int64_t kTileBytes = 192 * 1024;
constexpr int64_t kLeastPositions = 256;
constexpr int64_t kMostPositions = 1024;

struct Tile {
  Matrix matrix;  // a row per channel
  int64_t first_statistic;
  int64_t ahead;  // elements to the next tile
};

class Tiles {
 public:
  Tiles(const LayerProblem& problem, int64_t read_bytes, int threads) : problem_(problem) {
    const int64_t most =
        std::clamp(kTileBytes / (problem.width * read_bytes), kLeastPositions, kMostPositions);
    const int64_t wanted = ceil_div(workers_for(problem.elements(), threads), problem.outer);
    const int64_t count = round_up(ceil_div(problem.inner, most), wanted);
    positions_ = round_up(ceil_div(problem.inner, count), kLanes);
    per_sample_ = ceil_div(problem.inner, positions_);
  }

  int64_t count() const { return problem_.outer * per_sample_; }
  int64_t positions() const { return positions_; }

  Tile operator[](int64_t index) const {
    const int64_t position = index % per_sample_ * positions_;
    const Matrix matrix = {start(index), problem_.inner, problem_.width,
                           lesser(positions_, problem_.inner - position)};
    return {matrix, index / per_sample_ * problem_.inner + position,
            start(index + 1) - start(index)};
  }

 private:
  int64_t start(int64_t index) const {
    return index / per_sample_ * problem_.width * problem_.inner + index % per_sample_ * positions_;
  }

  const LayerProblem& problem_;
  int64_t positions_;
  int64_t per_sample_;
};

// A tile's statistics with each field in an array of its own, to be loaded as vectors.
class Normalizers {
 public:
  explicit Normalizers(int64_t positions) : arrays_(3, positions) {}

  void assign(const Statistic* statistics, int64_t count) {
    float *const mean = arrays_[0], *const inverse_std = arrays_[1], *const offset = arrays_[2];
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) {
      const Normalizer<float> own = normalizer(statistics[i]);
      mean[i] = own.mean;
      inverse_std[i] = own.inverse_std;
      offset[i] = own.offset;
    }
  }

  // Lanes past the tile's end are zero, not what an earlier tile left there.
  template <class Lanes>
  FASTNORM_INLINE Normalizer<Vec> at(int64_t column, Lanes lanes) const {
    return {load(arrays_[0] + column, lanes), load(arrays_[1] + column, lanes),
            load(arrays_[2] + column, lanes)};
  }

 private:
  Arrays arrays_;
};

// Leaves the squares of each column in `sums`, in the form of column_moments, about zero.
template <class X, class Touch>
void column_squares(const X* x, const Matrix matrix, const Arrays& sums, Touch touch) {
  float* const squares = sums[2];
  std::fill_n(squares, round_up(matrix.width, kLanes), 0.0f);
  for_bands(matrix, [&](int64_t offset, int64_t column, auto rows, auto lanes) FASTNORM_LAMBDA {
    Vec square = {};
#pragma GCC unroll 4
    for (int row = 0; row < decltype(rows)::value; ++row, offset += matrix.pitch) {
      touch(offset);
      const Vec value = load(x + offset, lanes);
      square += value * value;
    }
    store(squares + column, load(squares + column, All{}) + square, All{});
  });
}

template <class X, class Y>
void forward_tiles(const LayerForward& call, const Tiles& tiles, const Range own,
                   const float* weights, const float* biases, bool may_stream) {
  const X* const x = static_cast<const X*>(call.x);
  Y* const y = static_cast<Y*>(call.y);
  const bool streamed =
      may_stream && on_lines(y, call.problem.inner) && on_lines(y, tiles.positions());
  const Arrays sums(3, tiles.positions());
  Normalizers normalizers(tiles.positions());
  const auto touch = [=](int64_t offset) FASTNORM_LAMBDA {
    if (!streamed) prefetch_to_write(y, offset);
  };
  for (int64_t index = own.first; index < own.end(); ++index) {
    const Tile tile = tiles[index];
    const Matrix matrix = tile.matrix;
    call.problem.centred ? column_moments(x, matrix, sums, touch)
                         : column_squares(x, matrix, sums, touch);
    Statistic* const statistics = call.statistics + tile.first_statistic;
    finish_statistics(call, sums, matrix.width, statistics);
    normalizers.assign(statistics, matrix.width);

    for_band_sizes(matrix.rows, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      for_vectors(matrix.width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Normalizer<Vec> normalize = normalizers.at(column, lanes);
        with_store(lanes, streamed, [&](auto how) FASTNORM_LAMBDA {
#pragma GCC unroll 4
          for (int i = 0; i < decltype(rows)::value; ++i) {
            const int64_t c = top + i, offset = matrix.start + c * matrix.pitch + column;
            prefetch(x, offset + tile.ahead);
            store(y + offset,
                  normalize(load(x + offset, lanes)) * weights[c] + (biases ? biases[c] : 0.0f),
                  how);
          }
        });
      });
    });
  }
  finish_streaming();
}

template <class X, class Y>
void backward_tiles(const LayerBackward& call, const Tiles& tiles, const Range own,
                    const float* weights, ParameterSums& parameters, bool may_stream) {
  const X* const x = static_cast<const X*>(call.x);
  const Y* const dy = static_cast<const Y*>(call.dy);
  X* const dx = static_cast<X*>(call.dx);
  const bool streamed =
      may_stream && on_lines(dx, call.problem.inner) && on_lines(dx, tiles.positions());
  const Arrays sums(2, tiles.positions());
  float *const flows = sums[0], *const products = sums[1];
  float *const dbias = parameters.dbias(), *const dweight = parameters.dweight();
  const Sums factors = call.means({1, 1});
  Normalizers normalizers(tiles.positions());
  for (int64_t index = own.first; index < own.end(); ++index) {
    const Tile tile = tiles[index];
    const Matrix matrix = tile.matrix;
    normalizers.assign(call.statistics + tile.first_statistic, matrix.width);
    std::fill_n(flows, tiles.positions(), 0.0f);
    std::fill_n(products, tiles.positions(), 0.0f);

    // The same terms are summed down each column and, for the parameters, along each row.
    for_band_sizes(matrix.rows, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      constexpr int kRows = decltype(rows)::value;
      Vec bias_sums[kRows] = {}, weight_sums[kRows] = {};
      for_vectors(matrix.width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Normalizer<Vec> normalize = normalizers.at(column, lanes);
        Vec flow = {}, product = {};
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          const int64_t offset = matrix.start + (top + i) * matrix.pitch + column;
          if (dx && !streamed) prefetch_to_write(dx, offset);
          const Vec gradient = load(dy + offset, lanes),
                    term = gradient * normalize(load(x + offset, lanes));
          bias_sums[i] += gradient;
          weight_sums[i] += term;
          flow += gradient * weights[top + i];
          product += term * weights[top + i];
        }
        store(flows + column, load(flows + column, All{}) + flow, All{});
        store(products + column, load(products + column, All{}) + product, All{});
      });
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Pair total = cpu::sums(bias_sums[i], weight_sums[i]);
        dbias[top + i] += total.first;
        dweight[top + i] += total.second;
      }
    });
    parameters.added(1);
    if (!dx) continue;

    for_band_sizes(matrix.rows, [&](int64_t top, auto rows) FASTNORM_LAMBDA {
      for_vectors(matrix.width, [&](int64_t column, auto lanes) FASTNORM_LAMBDA {
        const Normalizer<Vec> normalize = normalizers.at(column, lanes);
        const Vec mean_flow = load(flows + column, All{}) * factors.bias;
        const Vec mean_product = load(products + column, All{}) * factors.weight;
        with_store(lanes, streamed, [&](auto how) FASTNORM_LAMBDA {
#pragma GCC unroll 4
          for (int i = 0; i < decltype(rows)::value; ++i) {
            const int64_t c = top + i, offset = matrix.start + c * matrix.pitch + column;
            prefetch(x, offset + tile.ahead);
            prefetch(dy, offset + tile.ahead);
            store(dx + offset,
                  normalize.input_gradient(load(dy + offset, lanes) * weights[c],
                                           normalize(load(x + offset, lanes)), mean_flow,
                                           mean_product),
                  how);
          }
        });
      });
    });
  }
}

}  // namespace

void run_columns(const LayerForward& call, Runtime& runtime) {
  const LayerProblem& problem = call.problem;
  const Tiles tiles(problem, size_of(problem.input), runtime.threads());
  const auto traffic = Traffic::of(problem, Direction::forward, tiles.count(), runtime.threads());
  const Arrays parameters = read_parameters(call.weight, call.bias, problem.width);
  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    runtime.parallel(traffic.workers, [&](int64_t worker) {
      forward_tiles<typename decltype(x)::type, typename decltype(y)::type>(
          call, tiles, Range{0, tiles.count()}.part(worker, traffic.workers), parameters[0],
          call.bias ? parameters[1] : nullptr, traffic.streamed);
    });
  });
}

void run_columns(const LayerBackward& call, Runtime& runtime) {
  const LayerProblem& problem = call.problem;
  const Tiles tiles(problem, size_of(problem.input) + size_of(problem.output), runtime.threads());
  const auto traffic = Traffic::of(problem, Direction::backward, tiles.count(), runtime.threads());
  const Arrays parameters = read_parameters(call.weight, {}, problem.width);
  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    run_backward(call, runtime, traffic.workers, [&](int64_t worker, ParameterSums& sums) {
      backward_tiles<typename decltype(x)::type, typename decltype(y)::type>(
          call, tiles, Range{0, tiles.count()}.part(worker, traffic.workers), parameters[0], sums,
          traffic.streamed);
    });
  });
}

}  // namespace fastnorm::cpu
