// The channel norm operators. Their schemas and fake implementations are in fastnorm/_ops.
#include "core/channel_norm.h"

#include "bindings/call.h"
#include "bindings/layouts.h"

namespace fastnorm::bindings {
namespace {

// The input in one of the two layouts, and the problem that it poses.
struct ChannelInput {
  Tensor x;
  ChannelProblem problem;

  static ChannelInput of(const Call& call, const Tensor& x, int64_t groups, bool across_batch,
                         bool float_output) {
    require(x.dim() >= 2, "input has shape ", Shape{x.sizes()}, ", expected at least 2 dimensions");
    const Dtype dtype = kernel_dtype(x.scalar_type(), "input");
    const int64_t samples = x.size(0), channels = x.size(1);
    require(groups > 0 && channels >= groups && channels % groups == 0, "the input's ", channels,
            " channels cannot be divided into ", groups, " groups");
    const int64_t positions = x.numel() == 0 ? 0 : x.numel() / (samples * channels);

    const Tensor dense = call.with_strides(x, dense_channel_strides(x));
    // With one position the layouts coincide, and the better family is the one with longer runs.
    const bool interleaved = positions == 1 ? across_batch && channels > 1 : channels_innermost(x);
    return {dense,
            {samples, channels, positions, groups, across_batch,
             interleaved ? Layout::interleaved : Layout::planar, dtype,
             float_output ? Dtype::float32 : dtype}};
  }

