"""The places where torch has to be told about fastnorm's layers. Importing this tells it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.ao.quantization import fuser_method_mappings
from torch.nn.parallel import DistributedDataParallel

from fastnorm.modules._base import Norm
from fastnorm.modules.batch import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fastnorm.modules.sync import SyncBatchNorm

_BATCH_NORMS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}


def _admit_to_ddp_on_the_cpu() -> None:
    """DistributedDataParallel refuses any instance of nn.SyncBatchNorm in a CPU model, because
    stock's has no CPU kernels. Its check is kept, but no longer shown fastnorm's layers."""
    check = getattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", None)
    if check is None:
        return

    @functools.wraps(check)
    def check_the_others(self: DistributedDataParallel, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        check(self, nn.ModuleList(x for x in layers if not isinstance(x, SyncBatchNorm)))

    DistributedDataParallel._passing_sync_batchnorm_handle = check_the_others  # type: ignore[method-assign]


def _as_stock(module: nn.Module) -> nn.Module:
    for stock, ours in _BATCH_NORMS.items():
        if type(module) is ours:
            module = copy.copy(module)
            module.__class__ = stock
            vars(module).pop("_conversion", None)
    return module


def _fuse_as_stock(fuser: Callable[..., Any], is_qat: bool, *modules: nn.Module) -> Any:
    return fuser(is_qat, *map(_as_stock, modules))


def _admit_to_folding() -> None:
    """`fuse_modules` looks convolutions and BatchNorms up by their exact types."""
    fusers = getattr(fuser_method_mappings, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {})
    for kinds, fuser in list(fusers.items()):
        ours = tuple(_BATCH_NORMS.get(kind, kind) for kind in kinds)
        fusers.setdefault(ours, functools.partial(_fuse_as_stock, fuser))


def _admit_as_fx_leaves() -> None:
    """Tracers know stock's layers by their package, and neither enter them nor run their hooks."""
    is_leaf = fx.Tracer.is_leaf_module

    @functools.wraps(is_leaf)
    def or_ours(self: fx.Tracer, m: nn.Module, module_qualified_name: str) -> bool:
        is_layer = isinstance(m, Norm) and type(m).__module__.startswith("fastnorm.modules.")
        return is_layer or is_leaf(self, m, module_qualified_name)

    fx.Tracer.is_leaf_module = or_ours  # type: ignore[method-assign]


_admit_as_fx_leaves()
_admit_to_ddp_on_the_cpu()
_admit_to_folding()
