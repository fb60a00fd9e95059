// The layer and RMS norm operators. Their schemas and fake implementations are in fastnorm/_ops.
//
// `dimensions` is how many trailing dimensions are normalized, or 0 for the channels, dimension 1.
#include "core/layer_norm.h"

#include "bindings/call.h"
#include "bindings/layouts.h"

namespace fastnorm::bindings {
namespace {

// The rows of a tensor whose dimensions from `first_normalized` on are contiguous, if the others
// can be described in a few levels.
std::optional<RowOffsets> find_rows(const Tensor& tensor, size_t first_normalized) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  int64_t width = 1;
  for (size_t i = sizes.size(); i-- > first_normalized;) {
    if (sizes[i] != 1 && strides[i] != width) return std::nullopt;
    width *= sizes[i];
  }
  RowOffsets rows = {0, {width}, {}, width};
  int64_t level_sizes[RowOffsets::kLevels];
  for (size_t i = first_normalized; i-- > 0;) {
    if (sizes[i] == 1) continue;
    rows.span += (sizes[i] - 1) * strides[i];
    const int last = rows.levels - 1;
    if (last >= 0 && strides[i] == rows.strides[last] * level_sizes[last]) {
      level_sizes[last] *= sizes[i];
    } else if (rows.levels == RowOffsets::kLevels) {
      return std::nullopt;
    } else {
      rows.strides[rows.levels] = strides[i];
      level_sizes[rows.levels++] = sizes[i];
    }
  }
  if (rows.levels > 1 && tensor.numel() / width > INT32_MAX) return std::nullopt;
  for (int i = 0; i + 1 < rows.levels; ++i) rows.sizes[i] = Divisor::of(level_sizes[i]);
  rows.levels = std::max(rows.levels, 1);
  return rows;
}

struct Readable {
  Tensor tensor;
  RowOffsets rows;
};

// A problem, and the strides of its results.
struct LayerShape {
  LayerProblem problem;
  int64_t dimensions;
  std::vector<int64_t> strides;

  static LayerShape of(const Tensor& x, int64_t dimensions, bool centred, bool float_output) {
    const Sizes sizes = x.sizes();
    require(dimensions >= 0 && x.dim() >= (dimensions ? dimensions : 2), "input has shape ",
            Shape{sizes}, ", which has no ", dimensions, " dimensions to normalize");
    const Dtype dtype = kernel_dtype(x.scalar_type(), "input");
    const auto product = [&](int64_t first, int64_t end) {
      uint64_t result = 1;  // unsigned: the other sizes of an empty tensor may overflow
      for (int64_t i = first; i < end; ++i) result *= sizes[i];
      return static_cast<int64_t>(result);
    };
    const int64_t first = dimensions ? x.dim() - dimensions : 1, end = dimensions ? x.dim() : 2;
    LayerProblem problem = {product(0, first),
                            product(first, end),
                            product(end, x.dim()),
                            centred,
                            dtype,
                            float_output ? Dtype::float32 : dtype};
    if (dimensions) return {problem, dimensions, contiguous_strides(sizes)};
    if (channels_innermost(x)) {
      problem.outer *= problem.inner;
      problem.inner = 1;
    }
    return {problem, dimensions, dense_channel_strides(x)};
  }

  // The tensor itself where the kernels can read it as it lies, or else a copy.
  Readable readable(const Call& call, const Tensor& tensor) const {
    if (dimensions) {
      if (const auto rows = find_rows(tensor, tensor.dim() - dimensions)) return {tensor, *rows};
    }
    return {call.with_strides(tensor, strides), {1, {problem.width}, {}, problem.elements()}};
  }
};

std::tuple<Tensor, Tensor> layer_norm(Tensor x, OptionalTensor weight, OptionalTensor bias,
                                      int64_t dimensions, bool centred, double eps,
                                      bool float_output) {
  Call call(x);
  const auto shape = LayerShape::of(x, dimensions, centred, float_output);
  LayerForward forward = {};
  const LayerProblem& problem = forward.problem = shape.problem;
  forward.weight = call.parameter(weight, problem.width, "weight");
  forward.bias = call.parameter(bias, problem.width, "bias");
  forward.eps = static_cast<float>(eps);

  const Tensor y = call.empty(x.sizes(), shape.strides, torch_dtype(problem.output));
  Tensor statistics = call.empty({problem.statistics(), 4}, ScalarType::Float);
  if (x.numel() == 0) return {y, torch::stable::zero_(statistics)};
  const Readable input = shape.readable(call, x);
  forward.x = call.data(input.tensor, Access::read);
  forward.x_rows = input.rows;
  forward.y = call.data(y, Access::write);
  forward.statistics = static_cast<Statistic*>(call.data(statistics, Access::write));
  run(forward, call);
  return {y, statistics};
}

// Returns dx, dweight and dbias, each None unless asked for. A parameter's gradient is asked for by
// naming its dtype.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(Tensor dy, Tensor x, OptionalTensor weight,
                                                       Tensor statistics, int64_t dimensions,
                                                       bool centred, bool needs_dx,
                                                       std::optional<ScalarType> dweight_dtype,
                                                       std::optional<ScalarType> dbias_dtype) {
  Call call(x);
  const auto shape = LayerShape::of(x, dimensions, centred, call.check_gradient(dy, x));
  LayerBackward backward = {};
  const LayerProblem& problem = backward.problem = shape.problem;
  const bool empty = x.numel() == 0;
  backward.weight = call.parameter(weight, problem.width, "weight");
  backward.statistics =
      call.records<Statistic>(statistics, {problem.statistics(), 4}, "statistics");

  Tensor dx;
  if (needs_dx) dx = call.empty(x.sizes(), shape.strides, x.scalar_type());
  const Tensor dweight = call.sum_vector(dweight_dtype, problem.width, empty, backward.dweight);
  const Tensor dbias = call.sum_vector(dbias_dtype, problem.width, empty, backward.dbias);
  if (empty || !(needs_dx || backward.needs_parameters())) return {dx, dweight, dbias};

  const Readable input = shape.readable(call, x), gradient = shape.readable(call, dy);
  backward.x = call.data(input.tensor, Access::read);
  backward.x_rows = input.rows;
  backward.dy = call.data(gradient.tensor, Access::read);
  backward.dy_rows = gradient.rows;
  if (needs_dx) backward.dx = call.data(dx, Access::write);
  run(backward, call);
  return {dx, dweight, dbias};
}

}  // namespace

FASTNORM_OPERATORS(m) {
  m.impl("layer_norm", TORCH_BOX(&layer_norm));
  m.impl("layer_norm_eager", TORCH_BOX(&layer_norm));  // the same, without an autograd rule
  m.impl("layer_norm_backward", TORCH_BOX(&layer_norm_backward));
}

}  // namespace fastnorm::bindings