  Tensor empty_like(const Call& call, Dtype dtype) const {
    return call.empty(x.sizes(), x.strides(), torch_dtype(dtype));
  }
};

Running running_of(const Call& call, const OptionalTensor& mean, const OptionalTensor& variance,
                   int64_t groups, Access access) {
  const Running running = {call.parameter(mean, groups, "running_mean", access),
                           call.parameter(variance, groups, "running_var", access)};
  require(!running.mean == !running.variance,
          "running_mean and running_var must both be given or both be None");
  return running;
}

// Updates the running statistics in place, unless `frozen`. `batches` selects the cumulative
// average, and `gathered` holds every process's result of channel_moments.
std::tuple<Tensor, Tensor> channel_norm_(Tensor x, OptionalTensor weight, OptionalTensor bias,
                                         OptionalTensor running_mean, OptionalTensor running_var,
                                         OptionalTensor batches, OptionalTensor gathered,
                                         int64_t groups, bool across_batch, bool frozen,
                                         double momentum, double eps, bool float_output) {
  Call call(x);
  const auto input = ChannelInput::of(call, x, groups, across_batch, float_output);
  ChannelForward forward = {};
  const ChannelProblem& problem = forward.problem = input.problem;
  forward.weight = call.parameter(weight, problem.channels, "weight");
  forward.bias = call.parameter(bias, problem.channels, "bias");
  forward.eps = static_cast<float>(eps);
  forward.frozen = frozen;
  forward.running =
      running_of(call, running_mean, running_var, groups, frozen ? Access::read : Access::update);
  forward.running.momentum = static_cast<float>(momentum);
  require(!frozen || (forward.running && across_batch && !gathered),
          "a frozen call takes running statistics, across the batch and in one process");
  if (batches) {
    call.check_device(*batches, "num_batches_tracked");
    require(batches->scalar_type() == ScalarType::Long && batches->numel() == 1,
            "num_batches_tracked must hold one Long");
    forward.running.batches = static_cast<const int64_t*>(call.data(*batches, Access::read));
  }
  if (gathered) {
    require(across_batch && gathered->dim() == 3 && gathered->size(0) > 0,
            "gathered moments have shape [processes, groups, 4] and are taken across the batch");
    forward.processes = gathered->size(0);
    forward.gathered_moments =
        call.records<Moments<float>>(*gathered, {forward.processes, groups, 4}, "gathered");
  }

  const Tensor y = input.empty_like(call, problem.output);
  Tensor statistics = call.empty({problem.sets(), groups, 4}, ScalarType::Float);
  if (problem.elements() == 0 && !gathered) return {y, torch::stable::zero_(statistics)};
  forward.x = call.data(input.x, Access::read);
  forward.y = call.data(y, Access::write);
  forward.statistics = static_cast<Statistic*>(call.data(statistics, Access::write));
  run(forward, call);
  return {y, statistics};
}

// The form without side effects: running statistics, if given, are used and not updated.
std::tuple<Tensor, Tensor> channel_norm(Tensor x, OptionalTensor weight, OptionalTensor bias,
                                        OptionalTensor running_mean, OptionalTensor running_var,
                                        int64_t groups, bool across_batch, double eps,
                                        bool float_output) {
  return channel_norm_(x, weight, bias, running_mean, running_var, {}, {}, groups, across_batch,
                       running_mean || running_var, 0.0, eps, float_output);
}

// This process's share of statistics that are taken across the batch.
Tensor channel_moments(Tensor x, int64_t groups) {
  Call call(x);
  const auto input = ChannelInput::of(call, x, groups, true, false);
  Tensor moments = call.empty({groups, 4}, ScalarType::Float);
  if (input.problem.elements() == 0) return torch::stable::zero_(moments);
  ChannelForward forward = {};
  forward.problem = input.problem;
  forward.x = call.data(input.x, Access::read);
  forward.local_moments = static_cast<Moments<float>*>(call.data(moments, Access::write));
  run(forward, call);
  return moments;
}

// Returns dx, dweight, dbias and the local sums, each None unless asked for. A parameter's gradient
// is asked for by naming its dtype.
std::tuple<Tensor, Tensor, Tensor, Tensor> channel_norm_backward(
    Tensor dy, Tensor x, OptionalTensor weight, Tensor statistics, OptionalTensor total_sums,
    int64_t groups, bool across_batch, bool frozen, bool needs_dx,
    std::optional<ScalarType> dweight_dtype, std::optional<ScalarType> dbias_dtype,
    bool needs_local_sums) {
  Call call(x);
  const bool float_output = call.check_gradient(dy, x);
  require(!(total_sums || needs_local_sums) || (across_batch && !frozen),
          "sums are exchanged only for statistics that are taken across the batch");
  require(!total_sums || (needs_dx && !dweight_dtype && !dbias_dtype && !needs_local_sums),
          "a call with total sums computes the input's gradient and nothing else");
  const auto input = ChannelInput::of(call, x, groups, across_batch, float_output);

  ChannelBackward backward = {};
  const ChannelProblem& problem = backward.problem = input.problem;
  const int64_t channels = problem.channels;
  const bool empty = problem.elements() == 0;
  backward.weight = call.parameter(weight, channels, "weight");
  backward.statistics =
      call.records<Statistic>(statistics, {problem.sets(), groups, 4}, "statistics");
  backward.frozen = frozen;
  if (total_sums) backward.total_sums = call.records<Sums>(*total_sums, {channels + 1, 2}, "sums");

  Tensor dx, local_sums;
  if (needs_dx) dx = input.empty_like(call, problem.input);
  const Tensor dweight = call.sum_vector(dweight_dtype, channels, empty, backward.dweight);
  const Tensor dbias = call.sum_vector(dbias_dtype, channels, empty, backward.dbias);
  if (needs_local_sums) local_sums = call.empty({channels + 1, 2}, ScalarType::Float);
  if (needs_local_sums && empty) torch::stable::zero_(local_sums);
  if (empty) return {dx, dweight, dbias, local_sums};

  const Tensor dense_dy = call.with_strides(dy, input.x.strides());
  backward.x = call.data(input.x, Access::read);
  backward.dy = call.data(dense_dy, Access::read);
  if (needs_dx) backward.dx = call.data(dx, Access::write);
  if (needs_local_sums) {
    backward.local_sums = static_cast<Sums*>(call.data(local_sums, Access::write));
  }
  if (backward.dx || backward.needs_parameters()) run(backward, call);
  return {dx, dweight, dbias, local_sums};
}

}  // namespace

FASTNORM_OPERATORS(m) {
  m.impl("channel_norm", TORCH_BOX(&channel_norm));
  m.impl("channel_norm_", TORCH_BOX(&channel_norm_));
  m.impl("channel_moments", TORCH_BOX(&channel_moments));
  m.impl("channel_norm_backward", TORCH_BOX(&channel_norm_backward));
}

}  // namespace fastnorm::bindings
