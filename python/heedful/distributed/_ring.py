"""Prefill: queries stay on their rank, while keys and values go round the ring."""

from typing import Any, Literal

import torch
import torch.distributed as dist

import heedful
from heedful._frameworks.numbers import integer
from heedful._parts import Factor
from heedful.distributed._shards import as_bytes, check_share, chunks, place, share
from heedful.distributed._states import finish


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    length: int,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: torch.Tensor | None = None,
    q_scale: Factor | None = None,
    k_scale: Factor | None = None,
    v_scale: Factor | None = None,
    accumulate: Literal["fp32", "fp16"] = "fp32",
    out_dtype: Any = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    backend: str | None = None,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Self-attention over sequences of `length` tokens, of which `q`, `k` and `v` are this rank's `shard`.

    The tensors are `[batch, share of len, heads, dim]`, and the result is for the same tokens. The other arguments are
    those of `heedful.attention`, and the same on every rank.
    """
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "accumulate": accumulate, "backend": backend}
    options |= {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale, "sm_margin": sm_margin}
    # A bad call fails here, before it leaves a transfer pending.
    heedful.explain(q, k, v, causal=causal, sink_logits=sink_logits, out_dtype=out_dtype, **options)
    length = integer(length, "length")
    check_share("q", q, 1, length, group)
    check_share("k", k, 1, length, group)
    options |= {"out_dtype": torch.float32, "return_lse": True}

    rank, ranks = place(group)
    late = slice(len(chunks(length, rank, ranks)[0]), None)
    held = [x.resolve_neg().contiguous() for x in (k, v)]
    for step in range(ranks):
        owner = (rank - step) % ranks
        last = step == ranks - 1
        incoming, transfers = ([], []) if last else _pass_on(held, share(length, (owner - 1) % ranks, ranks), group)
        if step == 0:
            out, lse = heedful.attention(q, *held, causal=causal, sink_logits=sink_logits, **options)
        else:
            # An earlier rank's chunks lie before and after both of ours, and a later rank's lie between them.
            rows = late if causal and owner > rank else slice(None)
            keys = slice(len(chunks(length, owner, ranks)[0])) if causal and owner < rank else slice(None)
            new_out, new_lse = heedful.attention(q[:, rows], held[0][:, keys], held[1][:, keys], **options)
            old_out, old_lse = out[:, rows], lse[:, rows]
            heedful.merge_states([old_out, new_out], [old_lse, new_lse], out=old_out, lse=old_lse, backend=backend)
        for transfer in transfers:
            transfer.wait()
        held = incoming
    return finish([out], [lse], q, out_dtype=out_dtype, return_lse=return_lse, backend=backend)


def _pass_on(
    held: list[torch.Tensor], incoming_tokens: int, group: dist.ProcessGroup | None
) -> tuple[list[torch.Tensor], list[dist.Work]]:
    """Starts sending to the next rank and receiving from the previous one. Both go on while this one computes."""
    rank, ranks = place(group)
    following, previous = (dist.get_global_rank(group or dist.group.WORLD, (rank + way) % ranks) for way in (1, -1))
    incoming = [x.new_empty((x.shape[0], incoming_tokens, *x.shape[2:])) for x in held]
    operations = [dist.P2POp(dist.isend, as_bytes(x), following, group) for x in held]
    operations += [dist.P2POp(dist.irecv, as_bytes(x), previous, group) for x in incoming]
    return incoming, dist.batch_isend_irecv(operations)
