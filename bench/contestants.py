"""The implementations that are compared, each as a function from named tensors to the result."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from bench import fusion
from bench.cases import Workload
from bench.norms import NORMS, Tensors

Contestant = Callable[[Tensors], Tensor]


def _with_fusion(norm: Callable[[Tensors, int], Tensor], workload: Workload) -> Contestant:
    groups, activation = workload.groups, fusion.activation_of(workload.fusion)
    return lambda t: fusion.separately(lambda inner: norm(inner, groups), t, activation)


def ours(workload: Workload) -> Contestant:
    return _with_fusion(NORMS[workload.norm].ours, workload)


def stock(workload: Workload) -> Contestant:
    return _with_fusion(NORMS[workload.norm].stock, workload)


def compiled(workload: Workload) -> Contestant:
    torch.compiler.reset()  # or it would run into its limit on recompilation
    return torch.compile(stock(workload), dynamic=False, fullgraph=True)


def _apex_group(t: Tensors, groups: int) -> Tensor:
    from apex.contrib.group_norm.group_norm import cuda_group_norm_nhwc_one_pass

    return cuda_group_norm_nhwc_one_pass(t["x"], groups, t["weight"], t["bias"], 1e-5)


def _liger_group(t: Tensors, groups: int) -> Tensor:
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    x = t["x"]
    return LigerGroupNormFunction.apply(x, t["weight"], t["bias"], x.shape[1], groups, 1e-5)


# By norm and package. All of them are for CUDA.
_OTHERS: dict[str, dict[str, Callable[[Tensors, int], Tensor]]] = {
    "group": {"apex": _apex_group, "liger_kernel": _liger_group},
}


def others(workload: Workload) -> dict[str, Contestant]:
    """Those of the other kernel packages that are installed."""
    known = _OTHERS.get(workload.norm, {})
    return {name: _with_fusion(norm, workload) for name, norm in known.items() if find_spec(name)}
