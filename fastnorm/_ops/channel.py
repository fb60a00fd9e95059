"""Group, batch, instance and all norm on checked arguments: one call, with its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastnorm import _reference
from fastnorm._ops.gradients import (
    differentiated_again,
    in_own_dtypes,
    needs_gradients,
    save,
    wanted_dtypes,
)
from fastnorm._ops.route import EAGER, TRACED, call, direct_apply, route
from fastnorm._ops.schemas import library, ops

_forward = ops.channel_norm_.default._op
_pure_forward = ops.channel_norm.default
_backward = ops.channel_norm_backward.default


class Running(NamedTuple):
    """Running statistics, one per group."""

    mean: Tensor
    variance: Tensor
    frozen: bool  # they are used, not updated
    momentum: float
    batches: Tensor | None = None  # seen so far; if given, the average is cumulative


class ChannelNorm(NamedTuple):
    groups: int
    across_batch: bool
    eps: float
    dtype: torch.dtype  # of the result
    running: Running | None = None


def channel_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: ChannelNorm
) -> Tensor:
    way = route(x)
    if way is EAGER:
        if needs_gradients(x, weight, bias):
            y = _apply_eager(x, weight, bias, norm)
        else:
            y = run_forward(x, weight, bias, norm)[0]
    elif way is TRACED:
        y = _traced(x, weight, bias, norm)
    else:
        y = plain(x, weight, bias, norm)
    return y if y.dtype is norm.dtype else y.to(norm.dtype)


def run_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: ChannelNorm,
    gathered: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns y, in x's dtype or float32, and the statistics."""
    groups, across_batch, eps, dtype, running = norm
    mean, variance, frozen, momentum, batches = running or (None, None, False, 0.0, None)
    tensors = (x, weight, bias, mean, variance, batches, gathered)
    options = (groups, across_batch, frozen, momentum, eps, dtype is not x.dtype)
    return call(_forward, *tensors, *options)


def plain_gradients(
    ctx: Any, dy: Tensor, gather: _reference.Gather | None = None
) -> tuple[Tensor | None, ...]:
    x, weight, statistics = ctx.saved_tensors
    groups, across_batch, frozen = ctx.options
    if frozen:
        centred = _reference.centre_on(x, statistics[0, :, 0], statistics[0, :, 3])
    else:
        centred = _reference.centre(x, groups, across_batch, gather)
    gradients = _reference.channel_norm_backward(
        dy, centred, weight, ctx.eps, across_batch, frozen, gather
    )
    return in_own_dtypes(ctx, x, gradients)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if differentiated_again():
        return plain_gradients(ctx, dy)
    needs = (ctx.needs_input_grad[0], *wanted_dtypes(ctx), False)
    return call(_backward, dy, *ctx.saved_tensors, None, *ctx.options, *needs)[:3]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: ChannelNorm
    ) -> Tensor:
        y, statistics = run_forward(x, weight, bias, norm)
        frozen = norm.running is not None and norm.running.frozen
        save(ctx, (x, weight, bias), statistics, (norm.groups, norm.across_batch, frozen), norm.eps)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, dy), None)


_apply_eager = direct_apply(_Eager)


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, mean, _, groups, across_batch, eps, _ = inputs
    ctx.mark_non_differentiable(output[1])
    save(ctx, (x, weight, bias), output[1], (groups, across_batch, mean is not None), eps)


def _backward_traced(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, dy) + (None,) * 6


torch.library.register_autograd(
    _pure_forward, _backward_traced, setup_context=_save_traced, lib=library
)


def _traced(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: ChannelNorm) -> Tensor:
    groups, across_batch, eps, dtype, running = norm
    given = (running.mean, running.variance) if running and running.frozen else (None, None)
    y, statistics = _pure_forward(
        x, weight, bias, *given, groups, across_batch, eps, dtype is not x.dtype
    )
    if running and not running.frozen and x.numel() > 0:
        count = x.numel() // (statistics.shape[0] * groups)
        _update(running, statistics[..., 0], statistics[..., 3], count)
    return y


def plain(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: ChannelNorm,
    gather: _reference.Gather | None = None,
) -> Tensor:
    running = norm.running
    if running and running.frozen:
        centred = _reference.centre_on(x, running.mean, running.variance)
    else:
        centred = _reference.centre(x, norm.groups, norm.across_batch, gather)
        if running and (gather or x.numel() > 0):
            _update(running, centred.mean.flatten(1), centred.variance.flatten(1), centred.values)
    return _reference.channel_norm(centred, weight, bias, norm.eps)


def _update(running: Running, mean: Tensor, variance: Tensor, count: Tensor | int) -> None:
    """`Running::update` of csrc/core/combine.h, for statistics of shape [sets, groups]."""
    mean, variance = mean.detach().mean(0), variance.detach().mean(0)
    share: Tensor | float = running.momentum
    if running.batches is not None:
        share = 1 / (running.batches + 1).to(mean.dtype)
    if isinstance(count, Tensor):
        share = share * (count > 0).to(mean.dtype)
    unbiased = variance * (count / _reference.at_least_one(count - 1))
    for old, new in ((running.mean, mean), (running.variance, unbiased)):
        old.detach().copy_((1 - share) * old.detach().to(new.dtype) + share * new)
