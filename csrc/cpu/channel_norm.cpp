// The channel norms on the CPU: the order of reduce, combine and apply, for either family.
#include <algorithm>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/schedule.h"

namespace fastnorm::cpu {
namespace {

// One thread's kernels and its tables, which have an entry per slot of a tile or of a box.
struct Worker {
  std::unique_ptr<Family> family;
  Arrays arrays;
  Maps maps;
  SlotSums sums;
  std::vector<Moments<double>> moments;
  int64_t index;

  Worker(int64_t index, const ChannelProblem& problem, const Tensors& tensors,
         const Schedule& schedule)
      : family((problem.layout == Layout::planar ? planar_family : interleaved_family)(
            problem, tensors, schedule.tile_statistics() * problem.group_channels())),
        arrays(6, family->table_length()),
        maps{arrays[0], arrays[1], arrays[2], arrays[3]},
        sums{arrays[4], arrays[5]},
        index(index) {}
};

// Calls `body(worker, task, box)` for every task that has something to do, in parallel.
template <class Body>
void run_workers(const ChannelProblem& problem, const Tensors& tensors, const Schedule& schedule,
                 Runtime& runtime, Body body) {
  runtime.parallel(schedule.workers(), [&](int64_t index) {
    Worker worker(index, problem, tensors, schedule);
    const Range tasks = schedule.tasks(index);
    for (int64_t task = tasks.first; task < tasks.end(); ++task) {
      const Box box = schedule.box(task);
      if (!box.empty()) body(worker, task, box);
    }
  });
}

// The slots of one statistic that lie in a range: where they start in the range and in the
// channels, and how many they are.
struct Stretch {
  int64_t statistic;
  int64_t index;
  int64_t channel;
  int64_t count;
};

template <class Body>
FASTNORM_INLINE void for_stretches(const ChannelProblem& problem, const Range slots, Body body) {
  const int64_t group = problem.group_channels(), channels = problem.channels;
  Stretch at = {slots.first / group, 0, slots.first % channels, group - slots.first % group};
  while (at.index < slots.count) {
    at.count = lesser(at.count, slots.count - at.index);
    body(at);
    const int64_t channel = at.channel + at.count;
    at = {at.statistic + 1, at.index + at.count, channel == channels ? 0 : channel, group};
  }
}

class Forward {
 public:
  Forward(const ChannelForward& call, Runtime& runtime)
      : call_(call),
        problem_(call.problem),
        runtime_(runtime),
        schedule_(problem_, Direction::forward, !call.frozen && !call.gathered_moments,
                  runtime.threads()),
        parameters_(2, problem_.channels) {
    read_parameter(call.weight, problem_.channels, 1.0f, weight_);
    read_parameter(call.bias, problem_.channels, 0.0f, bias_);
  }

  void run() {
    if (call_.frozen || call_.gathered_moments) return apply_all();
    if (schedule_.parts() == 1) return run_tiles();
    reduce_parts();
    if (call_.y) apply_all();
  }

 private:
  template <class Body>
  void for_boxes(Body body) {
    run_workers(problem_, {call_.x, nullptr, call_.y}, schedule_, runtime_, body);
  }

  void run_tiles() {
    for_boxes([&](Worker& worker, int64_t task, const Box& box) {
      const Range statistics = schedule_.statistics(task);
      worker.moments.resize(statistics.count);
      worker.family->moments(box, worker.moments.data());
      for (int64_t s = 0; s < statistics.count; ++s) {
        call_.finish(statistics.first + s, worker.moments[s]);
      }
      if (call_.y) apply(worker, box);
    });
  }

  void reduce_parts() {
    const int64_t parts = schedule_.parts(), statistics = problem_.statistics();
    std::vector<Moments<double>> moments(parts * statistics);
    for_boxes([&](Worker& worker, int64_t task, const Box& box) {
      const int64_t first = box.slots.first / problem_.group_channels();
      worker.family->moments(box, &moments[task % parts * statistics + first]);
    });
    for (int64_t s = 0; s < statistics; ++s) {
      Moments<double> total = moments[s];
      for (int64_t part = 1; part < parts; ++part) {
        total = merge(total, moments[part * statistics + s]);
      }
      call_.finish(s, total);
    }
  }

  void apply_all() {
    for_boxes([&](Worker& worker, int64_t, const Box& box) { apply(worker, box); });
  }

