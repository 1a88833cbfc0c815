"""The division of a sequence for ring attention.

It is cut into two chunks for each rank, and rank r takes the r-th from the start and the r-th from the end. Under a
causal mask, every rank then has the same work in every step.
"""

import torch
import torch.distributed as dist

from heedful._frameworks.numbers import integer
from heedful._frameworks.torch_gradients import bar_backward, refuse_tangent


def chunks(length: int, rank: int, ranks: int) -> tuple[range, range]:
    """The tokens of a rank's early chunk and of its late one."""

    def chunk(index: int) -> range:
        return range(length * index // (2 * ranks), length * (index + 1) // (2 * ranks))

    return chunk(rank), chunk(2 * ranks - 1 - rank)


def share(length: int, rank: int, ranks: int) -> int:
    return sum(map(len, chunks(length, rank, ranks)))


def place(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("group: this process is not in it")
    return rank, dist.get_world_size(group)


def check_share(name: str, tensor: torch.Tensor, dim: int, length: int, group: dist.ProcessGroup | None) -> None:
    rank, ranks = place(group)
    if tensor.shape[dim] != share(length, rank, ranks):
        raise ValueError(
            f"{name}: got {tensor.shape[dim]} tokens; of a length of {length}, "
            f"shard() gives rank {rank} of {ranks} exactly {share(length, rank, ranks)}"
        )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """For a transfer, since not every transport knows every type."""
    return tensor.view(-1).view(torch.uint8)


def shard(whole: torch.Tensor, *, dim: int = 1, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """This rank's tokens of a sequence along `dim`: of hidden states, token ids or positions alike."""
    dim = integer(dim, "dim")
    own = chunks(whole.shape[dim], *place(group))
    return torch.cat([whole.narrow(dim, chunk.start, len(chunk)) for chunk in own], dim)


def gather(part: torch.Tensor, *, length: int, dim: int = 1, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Undoes `shard`: every rank gets all `length` tokens, in order."""
    refuse_tangent(part, "part")
    length, dim = integer(length, "length"), integer(dim, "dim")
    check_share("part", part, dim, length, group)
    _, ranks = place(group)
    part = part.movedim(dim, 0)
    # Gloo gathers only tensors of one size.
    own = part.new_zeros((max(share(length, rank, ranks) for rank in range(ranks)), *part.shape[1:]))
    own[: len(part)] = part.detach()
    parts = own.new_empty((ranks, *own.shape))
    dist.all_gather([as_bytes(each) for each in parts], as_bytes(own), group=group)
    whole = part.new_empty((length, *part.shape[1:]))
    for rank in range(ranks):
        early, late = chunks(length, rank, ranks)
        whole[early.start : early.stop] = parts[rank, : len(early)]
        whole[late.start : late.stop] = parts[rank, len(early) : len(early) + len(late)]
    whole = whole.movedim(0, dim).contiguous()
    bar_backward({"whole": whole}, [part])
    return whole
