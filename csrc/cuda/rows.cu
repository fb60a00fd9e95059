// The rows family: one statistic per contiguous row, with the parameters along it.
//
// Blocks are persistent. A team of 1 to 256 threads takes a row at a time, and each thread keeps to
// the same few vectors of columns, so the gradients of weight and bias stay in its registers. The
// next rows are on their way into a ring in shared memory while this one is worked on in registers.
// A thread reads only what it staged itself, so the ring needs no barrier.
//
// Rows of an odd width start at different places in a vector. A block therefore takes only every
// `fold`-th row, which all start alike, and shifts its table of parameters to match.
//
// Each tensor is read once, or twice where rows are split into parts (see Stage).
#include "cuda/layer.cuh"

namespace fastnorm::cuda::rows {

// One thread's place in the problem.
template <int kLanes>
struct Seat {
  const RowsPlan& plan;
  int64_t width;
  int64_t rows;
  int lane;        // in the team
  int part;        // of the row
  int block_lane;  // among the blocks that take this part
  int64_t lead;  // the column of the block's first element; negative if rows start inside a vector
  int64_t first_row;
  int64_t row_step;
  int64_t steps;  // the same for the whole block

  FASTNORM_DEVICE Seat(const LayerProblem& problem, const RowsPlan& plan)
      : plan(plan), width(problem.width), rows(problem.outer) {
    const int teams = blockDim.x / plan.team;
    lane = threadIdx.x & (plan.team - 1);
    part = blockIdx.x % plan.parts;
    block_lane = blockIdx.x / plan.parts;
    const int residue = block_lane % plan.fold;
    const int64_t top = int64_t{block_lane - residue} * teams + residue;
    lead = int64_t{part} * plan.team * plan.vectors * kLanes - (residue * width & (kLanes - 1));
    first_row = top + threadIdx.x / plan.team * plan.fold;
    row_step = int64_t{plan.lanes} * teams;
    steps = top < rows ? ceil_div(rows - top, row_step) : 0;
    // Relative to `lead`, so that the loops need only 32 bits.
    first_ = static_cast<int>(greater<int64_t>(-lead, 0));
    end_ = static_cast<int>(greater<int64_t>(lesser<int64_t>(width - lead, columns()), first_));
  }

  FASTNORM_DEVICE int columns() const { return plan.team * plan.vectors * kLanes; }
  FASTNORM_DEVICE int count() const { return end_ - first_; }
  FASTNORM_DEVICE bool owns(int column) const { return first_ <= column && column < end_; }
  FASTNORM_DEVICE int vector(int j) const { return j * plan.team + lane; }
  FASTNORM_DEVICE Cover<kLanes> cover(int j) const {
    return {greater(first_ - vector(j) * kLanes, 0), lesser(end_ - vector(j) * kLanes, +kLanes)};
  }

 private:
  int first_;
  int end_;
};

// A parameter as floats in shared memory, in quarters that neighbouring lanes read side by side.
template <int kLanes>
struct Table {
  Pack<float, 4>* quarters;
  int vectors;

  FASTNORM_DEVICE Table(const Seat<kLanes>& seat, int byte_offset)
      : quarters(shared_memory<Pack<float, 4>>(byte_offset)), vectors(seat.columns() / kLanes) {}

  // Needs a barrier before `get`.
  FASTNORM_DEVICE void fill(const Seat<kLanes>& seat, const Parameter& parameter) const {
#pragma unroll 4
    for (int column = threadIdx.x; column < seat.columns(); column += blockDim.x) {
      const int quarter = column % kLanes / 4 * vectors + column / kLanes;
      reinterpret_cast<float*>(quarters + quarter)[column % 4] =
          seat.owns(column) ? parameter.get(seat.lead + column, 1.0f) : 0.0f;
    }
  }

  FASTNORM_DEVICE void get(int vector, float (&values)[kLanes]) const {
#pragma unroll
    for (int q = 0; q < kLanes / 4; ++q) {
      const Pack<float, 4> quarter = quarters[q * vectors + vector];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * q + i] = quarter[i];
    }
  }
};

// One tensor's rows on their way from global memory to a thread's registers.
template <class T, int kLanes, int kVectors>
struct Ring {
  const Input<T, kLanes>& input;
  const RowOffsets& offsets;
  Pack<T, kLanes>* own;

  FASTNORM_DEVICE Ring(const Input<T, kLanes>& input, const RowOffsets& offsets, int byte_offset)
      : input(input),
        offsets(offsets),
        own(shared_memory<Pack<T, kLanes>>(byte_offset) + threadIdx.x) {}

