// The rows family: one statistic per contiguous row, with the parameters along it.
//
// A thread takes a batch of rows that fits in L1. It reduces them all before it applies any, so
// that one row's square root overlaps the next row's sums. Applying walks bands of rows, which
// loads the parameters, and the sums of their gradients, once per band. Reducing prefetches the
// result and applying prefetches the next batch, so that memory is busy throughout.
#pragma once

#include "cpu/activation.h"
#include "cpu/bands.h"
#include "cpu/layer.h"
#include "cpu/runs.h"

namespace fastnorm::cpu::rows {

constexpr int64_t kBatchBytes = 12 * 1024;
constexpr int64_t kMostBatchRows = 64;

// The compiled forms of a kernel. Each can do what those before it do.
enum class Form { rms, layer, activated };

inline int64_t batch_rows(const LayerProblem& problem, int64_t read_bytes) {
  const int64_t fitting = kBatchBytes / (problem.width * read_bytes) / kBandRows * kBandRows;
  return std::clamp<int64_t>(fitting, kBandRows, kMostBatchRows);
}

// Local copies of these let the compiler keep them in registers.
template <class T>
struct Row {
  const T* values;
  const T* next;  // the same row of the next batch
};

template <class T>
struct Batch {
  Row<T> rows[kMostBatchRows];

  // Leaves the rows undefined if there is no data.
  FASTNORM_INLINE Batch(const void* data, const RowOffsets& offsets, const Range& own,
                        int64_t end) {
    const T* const start = static_cast<const T*>(data);
    for (int64_t i = 0; data && i < own.count; ++i) {
      rows[i] = {start + offsets(own.first + i), start + offsets(lesser(own.end() + i, end - 1))};
    }
  }
};

template <Form kForm>
FASTNORM_INLINE Vec normalized(const Normalizer<float>& one, Vec x) {
  if constexpr (kForm == Form::rms) return x * one.inverse_std;
  return Normalizer<Vec>{splat(one.mean), splat(one.inverse_std), splat(one.offset)}(x);
}

}  // namespace fastnorm::cpu::rows
