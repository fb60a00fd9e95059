"""What every norm's autograd rule is made of. The first three inputs are x, weight and bias."""

from typing import Any

import torch
from torch import Tensor

from fastnorm._ops.route import transformed


def needs_gradients(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )


def save(
    ctx: Any,
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
    statistics: Tensor,
    options: tuple[Any, ...],
    eps: float,
) -> None:
    """`options` are what the backward operator needs to know of the norm."""
    x, weight, bias = inputs
    ctx.save_for_backward(x, weight, statistics)
    ctx.options = options
    ctx.eps = eps
    ctx.dtypes = (None if weight is None else weight.dtype, None if bias is None else bias.dtype)


def wanted_dtypes(ctx: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """How the backward operator is asked for the gradients of weight and bias."""
    needs = ctx.needs_input_grad
    return ctx.dtypes[0] if needs[1] else None, ctx.dtypes[1] if needs[2] else None


def differentiated_again() -> bool:
    return torch.is_grad_enabled() or transformed()


def in_own_dtypes(ctx: Any, x: Tensor, gradients: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """The plain formulas' gradients, as autograd asked for them."""
    dtypes = (x.dtype if ctx.needs_input_grad[0] else None, *wanted_dtypes(ctx))
    return tuple(g.to(dtype) if dtype else None for g, dtype in zip(gradients, dtypes, strict=True))
