"""Layer and RMS norm, from unchecked arguments. Each refuses what its stock namesake does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastnorm import _arguments
from fastnorm._arguments import OutDtype
from fastnorm._ops import layer
from fastnorm._ops.layer import CHANNELS, LayerNorm

# Stock's RMS norm joined autocast's float32 operators after torch 2.11.
_RMS_AUTOCASTS = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


def _normalized(
    input: Tensor, normalized_shape: Sequence[int] | None, too_few: type[Exception]
) -> tuple[int, tuple[int, ...]]:
    """The operator's `dimensions` and the parameters' shape. None stands for the channels."""
    _arguments.check_input(input)
    sizes = input.shape
    if normalized_shape is None:
        if len(sizes) < 3:
            raise RuntimeError(f"input has shape {list(sizes)}, expected at least 3 dimensions")
        return CHANNELS, (sizes[1],)
    shape = tuple(normalized_shape)
    if not shape:
        raise RuntimeError("normalized_shape is empty, expected at least one size")
    if sizes[-len(shape) :] != shape:
        error = too_few if len(sizes) < len(shape) else RuntimeError
        raise error(
            f"input has shape {list(sizes)}, expected it to end in normalized_shape={list(shape)}"
        )
    return len(shape), shape


def as_shape(normalized_shape: Sequence[int]) -> Sequence[int]:
    if isinstance(normalized_shape, (tuple, list)):
        for size in normalized_shape:
            if not isinstance(size, (int, torch.SymInt)) and not hasattr(size, "__index__"):
                break
        else:
            return normalized_shape
    raise TypeError(f"normalized_shape must be a tuple or list of ints, got {normalized_shape!r}")


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.flatten()


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: OutDtype,
) -> Tensor:
    if normalized_shape is not None and _arguments.is_nested(input):
        y = torch.nn.functional.layer_norm(input, list(normalized_shape), weight, bias, eps)
        return y.to(_arguments.output_dtype(out_dtype, input, y.dtype))
    dimensions, shape = _normalized(input, normalized_shape, RuntimeError)
    autocast = _arguments.autocasts_to_float32(input)
    _arguments.check_pair(input, shape, autocast, "weight", weight, "bias", bias)
    dtype = _arguments.output_dtype(out_dtype, input, torch.float32 if autocast else input.dtype)
    norm = LayerNorm(dimensions, True, _arguments.as_float(eps, "eps"), dtype)
    return layer.layer_norm(input, _flat(weight), _flat(bias), norm)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | None,
    weight: Tensor | None,
    eps: float | None,
    out_dtype: OutDtype,
) -> Tensor:
    if normalized_shape is not None and _arguments.is_nested(input):
        y = torch.nn.functional.rms_norm(input, list(normalized_shape), weight, eps)
        return y.to(_arguments.output_dtype(out_dtype, input, y.dtype))
    dimensions, shape = _normalized(input, normalized_shape, ValueError)
    precise = torch.float64 if input.dtype is torch.float64 else torch.float32
    if weight is not None:
        _arguments.check_parameter(weight, "weight", input, shape)
        # Stock takes a weight of any dtype here.
        if weight.dtype is torch.float64 or not weight.is_floating_point():
            weight = weight.to(precise)
    eps = torch.finfo(precise).eps if eps is None else _arguments.as_float(eps, "eps")
    autocast = _RMS_AUTOCASTS and _arguments.autocasts_to_float32(input)
    dtype = _arguments.output_dtype(out_dtype, input, torch.float32 if autocast else input.dtype)
    return layer.layer_norm(input, _flat(weight), None, LayerNorm(dimensions, False, eps, dtype))
