// The SIMD layer: a vector of floats, and loads and stores that convert. The instruction set is
// whatever this library is being compiled for.
//
// Each variant defines Vec and kLanes (see simd/vec.h), First (fewer than kLanes lanes), whether
// such accesses cost no more than whole ones (kMasksAreCheap), and
//   load(p, lanes)       lanes that are not selected are not read, and are zero
//   store(p, v, lanes)
//   only(v, first)       zero in the other lanes, whatever they held
//   sums(a, b)           over the lanes of each
//   least, most          of two registers; either may drop a NaN
//   positive_bits(v)     bit i is set unless lane i is at most zero
//   finish_streaming()   makes streamed stores visible to other threads
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "cpu/threads.h"

#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/baseline.h"
#endif

#define FASTNORM_LAMBDA __attribute__((always_inline))

namespace fastnorm::cpu {

FASTNORM_INLINE Vec only(Vec value, All) { return value; }

FASTNORM_INLINE float sum(Vec value) { return sums(value, value).first; }

// A whole vector that overlaps the one before it, and of which `only` keeps the new lanes.
struct Overlapping : All {
  uint32_t old_lanes;
};

FASTNORM_INLINE Vec only(Vec v, Overlapping lanes) {
  using Signed = int32_t __attribute__((vector_size(sizeof(Bits))));
  const Signed index = Signed(kLaneIndices - lanes.old_lanes);
  return {index >= 0 ? v.low : Register{}, index >= -kLanes / 2 ? v.high : Register{}};
}

// Calls `body(index, lanes)` for the elements from `i` up to `count`, fewer than a vector, in a
// reduction. The body has to apply `only`.
template <class Body>
FASTNORM_INLINE void reduce_rest(int64_t i, int64_t count, Body body) {
  if (!kMasksAreCheap && count >= kLanes) {
    body(count - kLanes, Overlapping{{}, static_cast<uint32_t>(i + kLanes - count)});
  } else {
    body(i, First(count - i));
  }
}

// Calls `body(index, lanes)` over `count` elements.
template <class Body>
FASTNORM_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, All{});
  if (i < count) body(i, First(count - i));
}

// The same with `body(index, lanes, way)`. It is for reductions (see reduce_rest). The way
// alternates between the constants 0 and 1, so that each can have its own accumulator.
template <class Body>
FASTNORM_INLINE void for_vectors_two_ways(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    body(i, All{}, 0);
    body(i + kLanes, All{}, 1);
  }
  if (i + kLanes <= count) {
    body(i, All{}, 0);
    i += kLanes;
  }
  if (i < count)
    reduce_rest(i, count, [&](int64_t at, auto lanes) FASTNORM_LAMBDA { body(at, lanes, 1); });
}

// Fetches the vector at `index` into the cache. It need not exist.
template <bool kWrite = false, class T>
FASTNORM_INLINE void prefetch(const T* base, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + index * sizeof(T);
  for (size_t offset = 0; offset < kLanes * sizeof(T); offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), kWrite);
  }
}

template <class T>
FASTNORM_INLINE void prefetch_to_write(const T* base, int64_t index) {
  prefetch<true>(base, index);
}

template <class T>
FASTNORM_INLINE int64_t elements_to_next_line(const T* base, int64_t index = 0) {
  return -(reinterpret_cast<uintptr_t>(base) + index * sizeof(T)) % kLineBytes / sizeof(T);
}

// Stores past the caches if that is asked for, and the vector is whole and aligned.
template <class T, class Lanes>
FASTNORM_INLINE void store(T* p, Vec value, Lanes lanes, bool streamed) {
  if constexpr (std::is_same_v<Lanes, All>) {
    constexpr size_t kAlignment = lesser<size_t>(kLanes * sizeof(T), kLineBytes);
    if (streamed && reinterpret_cast<uintptr_t>(p) % kAlignment == 0) {
      return store(p, value, Streamed{});
    }
  }
  store(p, value, lanes);
}

// Whether runs that start at `first`, `pitch` apart, all start on a cache line.
template <class T>
bool on_lines(const T* first, int64_t pitch) {
  return elements_to_next_line(first) == 0 && pitch * sizeof(T) % kLineBytes == 0;
}

}  // namespace fastnorm::cpu
