"""FlashMLA's dense decoding and prefill. `deterministic` concerns gradients; results here always repeat."""

from typing import Any

import torch

import heedful
from heedful._torch import api, call_renaming, is_watched, number, refuse_dropout
from heedful.compat import _flash, _latent

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_NAMES = {
    "q_latent": "q",
    "q_rope": "q",
    "kv_latent": "k_cache",
    "k_rope": "k_cache",
    "k": "k_cache",
    "v": "k_cache",
    "page_table": "block_table",
    "seqlens_k": "cache_seqlens",
    "scale": "softmax_scale",
    "plan": "tile_scheduler_metadata",
}
_PREFILL_NAMES = {
    "cu_seqlens_q": "cu_seqlens_qo",
    "cu_seqlens_k": "cu_seqlens_kv",
    "max_seqlen_q": "max_seqlen_qo",
    "scale": "softmax_scale",
}


class FlashMLASchedMeta:
    """Holds the plan that its first call makes. As in the original, later calls must have the same lengths.

    A call that the host can tell from the first one goes without the plan, and so is right whatever its lengths.
    """

    def __init__(self) -> None:
        self._plan: heedful.Plan | None = None
        self._made_for: tuple[Any, ...] = ()

    def _plan_for(self, parts: tuple[torch.Tensor, ...], options: dict[str, Any]) -> heedful.Plan | None:
        (q_latent, q_rope, kv_latent, k_rope), table, lengths = parts, options["page_table"], options["seqlens_k"]
        if not (isinstance(table, torch.Tensor) and isinstance(lengths, torch.Tensor)):
            return None
        # The plan keeps the lengths alive, so no other tensor can take their address.
        step = (
            q_latent.shape, q_latent.stride(), q_latent.dtype, kv_latent.shape, kv_latent.stride(), kv_latent.dtype,
            q_rope.shape, table.shape, options["causal"], lengths.data_ptr(), lengths.stride(), lengths.dtype,
            None if lengths.is_inference() else lengths._version,
            # Replays change the lengths unseen, so a graph uses only a plan that is refilled in a graph.
            q_latent.is_cuda and torch.cuda.is_current_stream_capturing(),
        )  # fmt: skip
        if self._plan is None:
            self._plan = heedful.plan_mla(q_latent, q_rope, kv_latent.squeeze(2), k_rope.squeeze(2), **options)
            self._made_for = step
        return self._plan if step == self._made_for else None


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
    """`q` is `[batch, len_q, heads, dim]` and the cache `[pages, page_size, kv_heads, dim]`.

    The first `head_dim_v` channels are the latent part, and any others the rope part. Returns the output, and the LSE
    as `[batch, heads, len_q]`.
    """
    sparse = {
        "indices": indices,
        "is_fp8_kvcache": True if is_fp8_kvcache and k_cache.dtype != q.dtype else None,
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
    width, dim = _flash.integer(head_dim_v, "head_dim_v"), q.shape[-1]
    if k_cache.ndim != 4 or k_cache.shape[3] != dim:
        raise ValueError(f"k_cache: got shape {list(k_cache.shape)}; expected [pages, page_size, kv_heads, {dim}]")
    if not 0 < width <= dim:
        raise ValueError(f"head_dim_v: got {width}; expected the latent part of q's {dim} channels")

    scale = dim**-0.5 if softmax_scale is None else number(softmax_scale, "softmax_scale")
    options = {"scale": scale, "causal": bool(causal), "page_table": block_table, "seqlens_k": cache_seqlens}
    if width == dim:  # With no rope part, this is plain attention whose keys are its values.
        out, lse = call_renaming(api().attention, _NAMES, q, k_cache, k_cache, **_flash.lse_options(q, True), **options)
    else:
        widths = [width, dim - width]
        parts = *q.split_with_sizes(widths, -1), *k_cache.split_with_sizes(widths, -1)
        if not is_watched() and k_cache.shape[2] == 1:  # A traced call takes no plan.
            options["plan"] = call_renaming(tile_scheduler_metadata._plan_for, _NAMES, parts, options)
        out, lse = call_renaming(_latent.decode, _NAMES, *parts, options | {"return_lse": True})
    return out, _flash.empty_rows_positive(_flash.heads_first(lse))


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_qo: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention on varlen `[tokens, heads, dim]`. Returns the output, and the LSE as `[tokens, heads]`.

    With `is_varlen=False` the sequences share the tokens equally, and the offsets tell only how many they are.
    """
    refuse_dropout(dropout_p, "dropout_p")
    options = {"scale": number(softmax_scale, "softmax_scale"), "causal": bool(causal)}
    options.update(_flash.lse_options(q, True))
    if is_varlen:
        options.update(
            call_renaming(_flash.varlen_options, _PREFILL_NAMES, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo)
        )
    else:
        batch = _flash.batch_size(q, cu_seqlens_qo)
        if batch < 1 or q.shape[0] % batch != 0 or k.shape[0] % batch != 0 or v.shape[0] % batch != 0:
            raise ValueError(f"is_varlen: got False, but {batch} sequences cannot share q, k and v's tokens equally")
        q, k, v = (x.unflatten(0, (batch, x.shape[0] // batch)) for x in (q, k, v))
        if "lse" in options:
            options["lse"] = options["lse"].unflatten(0, q.shape[:2])
    out, lse = call_renaming(api().attention, _PREFILL_NAMES, q, k, v, **options)
    # The original's LSE is a transposed view.
    return out.flatten(0, -3), _flash.heads_first(lse.flatten(0, -2)).T


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_qo: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`flash_attn_varlen_func` with each head's key and value side by side in `kv`."""
    k, v = _side_by_side(kv, 1, head_dim_qk)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`flash_attn_varlen_func` with each head's query, key and value side by side in `qkv`."""
    q, k, v = _side_by_side(qkv, 2, head_dim_qk)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def _side_by_side(joined: torch.Tensor, count: int, head_dim_qk: int) -> tuple[torch.Tensor, ...]:
    """`count` parts of `head_dim_qk` channels, and then the values."""
    dim, channels = _flash.integer(head_dim_qk, "head_dim_qk"), joined.shape[-1]
    if not 0 < count * dim < channels:
        raise ValueError(f"head_dim_qk: got {dim}; it must be positive, and leave some of {channels} channels for v")
    return tuple(joined.split([dim] * count + [channels - count * dim], -1))