  FASTNORM_DEVICE void stage(const Seat<kLanes>& seat, int slot, int64_t row) const {
    if (row >= seat.rows) return;
    const int64_t start = offsets(row) + seat.lead;
#pragma unroll 1
    for (int j = 0; j < seat.plan.vectors; ++j) {
      const Cover<kLanes> cover = seat.cover(j);
      if (!cover.any()) break;
      input.stage(own + (slot * seat.plan.vectors + j) * blockDim.x,
                  start + seat.vector(j) * kLanes, cover.first, cover.end);
    }
  }

  FASTNORM_DEVICE void take(const Seat<kLanes>& seat, int slot, bool active,
                            Pack<T, kLanes> (&packs)[kVectors]) const {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const Cover<kLanes> cover = seat.cover(j);
      packs[j] = {};
      if (active && cover.any())
        packs[j] = cover.keep(own[(slot * seat.plan.vectors + j) * blockDim.x]);
    }
  }
};

// Calls `take(slot, active)` and then `work(row, active)` for each of the team's rows, while
// `stage(slot, row)` keeps the ring full. The whole block makes the same number of steps.
template <int kLanes, class Prepare, class StageRow, class Take, class Work>
FASTNORM_DEVICE void pipeline(const Seat<kLanes>& seat, Prepare prepare, StageRow stage, Take take,
                              Work work) {
  const int depth = seat.plan.depth;
#pragma unroll 1
  for (int slot = 0; slot < depth; ++slot) {
    stage(slot, seat.first_row + slot * seat.row_step);
    __pipeline_commit();
  }
  prepare();
  __syncthreads();
  int slot = 0;
  int64_t row = seat.first_row;
#pragma unroll 1
  for (int64_t step = 0; step < seat.steps; ++step, row += seat.row_step) {
    __pipeline_wait_prior(depth - 1);
    asm volatile("" ::: "memory");  // no barrier follows, so keep the reads behind the wait
    take(slot, row < seat.rows);
    stage(slot, row + depth * seat.row_step);
    __pipeline_commit();
    work(row, row < seat.rows);
    slot = slot + 1 == depth ? 0 : slot + 1;
  }
}

// Sums pairs over a team, and gives every thread the same bits. The whole block must call it.
class TeamSum {
 public:
  FASTNORM_DEVICE explicit TeamSum(const RowsPlan& plan)
      : team_(plan.team), scratch_(shared_memory<Sums>(plan.scratch)) {}

  FASTNORM_DEVICE Sums operator()(Sums value) {
    value = merge_team(value, lesser(team_, kWarp));
    if (team_ <= kWarp) return value;
    // Two buffers in turn: one barrier then also keeps the next sum from overtaking this one.
    turn_ ^= kBlockThreads / kWarp;
    if (threadIdx.x % kWarp == 0) scratch_[turn_ + threadIdx.x / kWarp] = value;
    __syncthreads();
    const int warps = team_ / kWarp, first = (threadIdx.x & -team_) / kWarp;
    return merge_team(scratch_[turn_ + first + (threadIdx.x & (warps - 1))], warps);
  }

 private:
  int team_;
  Sums* scratch_;
  int turn_ = 0;
};

