// What the rows and columns families share on the CPU.
#pragma once

#include <vector>

#include "core/layer_norm.h"
#include "cpu/parameters.h"

namespace fastnorm::cpu {

// How a call treats memory.
struct Traffic {
  int64_t workers;
  bool streamed;  // the result is stored past the caches

  // `x_passes` counts the tensors of x's dtype that are read or written.
  static Traffic of(const LayerProblem& problem, int x_passes, int64_t tasks, int threads) {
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
  // The arrays start as zeros.
  ParameterSums(int64_t width, float* dbias, float* dweight)
      : width_(width), recent_{dbias, dweight} {}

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
  float* recent_[2];
  std::vector<double> earlier_;
  int64_t terms_ = 0;
};

// One worker's tasks in one set, and that set's Line at each column.
struct Piece {
  Range tasks;
  const float* weights;
  const float* biases;
};

// Divide `tasks`, which the sets share evenly and in order, among the workers.
void run_forward(const LayerForward& call, Runtime& runtime, int64_t workers, int64_t tasks,
                 const std::function<void(const Piece&)>& work);
void run_backward(const LayerBackward& call, Runtime& runtime, int64_t workers, int64_t tasks,
                  const std::function<void(const Piece&, ParameterSums&)>& work);

void run_rows(const LayerForward& call, Runtime& runtime);
void run_rows(const LayerBackward& call, Runtime& runtime);
void run_columns(const LayerForward& call, Runtime& runtime);
void run_columns(const LayerBackward& call, Runtime& runtime);

}  // namespace fastnorm::cpu
