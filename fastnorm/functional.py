"""The norms as functions, with the signatures of `torch.nn.functional`.

Each also takes the keywords of

    y = activation(norm(x + pre_bias) * (1 + scale) + shift + post_add)

and `out_dtype`: a dtype, `"input"`, or `None` for the dtype that stock would return for that
formula. The layer and RMS norms take `weight_offset`, which is added to the weight in float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from fastnorm import _arguments, _channel_calls, _layer_calls
from fastnorm._arguments import OutDtype, as_float
from fastnorm._channel_calls import Tracking
from fastnorm._fusion import Fusion

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "all_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "layer_norm_2d",
    "rms_norm",
    "rms_norm_2d",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _overridable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets tensor subclasses, proxies and function modes see the call, as they see stock's."""

    @functools.wraps(function)
    def public(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        given = (*arguments, *keywords.values())
        # Nested tensors would mistake a function of ours for stock's of the same name.
        if has_torch_function(given) and not any(map(_arguments.is_nested, given)):
            return handle_torch_function(public, given, *arguments, **keywords)
        return function(*arguments, **keywords)

    return public


@_overridable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each sample's groups of channels. Returns float32 under CUDA autocast."""
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _channel_calls.group_norm(input, num_groups, weight, bias, eps, fusion)


@_overridable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each channel over the batch, updating the running statistics if `training`, and
    otherwise with them."""
    tracking = Tracking(running_mean, running_var, bool(training), as_float(momentum, "momentum"))
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _channel_calls.batch_norm(input, weight, bias, eps, tracking, fusion)


@_overridable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each channel of each sample. Running statistics follow the samples' average."""
    momentum = as_float(momentum, "momentum")
    tracking = Tracking(running_mean, running_var, bool(use_input_stats), momentum)
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _channel_calls.instance_norm(input, weight, bias, eps, tracking, fusion)


@_overridable
def all_norm(
    input: Tensor,
    num_groups: int = 1,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    across_batch: bool = True,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes groups of channels, over the batch as well if `across_batch`.

    Weight and bias are per channel, and running statistics per group. See `fastnorm.AllNorm`.
    """
    tracking = Tracking(running_mean, running_var, bool(training), as_float(momentum, "momentum"))
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _channel_calls.all_norm(
        input, num_groups, bool(across_batch), weight, bias, eps, tracking, fusion
    )


@_overridable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes over the last dimensions. Strided rows are read where they lie, and the result is
    contiguous. Returns float32 under CUDA autocast."""
    shape = _layer_calls.as_shape(normalized_shape)
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.layer_norm(input, None, shape, weight, bias, eps, weight_offset, fusion)[0]


@_overridable
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Divides by the root mean square over the last dimensions. `eps=None` is the machine epsilon
    of float32, or of float64 for a float64 input."""
    shape = _layer_calls.as_shape(normalized_shape)
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.rms_norm(input, None, shape, weight, eps, weight_offset, fusion)[0]


@_overridable
def layer_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Layer norm over dimension 1 at every position, for any rank from 3. Keeps the layout."""
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.layer_norm(input, None, None, weight, bias, eps, weight_offset, fusion)[0]


@_overridable
def rms_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> Tensor:
    """RMS norm over dimension 1 at every position, for any rank from 3. Keeps the layout."""
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.rms_norm(input, None, None, weight, eps, weight_offset, fusion)[0]


@_overridable
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(total)` and `total = x + residual`, which has the promoted dtype.

    Backward keeps `total`, so it must not be changed in place.
    """
    shape = _layer_calls.as_shape(normalized_shape)
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.layer_norm(
        x, _given(residual), shape, weight, bias, eps, weight_offset, fusion
    )


@_overridable
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    post_add: Tensor | None = None,
    activation: str | nn.Module | None = None,
    out_dtype: OutDtype = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(total)` and `total = x + residual`. See `add_layer_norm`."""
    shape = _layer_calls.as_shape(normalized_shape)
    fusion = Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
    return _layer_calls.rms_norm(x, _given(residual), shape, weight, eps, weight_offset, fusion)


def _given(residual: Tensor) -> Tensor:
    if residual is None:
        raise TypeError("residual must be a Tensor, got None")
    return residual
