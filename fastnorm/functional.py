"""The norms as functions, with the signatures of `torch.nn.functional`.

Each also takes `out_dtype`: a dtype, `"input"`, or `None` for the dtype that stock would return.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fastnorm import _arguments, _channel_calls, _layer_calls
from fastnorm._arguments import OutDtype, as_float
from fastnorm._channel_calls import Tracking

__all__ = [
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


def _overridable(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Lets tensor subclasses, proxies and function modes see the call, as they see stock's."""

    @functools.wraps(function)
    def public(*arguments: _P.args, **keywords: _P.kwargs) -> Tensor:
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
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each sample's groups of channels. Returns float32 under CUDA autocast."""
    return _channel_calls.group_norm(input, num_groups, weight, bias, eps, out_dtype)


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
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each channel over the batch, updating the running statistics if `training`, and
    otherwise with them."""
    tracking = Tracking(running_mean, running_var, bool(training), as_float(momentum, "momentum"))
    return _channel_calls.batch_norm(input, weight, bias, eps, tracking, out_dtype)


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
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each channel of each sample. Running statistics follow the samples' average."""
    momentum = as_float(momentum, "momentum")
    tracking = Tracking(running_mean, running_var, bool(use_input_stats), momentum)
    return _channel_calls.instance_norm(input, weight, bias, eps, tracking, out_dtype)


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
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes groups of channels, over the batch as well if `across_batch`.

    Weight and bias are per channel, and running statistics per group. See `fastnorm.AllNorm`.
    """
    tracking = Tracking(running_mean, running_var, bool(training), as_float(momentum, "momentum"))
    return _channel_calls.all_norm(
        input, num_groups, bool(across_batch), weight, bias, eps, tracking, out_dtype
    )


@_overridable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes over the last dimensions. Strided rows are read where they lie, and the result is
    contiguous. Returns float32 under CUDA autocast."""
    shape = _layer_calls.as_shape(normalized_shape)
    return _layer_calls.layer_norm(input, shape, weight, bias, eps, out_dtype)


@_overridable
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Divides by the root mean square over the last dimensions. `eps=None` is the machine epsilon
    of float32, or of float64 for a float64 input."""
    shape = _layer_calls.as_shape(normalized_shape)
    return _layer_calls.rms_norm(input, shape, weight, eps, out_dtype)


@_overridable
def layer_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Layer norm over dimension 1 at every position, for any rank from 3. Keeps the layout."""
    return _layer_calls.layer_norm(input, None, weight, bias, eps, out_dtype)


@_overridable
def rms_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: OutDtype = None,
) -> Tensor:
    """RMS norm over dimension 1 at every position, for any rank from 3. Keeps the layout."""
    return _layer_calls.rms_norm(input, None, weight, eps, out_dtype)
