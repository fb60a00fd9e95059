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

_ORDINARY = (Tensor, torch.nn.Parameter)
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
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


def is_ordinary(x: Any, weight: Any, bias: Any, dimension: int) -> bool:
    """Whether these would pass every check and be routed to EAGER, with x's dtype as the result's.

    It is the commonest call in as few steps as can be, since on a small tensor the checks take
    longer than the kernel. `dimension` is x's that the parameters lie along.
    """
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(weight) not in _ORDINARY:
        return False
    dtype, shape = weight.dtype, weight.shape
    if bias is not None and not (
        type(bias) in _ORDINARY and bias.dtype is dtype and bias.shape == shape
    ):
        return False
    if x.is_cpu:
        placed = weight.is_cpu and (bias is None or bias.is_cpu) and _native.cpu_problem is None
    else:
        device = x.device
        placed = weight.device == device and (bias is None or bias.device == device)
        placed = placed and not torch.is_autocast_enabled("cuda") and _native.has_kernels(device)
    return (
        placed
        and x.dtype in _KERNEL_DTYPES
        and (dtype is x.dtype or dtype is torch.float32)
        and x.layout is torch.strided
        and not x.is_nested
        and x.dim() >= 2
        and shape == (x.shape[dimension],)
        and not (transformed() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
    )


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