template <class X, class Y, int kVectors>
__global__ void __launch_bounds__(kBlockThreads,
                                  resident_blocks(Direction::forward, kLanesOf<Y>, kVectors))
    forward(const __grid_constant__ LayerForward call, const __grid_constant__ RowsPlan plan,
            const __grid_constant__ Input<X, kLanesOf<Y>> x, Stage stage,
            Moments<float>* partials) {
  constexpr int kLanes = kLanesOf<Y>;
  const Seat<kLanes> seat(call.problem, plan);
  const Ring<X, kLanes, kVectors> ring(x, call.x_rows, 0);
  const Table<kLanes> weights(seat, plan.weight), biases(seat, plan.bias);
  TeamSum team_sum(plan);
  Pack<X, kLanes> packs[kVectors];

  // About a first estimate of the mean, which the sum of the deviations then corrects.
  const auto moments = [&] {
    const float count = static_cast<float>(seat.count());
    float centre = 0;
    if (call.problem.centred) {
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (j >= plan.vectors) break;
#pragma unroll
        for (int i = 0; i < kLanes; ++i) centre += packs[j][i];
      }
      centre = rough_quotient(team_sum({centre, 0}).bias, greater(count, 1.0f));
    }
    Sums sums = {};
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const Cover<kLanes> cover = seat.cover(j);
      const auto add = [&](bool masked) {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          const float deviation = !masked || cover.has(i) ? packs[j][i] - centre : 0.0f;
          sums = {sums.bias + deviation, sums.weight + deviation * deviation};
        }
      };
      if (cover.whole()) {
        add(false);
      } else if (cover.any()) {
        add(true);
      }
    }
    sums = team_sum(sums);
    return call.moments(count, centre, sums.bias, sums.weight);
  };

  pipeline(
      seat,
      [&] {
        if (stage == Stage::reduce) return;
        weights.fill(seat, call.weight);
        if (call.bias) biases.fill(seat, call.bias);
      },
      [&](int slot, int64_t row) { ring.stage(seat, slot, row); },
      [&](int slot, bool active) { ring.take(seat, slot, active, packs); },
      [&](int64_t row, bool active) {
        Statistic statistic;
        if (stage == Stage::apply) {
          if (!active) return;
          statistic = load_record(call.statistics + row);
        } else {
          const Moments<float> own = moments();
          if (!active) return;
          if (stage == Stage::reduce) {
            if (seat.lane == 0) store_record(partials + seat.part * seat.rows + row, own);
            return;
          }
          statistic = own.statistic(call.eps);
          if (seat.lane == 0) store_record(call.statistics + row, statistic);
        }
        const Normalizer<float> normalize = normalizer(statistic);
        Y* const y = static_cast<Y*>(call.y) + row * seat.width + seat.lead;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          const Cover<kLanes> cover = seat.cover(j);
          if (!cover.any()) break;
          float weight[kLanes], values[kLanes] = {};
          weights.get(seat.vector(j), weight);
          if (call.bias) biases.get(seat.vector(j), values);
#pragma unroll
          for (int i = 0; i < kLanes; ++i) values[i] += normalize(packs[j][i]) * weight[i];
          Pack<Y, kLanes>::of(values).store(y + seat.vector(j) * kLanes, cover.first, cover.end);
        }
      });
}

// Adds up the teams' sums for each column, and writes the block's row of `parameters`.
template <int kLanes, int kVectors>
FASTNORM_DEVICE void publish(const Seat<kLanes>& seat, const Sums (&sums)[kVectors][kLanes],
                             Sums* parameters) {
  static_assert(kLanes * sizeof(Sums) <= kExchangedFloats * sizeof(float));
  const Swizzled<Sums> exchange = {shared_memory<Sums>()};  // the ring, which is now empty
  const int columns = seat.plan.team * kLanes;
#pragma unroll
  for (int j = 0; j < kVectors; ++j) {
    if (j >= seat.plan.vectors) break;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) exchange[threadIdx.x * kLanes + i] = sums[j][i];
    __syncthreads();
#pragma unroll 1
    for (int c = threadIdx.x; c < columns; c += blockDim.x) {
      Sums total = {};
#pragma unroll 1
      for (int at = c; at < blockDim.x * kLanes; at += columns) total = merge(total, exchange[at]);
      const int column = j * columns + c;
      if (seat.owns(column)) {
        store_record(parameters + seat.block_lane * seat.width + seat.lead + column, total);
      }
    }
  }
}

