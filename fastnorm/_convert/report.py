"""`explain`."""

from collections import Counter
from typing import Any

from torch import nn

from fastnorm._convert import classes
from fastnorm._convert.blocks import Block
from fastnorm._convert.choice import Choice, is_norm
from fastnorm._convert.models import check_model, choose
from fastnorm._convert.norms import ConvertedNorm, tail_of
from fastnorm.modules._base import Norm, is_unobserved
from fastnorm.modules._sites import Site, is_one_activation
from fastnorm.modules.sequential import Sequential


def _site(norm: Any, parent: Any) -> Site | None:
    if isinstance(norm, ConvertedNorm) and (tail := tail_of(norm)):
        conversion: Any = norm._conversion
        has_one = conversion and conversion["fuse"] and type(tail[-1]) is not nn.Identity
        return Site(norm, tuple(tail)) if has_one else None
    sites = parent._sites().values() if isinstance(parent, Block | Sequential) else ()
    return next((site for site in sites if site.norm is norm), None)


def _fusion(norm: Norm, parent: Any, choice: Choice | None) -> str:
    site = _site(norm, parent)
    if site is None:
        return (
            f", not fused: its block was left, as {choice.reason}"
            if choice and choice.reason
            else ""
        )
    activation = type(site.following[-1]).__name__
    if site.fuses() or (tail_of(norm) and is_one_activation(site.following)):
        return f", fused with {site.besides + ' and ' if site.besides else ''}{activation}"
    modules = [module for module in (norm, *site.following) if module is not None]
    if not all(map(is_unobserved, modules)):
        return ", not fused: a hook or a patched forward could tell the difference"
    if not is_one_activation(site.following[-1:]):
        return f", not fused: the kernels have no {activation}"
    between = [type(m).__name__ for m in modules[1:-1] if not is_one_activation([m, modules[-1]])]
    return f", not fused: {between[0]} comes before {activation}" if between else ", not fused"


def explain(model: nn.Module) -> str:
    """A line for each norm: that it is swapped and what it is fused with, or why it is left."""
    check_model(model)
    choices = choose(model, fuse=True)
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    rows = []
    counts: Counter[str] = Counter()
    for name, module in model.named_modules():
        if not is_norm(module):
            continue
        original, parent = classes.original_of(module), parents.get(module)
        if isinstance(module, Norm):
            state = "a fastnorm layer" if issubclass(original, Norm) else "swapped"
            if isinstance(module, ConvertedNorm):
                state += f" ({type(module)._way})"  # type: ignore[attr-defined]
            state += _fusion(module, parent, choices.get(parent) if parent else None)
            counts.update(["on the kernels", *["fused"] * (", fused with" in state)])
        else:
            reason = choices[module].reason or "the model is not converted; convert would swap it"
            state = f"left: {reason}"
            counts["left"] += 1
        rows.append((name or "(the model)", original.__name__, state))
    widths = [max((len(row[i]) for row in rows), default=0) for i in (0, 1)]
    lines = [f"{name:<{widths[0]}}  {cls:<{widths[1]}}  {state}" for name, cls, state in rows]
    totals = ", ".join(f"{count} {what}" for what, count in counts.items())
    return "\n".join([*lines, f"{len(rows)} norms" + (f": {totals}" if totals else "")])
