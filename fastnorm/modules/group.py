from torch import Tensor, nn

from fastnorm import functional
from fastnorm._arguments import OutDtype


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on fastnorm's kernels. A channels-last input stays channels-last."""

    def forward(self, input: Tensor, *, out_dtype: OutDtype = None) -> Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, out_dtype=out_dtype
        )
