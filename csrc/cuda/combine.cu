// The combine kernels. They see only partial results, a small fraction of the tensor, so their time
// is latency: each output gets a team wide enough that a thread has few loads, all in flight.
#include "cuda/combine.cuh"
#include "cuda/reduce.cuh"

namespace fastnorm::cuda::combine {

// `outputs` outputs of `terms` terms each, with a team of threads per output.
struct Teams {
  int64_t outputs;
  int64_t terms;
  int team;

  static Teams of(int64_t outputs, int64_t terms) {
    constexpr int kTermsPerThread = 4;
    int team = 1;
    while (team < kWarp && team < terms) team *= 2;
    return {outputs, terms, terms > kWarp * kTermsPerThread ? kBlockThreads : team};
  }

  int64_t blocks() const { return ceil_div(outputs * team, kBlockThreads); }
};

constexpr int kTeamScratchBytes = kBlockThreads / kWarp * sizeof(Moments<float>);

// Merges `term(output, i)` over i and calls `finish(output, merged)`.
template <class T, class Term, class Finish>
FASTNORM_DEVICE void merge_teams(const Teams& teams, int64_t block, Term term, Finish finish) {
  constexpr int kBatch = 8;
  const int64_t output = block * (kBlockThreads / teams.team) + threadIdx.x / teams.team;
  const int lane = threadIdx.x & (teams.team - 1);
  const int64_t terms = output < teams.outputs ? teams.terms : 0;
  T merged = {};
#pragma unroll 1
  for (int64_t first = lane; first < terms; first += kBatch * teams.team) {
    T batch[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int64_t i = first + b * teams.team;
      batch[b] = i < terms ? term(output, i) : T{};
    }
#pragma unroll
    for (int distance = 1; distance < kBatch; distance *= 2) {
#pragma unroll
      for (int b = 0; b < kBatch; b += 2 * distance)
        batch[b] = merge(batch[b], batch[b + distance]);
    }
    merged = merge(merged, batch[0]);
  }
  merged = merge_wide_team(merged, teams.team, shared_memory<T>());
  if (output < teams.outputs && lane == 0) finish(output, merged);
}

// Sums down the columns of a matrix of float pairs. A block takes kColumns neighbouring columns:
// whole sectors, and still many blocks for a few hundred channels.
constexpr int kColumns = 8;

struct alignas(16) Pair {
  double first;
  double second;
};

constexpr int kColumnScratchBytes = kBlockThreads * sizeof(Pair);

template <class Term, class Finish>
FASTNORM_DEVICE void sum_columns(int64_t rows, int64_t columns, int64_t block, Term term,
                                 Finish finish) {
  const int64_t column = block * kColumns + threadIdx.x % kColumns;
  Pair sum = {};  // in double, since nothing bounds the number of rows
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.x / kColumns; row < rows; row += kBlockThreads / kColumns) {
      const Pair value = term(row * columns + column);
      sum = {sum.first + value.first, sum.second + value.second};
    }
  }
  Pair* scratch = shared_memory<Pair>();
  for (int half = kBlockThreads / 2; half >= kColumns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) scratch[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) {
      const Pair other = scratch[threadIdx.x + half];
      sum = {sum.first + other.first, sum.second + other.second};
    }
  }
  if (threadIdx.x < kColumns && column < columns) finish(column, sum);
}

template <class Finish>
FASTNORM_DEVICE void sum_over_rows(const Sums* sums, int64_t rows, int64_t columns, Finish finish) {
  sum_columns(
      rows, columns, blockIdx.x,
      [&](int64_t i) {
        const Sums value = load_record(sums + i);
        return Pair{value.bias, value.weight};
      },
      [&](int64_t column, const Pair& sum) {
        finish(column, Sums{static_cast<float>(sum.first), static_cast<float>(sum.second)});
      });
}

__global__ void __launch_bounds__(kBlockThreads)
    statistics(const __grid_constant__ ChannelForward call, const MomentTerms terms,
               const Teams teams) {
  merge_teams<Moments<float>>(
      teams, blockIdx.x,
      [&](int64_t s, int64_t i) {
        return load_record(terms.data + s * terms.statistic_stride + i * terms.term_stride);
      },
      [&](int64_t s, const Moments<float>& moments) { call.finish(s, moments); });
}

__global__ void __launch_bounds__(kBlockThreads)
    running_statistics(const __grid_constant__ ChannelForward call) {
  sum_columns(
      call.problem.samples, call.problem.groups, blockIdx.x,
      [&](int64_t s) {
        const Statistic statistic = call.statistics[s];
        return Pair{statistic.mean, statistic.variance};
      },
      [&](int64_t group, const Pair& sum) { call.track_samples(group, sum.first, sum.second); });
}

__global__ void __launch_bounds__(kBlockThreads)
    totals(const __grid_constant__ ChannelBackward call, const Sums* partials, const Teams teams,
           Sums* merged) {
  merge_teams<Sums>(
      teams, blockIdx.x,
      [&](int64_t slot, int64_t i) { return load_record(partials + slot * teams.terms + i); },
      [&](int64_t slot, const Sums& raw) {
        merged[slot] =
            Sums::of(raw.bias, raw.weight, call.statistics[slot / call.problem.group_channels()]);
      });
}

