"""Runs every kernel of a device and compares it with the formulas in float64."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastnorm import _native, functional

# As max |error| / max |reference|.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class _Problem(NamedTuple):
    name: str
    shape: tuple[int, ...]
    call: Callable[..., Tensor]  # of x, weight, bias and out_dtype


def _group(x: Tensor, weight: Tensor, bias: Tensor, out_dtype: torch.dtype) -> Tensor:
    return functional.group_norm(x, 2, weight, bias, out_dtype=out_dtype)


def _batch(x: Tensor, weight: Tensor, bias: Tensor, out_dtype: torch.dtype) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, True, out_dtype=out_dtype)


def _instance_then_frozen(
    x: Tensor, weight: Tensor, bias: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """Normalizes with running statistics that have just been set to the samples' average."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = x.new_ones((2, x.shape[1]), dtype=dtype)
    functional.instance_norm(x.detach(), mean, variance, momentum=1.0)
    return functional.batch_norm(x, mean, variance, weight, bias, out_dtype=out_dtype)


def _layer(x: Tensor, weight: Tensor, bias: Tensor, out_dtype: torch.dtype) -> Tensor:
    return functional.layer_norm_2d(x, weight, bias, out_dtype=out_dtype)


def _rms(x: Tensor, weight: Tensor, bias: Tensor, out_dtype: torch.dtype) -> Tensor:
    return functional.rms_norm_2d(x, weight, 1e-5, out_dtype=out_dtype)


def _problems() -> Iterator[_Problem]:
    # Statistics that fit on chip and ones that do not, in whole vectors and in odd sizes.
    for shape in ((3, 16, 4, 8), (3, 6, 5, 7), (1, 16, 128, 128), (1, 6, 211, 213)):
        yield _Problem("group_norm", shape, _group)
    for shape in ((3, 6, 5, 7), (700, 3, 7, 7)):
        yield _Problem("batch_norm", shape, _batch)
    yield _Problem("running statistics", (3, 6, 5, 7), _instance_then_frozen)
    # In channels-last these are rows: narrow, odd, the widest for each dtype, and split.
    for shape in (
        (2, 24, 4, 8),
        (3, 101, 5, 3),
        (1, 8192, 2, 2),
        (1, 16384, 2, 2),
        (1, 40001, 1, 3),
    ):
        yield _Problem("layer_norm_2d", shape, _layer)
    yield _Problem("rms_norm_2d", (3, 101, 5, 3), _rms)


def _results(problem: _Problem, inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = problem.call(*leaves, dy.dtype)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def _mismatches(problem: _Problem, device: torch.device) -> Iterator[str | None]:
    """One item per variant of the problem: what is wrong with it, or None."""
    generator = torch.Generator().manual_seed(0)
    shapes = (problem.shape, problem.shape[1:2], problem.shape[1:2], problem.shape)
    # Values that all dtypes hold exactly, so that one reference serves them all.
    *inputs, dy = (torch.randn(shape, generator=generator).half().bfloat16() for shape in shapes)
    expected = _results(problem, [tensor.double() for tensor in inputs], dy.double())

    dtypes = [(x, y) for x in TOLERANCES for y in dict.fromkeys((x, torch.float32))]
    layouts = (torch.contiguous_format, torch.channels_last)
    for (x_dtype, y_dtype), layout in itertools.product(dtypes, layouts):
        own = [tensor.to(device, x_dtype) for tensor in inputs]
        own[0] = own[0].contiguous(memory_format=layout)
        results = _results(problem, own, dy.to(device, y_dtype))
        wrong = [
            f"{name} is off by {error:.1e}"
            for name, result, exact in zip(
                ("y", "dx", "dweight", "dbias"), results, expected, strict=True
            )
            if not (
                error := float(
                    (result.cpu() - exact).abs().max() / exact.abs().max().clamp(min=1e-30)
                )
            )
            <= TOLERANCES[result.dtype]
        ]
        variant = f"{problem.name} {list(problem.shape)} {x_dtype} to {y_dtype}, {layout}"
        yield f"{variant}: {', '.join(wrong)}" if wrong else None


def check(device: torch.device) -> bool:
    if reason := _native.device_problem(device):
        print(f"{device}: FAILED, there are no kernels: {reason}")
        return False
    outcomes = [outcome for problem in _problems() for outcome in _mismatches(problem, device)]
    failures = [outcome for outcome in outcomes if outcome]
    for failure in failures:
        print(f"{device}: MISMATCH in {failure}")
    print(f"{device}: {len(outcomes) - len(failures)} of {len(outcomes)} cases match float64")
    return not failures
