"""The conventions that the FlashAttention family shares, translated to heedful's."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from heedful._parts import Rotary
from heedful._torch import number

SCORING_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
    "splits": "num_splits",
}
CACHE_NAMES = {
    **SCORING_NAMES,
    "k": "k_cache",
    "v": "v_cache",
    "append.k": "k",
    "append.v": "v",
    "seqlens_k": "cache_seqlens",
    "cache_rows": "cache_batch_idx",
    "leftpad_k": "cache_leftpad",
    "rotary.cos": "rotary_cos",
    "rotary.sin": "rotary_sin",
}


def scoring(softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float) -> dict[str, Any]:
    try:
        window = tuple([None if bound < 0 else bound for bound in window_size])
    except TypeError:
        raise TypeError(f"window_size: got {window_size!r}; expected two ints, with -1 for no bound") from None
    scale, softcap = number(softmax_scale, "softmax_scale"), number(softcap, "softcap")
    return {"scale": scale, "causal": bool(causal), "window": window, "softcap": softcap or None}


def splits(num_splits: int) -> int | None:
    try:
        return num_splits if num_splits > 0 else None
    except TypeError:
        raise TypeError(f"num_splits: got {num_splits!r}; expected an int, with 0 for heedful's choice") from None


def longest(max_seqlen: Any) -> Any:
    """Callers often pass `lengths.max()`, which the originals read from the device too."""
    return int(max_seqlen) if isinstance(max_seqlen, torch.Tensor) else max_seqlen


def unstack(stacked: torch.Tensor, count: int, name: str) -> tuple[torch.Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name}: got shape {list(stacked.shape)}; expected [..., {count}, heads, dim]")
    return tuple(stacked.unbind(-3))


def heads_first(lse: torch.Tensor) -> torch.Tensor:
    """`[batch, heads, len_q]`, or `[heads, tokens]`."""
    return lse.transpose(-1, -2).contiguous()


def empty_rows_positive(lse: torch.Tensor) -> torch.Tensor:
    return lse.masked_fill_(lse == -math.inf, math.inf)


def appended(k: torch.Tensor | None, v: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    if (k is None) != (v is None):
        raise ValueError(f"{'k' if k is None else 'v'}: got None; the new keys and values go together")
    return None if k is None else (k, v)


def rotary(
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    interleaved: bool,
    q: torch.Tensor,
    options: dict[str, Any],
    starts: torch.Tensor | None = None,
) -> Rotary | None:
    """The rotation of a step with heedful's `options`. Positions count from `starts`, or else from the cache's end."""
    if cos is None and sin is None:
        if starts is not None:
            raise ValueError("rotary_seqlens: it has no use without rotary_cos and rotary_sin")
        return None
    if options["append"] is None or options["seqlens_k"] is None:
        raise ValueError("rotary_cos: it rotates new keys, so it needs k, v and cache_seqlens")
    k = options["append"][0]
    q_offsets, k_offsets = options.get("cu_seqlens_q"), options.get("cu_seqlens_new")
    # Unless the mask depends on where a query stands, they all take the first one's position.
    advancing = options["causal"] or options["window"] != (None, None) or options.get("chunk") is not None
    one_key_each = q_offsets is k_offsets and q.shape[:-2] == k.shape[:-2]
    if starts is None and one_key_each and (advancing or (q_offsets is None and q.shape[1] == 1)):
        return Rotary(cos, sin, bool(interleaved))  # heedful's defaults, which cost no launches
    positions_k = None if starts is None else _positions(starts, k, k_offsets, advancing=True)
    positions_q = _positions(options["seqlens_k"] if starts is None else starts, q, q_offsets, advancing=advancing)
    return Rotary(cos, sin, bool(interleaved), positions_q, positions_k)


def _positions(starts: Any, tokens: torch.Tensor, offsets: torch.Tensor | None, *, advancing: bool) -> torch.Tensor:
    batch = tokens.shape[0] if offsets is None else offsets.shape[0] - 1
    if not isinstance(starts, torch.Tensor):
        starts = tokens.new_full((batch,), starts, dtype=torch.int32)
    index = torch.arange(tokens.shape[-3], dtype=torch.int32, device=tokens.device)
    if offsets is None:
        return starts[:, None] + index * int(advancing)
    sequence = torch.bucketize(index, offsets[1:-1].contiguous(), right=True)
    return starts[sequence] + (index - offsets[sequence]) * int(advancing)
