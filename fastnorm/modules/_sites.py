"""Whether neighbouring modules can run as one call without anyone being able to tell."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _module

from fastnorm import _activations
from fastnorm.modules._base import Norm, NormOfX

_FORWARDS = (Norm.forward, NormOfX.forward)
_ACTIVATION_FORWARDS = {
    kind: kind.forward for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish)
}


def is_unobserved(module: nn.Module) -> bool:
    """No hook would run around it, and the instance's `forward` is its class's."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def takes_keywords(module: Any) -> bool:
    return isinstance(module, Norm) and type(module).forward in _FORWARDS and is_unobserved(module)


def is_plain_activation(module: Any) -> bool:
    return (
        _activations.of_module(module) is not None
        and type(module).forward is _ACTIVATION_FORWARDS[type(module)]
        and is_unobserved(module)
    )
