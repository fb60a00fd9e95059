"""Layer and RMS norm on checked arguments: one call, with its gradients."""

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

_forward = ops.layer_norm_eager.default._op
_traced_forward = ops.layer_norm.default
_backward = ops.layer_norm_backward.default

CHANNELS = 0


class LayerNorm(NamedTuple):
    dimensions: int  # how many trailing ones are normalized, or CHANNELS for dimension 1
    centred: bool
    eps: float
    dtype: torch.dtype  # of the result


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: LayerNorm) -> Tensor:
    """Weight and bias are flat."""
    dimensions, centred, eps, dtype = norm
    options = (dimensions, centred, eps, dtype is not x.dtype)
    way = route(x)
    if way is EAGER:
        if needs_gradients(x, weight, bias):
            y = _apply_eager(x, weight, bias, options)
        else:
            y = call(_forward, x, weight, bias, *options)[0]
    elif way is TRACED:
        y = _traced_forward(x, weight, bias, *options)[0]
    else:
        y = _reference.layer_norm(x, weight, bias, dimensions, centred, eps)
    return y if y.dtype is dtype else y.to(dtype)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if differentiated_again():
        x, weight, _ = ctx.saved_tensors
        dimensions, centred = ctx.options
        gradients = _reference.layer_norm_backward(dy, x, weight, dimensions, centred, ctx.eps)
        return in_own_dtypes(ctx, x, gradients)
    needs = (ctx.needs_input_grad[0], *wanted_dtypes(ctx))
    return call(_backward, dy, *ctx.saved_tensors, *ctx.options, *needs)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]
    ) -> Tensor:
        y, statistics = call(_forward, x, weight, bias, *options)
        save(ctx, (x, weight, bias), statistics, options[:2], options[2])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, dy), None)


_apply_eager = direct_apply(_Eager)


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, dimensions, centred, eps, _ = inputs
    ctx.mark_non_differentiable(output[1])
    save(ctx, (x, weight, bias), output[1], (dimensions, centred), eps)


def _backward_traced(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, dy) + (None,) * 4


torch.library.register_autograd(
    _traced_forward, _backward_traced, setup_context=_save_traced, lib=library
)
