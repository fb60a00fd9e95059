"""The native operators' schemas, and what they return for tensors without data.

`torch.ops.fastnorm` is private: it may change with any release. csrc/bindings documents each one.
"""

import math
from typing import Any

import torch
from torch import Tensor

_LAYER_NORM = (
    "(Tensor x, Tensor? weight, Tensor? bias, int dimensions, bool centred, float eps, "
    "bool float_output) -> (Tensor, Tensor)"
)

SCHEMAS = {
    "channel_norm": "(Tensor x, Tensor? weight, Tensor? bias, Tensor? running_mean, "
    "Tensor? running_var, SymInt groups, bool across_batch, float eps, bool float_output) "
    "-> (Tensor, Tensor)",
    "channel_norm_": "(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, Tensor? batches, Tensor? gathered, SymInt groups, bool across_batch, "
    "bool frozen, float momentum, float eps, bool float_output) -> (Tensor, Tensor)",
    "channel_moments": "(Tensor x, SymInt groups) -> Tensor",
    "channel_norm_backward": "(Tensor dy, Tensor x, Tensor? weight, Tensor statistics, "
    "Tensor? total_sums, SymInt groups, bool across_batch, bool frozen, bool needs_dx, "
    "ScalarType? dweight_dtype, ScalarType? dbias_dtype, bool needs_local_sums) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "layer_norm": _LAYER_NORM,
    "layer_norm_eager": _LAYER_NORM,
    "layer_norm_backward": "(Tensor dy, Tensor x, Tensor? weight, Tensor statistics, "
    "int dimensions, bool centred, bool needs_dx, ScalarType? dweight_dtype, "
    "ScalarType? dbias_dtype) -> (Tensor, Tensor, Tensor)",
}

library = torch.library.Library("fastnorm", "DEF")
for _name, _schema in SCHEMAS.items():
    library.define(_name + _schema, tags=(torch.Tag.needs_exact_strides,))

ops: Any = torch.ops.fastnorm


def _empty_like_channel_input(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Follows dense_channel_strides in csrc/bindings/layouts.cpp."""
    sizes, strides = x.shape, x.stride()
    positions = range(2, x.dim())
    innermost = (
        sizes[1] != 1
        and strides[1] != 0
        and all(sizes[i] == 1 or strides[i] > strides[1] for i in positions)
    )
    order = [0, *positions, 1] if innermost else [0, 1, *positions]
    dense = torch.empty_permuted(sizes, order, dtype=dtype, device=x.device)
    same = all(sizes[i] == 1 or strides[i] == dense.stride(i) for i in order)
    return x.new_empty_strided(sizes, strides, dtype=dtype) if same else dense


def _channel_results(
    x: Tensor, groups: int, across_batch: bool, float_output: bool
) -> tuple[Tensor, Tensor]:
    y = _empty_like_channel_input(x, torch.float32 if float_output else x.dtype)
    return y, x.new_empty((1 if across_batch else x.shape[0], groups, 4), dtype=torch.float32)


@torch.library.register_fake("fastnorm::channel_norm", lib=library)
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, groups, across_batch, _eps, float_output = arguments
    return _channel_results(x, groups, across_batch, float_output)


@torch.library.register_fake("fastnorm::channel_norm_", lib=library)
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, groups, across_batch, _frozen, _momentum, _eps, float_output = arguments
    return _channel_results(x, groups, across_batch, float_output)


@torch.library.register_fake("fastnorm::channel_moments", lib=library)
def _(x: Tensor, groups: int) -> Tensor:
    return x.new_empty((groups, 4), dtype=torch.float32)


@torch.library.register_fake("fastnorm::channel_norm_backward", lib=library)
def _(dy: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, needs_dx, dweight_dtype, dbias_dtype, needs_local_sums = arguments
    channels = x.shape[1]
    return (
        _empty_like_channel_input(x, x.dtype) if needs_dx else None,
        x.new_empty(channels, dtype=dweight_dtype) if dweight_dtype else None,
        x.new_empty(channels, dtype=dbias_dtype) if dbias_dtype else None,
        x.new_empty((channels + 1, 2), dtype=torch.float32) if needs_local_sums else None,
    )


def _empty_like_layer_input(x: Tensor, dimensions: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype) if dimensions else _empty_like_channel_input(x, dtype)


def _layer_results(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, dimensions, _centred, _eps, float_output = arguments
    y = _empty_like_layer_input(x, dimensions, torch.float32 if float_output else x.dtype)
    others = x.shape[:-dimensions] if dimensions else (x.shape[0], *x.shape[2:])
    return y, x.new_empty((math.prod(others), 4), dtype=torch.float32)


for _name in ("layer_norm", "layer_norm_eager"):
    torch.library.register_fake(f"fastnorm::{_name}", _layer_results, lib=library)


@torch.library.register_fake("fastnorm::layer_norm_backward", lib=library)
def _(dy: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, dimensions, _centred, needs_dx, dweight_dtype, dbias_dtype = arguments
    width = math.prod(x.shape[-dimensions:]) if dimensions else x.shape[1]
    return (
        _empty_like_layer_input(x, dimensions, x.dtype) if needs_dx else None,
        x.new_empty(width, dtype=dweight_dtype) if dweight_dtype else None,
        x.new_empty(width, dtype=dbias_dtype) if dbias_dtype else None,
    )
