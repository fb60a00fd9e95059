// The interleaved family: channels are innermost.
//
// A block owns a strip of columns in a chunk of rows (see Strips). Each thread keeps to one vector
// of columns and walks down, so its accumulators and maps stay in registers. With an odd channel
// count several rows are folded into one that is made of whole vectors; only a set's first and
// last folded rows then hold a neighbour's elements.
//
//   read_once  The chunk is the whole set, or a cluster's chunks are: copied to shared memory,
//              reduced, combined and applied. Each tensor is read once. A tile with layers is such
//              a chunk of every set.
//   reduce     Streams the chunk and leaves a partial result per cell.
//   apply      Streams the chunk, last chunk first.
#include "cuda/family.cuh"

namespace fastnorm::cuda::interleaved {

// One block's part of the matrix.
struct Patch {
  int64_t set;
  int64_t chunk;
  int64_t first_column;
  int columns;
  int rows;
  int64_t start;  // offset of its first row's first column
  int64_t pitch;
  int head;  // in the first row, the columns below this belong to the set before
  int tail;  // in the last row, the columns from this on belong to the set after

  FASTNORM_DEVICE static Patch of(const ChannelProblem& problem, const Strips& strips,
                                  uint32_t block) {
    const uint32_t strip_count = strips.strips, chunk_count = strips.chunks;
    return of(problem, strips, block / strip_count / chunk_count, block / strip_count % chunk_count,
              int64_t{block % strip_count} * strips.strip_width);
  }

  FASTNORM_DEVICE static Patch of(const ChannelProblem& problem, const Strips& strips, int64_t set,
                                  int64_t chunk, int64_t first_column) {
    Patch patch = {set, chunk, first_column};
    patch.columns =
        static_cast<int>(lesser<int64_t>(strips.strip_width, strips.width - patch.first_column));
    patch.pitch = strips.width;

    // `fold` is a power of two, so rows are found without a division.
    const int fold_bits = __ffs(strips.fold) - 1;
    const int64_t begin = patch.set * problem.slot_elements(),
                  end = begin + problem.slot_elements();
    const int64_t first_row = (begin >> fold_bits) + patch.chunk * strips.chunk_rows;
    const int64_t end_row = (end + strips.fold - 1) >> fold_bits;
    patch.rows =
        static_cast<int>(greater<int64_t>(lesser(strips.chunk_rows, end_row - first_row), 0));
    patch.start = first_row * strips.width + patch.first_column;
    const auto column_of = [&](int64_t offset) {
      return static_cast<int>(lesser<int64_t>(greater<int64_t>(offset, 0), patch.columns));
    };
    patch.head = column_of(begin * problem.channels - patch.start);
    patch.tail = column_of(end * problem.channels - patch.start - (patch.rows - 1) * patch.pitch);
    return patch;
  }

  // The same rows, densely packed from this offset.
  FASTNORM_DEVICE Patch staged(int offset) const {
    Patch patch = *this;
    patch.start = offset;
    patch.pitch = columns;
    return patch;
  }

