from torch import Tensor, nn

from fastnorm import functional
from fastnorm._fusion import Fusion
from fastnorm.modules._base import Norm


class GroupNorm(Norm, nn.GroupNorm):
    """`torch.nn.GroupNorm` on fastnorm's kernels. A channels-last input stays channels-last."""

    def _normalize(self, input: Tensor, fusion: Fusion) -> Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, **fusion._asdict()
        )
