// The planar family: a channel's values are contiguous.
//
// Threads always take aligned vectors. A run that starts or ends inside one, as with 7x7 planes,
// reads the whole vector and ignores its neighbour's elements, and a vector that is written may
// span planes, so odd sizes cost instructions but not memory traffic.
//
//   read_once  A block or a cluster copies whole statistics to shared memory, reduces, combines and
//              applies. Each tensor is read once.
//   reduce     A team of up to 32 lanes streams one part of one cell. No barrier, no shared memory.
//   apply      A block streams one flat chunk, whatever planes lie in it, last chunk first.
#include "cuda/family.cuh"

namespace fastnorm::cuda::planar {

// `rows` runs of `length` elements.
struct Runs {
  int64_t start;
  int64_t pitch;
  int rows;
  int length;
};

// Where one aligned vector lies: `lead` is its first element's index in the run, negative if the
// run starts inside it.
struct Place {
  int64_t offset;
  int row;
  int lead;
};

// Vector `item` of the runs, each taken as `window` vectors. Past a run's end, lead >= length.
template <int kLanes>
FASTNORM_DEVICE Place locate(const Runs& runs, const Divisor& window, int item) {
  const int row = window.divide(item);
  const int64_t start = runs.start + row * runs.pitch;
  const int lead = (item - row * window.value) * kLanes - static_cast<int>(start & (kLanes - 1));
  return {start + lead, row, row < runs.rows ? lead : runs.length};
}

// Calls `visit(place, vector)` for the vectors `first`, `first + step`, ... of the runs.
template <class Pass, bool kActivated, class Source, class Visit>
FASTNORM_DEVICE void stream(const Source& source, const Runs& runs, const Divisor& window,
                            int first, int step, Visit visit) {
  constexpr int kLanes = Pass::kLanes, kBatch = Source::template kBatch<kLanes, kActivated>;
  const int items = runs.rows * window.value;
  int item = first;
#pragma unroll 1
  for (; item < items; item += kBatch * step) {
    Place places[kBatch];
    bool whole = true;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      places[b] = locate<kLanes>(runs, window, item + b * step);
      whole &= places[b].lead >= runs.length || source.is_whole(places[b].offset);
    }
    if (!whole) break;
    Vector<Pass, kLanes> vectors[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (places[b].lead < runs.length) vectors[b] = source.template load<kLanes>(places[b].offset);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (places[b].lead < runs.length) visit(places[b], vectors[b]);
    }
  }
#pragma unroll 1
  for (; !Source::kAlwaysWhole && item < items; item += step) {
    const Place place = locate<kLanes>(runs, window, item);
    if (place.lead < runs.length) visit(place, source.template gather<kLanes>(place.offset));
  }
}

// In short odd runs every warp has a boundary. It then saves time to treat all vectors as if they
// had one, rather than to run both branches.
template <int kLanes>
FASTNORM_DEVICE bool mostly_whole_vectors(int64_t length) {
  return length % kLanes == 0 || length >= 2 * kWarp * kLanes;
}

// One part of the cell that starts at `start`, in the first `rows` rows.
FASTNORM_DEVICE Runs part_of(const PlanarTeams& teams, int64_t rows, int64_t start, int64_t pitch,
                             int64_t part) {
  const int64_t row = part / teams.length_parts * teams.part_rows;
  const int64_t position = part % teams.length_parts * teams.part_length;
  return {start + row * pitch + position, pitch,
          static_cast<int>(greater<int64_t>(lesser<int64_t>(teams.part_rows, rows - row), 0)),
          static_cast<int>(lesser<int64_t>(teams.part_length, teams.length - position))};
}

// One team reduces the runs, if there are any. The whole warp must call it.
template <class Pass, class Source, class CentringOf>
FASTNORM_DEVICE typename Pass::Partial reduce_runs(const Pass& pass, const Source& source,
                                                   const PlanarTeams& teams, const Runs& runs,
                                                   CentringOf centring_of) {
  constexpr int kLanes = Pass::kLanes;
  typename Pass::Accumulator accumulator;
  if (runs.rows > 0 && runs.length > 0) {
    const bool mostly_whole = mostly_whole_vectors<kLanes>(teams.length);
    const typename Pass::Centring centring = centring_of();
    accumulator.start(centring);
    stream<Pass, Pass::kReducesActivated>(
        source, runs, teams.window, threadIdx.x & (teams.team - 1), teams.team,
        [&](const Place& place, const Vector<Pass, kLanes>& vector) {
          Element run[1][kLanes];
          pass.template elements<1>(
              {vector}, {source.mask_shift(place.offset)}, [&](int) { return centring; }, run);
          const int first = greater(-place.lead, 0);
          const int end = lesser(runs.length - place.lead, +kLanes);
          if (mostly_whole && end - first == kLanes) {
            accumulator.add(run[0], 0, kLanes);
          } else {
            accumulator.add(run[0], first, end);
          }
        });
  }
  return merge_team(accumulator.partial(), teams.team);
}

