"""attention, and the two functions that take its arguments: explain and plan."""

from __future__ import annotations

from typing import Any, Literal

from heedful import _native
from heedful._block_mask import BlockMask
from heedful._frameworks.base import Array
from heedful._parts import Factor, Indices, Rotary, Window
from heedful._planning import ArgumentOrder, Explanation, Plan, with_parameters_of
from heedful._sparsity import KeyLists


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: Literal["end", "start"] = "end",
    window: Window | None = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    mask: Array | None = None,
    tree_mask: Array | None = None,
    first_key: Indices | None = None,
    last_key: Indices | None = None,
    block_mask: BlockMask | None = None,
    key_lists: KeyLists | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    sink_logits: Array | None = None,
    accumulate: Literal["fp32", "fp16"] = "fp32",
    cu_seqlens_q: Indices | None = None,
    cu_seqlens_k: Indices | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_q: Indices | None = None,
    seqlens_k: Indices | None = None,
    leftpad_k: Indices | None = None,
    cache_rows: Indices | None = None,
    page_table: Indices | None = None,
    append: tuple[Array, Array] | None = None,
    cu_seqlens_new: Indices | None = None,
    rotary: Rotary | None = None,
    q_scale: Factor | None = None,
    k_scale: Factor | None = None,
    v_scale: Factor | None = None,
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
    """Exact attention: `softmax(scale * q.k).v` over the keys that each query sees.

    Args:
        q: `[batch, len_q, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        k, v: `[batch, len_k, kv_heads, dim]`, `[tokens, kv_heads, dim]` with `cu_seqlens_k`, or
            `[pages, page_size, kv_heads, dim]` with `page_table`.
        scale: Defaults to `dim ** -0.5`.
        causal, align, window, sink_tokens, chunk: Rules for the keys that a query sees. With `align="end"` the last
            query lines up with the last key. `window` is `(left, right)`, where None is unbounded.
        mask, bias: Broadcast to `[batch, heads, len_q, len_k]`. In the mask, true is visible.
        tree_mask: `[batch, len_q, len_q]`, over each sequence's last `len_q` keys.
        first_key, last_key: One for each query token: the first and last key that it may see.
        block_mask: A mask whose hidden squares cost nothing.
        key_lists: Each query's own keys.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`.
        sink_logits: `[heads]`; each takes part in the softmax with a value of 0.
        cu_seqlens_q, cu_seqlens_k, cu_seqlens_new: `[batch + 1]` offsets of varlen queries, keys and appended keys.
        max_seqlen_q, max_seqlen_k: Upper bounds; by default what the shapes allow.
        seqlens_q, seqlens_k, leftpad_k, cache_rows: One per sequence: its queries, its cache slots in use (left
            padding included, appended keys not), its left padding, and its row of the cache or page table.
        page_table: `[rows, pages per row]`.
        append: `(k_new, v_new)`, written into `k` and `v` at slot `seqlens_k` and attended to.
        rotary: Rotates the queries, and the keys that it names.
        q_scale, k_scale, v_scale: Real value = stored value x scale; numbers, or broadcast to `[batch, kv_heads]`.
        out_scale: Multiplies the output; a number or an array of one element.
        accumulate: The narrowest type that sums may have. "fp16" doubles the tensor cores' rate on GeForce cards.
        out, lse: Arrays to write the results to.
        out_dtype: By default q's type, or bfloat16 if that is FP8.
        return_lse: Return `(out, lse)`.
        splits: How many splits each sequence's keys are cut into (split-KV): a number, or one per sequence.
        batch_invariant: Make each sequence's bits independent of its neighbours.
        plan: A work list from `heedful.plan`.
        workspace: A contiguous array of at least `explain(...).workspace_bytes`; by default one is allocated.
        sm_margin: SMs to leave free.
        backend: Forces a back end, as HEEDFUL_BACKEND in the environment does.

    Returns:
        The output, in q's library and with q's shape but v's dim; or with `return_lse` that and the FP32 LSE.
    """
    # Positional arguments cost the least host time. A test holds their order to that of binding/option_table.hpp.
    return _native.attention(
        q, k, v, scale, causal, align, window, sink_tokens, chunk, mask, tree_mask,
        first_key, last_key, block_mask, key_lists, softcap, alibi_slopes, bias, sink_logits, accumulate,
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqlens_q, seqlens_k, leftpad_k, cache_rows, page_table,
        append, cu_seqlens_new, rotary, q_scale, k_scale, v_scale, out_scale, out, out_dtype, lse, return_lse,
        splits, batch_invariant, plan, workspace, sm_margin, backend,
    )  # fmt: skip


ORDER = ArgumentOrder(attention)


@with_parameters_of(attention)
def explain(q: Array, k: Array, v: Array, **options: Any) -> Explanation:
    """Which kernel `attention` would run on these arguments. If none can, raises what `attention` would raise."""
    return Explanation(*_native.explain(*ORDER.arrange((q, k, v), options)))


@with_parameters_of(attention)
def plan(q: Array, k: Array, v: Array, **options: Any) -> Plan:
    """Plans one step from `attention`'s arguments for any one layer.

    It reads the shapes, types, lengths and mask rules, and keeps the arguments for `Plan.update`. Only index data is
    read, so a `Placeholder` may stand for any other array.
    """
    return Plan(_native.update_plan, ORDER, (q, k, v), options)
