"""The forward functions of FlashAttention-3's `flash_attn_interface`.

`pack_gqa` and `scheduler_metadata` are hints about speed, on matters that each call here settles for itself.
`deterministic` concerns gradients; results here always repeat.
"""

from typing import Any

import torch

from heedful._torch import api, call_renaming, readable
from heedful.compat import _flash, _qv

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_SCALE_NAMES = {"q_scale": "q_descale", "k_scale": "k_descale", "v_scale": "v_descale"}
_NAMES = {**_flash.SCORING_NAMES, **_SCALE_NAMES, "seqlens_q": "seqused_q", "seqlens_k": "seqused_k"}
_CACHE_NAMES = {**_flash.CACHE_NAMES, **_SCALE_NAMES, "cu_seqlens_new": "cu_seqlens_k_new"}


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, len, heads, dim]`. `return_attn_probs` gives `(out, lse)`."""
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    options.update(_own_options(q_descale, k_descale, v_descale, attention_chunk, num_splits, sm_margin))
    if qv is not None:
        k, v = readable(k, "k"), readable(v, "v")
    return _attend(_NAMES, q, k, v, qv, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, len, 3, heads, dim]`, or `[batch, len, num_heads_q + 2 * kv_heads, dim]`."""
    if qkv.ndim == 4:
        heads = 0 if num_heads_q is None else _flash.integer(num_heads_q, "num_heads_q")
        kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
        if heads < 1 or kv_heads < 1 or odd:
            raise ValueError(f"num_heads_q: got {num_heads_q}; qkv's {qkv.shape[2]} heads must be that + 2 * kv_heads")
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    else:
        q, k, v = _flash.unstack(qkv, 3, "qkv")
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on varlen `[tokens, heads, dim]`, of which each sequence may use only its first `seqused_*`."""
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    options.update(_own_options(q_descale, k_descale, v_descale, attention_chunk, num_splits, sm_margin))
    options.update(_flash.varlen_options(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, seqused_q))
    options.update(seqlens_q=seqused_q, seqlens_k=seqused_k)
    if seqused_k is not None or qv is not None:
        k, v = readable(k, "k"), readable(v, "v")
    return _attend(_NAMES, q, k, v, qv, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and attends to the caches.

    `return_softmax_lse` gives `(out, lse)` and two empty tensors, where the original has its splits' scratch memory.
    """
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    options.update(_own_options(q_descale, k_descale, v_descale, attention_chunk, num_splits, sm_margin))
    options.update(_flash.cache_places(q, cu_seqlens_q, cache_seqlens, cache_batch_idx, cache_leftpad))
    options["page_table"] = page_table
    if cu_seqlens_q is not None:
        options.update(_flash.varlen_options(cu_seqlens_q, None, max_seqlen_q))
    if k is not None:  # servers pass these offsets in every step, whether it appends or not
        options.update(append=_flash.appended(k, v), cu_seqlens_new=cu_seqlens_k_new)
    options.update(rotary=_flash.rotary(rotary_cos, rotary_sin, rotary_interleaved, q, options, rotary_seqlens))
    if (k_descale is not None or v_descale is not None) and k is not None and k.dtype.itemsize == 1:
        # The original stores FP8 tokens as they come, where heedful's own append would divide them by the descales.
        call_renaming(_flash.append_first, _CACHE_NAMES, k_cache, v_cache, options)
    result = _attend(_CACHE_NAMES, q, k_cache, v_cache, qv, return_softmax_lse, options)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: torch.Tensor,
    lse_partial: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Merges `[splits, batch, len, heads, dim]` by `[splits, batch, len, heads]`, and returns `(out, lse)`."""
    return api().merge_states(out_partial.unbind(), lse_partial.unbind(), out=out, out_dtype=out_dtype, return_lse=True)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: torch.Tensor | int,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """An empty tensor, since each call schedules itself from the lengths that it finds on the device."""
    device = cache_seqlens.device if isinstance(cache_seqlens, torch.Tensor) else None
    return torch.empty(0, dtype=torch.int32, device=device)


def _own_options(
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    attention_chunk: int,
    num_splits: int,
    sm_margin: int,
) -> dict[str, Any]:
    return {
        "q_scale": q_descale,
        "k_scale": k_descale,
        "v_scale": v_descale,
        "chunk": _flash.positive_or_none(attention_chunk or 0, "attention_chunk"),
        "splits": _flash.positive_or_none(num_splits, "num_splits"),
        "sm_margin": _flash.positive_or_none(sm_margin, "sm_margin") or 0,
    }


def _attend(
    names: dict[str, str],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    qv: torch.Tensor | None,
    return_lse: bool,
    options: dict[str, Any],
) -> Any:
    # The original reads descales only for FP8, and servers pass them with every type.
    for name, tensor in (("q_scale", q), ("k_scale", k), ("v_scale", v)):
        if options[name] is not None and tensor.dtype.itemsize != 1:
            options[name] = None
    if qv is None:
        result = call_renaming(api().attention, names, q, k, v, **_flash.lse_options(q, return_lse), **options)
    else:
        options["return_lse"] = bool(return_lse)
        result = call_renaming(_qv.attention, names, q, k, v, qv, options)
    return (result[0], _flash.heads_first(result[1])) if return_lse else result
