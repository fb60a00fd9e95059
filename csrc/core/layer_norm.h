// Layer and RMS norm, over rows or over channels, and the calls that a backend implements.
//
// The input is x[outer, width, inner]. There is a statistic for each (outer, inner), taken along
// the width, and the parameters lie along the width too. With inner == 1 these are rows.
#pragma once

#include "core/combine.h"
#include "core/divisor.h"
#include "core/runtime.h"

namespace fastnorm {

struct LayerProblem {
  int64_t outer;
  int64_t width;
  int64_t inner;
  bool centred;  // layer norm; RMS norm takes the mean to be zero
  Dtype input;   // of x and dx
  Dtype output;  // of y and dy

  FASTNORM_INLINE int64_t elements() const { return outer * width * inner; }
  FASTNORM_INLINE int64_t statistics() const { return outer * inner; }
};

// Where the rows of an input start. Results are always dense.
struct RowOffsets {
  static constexpr int kLevels = 3;

  int levels;                  // with more than one, there are fewer than 2^31 rows
  int64_t strides[kLevels];    // innermost first
  Divisor sizes[kLevels - 1];  // of all but the outermost
  int64_t span;                // one past the last element

  FASTNORM_INLINE int64_t operator()(int64_t row) const {
    if (levels == 1) return row * strides[0];
    const int above = sizes[0].divide(static_cast<int>(row));
    const int64_t inner = (row - int64_t{above} * sizes[0].value) * strides[0];
    if (levels == 2) return inner + above * strides[1];
    const int top = sizes[1].divide(above);
    return inner + (above - int64_t{top} * sizes[1].value) * strides[1] + top * strides[2];
  }
};

// The elementwise steps, from one statistic or from a vector of them. Derived in docs/numerics.md.
template <class Real>
struct Normalizer {
  Real mean;
  Real inverse_std;
  Real offset;  // the mean's low part, scaled

  FASTNORM_INLINE Real operator()(Real x) const { return (x - mean) * inverse_std + offset; }

  // `flow` is dy times the weight. The two means are over the statistic: of `flow` (zero for RMS
  // norm) and of `flow * normalized`.
  FASTNORM_INLINE Real input_gradient(Real flow, Real normalized, Real mean_flow,
                                      Real mean_product) const {
    return ((flow - mean_flow) - normalized * mean_product) * inverse_std;
  }
};

FASTNORM_INLINE Normalizer<float> normalizer(const Statistic& statistic) {
  return {statistic.mean, statistic.inverse_std, -statistic.mean_low * statistic.inverse_std};
}

struct LayerForward {
  LayerProblem problem;
  const void* x;
  RowOffsets x_rows;
  Parameter weight;
  Parameter bias;
  float eps;
  void* y;
  Statistic* statistics;

  // `sum` and `squares` are about `centre`, which for RMS norm is zero.
  FASTNORM_INLINE Moments<float> moments(float count, float centre, float sum,
                                         float squares) const {
    return {count, centre, problem.centred ? sum : 0.0f, squares};
  }
};

struct LayerBackward {
  LayerProblem problem;
  const void* x;
  RowOffsets x_rows;
  const void* dy;
  RowOffsets dy_rows;
  Parameter weight;
  const Statistic* statistics;
  void* dx;  // each gradient is optional
  Parameter dweight;
  Parameter dbias;

  FASTNORM_INLINE bool needs_parameters() const { return dweight || dbias; }

  // From a statistic's sums of flow and of flow * normalized to what input_gradient takes.
  FASTNORM_INLINE Sums means(const Sums& sums) const {
    const float share = 1.0f / static_cast<float>(problem.width);
    return {problem.centred ? sums.bias * share : 0.0f, sums.weight * share};
  }
};

// Each library links one backend's definitions. The input is not empty.
void run(const LayerForward& call, Runtime& runtime);
void run(const LayerBackward& call, Runtime& runtime);

}  // namespace fastnorm
