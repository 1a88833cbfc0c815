"""FlashMLA's decoding and prefill, dense and sparse. `deterministic` concerns gradients; results here always repeat."""

from typing import Any

import torch

import heedful
from heedful._torch import api, call_renaming, is_watched, number, refuse_dropout
from heedful.compat import _flash, _latent, _sparse_mla

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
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
    "key_lists.indices": "indices",
    "key_lists.counts": "topk_length",
    "extra_cache.kv_latent": "extra_k_cache",
    "extra_cache.k_rope": "extra_k_cache",
    "extra_cache.indices": "extra_indices_in_kvcache",
    "extra_cache.counts": "extra_topk_length",
}
_SPARSE_PREFILL_NAMES = _NAMES | {"kv_latent": "kv", "k_rope": "kv", "scale": "sm_scale"}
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
            None if lengths.is_inference() else lengths._version, options["batch_invariant"],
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
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`q` is `[batch, len_q, heads, dim]` and the cache `[pages, page_size, kv_heads, dim]`.

    The first `head_dim_v` channels are the latent part, and any others the rope part. Returns the output, and the LSE
    as `[batch, heads, len_q]`.

    With `indices`, which are `[batch, len_q, width]`, a query sees the slots that they name, and -1 is skipped. The
    cache may then hold records. `attn_sink` takes a share of the weight, but is no part of the LSE.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta) or num_splits is not None:
        raise TypeError("tile_scheduler_metadata: it and num_splits must be the two results of get_mla_metadata()")
    width, dim = _latent_width(head_dim_v, "head_dim_v", q), q.shape[-1]
    scale = dim**-0.5 if softmax_scale is None else number(softmax_scale, "softmax_scale")
    options = {"scale": scale, "out": out, "batch_invariant": bool(enable_batch_invariant)}
    has_records = bool(is_fp8_kvcache) and k_cache.dtype != q.dtype
    extra = {"extra_indices_in_kvcache": extra_indices_in_kvcache, "extra_topk_length": extra_topk_length}

    if indices is None:
        sparse = {"attn_sink": attn_sink, "topk_length": topk_length, "extra_k_cache": extra_k_cache}
        _refuse_without("indices", is_fp8_kvcache=has_records or None, **sparse, **extra)
        if block_table is None or cache_seqlens is None:
            raise ValueError("block_table: dense decoding needs both it and cache_seqlens")
        options |= {"causal": bool(causal), "page_table": block_table, "seqlens_k": cache_seqlens}
        out, lse = _decode_densely(q, k_cache, width, tile_scheduler_metadata, options)
    else:
        if causal:
            raise ValueError("causal: slots have no positions; pass False, and -1 in indices for the keys to hide")
        parts = (
            *_sparse_mla.split_channels(q, width),
            *_sparse_mla.cache_parts(k_cache, "k_cache", dim, width, has_records),
        )
        counts = _sparse_mla.for_each_query(topk_length, "topk_length", q)
        options["key_lists"] = heedful.KeyLists(indices, counts, slots=True)
        options["cache_format"] = _sparse_mla.record_format(k_cache) if has_records else None
        if extra_k_cache is None:
            _refuse_without("extra_k_cache", **extra)
        elif extra_indices_in_kvcache is None:
            _refuse_without("extra_indices_in_kvcache", extra_k_cache=extra_k_cache)
        else:
            cache = _sparse_mla.cache_parts(extra_k_cache, "extra_k_cache", dim, width, has_records)
            counts = _sparse_mla.for_each_query(extra_topk_length, "extra_topk_length", q)
            options["extra_cache"] = heedful.ExtraCache(*cache, extra_indices_in_kvcache, counts)
        out, lse = call_renaming(_sparse_mla.attend, _NAMES, parts, attn_sink, options | _flash.lse_options(q, True))
    return out, _flash.empty_rows_positive(_flash.heads_first(lse))


def _decode_densely(
    q: torch.Tensor, k_cache: torch.Tensor, width: int, metadata: FlashMLASchedMeta, options: dict[str, Any]
) -> Any:
    dim = q.shape[-1]
    if k_cache.ndim != 4 or k_cache.shape[3] != dim:
        raise ValueError(f"k_cache: got shape {list(k_cache.shape)}; expected [pages, page_size, kv_heads, {dim}]")
    if k_cache.shape[2] != 1 and options["out"] is not None:
        raise ValueError(f"out: it needs one KV head, but k_cache has {k_cache.shape[2]}; leave it out")
    if width == dim:  # With no rope part, this is plain attention whose keys are its values.
        return call_renaming(api().attention, _NAMES, q, k_cache, k_cache, **_flash.lse_options(q, True), **options)
    widths = [width, dim - width]
    parts = *q.split_with_sizes(widths, -1), *k_cache.split_with_sizes(widths, -1)
    if not is_watched() and k_cache.shape[2] == 1:  # A traced call takes no plan.
        options["plan"] = call_renaming(metadata._plan_for, _NAMES, parts, options)
    return call_renaming(_latent.decode, _NAMES, *parts, options | {"return_lse": True})


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`q` is `[tokens, heads, dim]`, `kv` `[keys, 1, dim]` and `indices` `[tokens, 1, width]`.

    An index that names no key is skipped. Returns the output, and each row's largest logit and LSE as
    `[tokens, heads]`; `attn_sink` is part of neither. The largest logits are computed when they are first read, so
    read them before the inputs change.
    """
    if q.ndim != 3:
        raise ValueError(f"q: got shape {list(q.shape)}; expected [tokens, heads, dim]")
    if kv.shape[1:] != (1, q.shape[2]):
        raise ValueError(f"kv: got shape {list(kv.shape)}; expected [keys, 1, {q.shape[2]}]")
    if indices.shape[:-1] != (q.shape[0], 1):
        raise ValueError(f"indices: got shape {list(indices.shape)}; expected [{q.shape[0]}, 1, width]")
    width, scale = _latent_width(d_v, "d_v", q), number(sm_scale, "sm_scale")
    parts = *_sparse_mla.split_channels(q[None], width), *_sparse_mla.split_channels(kv.transpose(0, 1), width)
    indices = indices.clamp(min=-1).masked_fill_(indices >= kv.shape[0], -1)
    lists = heedful.KeyLists(indices[None], None if topk_length is None else topk_length[None], slots=True)

    def attend(scale: float, sink: torch.Tensor | None = None, out: torch.Tensor | None = None) -> Any:
        options = {"scale": scale, "key_lists": lists, "out": None if out is None else out[None]}
        return [each[0] for each in call_renaming(_sparse_mla.attend, _SPARSE_PREFILL_NAMES, parts, sink, options)]

    result, lse = attend(scale, attn_sink, out)
    max_logits = _sparse_mla.largest_logits(lambda scale: attend(scale)[1], scale, lse)
    return result if out is None else out, max_logits, _flash.empty_rows_positive(lse)


def _latent_width(value: Any, name: str, q: torch.Tensor) -> Any:
    width = _flash.integer(value, name)
    if not 0 < width <= q.shape[-1]:
        raise ValueError(f"{name}: got {width}; expected the latent part of q's {q.shape[-1]} channels")
    return width


def _refuse_without(missing: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name}: it has no use without {missing}; give both or neither")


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