  FASTNORM_DEVICE int64_t offset(int row, int column) const { return start + row * pitch + column; }
};

// The block calls `body(column, slot, statistic)` once for each column.
template <class Body>
FASTNORM_DEVICE void for_columns(const ChannelProblem& problem, const Patch& patch, Body body) {
#pragma unroll 1
  for (int column = threadIdx.x; column < patch.columns; column += blockDim.x) {
    const Slot slot = {patch.set, (patch.first_column + column) % problem.channels};
    body(column, slot, problem.statistic(slot));
  }
}

// The rows of one layer of a patch that one thread takes, in its N columns.
struct Lane {
  int column;
  int first_row;
  int row_step;
  int layer;
};

template <int N, class Body>
FASTNORM_DEVICE void for_own_columns(const Patch& patch, int layers, Body body) {
  const auto layout = ThreadLayout::of(patch.columns / N, blockDim.x);
  const int row = threadIdx.x / layout.across;
  const int step = layers == 1 ? layout.down : layout.per_layer(layers);
  const int at_once = layers == 1 ? 1 : layout.down / step;
  if (row >= at_once * step) return;
#pragma unroll 1
  for (int layer = layers == 1 ? 0 : row / step; layer < layers; layer += at_once) {
#pragma unroll 1
    for (int column = threadIdx.x % layout.across * N; column < patch.columns;
         column += layout.across * N) {
      body(Lane{column, layers == 1 ? row : row % step, step, layer});
    }
  }
}

// Calls `batch(row, count)` for up to kBatch of the lane's rows at a time. A row that may hold a
// neighbour's elements, or that cannot be loaded as a vector, goes to `edge(row, first, end)`
// instead, where the elements from `first` up to `end` are the set's. The compact form has one
// copy of `batch` in its code, not two.
template <int N, int kBatch, bool kCompact, class Source, class Edge, class Batch>
FASTNORM_DEVICE void for_own_rows(const Source& source, const Patch& patch, const Lane& lane,
                                  Edge edge, Batch batch) {
  int row = lane.first_row, end_row = patch.rows;
  if (row >= end_row) return;
  const bool aligned = source.is_whole(0);
  if (!aligned || patch.head > 0 || patch.tail < patch.columns) {
    const int last = end_row - 1 - (end_row - 1 - row) % lane.row_step;
    const int step = aligned ? greater(last - row, lane.row_step) : lane.row_step;
#pragma unroll 1
    for (int at = row; at <= last; at += step) {
      const int first = at == 0 ? greater(patch.head - lane.column, 0) : 0;
      const int end = at == patch.rows - 1 ? lesser(patch.tail - lane.column, +N) : N;
      if (first < end) edge(at, first, end);
    }
    row += lane.row_step;
    end_row = aligned ? last : 0;
  }
#pragma unroll 1
  for (; !kCompact && row + (kBatch - 1) * lane.row_step < end_row; row += kBatch * lane.row_step) {
    batch(row, kBatch);
  }
#pragma unroll 1
  for (; row < end_row; row += kBatch * lane.row_step) {
    int count = 1;
#pragma unroll
    for (int b = 1; b < kBatch; ++b) count += row + b * lane.row_step < end_row;
    batch(row, count);
  }
}

// Calls `emit(column, partial)` for each of the lane's columns.
template <int N, class Pass, class Source, class CentringOf, class Emit>
FASTNORM_DEVICE void reduce_lane(const Pass& pass, const Source& source, const Patch& patch,
                                 const Lane& lane, CentringOf centring_of, Emit emit) {
  constexpr int kBatch = Source::template kBatch<N, Pass::kReducesActivated>;
  typename Pass::Accumulator accumulators[N];
  typename Pass::Centring centrings[N];
  if constexpr (Pass::kBackward) {
#pragma unroll
    for (int i = 0; i < N; ++i) accumulators[i].start(centrings[i] = centring_of(lane.column + i));
  }
  const auto own = [&](int i) { return centrings[i]; };
  for_own_rows<N, kBatch, Pass::kReducesActivated>(
      source, patch, lane,
      [&](int row, int first, int end) {
        const int64_t offset = patch.offset(row, lane.column);
        Element elements[1][N];
        pass.template elements<1, N>({source.template gather<N>(offset)},
                                     {source.mask_shift(offset)}, own, elements);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Element run[1] = {elements[0][i]};
          if (first <= i && i < end) accumulators[i].add(run, 0, 1);
        }
      },
      [&](int row, int count) {
        Vector<Pass, N> vectors[kBatch] = {};
        int mask_shifts[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (b >= count) break;
          const int64_t offset = patch.offset(row + b * lane.row_step, lane.column);
          vectors[b] = source.template load<N>(offset);
          mask_shifts[b] = source.mask_shift(offset);
        }
        Element elements[kBatch][N];
        pass.elements(vectors, mask_shifts, own, elements);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          Element run[kBatch];
#pragma unroll
          for (int b = 0; b < kBatch; ++b) run[b] = elements[b][i];
          accumulators[i].add(run, 0, count);
        }
      });
#pragma unroll
  for (int i = 0; i < N; ++i) emit(lane.column + i, accumulators[i].partial());
}

