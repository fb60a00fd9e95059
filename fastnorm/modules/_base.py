from typing import Any

from torch import Tensor, nn

from fastnorm._fusion import Fusion


class Norm(nn.Module):
    """A layer whose `forward` takes the fusion keywords of `fastnorm.functional`."""

    def forward(
        self,
        input: Tensor,
        pre_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        post_add: Tensor | None = None,
        activation: Any = None,
        out_dtype: Any = None,
    ) -> Tensor:
        return self._normalize(
            input, Fusion(pre_bias, scale, shift, post_add, activation, out_dtype)
        )

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        raise NotImplementedError


class NormOfX(Norm):
    """Stock's RMSNorm calls its input `x`."""

    def forward(
        self,
        x: Tensor,
        pre_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        post_add: Tensor | None = None,
        activation: Any = None,
        out_dtype: Any = None,
    ) -> Tensor:
        return self._normalize(x, Fusion(pre_bias, scale, shift, post_add, activation, out_dtype))