// The planes in a run: its first element is at `position` of the plane that has maps[0].
template <class Map>
struct Planes {
  const Map* maps;
  Divisor size;
  int position;
  int row_step;  // in the maps, if each run has its own
};

// The block maps the runs to the result, where row r starts at `start + r * pitch`.
template <class Pass, class Source>
FASTNORM_DEVICE void apply_runs(const Pass& pass, const Source& source, const Runs& runs,
                                const Divisor& window, const Planes<typename Pass::Map>& planes,
                                int64_t start, int64_t pitch) {
  constexpr int kLanes = Pass::kLanes;
  const int size = planes.size.value;
  const bool mostly_whole = mostly_whole_vectors<kLanes>(size);
  stream<Pass, Pass::kFused>(
      source, runs, window, threadIdx.x, blockDim.x,
      [&](const Place& place, const Vector<Pass, kLanes>& vector) {
        const int position = planes.position + place.lead;
        const int end = runs.length - place.lead;
        int plane = planes.size.divide(greater(position, 0));
        int next = (plane + 1) * size - position;  // the lane where the next plane starts
        if constexpr (Pass::kFused) plane += place.row * planes.row_step;
        typename Pass::Map map = planes.maps[plane];
        typename Pass::Term terms[kLanes];
        if (mostly_whole && next >= kLanes) {
#pragma unroll
          for (int i = 0; i < kLanes; ++i) terms[i] = pass.term(map, vector, i);
        } else {
#pragma unroll
          for (int i = 0; i < kLanes; ++i) {
            if (i == next && i < end) {
              map = planes.maps[++plane];
              next += size;
            }
            terms[i] = pass.term(map, vector, i);
          }
        }
        pass.finish(vector, source.mask_shift(place.offset), terms,
                    start + place.row * pitch + place.lead, -place.lead, end);
      });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    read_once(const __grid_constant__ Pass pass, const __grid_constant__ PlanarReadOnce plan) {
  constexpr int kLanes = Pass::kLanes;
  const ChannelProblem& problem = pass.call.problem;
  const PlanarTeams& teams = plan.teams;

  Tile tile;
  const int rank = blockIdx.x & (plan.cluster - 1);
  tile.leads = rank == 0;
  tile.first_statistic = int64_t{blockIdx.x / plan.cluster} * plan.tile_statistics;
  tile.statistics = static_cast<int>(
      lesser<int64_t>(plan.tile_statistics, problem.statistics() - tile.first_statistic));
  tile.group_channels = static_cast<int>(problem.group_channels());
  tile.layers = Pass::kFused ? static_cast<int>(problem.layers()) : 1;
  tile.cell_parts = static_cast<int>(teams.parts);
  tile.statistic_cells = plan.statistic_cells;

  // The block's slice.
  const int top = rank * plan.slice_rows, left = rank * plan.slice_length;
  const int rows = plan.slice_rows
                       ? lesser(plan.slice_rows, static_cast<int>(problem.samples) - top)
                       : static_cast<int>(teams.rows);
  const int rest = tile.width() * static_cast<int>(problem.positions) - left;
  const int length = plan.slice_length ? lesser(plan.slice_length, rest) : rest;
  const int64_t pitch = problem.channels * problem.positions;
  const Runs global = {tile.first_slot() * problem.positions + top * pitch + left, pitch,
                       rows > 0 && length > 0 ? rows * tile.layers : 0, length};
  const Runs staged = {global.start & (kLanes - 1), plan.shared_pitch, global.rows, global.length};
  SharedSource<Pass> source(pass.source, plan.memory);
  source.stage([&](auto copy) {
    for (int item = threadIdx.x; item < global.rows * plan.window.value; item += blockDim.x) {
      const Place place = locate<kLanes>(global, plan.window, item);
      if (place.lead >= global.length) continue;
      copy(static_cast<int>(staged.start) + place.row * plan.shared_pitch + place.lead,
           place.offset);
    }
  });

  auto* partials = shared_memory<typename Pass::Partial>(plan.memory.work);
  const int layer_cells = tile.statistics * tile.statistic_cells;
  const int units = tile.layers * layer_cells * tile.cell_parts;
  const int team_index = threadIdx.x / teams.team, team_count = blockDim.x / teams.team;
  const Slot first_slot = problem.slot(tile.first_slot());
  for (int first = 0; first < units; first += team_count) {
    const int unit = first + team_index, cell = unit / tile.cell_parts;
    const int layer = Pass::kFused ? cell / layer_cells : 0;
    const auto centring = [&] {  // only backward has one, and its cells are slots
      return pass.centring(tile.locate(first_slot, problem.channels, cell),
                           tile.first_statistic + tile.statistic(cell));
    };
    const int along = (cell - layer * layer_cells) * static_cast<int>(teams.length) - left;
    Runs runs = part_of(teams, unit < units ? rows : 0, staged.start + layer * staged.pitch + along,
                        staged.pitch, unit % tile.cell_parts);
    if (plan.slice_length) {  // only what lies in the slice
      const int from =
          along + unit % tile.cell_parts % static_cast<int>(teams.length_parts) * teams.part_length;
      runs.start += greater(-from, 0);
      runs.length = lesser(from + runs.length, length) - greater(from, 0);
    }
    const auto partial = reduce_runs(pass, source, teams, runs, centring);
    if (unit < units && (threadIdx.x & (teams.team - 1)) == 0) partials[unit] = partial;
  }
  __syncthreads();
  merge_cluster<typename Pass::Partial>(plan.cluster, plan.memory, tile, partials);

  auto* maps = shared_memory<typename Pass::Map>(plan.memory.work);
  pass.combine(tile, plan.memory, partials, maps);
  __syncthreads();

  source.skip_x = pass.applies_without_x();
  apply_runs(pass, source, staged, plan.window,
             {maps, plan.plane, left, tile.layers > 1 ? tile.width() : 0}, global.start,
             global.pitch);
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    reduce(const __grid_constant__ Pass pass, const __grid_constant__ PlanarTeams teams,
           int64_t cells, typename Pass::Partial* partials) {
  const ChannelProblem& problem = pass.call.problem;
  // Teams are numbered in memory order: along a cell, then over cells, then down the rows.
  const int64_t unit = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / teams.team;
  const int64_t run = unit / teams.length_parts, cell = run % cells;
  const int64_t part = run / cells * teams.length_parts + unit % teams.length_parts;
  const bool active = part < teams.parts;
  const auto centring = [&] {
    const Slot slot = problem.slot(cell);
    return pass.centring(slot, problem.statistic(slot));
  };
  const Runs runs =
      part_of(teams, active ? teams.rows : 0, cell * teams.length, cells * teams.length, part);
  const auto partial = reduce_runs(pass, pass.source, teams, runs, centring);
  if (active && (threadIdx.x & (teams.team - 1)) == 0) {
    store_record(partials + cell * teams.parts + part, partial);
  }
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    apply(const __grid_constant__ Pass pass, const __grid_constant__ PlanarApply plan,
          const __grid_constant__ Divisor window) {
  const ChannelProblem& problem = pass.call.problem;
  pass.begin_apply();

  // Backwards, because the end of the tensor is what the reduce kernel left in L2.
  const int64_t start = int64_t{gridDim.x - 1 - blockIdx.x} * plan.chunk;
  const int length = static_cast<int>(lesser<int64_t>(plan.chunk, problem.elements() - start));
  const int64_t first_plane = start / problem.positions;
  // A plane longer than the chunk acts like one of the chunk's length that ends at the same place.
  const int size = plan.plane.value;
  const int64_t remaining = (first_plane + 1) * problem.positions - start;
  const int position = size - static_cast<int>(lesser<int64_t>(remaining, size));

  auto* maps = shared_memory<typename Pass::Map>();
  const int planes = plan.plane.divide(position + length - 1) + 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < planes; i += blockDim.x) {
    Slot slot = problem.slot(first_plane + i);
    if (problem.sets() == 1) slot.set = 0;
    maps[i] = pass.map(slot, problem.statistic(slot));
  }
  __syncthreads();

  apply_runs(pass, pass.source, {start, 0, 1, length}, window, {maps, plan.plane, position, 0},
             start, 0);
}

struct Kernels {
  template <class Pass>
  static void run_read_once(const Launcher& launch, const Pass& pass, const ChannelPlan& plan) {
    launch(read_once<Pass>, plan.read_once_grid, pass, plan.planar.read_once);
  }

  template <class Pass>
  static void run_reduce(const Launcher& launch, const Pass& pass, const ChannelPlan& plan,
                         typename Pass::Partial* partials) {
    launch(reduce<Pass>, plan.reduce_grid, pass, plan.planar.reduce,
           pass.call.problem.slots() / plan.partials.cell_slots, partials);
  }

  template <class Pass>
  static void run_apply(const Launcher& launch, const Pass& pass, const ChannelPlan& plan) {
    launch(apply<Pass>, plan.apply_grid, pass, plan.planar.apply,
           Divisor::of(plan.planar.apply.chunk / Pass::kLanes));
  }
};

}  // namespace fastnorm::cuda::planar

namespace fastnorm::cuda {

void run_planar(const ChannelForward& call, Runtime& runtime) {
  run_family<planar::Kernels>(call, runtime);
}

void run_planar(const ChannelBackward& call, Runtime& runtime) {
  run_family<planar::Kernels>(call, runtime);
}

}  // namespace fastnorm::cuda
