// The order of launches for a channel norm, the same for both families.
#pragma once

#include "cuda/combine.cuh"
#include "cuda/passes.cuh"

namespace fastnorm::cuda {

void run_planar(const ChannelForward& call, Runtime& runtime);
void run_planar(const ChannelBackward& call, Runtime& runtime);
void run_interleaved(const ChannelForward& call, Runtime& runtime);
void run_interleaved(const ChannelBackward& call, Runtime& runtime);

// Calls `body(pass)`.
template <template <class, class, bool> class Pass, class Call, class Body>
void with_pass(const Call& call, bool fused, Body body) {
  dispatch_dtypes(call.problem.input, call.problem.output, [&](auto x, auto y) {
    using X = typename decltype(x)::type;
    using Y = typename decltype(y)::type;
    fused ? body(Pass<X, Y, true>::of(call)) : body(Pass<X, Y, false>::of(call));
  });
}

template <class Kernels>
void run_family(const ChannelForward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const ChannelProblem& problem = call.problem;
  if (call.gathered_moments) {
    merge_statistics(launch, call, {call.gathered_moments, call.processes, 1, problem.groups});
    if (problem.elements() == 0) return;
  }
  const ChannelWork work = ChannelWork::of(call);
  const ChannelPlan plan = make_plan(problem, work, launch.device());

  with_pass<Forward>(call, work.fused, [&](const auto& pass) {
    if (plan.read_once) return Kernels::run_read_once(launch, pass, plan);
    if (call.reduces()) {
      using Pass = std::decay_t<decltype(pass)>;
      const auto [cell_slots, parts] = plan.partials;
      auto* partials = runtime.workspace<Moments<float>>(problem.slots() / cell_slots * parts);
      Kernels::run_reduce(launch, Forward<typename Pass::X, typename Pass::Y, false>::of(call),
                          plan, partials);
      const int64_t terms = problem.group_channels() / cell_slots * parts;
      work.by_slot ? merge_slots(launch, call, partials, parts)
                   : merge_statistics(launch, call, {partials, terms, terms, 1});
    }
    if (call.y) Kernels::run_apply(launch, pass, plan);
  });
  if (call.tracks_samples()) track_samples(launch, call);
}

template <class Kernels>
void run_family(const ChannelBackward& call, Runtime& runtime) {
  const Launcher launch(runtime);
  const ChannelProblem& problem = call.problem;
  const ChannelWork work = ChannelWork::of(call);
  const ChannelPlan plan = make_plan(problem, work, launch.device());
  const bool modified = call.gradients && call.modified();
  const auto per_statistic = [&] { return runtime.workspace<Sums>(problem.statistics()); };

  with_pass<Backward>(call, work.fused, [&](auto pass) {
    if (plan.read_once) {
      TileResults& results = pass.results;
      results.row_sets = modified ? 1 : plan.tile_sets;
      const int64_t rows = ceil_div(problem.sets(), results.row_sets);
      if (modified || (call.gradients && rows > 1)) {
        results.sums = runtime.workspace<Sums>(rows * problem.channels);
      }
      if (call.gradients.pre_bias) results.weighted = per_statistic();
      Kernels::run_read_once(launch, pass, plan);
      if (modified) return modified_gradients(launch, call, results.sums, results.weighted);
      if (results.sums) finish_backward(launch, call, results.sums, rows, nullptr);
      return;
    }

    Sums *totals = call.slot_sums, *weighted = call.local_sums;
    if (call.needs_sums()) {
      Sums* partials = runtime.workspace<Sums>(problem.slots() * plan.partials.parts);
      if (!totals) totals = runtime.workspace<Sums>(problem.slots());
      if (call.needs_feedback()) weighted = per_statistic();
      pass.source.skip_x = !call.sums_need_x();
      Kernels::run_reduce(launch, pass, plan, partials);
      merge_sums(launch, call, partials, plan.partials.parts, totals);
    }
    if (totals) finish_backward(launch, call, totals, problem.sets(), weighted);
    pass.weighted = call.total_sums ? call.total_sums : weighted;
    if (call.applies()) {
      pass.source.skip_x = !call.applying_needs_x();
      Kernels::run_apply(launch, pass, plan);
    }
    if (modified) modified_gradients(launch, call, totals, pass.weighted);
  });
}

}  // namespace fastnorm::cuda
