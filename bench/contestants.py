"""The implementations that are compared, each as a function from named tensors to the result."""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from bench import fusion
from bench.cases import Workload
from bench.norms import NORMS, Tensors

Contestant = Callable[[Tensors], fusion.Outputs]


def _with_fusion(norm: Callable[[Tensors, int], Tensor], workload: Workload) -> Contestant:
    groups, activation = workload.groups, fusion.activation_of(workload.fusion)
    return lambda t: fusion.separately(lambda inner: norm(inner, groups), t, activation)


def ours(workload: Workload) -> Contestant:
    norm, groups = NORMS[workload.norm], workload.groups
    activation = fusion.activation_of(workload.fusion)
    extra = fusion.extra_shapes(workload.fusion, workload.shape, norm.over_channels)
    names = [name for name in extra if name not in ("residual", "dtotal")]

    def call(t: Tensors) -> fusion.Outputs:
        fused = {name: t[name] for name in names}
        if "residual" not in t:
            return (norm.ours(t, groups, activation=activation, **fused),)
        if not norm.over_channels:
            return norm.ours(t, groups, residual=t["residual"], activation=activation, **fused)
        total = t["x"] + t["residual"]
        return norm.ours({**t, "x": total}, groups, activation=activation, **fused), total

    return call


def stock(workload: Workload) -> Contestant:
    return _with_fusion(NORMS[workload.norm].stock, workload)


def compiled(workload: Workload) -> Contestant:
    torch.compiler.reset()  # or it would run into its limit on recompilation
    return torch.compile(stock(workload), dynamic=False, fullgraph=True)


@functools.cache
def _apex_group_module(groups: int, channels: int) -> torch.nn.Module:
    from apex.contrib.group_norm import GroupNorm

    return GroupNorm(groups, channels)


def _apex_group(t: Tensors, groups: int) -> Tensor:
    module = _apex_group_module(groups, t["x"].shape[1])
    return torch.func.functional_call(module, {"weight": t["weight"], "bias": t["bias"]}, t["x"])


def _liger_group(t: Tensors, groups: int) -> Tensor:
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    x = t["x"]
    return LigerGroupNormFunction.apply(x, t["weight"], t["bias"], x.shape[1], groups, 1e-5)


def _apex_layer(t: Tensors, groups: int) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_layer_norm_affine

    return fused_layer_norm_affine(t["x"], t["weight"], t["bias"], t["weight"].shape, 1e-5)


def _apex_rms(t: Tensors, groups: int) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(t["x"], t["weight"], t["weight"].shape, 1e-5)


def _liger_layer(t: Tensors, groups: int) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(t["x"], t["weight"], t["bias"], 1e-5)


def _liger_rms(t: Tensors, groups: int) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    offset, casting, overwrites_dy = 0.0, "llama", False
    return LigerRMSNormFunction.apply(t["x"], t["weight"], 1e-5, offset, casting, overwrites_dy)


def _quack_rms(t: Tensors, groups: int) -> Tensor:
    from quack.rmsnorm import rmsnorm

    return rmsnorm(t["x"], t["weight"], eps=1e-5)


# By norm and package. All of them are for CUDA.
_OTHERS: dict[str, dict[str, Callable[[Tensors, int], Tensor]]] = {
    "group": {"apex": _apex_group, "liger_kernel": _liger_group},
    "layer": {"apex": _apex_layer, "liger_kernel": _liger_layer},
    "rms": {"apex": _apex_rms, "liger_kernel": _liger_rms, "quack": _quack_rms},
}


def others(workload: Workload) -> dict[str, Contestant]:
    """Those of the other kernel packages that are installed."""
    known = _OTHERS.get(workload.norm, {})
    return {name: _with_fusion(norm, workload) for name, norm in known.items() if find_spec(name)}
