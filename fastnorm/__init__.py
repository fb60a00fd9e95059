"""Fused normalization kernels for PyTorch, behind drop-in modules."""

from fastnorm import functional
from fastnorm._version import __version__
from fastnorm.modules import (
    AllNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
    RMSNorm2d,
    SyncBatchNorm,
)

__all__ = [
    "AllNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "RMSNorm2d",
    "SyncBatchNorm",
    "__version__",
    "functional",
]
