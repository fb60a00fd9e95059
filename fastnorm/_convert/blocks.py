"""The libraries' residual blocks, with their norms' neighbours handed to them as keywords.

Each `_fused` follows the library's own `forward`, and is checked against it (see probe.py).
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastnorm.modules._base import is_patched
from fastnorm.modules._sites import Site, is_traced, run_each


def _applies(block: Any, x: Any) -> bool:
    """It is no Block if it has been reverted under a wrapper that holds our forward."""
    return isinstance(block, Block) and not is_patched(block) and not is_traced(x)


def _original(block: Any) -> Any:
    return type(block)._original if isinstance(block, Block) else type(block)


class Block(nn.Module):
    __jit_ignored_attributes__ = ("_conversion",)

    _original: Any
    _stock_forward: Any

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._fused(x) if _applies(self, x) else _original(self).forward(self, x)
        return self._stock_forward(x)

    def _sites(self: Any) -> dict[str, Site]:
        """By the norm's name."""
        raise NotImplementedError

    def _fused(self: Any, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _examples(self: Any, x: Tensor) -> tuple[Any, ...]:
        return (x,)


_SHORTCUT = "the shortcut"


def _with_shortcut(site: Site, y: Tensor, downsample: Any, x: Tensor) -> Tensor:
    """The shortcut is added in place, so the result has the norm's dtype."""
    if not site.fuses():
        y = run_each(site.following[:-1], site.norm(y))
        y += run_each([downsample], x)
        return site.following[-1](y)
    shortcut, conversion = run_each([downsample], x), site.norm._conversion
    dtype = (conversion and conversion["out_dtype"]) or site.norm._default_dtype(y)
    if shortcut.shape == y.shape and dtype is not None:
        return site.norm(y, post_add=shortcut, activation=site.following[-1], out_dtype=dtype)
    y = site.norm(y)
    y += shortcut
    return site.following[-1](y)


class TorchvisionBasicBlock(Block):
    def _sites(self: Any) -> dict[str, Site]:
        return {"bn1": Site(self.bn1, (self.relu,)), "bn2": Site(self.bn2, (self.relu,), _SHORTCUT)}

    def _fused(self: Any, x: Tensor) -> Tensor:
        first, last = self._sites().values()
        return _with_shortcut(last, self.conv2(first.run(self.conv1(x))), self.downsample, x)


class TorchvisionBottleneck(Block):
    def _sites(self: Any) -> dict[str, Site]:
        return {
            "bn1": Site(self.bn1, (self.relu,)),
            "bn2": Site(self.bn2, (self.relu,)),
            "bn3": Site(self.bn3, (self.relu,), _SHORTCUT),
        }

    def _fused(self: Any, x: Tensor) -> Tensor:
        first, second, last = self._sites().values()
        y = second.run(self.conv2(first.run(self.conv1(x))))
        return _with_shortcut(last, self.conv3(y), self.downsample, x)


class TimmBasicBlock(Block):
    def _sites(self: Any) -> dict[str, Site]:
        return {
            "bn1": Site(self.bn1, (self.drop_block, self.act1)),
            "bn2": Site(self.bn2, (self.se, self.drop_path, self.act2), _SHORTCUT),
        }

    def _fused(self: Any, x: Tensor) -> Tensor:
        first, last = self._sites().values()
        y = self.aa(first.run(self.conv1(x)))
        return _with_shortcut(last, self.conv2(y), self.downsample, x)


class TimmBottleneck(Block):
    def _sites(self: Any) -> dict[str, Site]:
        return {
            "bn1": Site(self.bn1, (self.act1,)),
            "bn2": Site(self.bn2, (self.drop_block, self.act2)),
            "bn3": Site(self.bn3, (self.se, self.drop_path, self.act3), _SHORTCUT),
        }

    def _fused(self: Any, x: Tensor) -> Tensor:
        first, second, last = self._sites().values()
        y = self.aa(second.run(self.conv2(first.run(self.conv1(x)))))
        return _with_shortcut(last, self.conv3(y), self.downsample, x)


class DiffusersResnetBlock(Block):
    def forward(self, input_tensor: Tensor, temb: Any, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        known = self.time_embedding_norm in ("default", "group", "scale_shift")
        fits = temb is None or self.time_emb_proj is not None
        if temb is None and self.time_embedding_norm == "scale_shift":
            fits = False
        if args or kwargs or not (known and fits and _applies(self, input_tensor)):
            return _original(self).forward(self, input_tensor, temb, *args, **kwargs)
        return self._fused(input_tensor, temb)

    def _sites(self: Any) -> dict[str, Site]:
        embedded = self.time_emb_proj is not None and self.time_embedding_norm != "group"
        return {
            "norm1": Site(self.norm1, (self.nonlinearity,)),
            "norm2": Site(self.norm2, (self.nonlinearity,), "the time embedding" * embedded),
        }

    def _examples(self: Any, x: Tensor) -> tuple[Any, ...]:
        return x, None if self.time_emb_proj is None else x[:, :, 0, 0].cos()

    def _fused(self: Any, x: Tensor, temb: Any = None) -> Tensor:
        first, second = self._sites().values()
        y = first.run(x)
        if self.upsample is not None and y.shape[0] >= 64:  # as diffusers does
            x, y = x.contiguous(), y.contiguous()
        resample = self.downsample if self.upsample is None else self.upsample
        if resample is not None:
            x, y = resample(x), resample(y)
        y = self.conv1(y)

        keywords = {}
        if self.time_emb_proj is not None:
            temb = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))
            temb = temb[:, :, None, None]
            if self.time_embedding_norm == "default":
                keywords = {"pre_bias": temb}
            elif self.time_embedding_norm == "scale_shift":
                keywords = dict(zip(("scale", "shift"), temb.chunk(2, dim=1), strict=True))
        if second.fuses() and (not keywords or temb.shape[0] == y.shape[0] or temb.shape[0] == 1):
            y = self.norm2(y, activation=self.nonlinearity, **keywords)
        else:
            y = self.norm2(y + temb if "pre_bias" in keywords else y)
            if "scale" in keywords:
                y = y * (1 + keywords["scale"]) + keywords["shift"]
            y = self.nonlinearity(y)
        y = self.conv2(self.dropout(y))

        if self.conv_shortcut is not None:
            x = self.conv_shortcut(x.contiguous() if self.training else x)
        y = x + y
        return y if self.output_scale_factor == 1 else y / self.output_scale_factor


# By the class whose `forward` they follow. Pickled models hold these names.
BLOCKS: dict[str, type[Block]] = {
    "torchvision.models.resnet.BasicBlock": TorchvisionBasicBlock,
    "torchvision.models.resnet.Bottleneck": TorchvisionBottleneck,
    "timm.models.resnet.BasicBlock": TimmBasicBlock,
    "timm.models.resnet.Bottleneck": TimmBottleneck,
    "diffusers.models.resnet.ResnetBlock2D": DiffusersResnetBlock,
}
