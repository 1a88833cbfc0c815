"""The conventions that the FlashAttention family shares, translated to heedful's."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from heedful._frameworks import numbers
from heedful._parts import Rotary
from heedful._torch import api, call_renaming, is_watched, number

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


def integer(value: Any, name: str) -> Any:
    """Beyond what heedful takes for an int, PyTorch's extensions take a bool, and a tensor of any type."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool):
        return int(value)
    return numbers.integer(value.long() if isinstance(value, torch.Tensor) else value, name)


def positive_or_none(value: Any, name: str) -> int | None:
    """The originals turn an option off with 0 or any negative number."""
    count = integer(value, name)
    return count if count > 0 else None


def scoring(softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float) -> dict[str, Any]:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size: got {window_size!r}; expected two ints, with -1 for no bound") from None
    left, right = integer(left, "window_size"), integer(right, "window_size")
    window = (None if left < 0 else left, None if right < 0 else right)
    scale, cap = number(softmax_scale, "softmax_scale"), number(softcap, "softcap")
    return {"scale": scale, "causal": bool(causal), "window": window, "softcap": cap if cap and not cap < 0 else None}


def varlen_options(
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int | None,
    seqused_q: torch.Tensor | None = None,
) -> dict[str, Any]:
    """The originals read all of a sequence's keys whatever `max_seqlen_k` says, so it cannot serve as a bound."""
    longest = None if cu_seqlens_q is None or max_seqlen_q is None else integer(max_seqlen_q, "max_seqlen_q")
    keys_are_the_queries = cu_seqlens_k is cu_seqlens_q and seqused_q is None
    return {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest if keys_are_the_queries else None,
    }


def cache_places(
    q: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cache_seqlens: Any,
    cache_batch_idx: torch.Tensor | None,
    cache_leftpad: torch.Tensor | None,
) -> dict[str, Any]:
    if getattr(cache_seqlens, "ndim", None) == 0:
        cache_seqlens = integer(cache_seqlens, "cache_seqlens")
    if cache_batch_idx is not None:
        cache_batch_idx = first_rows(cache_batch_idx, batch_size(q, cu_seqlens_q))
    return {"seqlens_k": cache_seqlens, "cache_rows": cache_batch_idx, "leftpad_k": cache_leftpad}


def first_rows(tensor: Any, batch: int) -> Any:
    """Servers keep buffers for their largest batch, and the originals let some of those be longer than this one."""
    return tensor[:batch] if getattr(tensor, "ndim", 0) and tensor.shape[0] > batch else tensor


def batch_size(tokens: torch.Tensor, offsets: torch.Tensor | None) -> Any:
    return tokens.shape[0] if offsets is None else offsets.shape[0] - 1


def locate_tokens(count: int, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of so many varlen tokens: its sequence, and its index there."""
    index = torch.arange(count, dtype=torch.int32, device=offsets.device)
    sequence = torch.bucketize(index, offsets[1:-1].contiguous(), right=True)
    return sequence, index - offsets[sequence]


def unstack(stacked: torch.Tensor, count: int, name: str) -> tuple[torch.Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name}: got shape {list(stacked.shape)}; expected [..., {count}, heads, dim]")
    return tuple(stacked.unbind(-3))


def lse_options(q: torch.Tensor, wanted: bool) -> dict[str, Any]:
    """Asks for the LSE in a layout that `heads_first` need not copy. A traced op has only heedful's own."""
    if not wanted or is_watched() or q.ndim not in (3, 4) or q.shape[-3] == 1:
        return {"return_lse": bool(wanted)}
    *batch, tokens, heads, _ = q.shape
    strides = (*[tokens * heads] * len(batch), 1, tokens)
    return {"return_lse": True, "lse": q.new_empty_strided((*batch, tokens, heads), strides, dtype=torch.float32)}


def heads_first(lse: torch.Tensor) -> torch.Tensor:
    """`[batch, heads, len_q]`, or `[heads, tokens]`."""
    return lse.transpose(-1, -2).contiguous()


def empty_rows_positive(lse: torch.Tensor) -> torch.Tensor:
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def appended(k: torch.Tensor | None, v: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    if k is not None and v is None:
        raise ValueError("v: got None; new keys need their values")
    return None if k is None else (k, v)


def append_first(k_cache: torch.Tensor, v_cache: torch.Tensor, options: dict[str, Any]) -> None:
    """Stores a step's new tokens, unscaled, and leaves in `options` the step that attends to the longer caches."""
    (k, v), offsets, rotation = options.pop("append"), options.pop("cu_seqlens_new", None), options["rotary"]
    where = {name: options[name] for name in ("seqlens_k", "cache_rows", "page_table")}
    if rotation is not None:
        cos, sin, interleaved, positions_q, positions_k, _ = rotation
        where["rotary"] = Rotary(cos, sin, interleaved, positions_k=positions_k)
        options["rotary"] = Rotary(cos, sin, interleaved, positions_q, keys="none")
    names = {"k": "append.k", "v": "append.v"}
    call_renaming(api().append_kv, names, k_cache, v_cache, k, v, cu_seqlens_new=offsets, **where)
    options["seqlens_k"] = options["seqlens_k"] + (k.shape[1] if offsets is None else offsets.diff())


def rotary(
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    interleaved: bool,
    q: torch.Tensor,
    options: dict[str, Any],
    starts: torch.Tensor | None = None,
) -> Rotary | None:
    """The rotation of a step with heedful's `options`. Positions count from `starts`, or else from the cache's end."""
    if cos is None or cos.shape[-1] == 0:
        return None
    if sin is None:
        raise ValueError("rotary_sin: got None; rotary_cos needs it")
    if options.get("append") is None or options["seqlens_k"] is None:
        raise ValueError("rotary_cos: it rotates new keys, so it needs k, v and cache_seqlens")
    if cos.dtype.itemsize == 1:  # FlashAttention-3 wants the tables in q's type, even if that is FP8.
        cos, sin = cos.float(), sin.float()
    k = options["append"][0]
    q_offsets, k_offsets = options.get("cu_seqlens_q"), options.get("cu_seqlens_new")
    # Unless the mask depends on where a query stands, they all take the first one's position.
    advancing = options["causal"] or options["window"] != (None, None) or options.get("chunk") is not None
    one_key_each = q_offsets is k_offsets and q.shape[:-2] == k.shape[:-2]
    if starts is None and one_key_each and (advancing or (q_offsets is None and q.shape[1] == 1)):
        return Rotary(cos, sin, bool(interleaved))  # heedful's defaults, which cost no launches
    positions_k = None if starts is None else token_positions(starts, k, k_offsets, advancing=True)
    positions_q = token_positions(options["seqlens_k"] if starts is None else starts, q, q_offsets, advancing=advancing)
    return Rotary(cos, sin, bool(interleaved), positions_q, positions_k)


def token_positions(
    starts: Any, tokens: torch.Tensor, offsets: torch.Tensor | None, *, advancing: bool
) -> torch.Tensor:
    """Each token's position, where `starts` has that of each sequence's first."""
    if not isinstance(starts, torch.Tensor):
        starts = tokens.new_full((batch_size(tokens, offsets),), starts, dtype=torch.int32)
    if offsets is None:
        return starts[:, None] + torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device) * int(advancing)
    sequence, index = locate_tokens(tokens.shape[0], offsets)
    return starts[sequence] + index * int(advancing)
