"""`torch.compile(model, backend="fastnorm")`. torch finds it by its entry point."""

from typing import Any

import torch
from torch import _inductor
from torch._inductor.compile_fx import compile_fx

from fastnorm._compile.rewrite import rewrite


def backend(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    rewrite(graph)
    patches = dict(_inductor.list_mode_options(mode)) if mode else {}
    patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return compile_fx(graph, inputs, config_patches=patches)
