"""Chooses, per call, the cheapest implementation that whatever is watching can understand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastnorm import _native

# The operator that updates in place, under a plain autograd.Function: the least overhead.
EAGER = "eager"
# The operator without side effects, with registered autograd: for compile, export and modes.
TRACED = "traced"
# Plain PyTorch.
REFERENCE = "reference"

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def transformed() -> bool:
    """Whether tensors may carry tangents or batch dimensions that an operator would drop."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _exporting() -> bool:
    # Some releases of Dynamo take the public is_exporting() to be true under torch.compile too.
    return torch.compiler._is_exporting_flag


_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def recorded() -> bool:
    """Whether operators are being written down for a program that may run without fastnorm."""
    return torch.jit.is_tracing() or _exporting()


def route(operands: Sequence[Any]) -> str:
    x = operands[0]
    if x.dtype is torch.float64 or transformed() or recorded():
        return REFERENCE
    if not (x.is_cpu and _native.cpu_problem is None) and not _native.has_kernels(x.device):
        return REFERENCE
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0:
        return TRACED
    for tensor in operands:
        if tensor is not None and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return REFERENCE
    return EAGER


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for transforms, which `route` has already ruled out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def call(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a native operator, restoring the exception type that programs catch to retry."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if "fastnorm: out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise
