from typing import Any

from torch import Tensor, distributed, nn

from fastnorm import _channel_calls
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm, borrowed, in_suggested_format
from fastnorm.modules.batch import tracking_of

_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class SyncBatchNorm(Norm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` with one collective in each direction, on CUDA and on the CPU.

    Processes may hold batches of different sizes, or empty ones.
    """

    _stock_forward = borrowed(nn.SyncBatchNorm.forward)

    def _stock_strides(self, input: Tensor, y: Tensor) -> Tensor:
        return in_suggested_format(input, y)

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)
        return _channel_calls.batch_norm(
            input, self.weight, self.bias, self.eps, tracking_of(self), fusion, self._peers()
        )

    def _peers(self) -> Any:
        """The process group that shares the batch, or None if this process is on its own."""
        if not (self.training and distributed.is_available() and distributed.is_initialized()):
            return None
        group = self.process_group or distributed.group.WORLD
        return group if distributed.get_world_size(group) > 1 else None

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces every BatchNorm in `module`, stock or fastnorm's, and returns the result.

        Parameters and buffers are handed over, not copied. A layer that is used in several places
        stays one layer.
        """
        converted: dict[nn.Module, nn.Module] = {}

        def convert(old: nn.Module) -> nn.Module:
            if old not in converted:
                is_batch_norm = isinstance(old, nn.modules.batchnorm._BatchNorm)
                converted[old] = new = cls._like(old, process_group) if is_batch_norm else old
                for name, child in list(old._modules.items()):
                    new.add_module(name, None if child is None else convert(child))
            return converted[old]

        return convert(module)

    @classmethod
    def _like(cls, old: Any, process_group: Any) -> "SyncBatchNorm":
        options = (old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats)
        new = cls(*options, process_group, device="meta")
        for name in _STATE:
            setattr(new, name, getattr(old, name))
        if hasattr(old, "qconfig"):
            new.qconfig = old.qconfig
        return new.train(old.training)
