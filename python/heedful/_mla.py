"""mla_decode, and the two functions that take its arguments: explain_mla and plan_mla."""

from __future__ import annotations

from typing import Any

from heedful import _native
from heedful._frameworks.base import Array
from heedful._parts import CacheFormat, Factor, Indices, Rotary, Window
from heedful._planning import ArgumentOrder, Explanation, Plan, with_parameters_of
from heedful._sparsity import ExtraCache, KeyLists


def mla_decode(
    q_latent: Array,
    q_rope: Array | None,
    kv_latent: Array,
    k_rope: Array | None,
    *,
    scale: float,
    causal: bool = True,
    window: Window | None = None,
    key_lists: KeyLists | None = None,
    extra_cache: ExtraCache | None = None,
    sink_logits: Array | None = None,
    cu_seqlens_q: Indices | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_q: Indices | None = None,
    seqlens_k: Indices | None = None,
    leftpad_k: Indices | None = None,
    cache_rows: Indices | None = None,
    page_table: Indices | None = None,
    append: tuple[Array, Array | None] | None = None,
    cu_seqlens_new: Indices | None = None,
    rotary: Rotary | None = None,
    q_scale: Factor | None = None,
    kv_scale: Factor | None = None,
    cache_format: CacheFormat | None = None,
    out_scale: Factor | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    lse: Array | None = None,
    return_lse: bool = False,
    splits: Indices | None = None,
    batch_invariant: bool = False,
    plan: Plan | None = None,
    workspace: Array | None = None,
    sm_margin: int = 0,
    backend: str | None = None,
) -> Any:
    """Multi-head latent attention, absorbed: `softmax(scale * (q_latent.kv_latent + q_rope.k_rope)).kv_latent`.

    Args:
        q_latent, q_rope: `[batch, len_q, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`. Their dims are
            usually 512 and 64. A model with no rope part gives None for each rope tensor.
        kv_latent, k_rope: The caches, which all heads share: `[batch, len_k, dim]`, or `[pages, page_size, dim]` with
            `page_table`. They may be views of one buffer, and are never copied.
        scale: The model's own, which the absorbed shapes do not tell.
        causal: The last query lines up with the last key, and no query sees past its own.
        extra_cache: More keys for the same softmax, listed by their slots in a second cache.
        cache_format: `kv_latent` holds these records, as `[pages, page_size, bytes]`, and `k_rope` is None.
        kv_scale: Real value = stored value x scale, in both caches; a number or an array of one element.
        q_scale: Likewise for both queries; a number, or broadcast to `[batch, 1]`.
        append: `(latent, rope)`, each `[batch, len_new, dim]`, or `[tokens, dim]` with `cu_seqlens_new`; written into
            the caches at slot `seqlens_k` and attended to.
        rotary: Rotates `q_rope`, and the RoPE parts of the keys that it names.
        plan: A work list from `heedful.plan_mla`.
        workspace: A contiguous array of at least `explain_mla(...).workspace_bytes`; by default one is allocated.

    The other options are those of `attention`.

    Returns:
        The output, in q_latent's library and shape; or with `return_lse` that and the FP32 LSE.
    """
    # Positional arguments cost the least host time. A test holds their order to that of binding/option_table.hpp.
    return _native.mla_decode(
        q_latent, q_rope, kv_latent, k_rope, scale, causal, window, key_lists, extra_cache, sink_logits,
        cu_seqlens_q, max_seqlen_q, max_seqlen_k, seqlens_q, seqlens_k, leftpad_k, cache_rows, page_table,
        append, cu_seqlens_new, rotary, q_scale, kv_scale, cache_format, out_scale, out, out_dtype, lse, return_lse,
        splits, batch_invariant, plan, workspace, sm_margin, backend,
    )  # fmt: skip


_ORDER = ArgumentOrder(mla_decode)


@with_parameters_of(mla_decode)
def explain_mla(
    q_latent: Array, q_rope: Array | None, kv_latent: Array, k_rope: Array | None, **options: Any
) -> Explanation:
    """Which kernel `mla_decode` would run on these arguments. If none can, raises what `mla_decode` would raise."""
    return Explanation(*_native.explain_mla(*_ORDER.arrange((q_latent, q_rope, kv_latent, k_rope), options)))


@with_parameters_of(mla_decode)
def plan_mla(q_latent: Array, q_rope: Array | None, kv_latent: Array, k_rope: Array | None, **options: Any) -> Plan:
    """As `heedful.plan`, from `mla_decode`'s arguments for any one layer."""
    return Plan(_native.update_mla_plan, _ORDER, (q_latent, q_rope, kv_latent, k_rope), options)
