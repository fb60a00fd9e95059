import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastnorm import functional
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm, borrowed


def _batched(fusion: Fusion, input: Tensor) -> Fusion:
    def lift(value: Any) -> Any:
        return value[None] if isinstance(value, Tensor) and value.dim() == input.dim() else value

    return Fusion(*[lift(value) for value in fusion])


class _InstanceNorm(Norm, nn.modules.instancenorm._InstanceNorm):
    _stock_forward = borrowed(nn.modules.instancenorm._InstanceNorm.forward)

    def _stock_strides(self, input: Tensor, y: Tensor) -> Tensor:
        return y.contiguous()

    def _unfused(self, norm: Callable[[Tensor], Tensor], input: Tensor, fusion: Fusion) -> Tensor:
        if input.dim() != self._get_no_batch_dim():
            return super()._unfused(norm, input, fusion)
        return super()._unfused(norm, input[None], _batched(fusion, input))[0]

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        self._check_input_dim(input)
        unbatched = input.dim() == self._get_no_batch_dim()
        batch = input.unsqueeze(0) if unbatched else input
        if unbatched:
            fusion = _batched(fusion, input)
        if batch.shape[1] != self.num_features:
            problem = (
                f"input of shape {list(input.shape)} has {batch.shape[1]} channels, which does not "
                f"match num_features={self.num_features}"
            )
            if self.affine:
                raise ValueError(problem)
            warnings.warn(f"{problem}; without affine parameters it is not used", stacklevel=2)
        y = functional.instance_norm(
            batch,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
            **fusion._asdict(),
        )
        return y.squeeze(0) if unbatched else y


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on fastnorm's kernels. It keeps a channels-last layout."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on fastnorm's kernels. It keeps a channels-last layout."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on fastnorm's kernels. It keeps a channels-last layout."""
