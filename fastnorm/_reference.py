"""The formulas in plain PyTorch, differentiable to any order.

They serve float64, devices without kernels, double backward and the `torch.func` transforms. Only
views and elementwise operations touch the input, so its layout carries over to the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Stacks the tensors of the processes that share a batch.
Gather = Callable[[Tensor], Tensor]


class Centred(NamedTuple):
    """An input as [samples, groups, channels of a group, ...], and its statistics to match."""

    deviation: Tensor
    mean: Tensor
    variance: Tensor
    values: Tensor | int  # per statistic


def _grouped(x: Tensor, groups: int) -> Tensor:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    return precise.unflatten(1, (groups, x.shape[1] // groups))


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


def channel_norm_backward(
    dy: Tensor,
    centred: Centred,
    weight: Tensor | None,
    eps: float,
    across_batch: bool,
    frozen: bool,
    gather: Gather | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias, in at least float32."""
    inverse_std = torch.rsqrt(centred.variance + eps)
    normalized = centred.deviation * inverse_std
    dy = _grouped(dy, normalized.shape[1])
    flow = dy if weight is None else dy * _like(weight, dy)
    if not frozen:
        sums = torch.stack([_total(flow, across_batch), _total(flow * normalized, across_batch)])
        if gather:
            sums = gather(sums).sum(0)
        flow = flow - (sums[0] + normalized * sums[1]) / centred.values
    others = [0, *range(3, dy.dim())]
    dweight, dbias = (dy * normalized).sum(others), dy.sum(others)
    return (flow * inverse_std).flatten(1, 2), dweight.flatten(), dbias.flatten()


def _layer_terms(
    x: Tensor, dimensions: int, centred: bool, eps: float
) -> tuple[Tensor, Tensor, list[int]]:
    """The normalized input, the inverse standard deviation, and the dimensions that they span."""
    span = list(range(x.dim() - dimensions, x.dim())) if dimensions else [1]
    deviation = x.to(torch.promote_types(x.dtype, torch.float32))
    if centred:
        deviation = deviation - deviation.detach().mean(span, keepdim=True)
        deviation = deviation - deviation.mean(span, keepdim=True)
    inverse_std = torch.rsqrt((deviation * deviation).mean(span, keepdim=True) + eps)
    return deviation * inverse_std, inverse_std, span


def _along(flat: Tensor, like: Tensor, span: list[int]) -> Tensor:
    shape = [size if i in span else 1 for i, size in enumerate(like.shape)]
    return flat.to(like.dtype).reshape(shape)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dimensions: int,
    centred: bool,
    eps: float,
) -> Tensor:
    """Over the last `dimensions`, or dimension 1 if that is 0. Weight and bias are flat."""
    y, _, span = _layer_terms(x, dimensions, centred, eps)
    if weight is not None:
        y = y * _along(weight, y, span)
    if bias is not None:
        y = y + _along(bias, y, span)
    return y.contiguous() if dimensions else y


def layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, dimensions: int, centred: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normalized, inverse_std, span = _layer_terms(x, dimensions, centred, eps)
    dy = dy.to(normalized.dtype)
    flow = dy if weight is None else dy * _along(weight, dy, span)
    dx = flow - normalized * (flow * normalized).mean(span, keepdim=True)
    if centred:
        dx = dx - flow.mean(span, keepdim=True)
    # The extra dimension keeps the list from being empty, which would mean all of them.
    others = [0, *(i + 1 for i in range(x.dim()) if i not in span)]
    dweight, dbias = (terms[None].sum(others).flatten() for terms in (dy * normalized, dy))
    return dx * inverse_std, dweight, dbias