template <class X, class Y, int kVectors>
__global__ void __launch_bounds__(kBlockThreads,
                                  resident_blocks(Direction::backward, kLanesOf<Y>, kVectors))
    backward(const __grid_constant__ LayerBackward call, const __grid_constant__ RowsPlan plan,
             const __grid_constant__ Input<X, kLanesOf<Y>> x,
             const __grid_constant__ Input<Y, kLanesOf<Y>> dy, Stage stage,
             const BackwardWorkspace workspace) {
  constexpr int kLanes = kLanesOf<Y>;
  const Seat<kLanes> seat(call.problem, plan);
  const Ring<X, kLanes, kVectors> x_ring(x, call.x_rows, 0);
  const Ring<Y, kLanes, kVectors> dy_ring(dy, call.dy_rows, plan.dy);
  const Table<kLanes> weights(seat, plan.weight);
  TeamSum team_sum(plan);
  Pack<X, kLanes> xs[kVectors];
  Pack<Y, kLanes> dys[kVectors];
  Sums parameters[kVectors][kLanes] = {};
  // Without a weight gradient or dx, nothing depends on x.
  const bool reads_x = call.dx || call.dweight;
  const auto statistic_of = [&](int64_t row) {
    return row < seat.rows ? load_record(call.statistics + row) : Statistic{};
  };
  Statistic next = statistic_of(seat.first_row);  // a row ahead, to hide its latency

  pipeline(
      seat, [&] { weights.fill(seat, call.weight); },
      [&](int slot, int64_t row) {
        if (reads_x) x_ring.stage(seat, slot, row);
        dy_ring.stage(seat, slot, row);
      },
      [&](int slot, bool active) {
        x_ring.take(seat, slot, active && reads_x, xs);
        dy_ring.take(seat, slot, active, dys);
      },
      [&](int64_t row, bool active) {
        const Normalizer<float> normalize = normalizer(next);
        next = statistic_of(row + seat.row_step);
        Sums means = {};
        if (stage == Stage::apply) {
          if (active) means = load_record(workspace.means + row);
        } else {
          Sums sums = {};
#pragma unroll
          for (int j = 0; j < kVectors; ++j) {
            if (j >= plan.vectors) break;
            float weight[kLanes];
            weights.get(seat.vector(j), weight);
#pragma unroll
            for (int i = 0; i < kLanes; ++i) {
              const Sums term = {dys[j][i], dys[j][i] * normalize(xs[j][i])};
              parameters[j][i] = merge(parameters[j][i], term);
              sums = merge(sums, term.times(weight[i]));
            }
          }
          if (!call.dx) return;
          sums = team_sum(sums);
          if (stage == Stage::reduce) {
            if (active && seat.lane == 0) {
              store_record(workspace.partials + seat.part * seat.rows + row, sums);
            }
            return;
          }
          means = call.means(sums);
        }
        if (!active) return;
        X* const dx = static_cast<X*>(call.dx) + row * seat.width + seat.lead;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          const Cover<kLanes> cover = seat.cover(j);
          if (!cover.any()) break;
          float values[kLanes];
          weights.get(seat.vector(j), values);
#pragma unroll
          for (int i = 0; i < kLanes; ++i) {
            values[i] = normalize.input_gradient(dys[j][i] * values[i], normalize(xs[j][i]),
                                                 means.bias, means.weight);
          }
          Pack<X, kLanes>::of(values).store(dx + seat.vector(j) * kLanes, cover.first, cover.end);
        }
      });
  if (workspace.parameters) publish(seat, parameters, workspace.parameters);
}

// Whether each row starts at the same place in a vector as it would in a dense tensor.
template <class T, int kLanes>
Input<T, kLanes> input_of(const void* data, const RowOffsets& rows, int64_t width) {
  bool congruent = true;
  int64_t dense = width;
  for (int level = 0; level < rows.levels; ++level) {
    congruent &= (rows.strides[level] - dense) % kLanes == 0;
    if (level + 1 < rows.levels) dense *= rows.sizes[level].value;
  }
  return Input<T, kLanes>::of(data, rows.span, congruent);
}

}  // namespace fastnorm::cuda::rows

namespace fastnorm::cuda {

void run_rows(const LayerForward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const LayerProblem& problem = call.problem;
  const RowsPlan plan =
      plan_rows(problem, Direction::forward, static_cast<bool>(call.bias), launch.device());
  dispatch_dtypes(problem.input, problem.output, [&](auto x_type, auto y_type) {
    using X = typename decltype(x_type)::type;
    using Y = typename decltype(y_type)::type;
    const auto x = rows::input_of<X, kLanesOf<Y>>(call.x, call.x_rows, problem.width);
    const auto kernel = plan.vectors > kFewVectors ? rows::forward<X, Y, kManyVectors>
                                                   : rows::forward<X, Y, kFewVectors>;
    run_stages(launch, call, runtime, plan.parts, [&](Stage stage, Moments<float>* partials) {
      launch(kernel, plan.grid, call, plan, x, stage, partials);
    });
  });
}

void run_rows(const LayerBackward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const LayerProblem& problem = call.problem;
  const RowsPlan plan = plan_rows(problem, Direction::backward, false, launch.device());
  dispatch_dtypes(problem.input, problem.output, [&](auto x_type, auto y_type) {
    using X = typename decltype(x_type)::type;
    using Y = typename decltype(y_type)::type;
    const auto x = rows::input_of<X, kLanesOf<Y>>(call.x, call.x_rows, problem.width);
    const auto dy = rows::input_of<Y, kLanesOf<Y>>(call.dy, call.dy_rows, problem.width);
    const auto kernel = plan.vectors > kFewVectors ? rows::backward<X, Y, kManyVectors>
                                                   : rows::backward<X, Y, kFewVectors>;
    run_stages(launch, call, runtime, plan.parts, plan.lanes,
               [&](Stage stage, const BackwardWorkspace& workspace) {
                 launch(kernel, plan.grid, call, plan, x, dy, stage, workspace);
               });
  });
}

}  // namespace fastnorm::cuda
