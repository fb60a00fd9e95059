from typing import Any

import torch
from torch import Tensor, nn

from fastnorm import _activations
from fastnorm.modules._base import Norm, borrowed, is_patched
from fastnorm.modules._sites import Site, is_traced, may_pass_through


def activation_after(modules: list[Any], index: int) -> tuple[Any, ...]:
    """The modules after this one up to an activation, if those before it may do nothing."""
    end = index + 1
    while end < len(modules) and may_pass_through(modules[end]):
        end += 1
    found = end < len(modules) and _activations.of_module(modules[end]) is not None
    return tuple(modules[index + 1 : end + 1]) if found else ()


class Sequential(nn.Sequential):
    """An `nn.Sequential` that runs a fastnorm layer and the activation after it as one call.

    An identity or an idle dropout may stand between them. They run as separate calls whenever one
    of them has a hook or a `forward` of its own.
    """

    __jit_ignored_attributes__ = ("_conversion",)

    _stock_forward = borrowed(nn.Sequential.forward)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return Sequential._run(self, input)
        return self._stock_forward(input)

    def _sites(self) -> dict[int, Site]:
        modules = list(self)
        found = (
            (i, activation_after(modules, i)) for i, m in enumerate(modules) if isinstance(m, Norm)
        )
        return {i: Site(modules[i], following) for i, following in found if following}

    def _run(self, input: Any) -> Any:
        if not isinstance(self, Sequential):  # see Norm._run
            return type(self).forward(self, input)
        if "_conversion" in self.__dict__ and is_patched(self):
            return type(self)._original.forward(self, input)  # type: ignore[attr-defined]
        sites = {} if is_traced(input) else self._sites()
        done = 0
        for i, module in enumerate(self):
            if i in sites:
                input, done = sites[i].run(input), i + 1 + len(sites[i].following)
            elif i >= done:
                input = module(input)
        return input
