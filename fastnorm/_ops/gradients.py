"""What every norm's autograd rule is made of."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastnorm._ops.route import transformed

Gradients = tuple[Tensor | None, ...]


def needs_gradients(operands: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for tensor in operands:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def differentiated_again() -> bool:
    return torch.is_grad_enabled() or transformed()


def bias_or_zeros(kept: Tensor | None, dtype: torch.dtype | None, x: Tensor, length: int) -> Any:
    """Where the bias was not kept, no gradient depends on its value."""
    if kept is not None or dtype is None:
        return kept
    return torch.zeros(length, dtype=dtype, device=x.device, requires_grad=True)


def through_formula(
    formula: Callable[..., Tensor], operands: Sequence[Any], needs: Sequence[bool], dy: Tensor
) -> Gradients:
    """The operands' gradients by way of plain operations, which can be differentiated in turn."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias stops the gradient at its operand, even if that was computed from another.
        aliases = [t.view_as(t) if need else t for t, need in zip(operands, needs, strict=True)]
        y = formula(*aliases)
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(y, wanted, dy.to(y.dtype), create_graph=again) if wanted else ()
    )
    return tuple(next(found) if need else None for need in needs)
