// The plan: a pure host function from a problem and a device to kernels, grids and shared memory.
// Alignment plays no part, since every kernel can read a misaligned tensor (see GlobalSource).
#pragma once

#include "core/channel_norm.h"
#include "cuda/geometry.h"

namespace fastnorm::cuda {

struct Device {
  int multiprocessors;
  int shared_per_multiprocessor;
  int shared_per_block;  // with the opt-in
};

struct ChannelPlan {
  bool read_once;

  // If read_once.
  Grid read_once_grid;
  int tile_sets;  // whole sets in a tile, or 1

  // Otherwise.
  Grid reduce_grid;
  PartialShape partials;
  Grid apply_grid;

  // The one for the problem's layout is filled in.
  struct {
    PlanarReadOnce read_once;
    PlanarTeams reduce;
    PlanarApply apply;
  } planar;
  struct {
    InterleavedReadOnce read_once;
    Strips reduce;
    Strips apply;
  } interleaved;
};

// `both_steps` says that the call reduces and applies, so that it gains from reading once.
ChannelPlan make_plan(const ChannelProblem& problem, Direction direction, bool both_steps,
                      const Device& device);

}  // namespace fastnorm::cuda
