"""Fused normalization kernels for PyTorch, behind drop-in modules."""

from fastnorm import functional
from fastnorm._version import __version__
from fastnorm.modules import GroupNorm

__all__ = ["GroupNorm", "__version__", "functional"]
