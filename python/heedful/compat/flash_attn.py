"""FlashAttention-2's forward functions. `deterministic` concerns gradients; results here always repeat."""

from typing import Any

import torch

from heedful._torch import api, call_renaming, readable, refuse_dropout
from heedful.compat import _flash, _padding

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_NAMES = {**_flash.SCORING_NAMES, "page_table": "block_table", "seqlens_k": "cu_seqlens_k"}
_CACHE_NAMES = {**_flash.CACHE_NAMES, "page_table": "block_table"}


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, len, heads, dim]`. `return_attn_probs` gives `(out, lse, an empty tensor)`."""
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    return _attend(q, k, v, dropout_p, return_attn_probs, alibi_slopes=alibi_slopes, **options)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` as `[batch, len_k, 2, kv_heads, dim]`."""
    k, v = _flash.unstack(kv, 2, "kv")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as `[batch, len, 3, heads, dim]`."""
    q, k, v = _flash.unstack(qkv, 3, "qkv")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention on varlen `[tokens, heads, dim]`. With `block_table`, `k` and `v` are paged."""
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    options.update(_flash.varlen_options(cu_seqlens_q, cu_seqlens_k, max_seqlen_q))
    options["alibi_slopes"] = alibi_slopes
    return attend_varlen(q, k, v, dropout_p, return_attn_probs, block_table, None, options)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as `[tokens, 2, kv_heads, dim]`."""
    k, v = _flash.unstack(kv, 2, "kv")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` as `[tokens, 3, heads, dim]`."""
    q, k, v = _flash.unstack(qkv, 3, "qkv")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and attends to the caches."""
    options = _flash.scoring(softmax_scale, causal, window_size, softcap)
    options.update(_flash.cache_places(q, None, cache_seqlens, cache_batch_idx, cache_leftpad))
    options["page_table"], options["append"] = block_table, _flash.appended(k, v)
    options["rotary"] = _flash.rotary(rotary_cos, rotary_sin, rotary_interleaved, q, options)
    options["alibi_slopes"], options["splits"] = alibi_slopes, _flash.positive_or_none(num_splits, "num_splits")
    options.update(_flash.lse_options(q, return_softmax_lse))
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    result = call_renaming(_cache_attention(k_cache), _CACHE_NAMES, q, k_cache, v_cache, **options)
    return _with_their_lse(*result) if return_softmax_lse else result


def attend_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    return_attn_probs: bool,
    block_table: torch.Tensor | None,
    seqused_k: torch.Tensor | None,
    options: dict[str, Any],
) -> Any:
    """What the public varlen function shares with the private one, which also has `seqused_k`."""
    if block_table is not None:
        lengths = options["cu_seqlens_k"].diff() if seqused_k is None else seqused_k
        options.update(page_table=block_table, seqlens_k=lengths, cu_seqlens_k=None)
    elif seqused_k is not None:
        options["seqlens_k"] = seqused_k
    # Padding makes a readable copy anyway.
    if "seqlens_k" in options and (block_table is None or not _padding.is_needed(k)):
        k, v = readable(k, "k"), readable(v, "v")
    return _attend(q, k, v, dropout_p, return_attn_probs, **options)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout_p: float, return_attn_probs: bool, **options: Any
) -> Any:
    refuse_dropout(max(dropout_p, 0.0), "dropout_p")  # The original drops nothing if it is negative.
    attention = _cache_attention(k) if "page_table" in options else api().attention
    result = call_renaming(attention, _NAMES, q, k, v, **_flash.lse_options(q, return_attn_probs), **options)
    # The third value is the dropout mask, which is empty without dropout.
    return (*_with_their_lse(*result), q.new_empty(0)) if return_attn_probs else result


def _cache_attention(k_cache: torch.Tensor) -> Any:
    return _padding.attention if _padding.is_needed(k_cache) else api().attention


def _with_their_lse(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return out, _flash.empty_rows_positive(_flash.heads_first(lse))
