"""MLA under a window or chunks, which `mla_decode` does not have.

Either rule leaves each query one run of keys. So each query becomes a sequence of its own, whose left padding and
length are the two ends of that run. They are worked out on the device, so nothing waits for it.
"""

from typing import Any

import torch

from heedful._parts import Rotary
from heedful.compat import _flash, _latent

_UNBOUNDED = 2**31


def decode(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_latent: torch.Tensor,
    k_rope: torch.Tensor,
    *,
    causal: bool,
    window: tuple[int | None, int | None],
    chunk: int | None,
    cu_seqlens_q: torch.Tensor | None = None,
    seqlens_q: torch.Tensor | None = None,
    seqlens_k: torch.Tensor | int | None = None,
    leftpad_k: torch.Tensor | None = None,
    cache_rows: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    rotary: Rotary | None = None,
    **options: Any,
) -> Any:
    """As `_latent.decode`, with no append."""
    offsets = cu_seqlens_q
    if offsets is None:
        offsets = torch.arange(q_latent.shape[0] + 1, device=q_latent.device) * q_latent.shape[1]
    each_latent, each_rope = (q.flatten(0, -3)[:, None] for q in (q_latent, q_rope))
    sequence, index = _flash.locate_tokens(each_latent.shape[0], offsets)

    def by_query(name: str, by_sequence: Any, default: Any) -> Any:
        if not isinstance(by_sequence, torch.Tensor):
            return default if by_sequence is None else by_sequence
        if by_sequence.shape != offsets[1:].shape:
            raise ValueError(f"{name}: got shape {list(by_sequence.shape)}; expected one for each sequence")
        return by_sequence[sequence].long()

    slots = kv_latent.shape[1] * (1 if page_table is None else page_table.shape[1])
    rows_of_q, leftpad = offsets.diff()[sequence].long(), by_query("leftpad_k", leftpad_k, 0)
    len_q, rows = by_query("seqlens_q", seqlens_q, rows_of_q), by_query("cache_rows", cache_rows, sequence)
    len_k = torch.zeros_like(len_q) + by_query("seqlens_k", seqlens_k, slots) - leftpad
    positions = index + len_k - len_q
    if rotary is not None:
        rotary_positions = leftpad + positions if rotary.positions_q is None else rotary.positions_q
        rotary = Rotary(rotary.cos, rotary.sin, rotary.interleaved, rotary_positions.reshape(-1, 1), keys="none")
    first, end = _visible_keys(positions, len_k, window[0], 0 if causal else window[1], chunk)
    # Bad lengths must still reach heedful as bad index data.
    sound = (len_k >= 0) & (len_q <= rows_of_q) & (leftpad >= 0)
    options.update(leftpad_k=leftpad + first, seqlens_k=torch.where(sound, leftpad + end, -1), max_seqlen_q=None)
    options.update(seqlens_q=(index < len_q).int(), cache_rows=rows, page_table=page_table, rotary=rotary)
    result = _latent.decode(each_latent, each_rope, kv_latent, k_rope, options | {"causal": False})
    if not options["return_lse"]:
        return result.view(q_latent.shape)
    return result[0].view(q_latent.shape), result[1].view(q_latent.shape[:-1])


def _visible_keys(
    positions: torch.Tensor, len_k: torch.Tensor, left: int | None, right: int | None, chunk: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each query: its first key, and the one after its last."""
    left, right = (_UNBOUNDED if bound is None else min(bound, _UNBOUNDED) for bound in (left, right))
    first, end = positions - left, positions + right + 1
    if chunk is not None:
        chunk_start = positions - positions % chunk
        first, end = first.maximum(chunk_start), end.minimum(chunk_start + chunk)
    end = end.minimum(len_k).clamp(min=0)
    return first.clamp(min=0).minimum(end), end
