"""How each norm is called, in stock and in fastnorm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastnorm import functional

Tensors = dict[str, Tensor]

# Takes `torch.nn.functional` or `fastnorm.functional`, the tensors and the number of groups.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Norm:
    call: Call
    over_channels: bool = True
    float32_parameters: bool = False  # stock's fastest path, for batch and instance norm

    def stock(self, tensors: Tensors, groups: int) -> Any:
        return self.call(F, tensors, groups)

    def ours(self, tensors: Tensors, groups: int) -> Any:
        return self.call(functional, tensors, groups)


def _group(library: Any, t: Tensors, groups: int) -> Any:
    return library.group_norm(t["x"], groups, t["weight"], t["bias"])


NORMS = {"group": Norm(_group)}
