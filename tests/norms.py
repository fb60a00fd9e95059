"""Each norm under test beside its formula, written out for float64 with no code of the product."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from fastnorm import functional

EPS = 1e-5


@dataclass(frozen=True)
class Norm:
    name: str
    call: Callable  # (x, weight, bias, **keywords)
    normalized: Callable  # (x)
    stock: Callable  # (x, weight, bias)

    def with_call(self, call):
        return replace(self, call=call)

    def parameter_shape(self, shape):
        return (shape[1],)

    def formula(self, x, weight, bias):
        y = self.normalized(x)
        per_channel = (-1, *[1] * (x.dim() - 2))
        if weight is not None:
            y = y * weight.reshape(per_channel)
        return y if bias is None else y + bias.reshape(per_channel)


def standardize(x, dims):
    deviation = x - x.mean(dims, keepdim=True)
    return deviation / (deviation.square().mean(dims, keepdim=True) + EPS).sqrt()


def _over_groups(x, groups, dims):
    grouped = x.reshape(x.shape[0], groups, x.shape[1:].numel() // groups)
    return standardize(grouped, dims).reshape(x.shape)


def group(groups):
    return Norm(
        f"group{groups}",
        lambda x, w, b, **keywords: functional.group_norm(x, groups, w, b, EPS, **keywords),
        lambda x: _over_groups(x, groups, [2]),
        lambda x, w, b: F.group_norm(x, groups, w, b, EPS),
    )


def across_batch(groups):
    def call(x, w, b, **keywords):
        return functional.all_norm(x, groups, w, b, EPS, **keywords)

    # It has no namesake, and returns BatchNorm's dtype.
    return Norm(f"all{groups}", call, lambda x: _over_groups(x, groups, [0, 2]), BATCH.stock)


BATCH = Norm(
    "batch",
    lambda x, w, b, **keywords: functional.batch_norm(x, None, None, w, b, True, **keywords),
    lambda x: _over_groups(x, x.shape[1], [0, 2]),
    lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
)

INSTANCE = Norm(
    "instance",
    lambda x, w, b, **keywords: functional.instance_norm(x, weight=w, bias=b, **keywords),
    lambda x: _over_groups(x, x.shape[1], [2]),
    lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
)


def _running(x):
    """The same mean and variance in every dtype."""
    steps = torch.arange(x.shape[1], device=x.device) % 7
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (steps / 4 - 0.5).to(dtype), (steps / 8 + 0.5).to(dtype)


def _with_running(x):
    mean, variance = (vector.reshape(-1, *[1] * (x.dim() - 2)) for vector in _running(x))
    return (x - mean) / (variance + EPS).sqrt()


FROZEN = Norm(
    "frozen",
    lambda x, w, b, **keywords: functional.batch_norm(x, *_running(x), w, b, **keywords),
    _with_running,
    BATCH.stock,
)

# Every one of these takes an even number of channels.
TRAINING = [group(2), BATCH, INSTANCE, across_batch(2)]
NORMS = [*TRAINING, FROZEN]

each_training_norm = pytest.mark.parametrize("norm", TRAINING, ids=lambda norm: norm.name)

each_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)
