"""The norms as functions, with the signatures of `torch.nn.functional`."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from fastnorm import _arguments
from fastnorm._arguments import OutDtype
from fastnorm._ops.channel import ChannelNorm, channel_norm

__all__ = ["group_norm"]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: OutDtype = None,
) -> Tensor:
    """Normalizes each sample's groups of channels, as `torch.nn.functional.group_norm` does.

    `out_dtype` is a dtype, `"input"`, or `None` for stock's choice: the input's dtype, and float32
    under CUDA autocast.
    """
    if has_torch_function_variadic(input, weight, bias):
        arguments = (input, num_groups, weight, bias, eps)
        return handle_torch_function(
            group_norm, (input, weight, bias), *arguments, out_dtype=out_dtype
        )
    _arguments.check_input(input)
    shape = input.shape
    if len(shape) < 2:
        raise RuntimeError(f"input has shape {list(shape)}, expected at least 2 dimensions")
    channels = shape[1]
    groups = _arguments.as_groups(num_groups, channels)
    elements = input.numel()
    if elements == groups:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(shape)} "
            f"with num_groups={groups}"
        )
    if elements == 0 and any(size == 0 for size in shape[1:]):
        raise RuntimeError(f"input has shape {list(shape)}, expected only the batch to be empty")
    if weight is not None:
        _arguments.check_vector(weight, "weight", input, channels, "channel")
    if bias is not None:
        _arguments.check_vector(bias, "bias", input, channels, "channel")
    autocast = _arguments.autocasts_to_float32(input)
    _arguments.check_dtypes(input, autocast, weight=weight, bias=bias)
    dtype = _arguments.output_dtype(out_dtype, input, torch.float32 if autocast else input.dtype)
    norm = ChannelNorm(groups, False, _arguments.as_float(eps, "eps"), dtype)
    return channel_norm(input, weight, bias, norm)
