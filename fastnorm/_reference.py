"""The formulas in plain PyTorch, differentiable to any order.

They serve float64, devices without kernels, double backward and the `torch.func` transforms. Only
views and elementwise operations touch the input, so its layout carries over to the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastnorm import _activations
from fastnorm._activations import Activation

# Stacks the tensors of the processes that share a batch.
Gather = Callable[[Tensor], Tensor]


class Centred(NamedTuple):
    """An input as [samples, groups, channels of a group, ...], and its statistics to match."""

    deviation: Tensor
    mean: Tensor
    variance: Tensor
    values: Tensor | int  # per statistic


def precise(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def aligned(modifier: Tensor, rank: int, dimensions: int) -> Tensor:
    """A norm over channels, which has 0 `dimensions`, also takes a bare [C] or [N, C]."""
    if dimensions or modifier.dim() == rank:
        return modifier
    return modifier[(..., *[None] * (rank - 2))]


def add_before(x: Tensor, pre_bias: Tensor | None, dimensions: int) -> Tensor:
    if pre_bias is None:
        return x
    return x.to(precise(x.dtype)) + aligned(pre_bias, x.dim(), dimensions)


def finish(
    y: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    post_add: Tensor | None,
    activation: Activation,
    dimensions: int,
) -> Tensor:
    if scale is not None:
        dtype = torch.promote_types(y.dtype, scale.dtype)
        y = y * (1 + aligned(scale, y.dim(), dimensions).to(dtype))
    if shift is not None:
        y = y + aligned(shift, y.dim(), dimensions)
    if post_add is not None:
        y = y + post_add
    return _activations.apply(y, *activation)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.to(precise(x.dtype)).unflatten(1, (groups, x.shape[1] // groups))


def _like(vector: Tensor, grouped: Tensor) -> Tensor:
    """A value per channel or per group, shaped to broadcast."""
    groups = grouped.shape[1]
    ones = (1,) * (grouped.dim() - 3)
    return vector.to(grouped.dtype).reshape(1, groups, vector.shape[0] // groups, *ones)


def _total(grouped: Tensor, across_batch: bool) -> Tensor:
    return grouped.sum([0] * across_batch + list(range(2, grouped.dim())), keepdim=True)


def at_least_one(count: Tensor | int) -> Tensor | int:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def centre(x: Tensor, groups: int, across_batch: bool, gather: Gather | None = None) -> Centred:
    grouped = _grouped(x, groups)
    count = math.prod(grouped.shape[2:]) * (x.shape[0] if across_batch else 1)
    divisor = at_least_one(count)
    # The second step removes the rounding error of the first, which is then a mere constant.
    rough = _total(grouped.detach(), across_batch) / divisor
    near = grouped - rough
    rest = _total(near, across_batch) / divisor
    deviation = near - rest
    squares = _total(deviation * deviation, across_batch)
    if gather is None:
        return Centred(deviation, rough + rest, squares / divisor, count)

    everyone = gather(torch.stack([torch.full_like(rough, count), rough, rest, squares]))
    counts, roughs = everyone[:, :2].detach().unbind(1)
    divisor = at_least_one(counts.sum(0))
    rough = (counts * roughs).sum(0) / divisor
    offsets = (roughs - rough) + everyone[:, 2]
    rest = (counts * offsets).sum(0) / divisor
    variance = (everyone[:, 3] + counts * (offsets - rest).square()).sum(0) / divisor
    return Centred((grouped - rough) - rest, rough + rest, variance, counts.sum(0).flatten()[0])


def centre_on(x: Tensor, mean: Tensor, variance: Tensor) -> Centred:
    """With given statistics, one per group. They are copied, as they may be updated later."""
    grouped = _grouped(x, mean.shape[0])
    mean, variance = (_like(vector.detach().clone(), grouped) for vector in (mean, variance))
    return Centred(grouped - mean, mean, variance, 0)


def channel_norm(
    centred: Centred, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    y = centred.deviation * torch.rsqrt(centred.variance + eps)
    if weight is not None:
        y = y * _like(weight, y)
    if bias is not None:
        y = y + _like(bias, y)
    return y.flatten(1, 2)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dimensions: int,
    centred: bool,
    weight_offset: float,
    eps: float,
) -> Tensor:
    """Over the last `dimensions`, or dimension 1 if that is 0. Weight and bias are flat."""
    span = list(range(x.dim() - dimensions, x.dim())) if dimensions else [1]
    shape = [size if i in span else 1 for i, size in enumerate(x.shape)]
    y = x.to(precise(x.dtype))
    if centred:
        y = y - y.detach().mean(span, keepdim=True)
        y = y - y.mean(span, keepdim=True)
    y = y * torch.rsqrt((y * y).mean(span, keepdim=True) + eps)
    if weight is not None:
        y = y * (weight.to(y.dtype).reshape(shape) + weight_offset)
    if bias is not None:
        y = y + bias.to(y.dtype).reshape(shape)
    return y.contiguous() if dimensions else y
