"""FlashMLA's dense decoding."""

from typing import Any

import torch

from heedful._torch import api, call_renaming, number
from heedful.compat import _flash

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_NAMES = {
    "q_latent": "q",
    "q_rope": "q",
    "kv_latent": "k_cache",
    "k_rope": "k_cache",
    "page_table": "block_table",
    "seqlens_k": "cache_seqlens",
    "scale": "softmax_scale",
}


class FlashMLASchedMeta:
    """It holds nothing, and so never goes stale: each call schedules itself from the lengths on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of a step. As in the original, it reads no argument."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`q` is `[batch, len_q, heads, 576]` and the cache `[pages, page_size, 1, 576]`, each with the latent part first.

    Returns the output, and the LSE as `[batch, heads, len_q]`.
    """
    sparse = {
        "indices": indices,
        "is_fp8_kvcache": is_fp8_kvcache or None,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name, value in sparse.items():
        if value is not None:
            raise ValueError(
                f"{name}: it belongs to FlashMLA's sparse kernel, which heedful does not have; leave it out"
            )
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta) or num_splits is not None:
        raise TypeError("tile_scheduler_metadata: it and num_splits must be the two results of get_mla_metadata()")
    if block_table is None or cache_seqlens is None:
        raise ValueError("block_table: dense decoding needs both it and cache_seqlens")
    if k_cache.ndim != 4 or k_cache.shape[2] != 1:
        raise ValueError(f"k_cache: got shape {list(k_cache.shape)}; expected [pages, page_size, 1, dim]")
    if not 0 < head_dim_v < q.shape[-1]:
        raise ValueError(f"head_dim_v: got {head_dim_v}; expected the latent part of q's {q.shape[-1]} channels")

    parts = [x[..., part] for x in (q, k_cache[:, :, 0]) for part in (slice(head_dim_v), slice(head_dim_v, None))]
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else number(softmax_scale, "softmax_scale")
    options = {"scale": scale, "causal": bool(causal), "page_table": block_table, "seqlens_k": cache_seqlens}
    out, lse = call_renaming(api().mla_decode, _NAMES, *parts, return_lse=True, **options)
    return out, _flash.empty_rows_positive(_flash.heads_first(lse))