  void apply(Worker& worker, const Box& box) const {
    const Maps maps = worker.maps;
    for_stretches(problem_, box.slots, [&](const Stretch& at) {
      const Statistic statistic = call_.statistics[at.statistic];
      const float *weight = &weight_[at.channel], *bias = &bias_[at.channel];
#pragma omp simd
      for (int64_t i = 0; i < at.count; ++i) {
        const OutputMap<float> map = output_map(statistic, weight[i], bias[i]);
        maps.centre[at.index + i] = map.centre;
        maps.scale[at.index + i] = map.scale;
        maps.offset[at.index + i] = map.offset;
      }
    });
    worker.family->normalize(box, maps);
  }

  const ChannelForward& call_;
  const ChannelProblem& problem_;
  Runtime& runtime_;
  const Schedule schedule_;
  const Arrays parameters_;
  float* const weight_ = parameters_[0];
  float* const bias_ = parameters_[1];
};

// Sums per channel over the batch: a worker's share, or all of them.
struct ChannelTotals {
  std::vector<double> bias;
  std::vector<double> weight;

  void resize(int64_t channels) {
    bias.resize(channels);
    weight.resize(channels);
  }
};

class Backward {
 public:
  Backward(const ChannelBackward& call, Runtime& runtime)
      : call_(call),
        problem_(call.problem),
        runtime_(runtime),
        schedule_(problem_, Direction::backward, call.needs_sums(), runtime.threads()),
        parameters_(3, problem_.channels),
        feedback_(problem_.statistics()),
        totals_(schedule_.workers()) {
    read_parameter(call.weight, problem_.channels, 1.0f, weight_);
  }

  void run() {
    if (call_.needs_sums() && schedule_.parts() == 1) {
      run_tiles();
    } else {
      if (call_.needs_sums()) reduce_parts();
      if (call_.total_sums) adopt_total_sums();
      if (call_.dx) apply_all();
    }
    if (call_.needs_parameters()) finish_parameters();
  }

 private:
  template <class Body>
  void for_boxes(Body body) {
    run_workers(problem_, {call_.x, call_.dy, call_.dx}, schedule_, runtime_, body);
  }

  void run_tiles() {
    for_boxes([&](Worker& worker, int64_t, const Box& box) {
      reduce(worker, box);
      combine(box.slots, worker.sums, totals_[worker.index]);
      if (call_.dx) apply(worker, box);
    });
  }

  void reduce_parts() {
    const int64_t parts = schedule_.parts(), slots = problem_.slots();
    const Arrays partial(2 * parts, slots);
    for_boxes([&](Worker& worker, int64_t task, const Box& box) {
      reduce(worker, box);
      const int part = task % parts;
      std::copy_n(worker.sums.dy, box.slots.count, partial[2 * part] + box.slots.first);
      std::copy_n(worker.sums.dy_deviation, box.slots.count,
                  partial[2 * part + 1] + box.slots.first);
    });
    for (int array = 2; array < 2 * parts; ++array) {
      float* total = partial[array % 2];
      std::transform(total, total + slots, partial[array], total, std::plus<float>());
    }
    combine({0, slots}, {partial[0], partial[1]}, totals_[0]);
  }

  void apply_all() {
    for_boxes([&](Worker& worker, int64_t, const Box& box) { apply(worker, box); });
  }

  void reduce(Worker& worker, const Box& box) const {
    for_stretches(problem_, box.slots, [&](const Stretch& at) {
      std::fill_n(worker.maps.centre + at.index, at.count, call_.statistics[at.statistic].mean);
    });
    worker.family->sums(box, worker.maps.centre, worker.sums);
  }

  // From the raw sums of whole statistics to their feedback and their share of the totals.
  void combine(const Range& slots, const SlotSums raw, ChannelTotals& totals) {
    totals.resize(problem_.channels);
    const float count = call_.count();
    for_stretches(problem_, slots, [&](const Stretch& at) {
      const Statistic statistic = call_.statistics[at.statistic];
      const float* weight = &weight_[at.channel];
      double *dbias = &totals.bias[at.channel], *dweight = &totals.weight[at.channel];
      double first = 0, second = 0;
#pragma omp simd reduction(+ : first, second)
      for (int64_t i = 0; i < at.count; ++i) {
        const Sums sums = Sums::of(raw.dy[at.index + i], raw.dy_deviation[at.index + i], statistic);
        dbias[i] += sums.bias;
        dweight[i] += sums.weight;
        first += sums.bias * weight[i];
        second += sums.weight * weight[i];
      }
      const Sums weighted = {static_cast<float>(first), static_cast<float>(second)};
      feedback_[at.statistic] = Feedback::of(weighted, statistic, count);
    });
  }

