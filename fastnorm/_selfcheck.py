"""Runs every kernel of a device and compares it with the formulas in float64."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastnorm import _activations, _native, functional

# As max |error| / max |reference|.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class _Problem(NamedTuple):
    name: str
    shape: tuple[int, ...]
    call: Callable[..., Tensor]  # of x, weight, bias and the keywords
    activation: str | None = None
    fused: tuple[str, ...] = ()  # the keywords that are tensors
    rows: bool = False
    plan: str | None = None  # on CUDA, in place of the chosen one


def _group(x: Tensor, weight: Tensor, bias: Tensor, **keywords: Any) -> Tensor:
    return functional.group_norm(x, 2, weight, bias, **keywords)


def _batch(x: Tensor, weight: Tensor, bias: Tensor, **keywords: Any) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, True, **keywords)


def _instance_then_frozen(x: Tensor, weight: Tensor, bias: Tensor, **keywords: Any) -> Tensor:
    """Normalizes with running statistics that have just been set to the samples' average."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = x.new_ones((2, x.shape[1]), dtype=dtype)
    functional.instance_norm(x.detach(), mean, variance, momentum=1.0)
    return functional.batch_norm(x, mean, variance, weight, bias, **keywords)


def _rms(x: Tensor, weight: Tensor, bias: Tensor, **keywords: Any) -> Tensor:
    return functional.rms_norm_2d(x, weight, 1e-5, **keywords)


def _added(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, **keywords: Any) -> Tensor:
    return functional.add_layer_norm(x, residual, x.shape[-1:], weight, bias, **keywords)[0]


def _problems() -> Iterator[_Problem]:
    everything = ("pre_bias", "scale", "shift", "post_add")
    # Statistics that fit in a block and in a cluster, and then split; in whole vectors and not.
    for shape in ((3, 16, 4, 8), (3, 6, 5, 7), (1, 16, 64, 128)):
        yield _Problem("group_norm", shape, _group)
    for shape in ((3, 6, 5, 7), (1, 6, 101, 203)):
        yield _Problem("group_norm", shape, _group, "leaky_relu", everything)
    for shape in ((3, 6, 5, 7), (700, 3, 7, 7)):
        yield _Problem("batch_norm", shape, _batch)
    for shape in ((2, 16, 16, 128), (1, 6, 101, 103)):
        yield _Problem("group_norm", shape, _group, plan="split")
    yield _Problem("batch_norm", (7, 6, 31, 33), _batch, "relu", everything, plan="split")
    yield _Problem("running statistics", (3, 6, 5, 7), _instance_then_frozen)
    for activation in _activations.NAMES:
        yield _Problem("batch_norm", (3, 6, 5, 7), _batch, activation, everything)
    # In channels-last these are rows: narrow, odd, in a cluster and split.
    for shape in ((2, 24, 4, 8), (3, 101, 5, 3), (1, 20001, 1, 3)):
        yield _Problem("layer_norm_2d", shape, functional.layer_norm_2d)
    yield _Problem("layer_norm_2d", (1, 20001, 1, 3), functional.layer_norm_2d, plan="split")
    yield _Problem("layer_norm_2d", (1, 1500, 8, 8), functional.layer_norm_2d)
    yield _Problem("rms_norm_2d", (3, 101, 5, 3), _rms, "gelu")
    for width in (101, 8192, 16384):  # up to the widest for each dtype
        fused = ("residual", "scale", "shift")
        yield _Problem("add_layer_norm", (2, 2, width), _added, "silu", fused, rows=True)


def _operands(problem: _Problem) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    full, along = problem.shape, len(problem.shape) - 1 if problem.rows else 1
    per_sample = tuple(size if i in (0, along) else 1 for i, size in enumerate(full))
    shapes = {"x": full, "weight": (full[along],), "bias": (full[along],), "dy": full}
    shapes |= {n: full if n in ("residual", "post_add") else per_sample for n in problem.fused}
    # Values that all dtypes hold exactly, and their sums too, so that one reference serves all.
    return {n: (torch.randn(s, generator=generator) * 16).round() / 16 for n, s in shapes.items()}


def _results(problem: _Problem, operands: dict[str, Tensor], dy: Tensor) -> dict[str, Tensor]:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
    x, *_ = leaves.values()
    keywords = {name: tensor for name, tensor in leaves.items() if tensor is not x}
    y = problem.call(x, **keywords, activation=problem.activation, out_dtype=dy.dtype)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy, materialize_grads=True)
    return {"y": y.detach()} | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}


def _mismatches(problem: _Problem, device: torch.device) -> Iterator[str | None]:
    """One item per variant of the problem: what is wrong with it, or None."""
    operands = {name: tensor.double() for name, tensor in _operands(problem).items()}
    dy = operands.pop("dy")
    if problem.activation:  # at a kink, the slope depends on the last bit of the input
        z = _results(problem._replace(activation=None), operands, dy)["y"]
        dy = dy.masked_fill((z - z.round()).abs() < 1e-3, 0)
    expected = _results(problem, operands, dy)

    dtypes = [(x, y) for x in TOLERANCES for y in dict.fromkeys((x, torch.float32))]
    layouts = [torch.contiguous_format, torch.channels_last]
    if problem.rows:
        dtypes += [(torch.float32, torch.float16), (torch.float32, torch.bfloat16)]
        del layouts[1]
    for (x_dtype, y_dtype), layout in itertools.product(dtypes, layouts):
        own = {name: tensor.to(device, x_dtype) for name, tensor in operands.items()}
        own["x"] = own["x"].contiguous(memory_format=layout)
        wrong = []
        with _native.cuda_plan(problem.plan):
            results = _results(problem, own, dy.to(device, y_dtype))
        for name, result in results.items():
            size = expected[name].abs().max().clamp(min=1e-30)
            error = float((result.cpu() - expected[name]).abs().max() / size)
            if not error <= TOLERANCES[result.dtype]:
                wrong.append(f"{name} is off by {error:.1e}")
        fusion = "+".join((problem.name, *problem.fused, *filter(None, [problem.activation])))
        variant = f"{fusion} {list(problem.shape)} {x_dtype} to {y_dtype}, {layout}"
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
