// What the rows and columns families share on the CPU.
#pragma once

#include <vector>

#include "core/layer_norm.h"
#include "cpu/arrays.h"

namespace fastnorm::cpu {

// How a call treats memory.
struct Traffic {
  int64_t workers;
  bool streamed;  // the result is stored past the caches

  static Traffic of(const LayerProblem& problem, Direction direction, int64_t tasks, int threads) {
    const int64_t x_passes = direction == Direction::backward ? 2 : 1;
    const int64_t bytes = x_passes * size_of(problem.input) + size_of(problem.output);
    return {std::min(workers_for(problem.elements(), threads), tasks),
            worth_streaming(problem.elements() * bytes)};
  }
};

// Finishes `count` statistics of `width` values each, a vector of them at a time, from their
// centres, sums and squares in three arrays.
inline void finish_statistics(const LayerForward& call, const Arrays& moments, int64_t count,
                              Statistic* statistics) {
  const float width = static_cast<float>(call.problem.width), eps = call.eps;
  const float *const centres = moments[0], *const sums = moments[1], *const squares = moments[2];
  float* const fields = &statistics->mean;
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    const Statistic statistic =
        Moments<float>{width, centres[i], sums[i], squares[i]}.statistic(eps);
    fields[4 * i] = statistic.mean;
    fields[4 * i + 1] = statistic.mean_low;
    fields[4 * i + 2] = statistic.inverse_std;
    fields[4 * i + 3] = statistic.variance;
  }
}

// One worker's share of the parameters' gradients: recent terms in float32, the rest in double.
class ParameterSums {
 public:
  explicit ParameterSums(int64_t width) : width_(width), recent_(2, width) {}

  float* dbias() const { return recent_[0]; }
  float* dweight() const { return recent_[1]; }

  // To be called after adding up to this many terms to each entry.
  void added(int64_t terms) {
    constexpr int64_t kMostTerms = 256;
    if ((terms_ += terms) < kMostTerms) return;
    earlier_.resize(2 * width_);
    for (int array = 0; array < 2; ++array) {
      for (int64_t i = 0; i < width_; ++i) earlier_[array * width_ + i] += recent_[array][i];
      std::fill_n(recent_[array], width_, 0.0f);
    }
    terms_ = 0;
  }

  // Leaves the totals in dbias() and dweight().
  void finish() {
    for (int array = 0; array < 2 && !earlier_.empty(); ++array) {
      for (int64_t i = 0; i < width_; ++i) recent_[array][i] += earlier_[array * width_ + i];
    }
  }

 private:
  int64_t width_;
  Arrays recent_;
  std::vector<double> earlier_;
  int64_t terms_ = 0;
};

// Runs `work(worker, sums)` on each worker and adds up their sums, in order.
template <class Work>
void run_backward(const LayerBackward& call, Runtime& runtime, int64_t workers, Work work) {
  const int64_t width = call.problem.width;
  std::vector<std::unique_ptr<ParameterSums>> sums(workers);
  runtime.parallel(workers, [&](int64_t worker) {
    sums[worker] = std::make_unique<ParameterSums>(width);
    work(worker, *sums[worker]);
    sums[worker]->finish();
    finish_streaming();
  });
  if (!call.needs_parameters()) return;
  float *const dbias = sums[0]->dbias(), *const dweight = sums[0]->dweight();
  for (int64_t worker = 1; worker < workers; ++worker) {
    std::transform(dbias, dbias + width, sums[worker]->dbias(), dbias, std::plus<float>());
    std::transform(dweight, dweight + width, sums[worker]->dweight(), dweight, std::plus<float>());
  }
  write_parameter(dbias, width, call.dbias);
  write_parameter(dweight, width, call.dweight);
}

// The weight as floats, ones if it is absent, and then the bias if there is one.
inline Arrays read_parameters(const Parameter& weight, const Parameter& bias, int64_t width) {
  Arrays arrays(bias ? 2 : 1, width);
  read_parameter(weight, width, 1.0f, arrays[0]);
  if (bias) read_parameter(bias, width, 0.0f, arrays[1]);
  return arrays;
}

void run_rows(const LayerForward& call, Runtime& runtime);
void run_rows(const LayerBackward& call, Runtime& runtime);
void run_columns(const LayerForward& call, Runtime& runtime);
void run_columns(const LayerBackward& call, Runtime& runtime);

}  // namespace fastnorm::cpu
