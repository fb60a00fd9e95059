from typing import Any

from torch import nn

from fastnorm.modules._sites import is_plain_activation, takes_keywords


class Sequential(nn.Sequential):
    """An `nn.Sequential` that runs a fastnorm layer and the activation after it as one call.

    A pair runs as two calls whenever either has a hook or a `forward` of its own.
    """

    def forward(self, input: Any) -> Any:
        modules = list(self)
        done = -1
        for i, module in enumerate(modules):
            if i == done:
                continue
            following = modules[i + 1] if i + 1 < len(modules) else None
            if takes_keywords(module) and is_plain_activation(following):
                input, done = module(input, activation=following), i + 1
            else:
                input = module(input)
        return input
