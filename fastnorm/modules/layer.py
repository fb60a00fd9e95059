from typing import Any

from torch import Tensor, nn

from fastnorm import functional
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm, NormOfX


class LayerNorm(Norm, nn.LayerNorm):
    """`torch.nn.LayerNorm` on fastnorm's kernels."""

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        return functional.layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, **fusion._asdict()
        )


class RMSNorm(NormOfX, nn.RMSNorm):
    """`torch.nn.RMSNorm` on fastnorm's kernels."""

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        return functional.rms_norm(
            input, self.normalized_shape, self.weight, self.eps, **fusion._asdict()
        )


def _check_channels(input: Tensor, normalized_shape: tuple[int, ...]) -> None:
    if isinstance(input, Tensor) and input.shape[1:2] != normalized_shape:
        raise RuntimeError(
            f"input has shape {list(input.shape)}, expected {normalized_shape[0]} channels in "
            "dimension 1"
        )


class LayerNorm2d(Norm, nn.LayerNorm):
    """Layer norm over the channels of an input of any rank from 3, in either layout.

    The arguments after `eps` are those of `torch.nn.LayerNorm`.
    """

    def __init__(self, num_channels: int, eps: float = 1e-5, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_channels, eps, *args, **kwargs)

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        _check_channels(input, self.normalized_shape)
        return functional.layer_norm_2d(input, self.weight, self.bias, self.eps, **fusion._asdict())


class RMSNorm2d(NormOfX, nn.RMSNorm):
    """RMS norm over the channels of an input of any rank from 3, in either layout.

    The arguments after `eps` are those of `torch.nn.RMSNorm`.
    """

    def __init__(
        self, num_channels: int, eps: float | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(num_channels, eps, *args, **kwargs)

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        _check_channels(input, self.normalized_shape)
        return functional.rms_norm_2d(input, self.weight, self.eps, **fusion._asdict())