  void adopt_total_sums() {
    for_stretches(problem_, {0, problem_.channels}, [&](const Stretch& at) {
      Sums weighted = {};
      for (int64_t c = at.channel; c < at.channel + at.count; ++c) {
        weighted = merge(weighted, call_.total_sums[c].times(weight_[c]));
      }
      feedback_[at.statistic] =
          Feedback::of(weighted, call_.statistics[at.statistic], call_.count());
    });
  }

  void apply(Worker& worker, const Box& box) const {
    const Maps maps = worker.maps;
    for_stretches(problem_, box.slots, [&](const Stretch& at) {
      const Statistic statistic = call_.statistics[at.statistic];
      const Feedback feedback = feedback_[at.statistic];
      const float* weight = &weight_[at.channel];
#pragma omp simd
      for (int64_t i = 0; i < at.count; ++i) {
        const GradientMap<float> map = gradient_map(statistic, weight[i], feedback);
        maps.centre[at.index + i] = map.centre;
        maps.scale[at.index + i] = map.scale;
        maps.slope[at.index + i] = map.slope;
        maps.offset[at.index + i] = map.offset;
      }
    });
    call_.frozen ? worker.family->frozen_input_gradient(box, maps)
                 : worker.family->input_gradient(box, maps);
  }

  void finish_parameters() {
    const int64_t channels = problem_.channels;
    ChannelTotals& all = totals_[0];
    all.resize(channels);  // the first worker may have had no tile
    for (auto own = totals_.begin() + 1; own != totals_.end(); ++own) {
      for (size_t c = 0; c < own->bias.size(); ++c) {
        all.bias[c] += own->bias[c];
        all.weight[c] += own->weight[c];
      }
    }
    float *const dbias = parameters_[1], *const dweight = parameters_[2];
    std::copy(all.bias.begin(), all.bias.end(), dbias);
    std::copy(all.weight.begin(), all.weight.end(), dweight);
    if (call_.local_sums) {
      for (int64_t c = 0; c < channels; ++c) call_.finish(c, {dbias[c], dweight[c]});
    } else {
      write_parameter(dbias, channels, call_.dbias);
      write_parameter(dweight, channels, call_.dweight);
    }
  }

  const ChannelBackward& call_;
  const ChannelProblem& problem_;
  Runtime& runtime_;
  const Schedule schedule_;
  const Arrays parameters_;
  float* const weight_ = parameters_[0];
  std::vector<Feedback> feedback_;
  std::vector<ChannelTotals> totals_;
};

// Statistics that do not come from this process's x.
void adopt_statistics(const ChannelForward& call) {
  const int64_t groups = call.problem.groups;
  for (int64_t group = 0; group < groups; ++group) {
    if (call.frozen) {
      call.statistics[group] = call.running.statistic(group, call.eps);
      continue;
    }
    Moments<double> total = {};
    for (int64_t process = 0; process < call.processes; ++process) {
      total = merge(total, call.gathered_moments[process * groups + group].as<double>());
    }
    call.finish(group, total);
  }
}

void track_samples(const ChannelForward& call) {
  const ChannelProblem& problem = call.problem;
  for (int64_t group = 0; group < problem.groups; ++group) {
    double means = 0, variances = 0;
    for (int64_t s = group; s < problem.statistics(); s += problem.groups) {
      means += call.statistics[s].mean;
      variances += call.statistics[s].variance;
    }
    call.track_samples(group, means, variances);
  }
}

}  // namespace
}  // namespace fastnorm::cpu

namespace fastnorm {

void run(const ChannelForward& call, Runtime& runtime) {
  if (call.frozen || call.gathered_moments) cpu::adopt_statistics(call);
  if (call.problem.elements() > 0) cpu::Forward(call, runtime).run();
  if (call.tracks_samples()) cpu::track_samples(call);
}

void run(const ChannelBackward& call, Runtime& runtime) { cpu::Backward(call, runtime).run(); }

}  // namespace fastnorm
