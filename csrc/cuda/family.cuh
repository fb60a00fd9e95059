// The order of launches for a channel norm, the same for both families.
#pragma once

#include "cuda/combine.cuh"
#include "cuda/passes.cuh"

namespace fastnorm::cuda {

void run_planar(const ChannelForward& call, Runtime& runtime);
void run_planar(const ChannelBackward& call, Runtime& runtime);
void run_interleaved(const ChannelForward& call, Runtime& runtime);
void run_interleaved(const ChannelBackward& call, Runtime& runtime);

template <class Kernels>
void run_family(const ChannelForward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const ChannelProblem& problem = call.problem;
  if (call.gathered_moments) {
    merge_statistics(launch, call, {call.gathered_moments, call.processes, 1, problem.groups});
    if (problem.elements() == 0) return;
  }
  const bool reduces = !call.frozen && !call.gathered_moments;
  const ChannelPlan plan =
      make_plan(problem, Direction::forward, reduces && call.y, launch.device());

  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    const auto pass = Forward<typename decltype(x)::type, typename decltype(y)::type>::of(call);
    if (plan.read_once) return Kernels::run_read_once(launch, pass, plan);
    if (reduces) {
      const int64_t terms =
          problem.group_channels() / plan.partials.cell_slots * plan.partials.parts;
      auto* partials = runtime.workspace<Moments<float>>(problem.statistics() * terms);
      Kernels::run_reduce(launch, pass, plan, partials);
      merge_statistics(launch, call, {partials, terms, terms, 1});
    }
    if (call.y) Kernels::run_apply(launch, pass, plan);
  });
  if (call.tracks_samples()) track_samples(launch, call);
}

template <class Kernels>
void run_family(const ChannelBackward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const ChannelProblem& problem = call.problem;
  const ChannelPlan plan =
      make_plan(problem, Direction::backward, call.needs_sums() && call.dx, launch.device());

  dispatch_dtypes(problem.input, problem.output, [&](auto x, auto y) {
    auto pass = Backward<typename decltype(x)::type, typename decltype(y)::type>::of(call);
    if (plan.read_once) {
      pass.tile_sets = plan.tile_sets;
      const int64_t rows = ceil_div(problem.sets(), plan.tile_sets);
      if (call.needs_parameters() && rows > 1) {
        pass.tile_sums = runtime.workspace<Sums>(rows * problem.channels);
      }
      Kernels::run_read_once(launch, pass, plan);
      if (pass.tile_sums) finish_backward(launch, call, pass.tile_sums, rows, nullptr);
      return;
    }

    Feedback* feedback =
        call.needs_feedback() ? runtime.workspace<Feedback>(problem.statistics()) : nullptr;
    const Sums* totals = call.total_sums;
    if (call.needs_sums()) {
      Sums* partials = runtime.workspace<Sums>(problem.slots() * plan.partials.parts);
      Sums* merged = runtime.workspace<Sums>(problem.slots());
      pass.source.skip_x = !feedback && !call.dweight && !call.local_sums;
      Kernels::run_reduce(launch, pass, plan, partials);
      merge_sums(launch, call, partials, plan.partials.parts, merged);
      totals = merged;
    }
    if (totals) finish_backward(launch, call, totals, problem.sets(), feedback);
    if (call.dx) {
      pass.feedback = feedback;
      pass.source.skip_x = call.frozen;
      Kernels::run_apply(launch, pass, plan);
    }
  });
}

}  // namespace fastnorm::cuda