// Maps the lane's part of `from`, which is the patch `to` or its staged copy, to the result.
// `map_of(column)` gives each column's map.
template <class Pass, class Source, class MapOf>
FASTNORM_DEVICE void apply_lane(const Pass& pass, const Source& source, const Patch& from,
                                const Patch& to, const Lane& lane, MapOf map_of) {
  constexpr int kLanes = Pass::kLanes, kBatch = Source::template kBatch<kLanes, Pass::kFused>;
  typename Pass::Map maps[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) maps[i] = map_of(lane.column + i);
  const auto store = [&](int row, const Vector<Pass, kLanes>& vector, int first, int end) {
    typename Pass::Term terms[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) terms[i] = pass.term(maps[i], vector, i);
    pass.finish(vector, source.mask_shift(from.offset(row, lane.column)), terms,
                to.offset(row, lane.column), first, end);
  };
  for_own_rows<kLanes, kBatch, Pass::kFused>(
      source, to, lane,
      [&](int row, int first, int end) {
        store(row, source.template gather<kLanes>(from.offset(row, lane.column)), first, end);
      },
      [&](int row, int count) {
        Vector<Pass, kLanes> vectors[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (b < count)
            vectors[b] =
                source.template load<kLanes>(from.offset(row + b * lane.row_step, lane.column));
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (b < count) store(row + b * lane.row_step, vectors[b], 0, kLanes);
        }
      });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    read_once(const __grid_constant__ Pass pass, const __grid_constant__ InterleavedReadOnce plan) {
  constexpr int kLanes = Pass::kLanes;
  // From shared memory a thread reduces one word of x per row, not a vector. That is free of bank
  // conflicts too, and leaves a quarter of the partial results to merge.
  constexpr int kWordLanes = 4 / sizeof(typename Pass::X);
  const ChannelProblem& problem = pass.call.problem;
  const uint32_t rank = blockIdx.x & (plan.cluster - 1), index = blockIdx.x / plan.cluster;
  const uint32_t strips = plan.strips.strips;
  const Patch top = Patch::of(problem, plan.strips, index / strips, rank,
                              int64_t{index % strips} * plan.strips.strip_width);
  const int layers = Pass::kFused ? static_cast<int>(problem.layers()) : 1;
  // Calls `body(lane, its layer's patch, the staged copy)`.
  const auto for_lanes = [&](auto lanes, auto body) {
    for_own_columns<decltype(lanes)::value>(top, layers, [&](const Lane& lane) {
      const Patch patch = Pass::kFused ? Patch::of(problem, plan.strips, top.set + lane.layer, rank,
                                                   top.first_column)
                                       : top;
      body(lane, patch,
           patch.staged(lane.layer * static_cast<int>(plan.strips.chunk_rows) * top.columns));
    });
  };
  constexpr std::integral_constant<int, kLanes> kVectors;

  SharedSource<Pass> source(pass.source, plan.memory);
  source.stage([&](auto copy) {
    for_lanes(kVectors, [&](const Lane& lane, const Patch& patch, const Patch& staged) {
      const int rows = lane.column < patch.tail ? patch.rows : patch.rows - 1;
      for (int row = lane.first_row; row < rows; row += lane.row_step) {
        copy(static_cast<int>(staged.offset(row, lane.column)), patch.offset(row, lane.column));
      }
    });
  });

  // A folded tile spans all channels.
  const int fold = plan.strips.fold, slots = top.columns / fold;
  const int down = ThreadLayout::of(top.columns / kWordLanes, blockDim.x).per_layer(layers);
  Tile tile;
  tile.group_channels = static_cast<int>(problem.group_channels());
  tile.first_statistic = top.set * problem.groups + top.first_column / tile.group_channels;
  tile.statistics = slots / tile.group_channels;
  tile.layers = layers;
  tile.leads = rank == 0;
  tile.cell_parts = fold * down;
  tile.statistic_cells = tile.group_channels;

  const Swizzled<typename Pass::Partial> partials = {
      shared_memory<typename Pass::Partial>(plan.memory.work)};
  for_lanes(std::integral_constant<int, kWordLanes>(), [&](const Lane& lane, const Patch& patch,
                                                           const Patch& staged) {
    reduce_lane<kWordLanes>(
        pass, source, staged, lane,
        [&](int column) {
          return pass.centring({patch.set, top.first_column + column % slots},
                               tile.first_statistic + column % slots / tile.group_channels);
        },
        [&](int column, const auto& partial) {
          const int cell = fold == 1 ? column : column % slots * fold + column / slots;
          partials[(lane.layer * top.columns + cell) * down + lane.first_row] = partial;
        });
  });
  __syncthreads();
  merge_cluster<typename Pass::Partial>(plan.cluster, plan.memory, tile, partials);

  const Swizzled<typename Pass::Map> maps = {shared_memory<typename Pass::Map>(plan.memory.work)};
  pass.combine(tile, plan.memory, partials, maps);
  __syncthreads();

  source.skip_x = pass.applies_without_x();
  for_lanes(kVectors, [&](const Lane& lane, const Patch& patch, const Patch& staged) {
    apply_lane(pass, source, staged, patch, lane, [&](int column) {
      return maps[lane.layer * slots + (fold == 1 ? column : column % slots)];
    });
  });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    reduce(const __grid_constant__ Pass pass, const __grid_constant__ Strips strips,
           const __grid_constant__ PartialShape shape, typename Pass::Partial* partials) {
  using Partial = typename Pass::Partial;
  using Centring = typename Pass::Centring;
  const ChannelProblem& problem = pass.call.problem;
  const Patch patch = Patch::of(problem, strips, blockIdx.x);

  // Loaded once for the block: each thread's own loads would be a sector apart.
  const Swizzled<Centring> centrings = {
      shared_memory<Centring>(blockDim.x * Pass::kLanes * sizeof(Partial))};
  if constexpr (Pass::kBackward) {
    for_columns(problem, patch, [&](int column, const Slot& slot, int64_t statistic) {
      centrings[column] = pass.centring(slot, statistic);
    });
    __syncthreads();
  }

  const Swizzled<Partial> own = {shared_memory<Partial>()};
  for_own_columns<Pass::kLanes>(patch, 1, [&](const Lane& lane) {
    reduce_lane<Pass::kLanes>(
        pass, pass.source, patch, lane, [&](int column) { return centrings[column]; },
        [&](int column, const Partial& partial) {
          own[column * lane.row_step + lane.first_row] = partial;
        });
  });
  __syncthreads();

  const int cell_slots = static_cast<int>(shape.cell_slots);
  const int terms = cell_slots * ThreadLayout::of(patch.columns / Pass::kLanes, blockDim.x).down;
  merge_each<Partial>(
      patch.columns / cell_slots, terms, [&](int cell, int i) { return own[cell * terms + i]; },
      [&](int cell, const Partial& partial) {
        const int64_t column = patch.first_column + cell * cell_slots;
        const int64_t slot = patch.set * problem.channels + column % problem.channels;
        const int64_t part = patch.chunk * strips.fold + column / problem.channels;
        store_record(partials + slot / cell_slots * shape.parts + part, partial);
      });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 2)
    apply(const __grid_constant__ Pass pass, const __grid_constant__ Strips strips) {
  const ChannelProblem& problem = pass.call.problem;
  pass.begin_apply();
  // Backwards, because the end of the tensor is what the reduce kernel left in L2.
  const Patch patch = Patch::of(problem, strips, gridDim.x - 1 - blockIdx.x);

  const Swizzled<typename Pass::Map> maps = {shared_memory<typename Pass::Map>()};
  for_columns(problem, patch, [&](int column, const Slot& slot, int64_t statistic) {
    maps[column] = pass.map(slot, statistic);
  });
  __syncthreads();

  for_own_columns<Pass::kLanes>(patch, 1, [&](const Lane& lane) {
    apply_lane(pass, pass.source, patch, patch, lane, [&](int column) { return maps[column]; });
  });
}

struct Kernels {
  template <class Pass>
  static void run_read_once(const Launcher& launch, const Pass& pass, const ChannelPlan& plan) {
    launch(read_once<Pass>, plan.read_once_grid, pass, plan.interleaved.read_once);
  }

  template <class Pass>
  static void run_reduce(const Launcher& launch, const Pass& pass, const ChannelPlan& plan,
                         typename Pass::Partial* partials) {
    launch(reduce<Pass>, plan.reduce_grid, pass, plan.interleaved.reduce, plan.partials, partials);
  }

  template <class Pass>
  static void run_apply(const Launcher& launch, const Pass& pass, const ChannelPlan& plan) {
    launch(apply<Pass>, plan.apply_grid, pass, plan.interleaved.apply);
  }
};

}  // namespace fastnorm::cuda::interleaved

namespace fastnorm::cuda {

void run_interleaved(const ChannelForward& call, Runtime& runtime) {
  run_family<interleaved::Kernels>(call, runtime);
}

void run_interleaved(const ChannelBackward& call, Runtime& runtime) {
  run_family<interleaved::Kernels>(call, runtime);
}

}  // namespace fastnorm::cuda
