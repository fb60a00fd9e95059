from typing import Any

from torch import Tensor, nn

from fastnorm import functional
from fastnorm._arguments import OutDtype


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on fastnorm's kernels."""

    def forward(self, input: Tensor, *, out_dtype: OutDtype = None) -> Tensor:
        return functional.layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, out_dtype=out_dtype
        )


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on fastnorm's kernels."""

    def forward(self, x: Tensor, *, out_dtype: OutDtype = None) -> Tensor:
        return functional.rms_norm(
            x, self.normalized_shape, self.weight, self.eps, out_dtype=out_dtype
        )


def _check_channels(input: Tensor, normalized_shape: tuple[int, ...]) -> None:
    if isinstance(input, Tensor) and input.shape[1:2] != normalized_shape:
        raise RuntimeError(
            f"input has shape {list(input.shape)}, expected {normalized_shape[0]} channels in "
            "dimension 1"
        )


class LayerNorm2d(nn.LayerNorm):
    """Layer norm over the channels of an input of any rank from 3, in either layout.

    The arguments after `eps` are those of `torch.nn.LayerNorm`.
    """

    def __init__(self, num_channels: int, eps: float = 1e-5, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_channels, eps, *args, **kwargs)

    def forward(self, input: Tensor, *, out_dtype: OutDtype = None) -> Tensor:
        _check_channels(input, self.normalized_shape)
        return functional.layer_norm_2d(
            input, self.weight, self.bias, self.eps, out_dtype=out_dtype
        )


class RMSNorm2d(nn.RMSNorm):
    """RMS norm over the channels of an input of any rank from 3, in either layout.

    The arguments after `eps` are those of `torch.nn.RMSNorm`.
    """

    def __init__(
        self, num_channels: int, eps: float | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(num_channels, eps, *args, **kwargs)

    def forward(self, x: Tensor, *, out_dtype: OutDtype = None) -> Tensor:
        _check_channels(x, self.normalized_shape)
        return functional.rms_norm_2d(x, self.weight, self.eps, out_dtype=out_dtype)
