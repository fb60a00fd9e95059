// The sizes and roundings that all plans reason with.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/plan.h"

namespace fastnorm::cuda {

constexpr int64_t KiB = 1024;

// An H100 moves this much in under a microsecond, less than a launch costs. Below it the plan takes
// the fewest launches, above it every multiprocessor gets work.
constexpr int64_t kSmallTensorBytes = 2'000'000;

// A cache line, and a sector of it: the units in which memory is requested and moved.
constexpr int64_t kLineBytes = 128;
constexpr int64_t kSectorBytes = 32;

// A tile of 64 KiB, widened to whole vectors and with its scratch, is read once even where only one
// block is then resident.
constexpr int64_t kAlwaysOnChipBytes = 96 * KiB;

// The driver's share of shared memory for each resident block.
constexpr int64_t kReservedSharedBytes = 1 * KiB;

inline int64_t next_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

// The most shared memory for a block that holds a tile. Two resident blocks let one load while the
// other computes.
inline int64_t on_chip_bytes(const Device& device) {
  const int64_t half = device.shared_per_multiprocessor / 2 - kReservedSharedBytes;
  return std::min<int64_t>(std::max(half, kAlwaysOnChipBytes), device.shared_per_block);
}

// The vectors that a run of `length` elements can touch, if it starts at a multiple of `step`.
inline int64_t window(int64_t length, int64_t step, int64_t lanes) {
  return ceil_div(length + lanes - std::gcd(step, lanes), lanes);
}

// Hands out aligned byte offsets into a block's shared memory.
struct SharedLayout {
  int64_t bytes = 0;

  int reserve(int64_t size) {
    const int64_t offset = bytes;
    bytes += round_up(size, kVectorBytes);
    return static_cast<int>(offset);
  }

  void at_least(int64_t size) { bytes = std::max(bytes, size); }
};

}  // namespace fastnorm::cuda
