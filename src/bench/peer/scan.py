"""The recurrence `m[t] = kept[t] * m[t-1] + added[t]` along dimension 1. Its gradient is the same one, backwards."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 32


@torch.library.custom_op("gcnn_peer::in_chunks", mutates_args=())
def in_chunks(kept: Tensor, added: Tensor) -> Tensor:
    """The least work, for a CPU. The compiler sees one operation, since it would take minutes to unroll the loop."""
    batch, length, width = added.shape
    if length <= CHUNK:
        memory = added.clone(memory_format=torch.contiguous_format)
        steps = memory.unbind(1)
        for now, before, share in zip(steps[1:], steps, kept.unbind(1)[1:], strict=False):
            now.addcmul_(share, before)
        return memory
    kept, added = (functional.pad(x, (0, 0, 0, -length % CHUNK)).reshape(-1, CHUNK, width) for x in (kept, added))
    local, through = (x.view(batch, -1, CHUNK, width) for x in (in_chunks(kept, added), kept.cumprod(1)))
    ends = in_chunks(through[:, :, -1], local[:, :, -1])
    local[:, 1:].addcmul_(through[:, 1:], ends[:, :-1, None])
    result: Tensor = local.flatten(1, 2)[:, :length].contiguous()
    return result


in_chunks.register_fake(lambda kept, added: added.new_empty(added.shape))


def by_doubling(kept: Tensor, added: Tensor) -> Tensor:
    """The fewest launches, for a GPU."""
    reach = 1
    while reach < added.shape[1]:
        added = torch.addcmul(added, kept, later(added, reach))
        kept = kept * later(kept, reach)
        reach *= 2
    return added


def later(x: Tensor, steps: int) -> Tensor:
    return functional.pad(x[:, :-steps], (0, 0, steps, 0))


class RunningMean(torch.autograd.Function):
    """`m[t] = m[t-1] + taken[t] * (value[t] - m[t-1])`. Autograd would keep every step of the scan."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, taken: Tensor, for_gpu: bool) -> Tensor:
        ctx.for_gpu = for_gpu
        memory: Tensor = (by_doubling if for_gpu else in_chunks)(1 - taken, taken * value)
        ctx.save_for_backward(value, taken, memory)
        return memory

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        value, taken, memory = ctx.saved_tensors
        total = (by_doubling if ctx.for_gpu else in_chunks)(later(1 - taken.flip(1), 1), slope.flip(1)).flip(1)
        return total * taken, total * (value - later(memory, 1)), None
