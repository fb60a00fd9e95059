"""A norm and the modules after it, as one call wherever nobody can tell the difference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Proxy

from fastnorm import _activations
from fastnorm._ops.route import recorded
from fastnorm.modules._base import Norm, is_unobserved

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish)
_FORWARDS = {kind: kind.forward for kind in (nn.Identity, *_DROPOUTS, *_ACTIVATIONS)}


def _is_stock(module: Any) -> bool:
    kind = type(module)
    return kind in _FORWARDS and kind.forward is _FORWARDS[kind] and is_unobserved(module)


def may_pass_through(module: Any) -> bool:
    return module is None or type(module) is nn.Identity or type(module) in _DROPOUTS


def _passes_through(module: Any) -> bool:
    if module is None:
        return True
    if not (may_pass_through(module) and _is_stock(module)):
        return False
    return type(module) is nn.Identity or not module.training or module.p == 0


def is_one_activation(modules: Sequence[Any]) -> bool:
    """Whether the last is an activation that the kernels know, and the others do nothing."""
    if _activations.of_module(modules[-1]) is None or not _is_stock(modules[-1]):
        return False
    return all(_passes_through(module) for module in modules[:-1])


def is_traced(input: Any) -> bool:
    """Tracers are shown each module, under the name that it has in the stock model."""
    return isinstance(input, Proxy) or recorded()


def run_each(modules: Sequence[Any], x: Any) -> Any:
    for module in modules:
        if module is not None:
            x = module(x)
    return x


class Site(NamedTuple):
    norm: Any
    following: tuple[Any, ...]  # ends in the activation; others may be None
    besides: str = ""  # what else the call takes in, in words

    def fuses(self) -> bool:
        norm = self.norm
        return (
            isinstance(norm, Norm) and norm._takes_keywords() and is_one_activation(self.following)
        )

    def run(self, x: Any) -> Any:
        if self.fuses() and isinstance(x, Tensor):
            return self.norm(x, activation=self.following[-1])
        return run_each(self.following, self.norm(x))
