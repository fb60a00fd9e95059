"""A norm across a batch that is spread over processes: a collective inside the combine step.

Forward gathers each process's moments, and backward adds up their gradient sums. Sizes travel with
both, so the host never waits for the device, and a process's share may be uneven or empty.
"""

from typing import Any

import torch
from torch import Tensor, distributed

from fastnorm._ops import channel
from fastnorm._ops.channel import ChannelNorm
from fastnorm._ops.gradients import differentiated_again, save, wanted_dtypes
from fastnorm._ops.route import REFERENCE, call, route
from fastnorm._ops.schemas import ops
from fastnorm._reference import Gather


def synchronized_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: ChannelNorm, peers: Any
) -> Tensor:
    if route(x) is REFERENCE:
        y = channel.plain(x, weight, bias, norm, _differentiable_gather(peers))
    else:
        y = _Synchronized.apply(x, weight, bias, norm, peers)
    return y.to(norm.dtype)


def _gather(own: Tensor, peers: Any) -> Tensor:
    """Every process's tensor, stacked."""
    processes = distributed.get_world_size(peers)
    gathered = own.new_empty(processes * own.numel())
    collective = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
    collective(gathered, own.flatten(), group=peers)
    return gathered.view(processes, *own.shape)


class _Synchronized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: ChannelNorm,
        peers: Any,
    ) -> Tensor:
        gathered = _gather(call(ops.channel_moments, x, norm.groups), peers)
        y, statistics = channel.run_forward(x, weight, bias, norm, gathered)
        save(ctx, (x, weight, bias), statistics, (norm.groups, True, False), norm.eps)
        ctx.peers = peers
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if differentiated_again():
            return (
                *channel.plain_gradients(ctx, dy, _differentiable_gather(ctx.peers)),
                None,
                None,
            )
        # The parameters' gradients stay this process's own: DistributedDataParallel averages them.
        needs_dx = ctx.needs_input_grad[0]
        tensors, backward = (dy, *ctx.saved_tensors), ops.channel_norm_backward
        dtypes = wanted_dtypes(ctx)
        dx, dweight, dbias, sums = call(
            backward, *tensors, None, *ctx.options, False, *dtypes, needs_dx
        )
        if needs_dx:
            distributed.all_reduce(sums, group=ctx.peers)
            dx = call(backward, *tensors, sums, *ctx.options, True, None, None, False)[0]
        return dx, dweight, dbias, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, peers: Any) -> Tensor:
        ctx.peers = peers
        total = own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=peers)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.peers), None


def _differentiable_gather(peers: Any) -> Gather:
    def gather(own: Tensor) -> Tensor:
        rows = [torch.zeros_like(own)] * distributed.get_world_size(peers)
        rows[distributed.get_rank(peers)] = own
        return _AllReduce.apply(torch.stack(rows), peers)

    return gather