// Two independent jobs share the launch: the first `parameter_blocks` blocks sum over the batch,
// the others over each group.
__global__ void __launch_bounds__(kBlockThreads)
    gradients(const __grid_constant__ ChannelBackward call, const Sums* sums, int64_t rows,
              int64_t parameter_blocks, const Teams teams, Feedback* feedback) {
  if (blockIdx.x < parameter_blocks) {
    sum_over_rows(sums, rows, call.problem.channels,
                  [&](int64_t channel, const Sums& total) { call.finish(channel, total); });
  } else {
    merge_teams<Sums>(
        teams, blockIdx.x - parameter_blocks,
        [&](int64_t s, int64_t i) {
          const Sums value = load_record(sums + s * teams.terms + i);
          return value.times(call.weight.get(s % call.problem.groups * teams.terms + i, 1.0f));
        },
        [&](int64_t s, const Sums& weighted) {
          feedback[s] = Feedback::of(weighted, call.statistics[s], call.count());
        });
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    layer_statistics(const __grid_constant__ LayerForward call, const Moments<float>* partials,
                     const Teams teams) {
  merge_teams<Moments<float>>(
      teams, blockIdx.x,
      [&](int64_t s, int64_t i) { return load_record(partials + i * teams.outputs + s); },
      [&](int64_t s, const Moments<float>& moments) {
        store_record(call.statistics + s, moments.statistic(call.eps));
      });
}

__global__ void __launch_bounds__(kBlockThreads)
    layer_means(const __grid_constant__ LayerBackward call, const Sums* partials, const Teams teams,
                Sums* means) {
  merge_teams<Sums>(
      teams, blockIdx.x,
      [&](int64_t s, int64_t i) { return load_record(partials + i * teams.outputs + s); },
      [&](int64_t s, const Sums& sums) { store_record(means + s, call.means(sums)); });
}

__global__ void __launch_bounds__(kBlockThreads)
    layer_gradients(const __grid_constant__ LayerBackward call, const Sums* sums, int64_t rows) {
  sum_over_rows(sums, rows, call.problem.width, [&](int64_t column, const Sums& total) {
    call.dweight.set(column, total.weight);
    call.dbias.set(column, total.bias);
  });
}

}  // namespace fastnorm::cuda::combine

namespace fastnorm::cuda {

using namespace combine;

void merge_statistics(const Launcher& launch, const ChannelForward& call,
                      const MomentTerms& terms) {
  const Teams teams = Teams::of(call.problem.statistics(), terms.count);
  launch(statistics, {teams.blocks(), kBlockThreads, kTeamScratchBytes}, call, terms, teams);
}

void track_samples(const Launcher& launch, const ChannelForward& call) {
  const int64_t blocks = ceil_div(call.problem.groups, kColumns);
  launch(running_statistics, {blocks, kBlockThreads, kColumnScratchBytes}, call);
}

void merge_sums(const Launcher& launch, const ChannelBackward& call, const Sums* partials,
                int64_t parts, Sums* merged) {
  const Teams teams = Teams::of(call.problem.slots(), parts);
  launch(totals, {teams.blocks(), kBlockThreads, kTeamScratchBytes}, call, partials, teams, merged);
}

void finish_backward(const Launcher& launch, const ChannelBackward& call, const Sums* sums,
                     int64_t rows, Feedback* feedback) {
  const ChannelProblem& problem = call.problem;
  const Teams teams = Teams::of(feedback ? problem.statistics() : 0, problem.group_channels());
  const int64_t parameter_blocks =
      call.needs_parameters() ? ceil_div(problem.channels, kColumns) : 0;
  launch(gradients, {parameter_blocks + teams.blocks(), kBlockThreads, kColumnScratchBytes}, call,
         sums, rows, parameter_blocks, teams, feedback);
}

void merge_statistics(const Launcher& launch, const LayerForward& call,
                      const Moments<float>* partials, int64_t parts) {
  const Teams teams = Teams::of(call.problem.statistics(), parts);
  launch(layer_statistics, {teams.blocks(), kBlockThreads, kTeamScratchBytes}, call, partials,
         teams);
}

void merge_means(const Launcher& launch, const LayerBackward& call, const Sums* partials,
                 int64_t parts, Sums* means) {
  const Teams teams = Teams::of(call.problem.statistics(), parts);
  launch(layer_means, {teams.blocks(), kBlockThreads, kTeamScratchBytes}, call, partials, teams,
         means);
}

void sum_parameters(const Launcher& launch, const LayerBackward& call, const Sums* sums,
                    int64_t rows) {
  const int64_t blocks = ceil_div(call.problem.width, kColumns);
  launch(layer_gradients, {blocks, kBlockThreads, kColumnScratchBytes}, call, sums, rows);
}

}  // namespace fastnorm::cuda
