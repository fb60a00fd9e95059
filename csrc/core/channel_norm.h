// Group, batch, instance and all norm as one problem, and the calls that a backend implements.
//
// The input is x[samples, channels, positions]. A *set* is the samples that share statistics: the
// whole batch or one sample. A *slot* is one channel of one set, numbered set * channels + channel.
// Statistic number s covers the slots from s * group_channels() up to the next statistic's.
#pragma once

#include "core/combine.h"
#include "core/runtime.h"

namespace fastnorm {

enum class Layout : int {
  planar,       // [samples, channels, positions] in memory
  interleaved,  // [samples, positions, channels]
};

struct ChannelProblem {
  int64_t samples;
  int64_t channels;
  int64_t positions;
  int64_t groups;
  bool across_batch;
  Layout layout;
  Dtype input;   // of x and dx
  Dtype output;  // of y and dy

  FASTNORM_INLINE int64_t elements() const { return samples * channels * positions; }
  FASTNORM_INLINE int64_t group_channels() const { return channels / groups; }
  FASTNORM_INLINE int64_t sets() const { return across_batch ? 1 : samples; }
  FASTNORM_INLINE int64_t set_samples() const { return across_batch ? samples : 1; }
  FASTNORM_INLINE int64_t slots() const { return sets() * channels; }
  FASTNORM_INLINE int64_t statistics() const { return sets() * groups; }
  FASTNORM_INLINE int64_t slot_elements() const { return set_samples() * positions; }
  FASTNORM_INLINE int64_t statistic_elements() const { return slot_elements() * group_channels(); }
};

struct ChannelForward {
  ChannelProblem problem;
  const void* x;
  Parameter weight;
  Parameter bias;
  float eps;
  bool frozen;      // normalize with `running` instead of updating it
  Running running;  // optional unless frozen
  void* y;
  Statistic* statistics;

  // A batch that is spread over processes takes two calls. The first has no y and only fills
  // `local_moments[groups]`; the second is given every process's, as [processes, groups].
  Moments<float>* local_moments;
  const Moments<float>* gathered_moments;
  int64_t processes;

  // Stores a finished statistic. Running statistics of separate samples are left to
  // `track_samples`, which needs all of them.
  template <class Real>
  FASTNORM_INLINE Statistic finish(int64_t index, const Moments<Real>& moments) const {
    const Statistic statistic = moments.statistic(eps);
    if (local_moments) {
      local_moments[index] = moments.template as<float>();
      return statistic;
    }
    statistics[index] = statistic;
    if (problem.across_batch) {
      running.update(index, statistic.mean, statistic.variance, static_cast<float>(moments.count));
    }
    return statistic;
  }

  FASTNORM_INLINE bool tracks_samples() const { return running && !problem.across_batch; }

  // Takes the sums, over all samples, of one group's means and variances.
  FASTNORM_INLINE void track_samples(int64_t group, double means, double variances) const {
    const float samples = static_cast<float>(problem.samples);
    running.update(group, static_cast<float>(means) / samples,
                   static_cast<float>(variances) / samples,
                   static_cast<float>(problem.statistic_elements()));
  }
};

struct ChannelBackward {
  ChannelProblem problem;
  const void* x;
  const void* dy;
  Parameter weight;
  const Statistic* statistics;
  bool frozen;  // the statistics do not depend on x
  void* dx;     // each gradient is optional
  Parameter dweight;
  Parameter dbias;

  // A batch that is spread over processes takes two calls. The first has no dx and also fills
  // `local_sums[channels + 1]`; the second is given their total and only computes dx. The last
  // entry's `bias` is the number of elements per statistic, so that it is added up with the rest.
  Sums* local_sums;
  const Sums* total_sums;

  FASTNORM_INLINE bool needs_parameters() const { return dweight || dbias || local_sums; }
  FASTNORM_INLINE bool needs_feedback() const { return dx && !frozen; }
  FASTNORM_INLINE bool needs_sums() const {
    return !total_sums && (needs_parameters() || needs_feedback());
  }

  FASTNORM_INLINE float count() const {
    return total_sums ? total_sums[problem.channels].bias
                      : static_cast<float>(problem.statistic_elements());
  }

  // Stores one channel's sums over the whole batch.
  FASTNORM_INLINE void finish(int64_t channel, const Sums& sums) const {
    dweight.set(channel, sums.weight);
    dbias.set(channel, sums.bias);
    if (!local_sums) return;
    local_sums[channel] = sums;
    if (channel == 0) local_sums[problem.channels] = {count(), 0.0f};
  }
};

// Each library links one backend's definitions. The input is not empty, except in a forward call
// with `gathered_moments`.
void run(const ChannelForward& call, Runtime& runtime);
void run(const ChannelBackward& call, Runtime& runtime);

}  // namespace fastnorm
