import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fastnorm import _channel_calls, functional
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm, borrowed, in_suggested_format, promoted_by_autocast


class GroupNorm(Norm, nn.GroupNorm):
    """`torch.nn.GroupNorm` on fastnorm's kernels. A channels-last input stays channels-last."""

    _stock_forward = borrowed(nn.GroupNorm.forward)

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        given = (input, self.num_groups, self.weight, self.bias, self.eps)
        if has_torch_function((*given, *fusion)):
            return functional.group_norm(*given, **fusion._asdict())
        return _channel_calls.group_norm(*given, fusion)

    def _default_dtype(self, input: Tensor) -> torch.dtype:
        return promoted_by_autocast(input)

    def _stock_strides(self, input: Tensor, y: Tensor) -> Tensor:
        return in_suggested_format(input, y) if input.is_cpu else y.contiguous()
