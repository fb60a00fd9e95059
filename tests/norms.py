"""Each norm under test beside its formula, written out for float64 with no code of the product."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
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


# Every one of these takes an even number of channels.
NORMS = [group(2)]

each_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)
