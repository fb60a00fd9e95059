"""The base of a library's norm layer once it is converted."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastnorm import _arguments, _sharded
from fastnorm._convert.recipes import REGISTERED, Recipe, parameter_shape
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm, in_suggested_format, is_patched
from fastnorm.modules._sites import is_one_activation, run_each

# The children of timm's norm-act layers, in the order in which they follow the norm.
TAIL = ("drop", "act")


def tail_of(module: torch.nn.Module) -> list[Any]:
    return [module._modules[name] for name in TAIL if name in module._modules]


def dtypes_of(module: torch.nn.Module, x: Tensor, autocast: bool) -> tuple[Any, ...]:
    """What the result's dtype can depend on."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return (x.dtype, autocast, *[tensor.dtype for tensor in tensors if tensor is not None])


class ConvertedNorm(Norm):
    """Runs the recipe on the kinds of input that were checked, and the library's code on others."""

    _original: Any
    _recipe: Recipe | None

    def _takes_keywords(self) -> bool:
        return super()._takes_keywords() and not tail_of(self)

    def _by_original(self, x: Tensor) -> Tensor:
        return type(self)._original.forward(self, x)

    def _checked_dtype(self, x: Any) -> torch.dtype | None:
        """The dtype of the library's result, or None if the recipe is not known to apply."""
        recipe = type(self)._recipe
        conversion: Any = self._conversion
        if conversion is None or recipe is None or is_patched(self):
            return None
        if not isinstance(x, Tensor) or x.is_nested or x.dim() not in conversion["ranks"]:
            return None
        if "parametrizations" in self._modules or x.numel() == 0:
            return None
        shape = None if recipe.name == REGISTERED else parameter_shape(self)
        if shape and (x.shape[-len(shape) :] if recipe.over_rows else x.shape[1:2]) != shape:
            return None
        return conversion["dtypes"].get(dtypes_of(self, x, _arguments.autocasts_to_float32(x)))

    def _default_dtype(self, input: Tensor) -> Any:
        return self._checked_dtype(input)

    def _as_fx_node(self, input: Proxy, fusion: Fusion) -> Any:
        return self._unfused(self._by_original, input, fusion)  # type: ignore[arg-type]

    def _stock_strides(self, input: Tensor, y: Tensor) -> Tensor:
        conversion: Any = self._conversion
        if conversion["strides"] == "elementwise":
            return y if input.is_contiguous() else torch.empty_like(input, dtype=y.dtype).copy_(y)
        if conversion["strides"] == "contiguous" or (
            isinstance(self, torch.nn.GroupNorm) and not input.is_cpu
        ):
            return y.contiguous()
        return in_suggested_format(input, y) if conversion["strides"] == "suggested" else y

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        dtype, tail = self._checked_dtype(input), tail_of(self)
        has_keywords = fusion.has_tensors() or fusion.activation is not None
        if dtype is None or (tail and has_keywords):
            return self._unfused(self._by_original, input, fusion)
        conversion: Any = self._conversion
        if fusion.out_dtype is None:
            added = [tensor.dtype for tensor in fusion[:4] if isinstance(tensor, Tensor)]
            fusion = Fusion(*fusion[:5], functools.reduce(torch.promote_types, added, dtype))
        if conversion["strides"] == "channels_last" and not _sharded.is_sharded(input):
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        if tail and conversion["fuse"] and is_one_activation(tail):
            fusion, tail = Fusion(*fusion[:4], tail[-1], fusion.out_dtype), []
        recipe: Any = type(self)._recipe
        return run_each(tail, recipe.normalize(self, input, fusion))
