"""The pieces of a step, on their own: RoPE, appending to a cache, and merging attention states."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from heedful import _native
from heedful._frameworks.base import Array

Indices: TypeAlias = Any
"""An int32 or int64 array, a list of ints, or an int that holds for every sequence or token."""

Window: TypeAlias = Any
"""`(left, right)`, each an int or None for no bound; or an array of two ints."""

Factor: TypeAlias = Any
"""A number, or an FP32 array."""

CacheFormat: TypeAlias = Literal["deepseek_v3.2", "deepseek_v4"]
"""FlashMLA's records of 656 and 584 bytes, whose FP8 channels have a scale for each block."""


class Rotary(NamedTuple):
    """Rotary position embedding (RoPE).

    Attributes:
        cos, sin: `[positions, width / 2]`, in FP32 or the data's type. Channels from `width` on pass through.
        interleaved: Pair channels `(2c, 2c + 1)` rather than `(c, c + width / 2)`.
        positions_q, positions_k: One position per token. By default a key's is its slot, and a query's is the slot
            that it lines up with at the end.
        keys: Which keys `attention` rotates. The default is "new" with `append`, and "all" with no lengths or pages.
    """

    cos: Array
    sin: Array
    interleaved: bool = False
    positions_q: Indices | None = None
    positions_k: Indices | None = None
    keys: Literal["new", "all", "none"] | None = None


def apply_rotary(
    x: Array, rotary: Rotary, *, positions: Indices | None = None, out: Array | None = None, backend: str | None = None
) -> Array:
    """Rotates `x`, which is `[batch, len, heads, dim]` or `[tokens, heads, dim]`. With `out=x` it works in place.

    `positions` has one entry per token, and defaults to the index along the token axis.
    """
    return _native.apply_rotary(x, rotary, positions, out, backend)


def append_kv(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    *,
    cu_seqlens_k: Indices | None = None,
    seqlens_k: Indices | None = None,
    cache_rows: Indices | None = None,
    page_table: Indices | None = None,
    slots: Indices | None = None,
    cu_seqlens_new: Indices | None = None,
    rotary: Rotary | None = None,
    k_scale: Factor | None = None,
    v_scale: Factor | None = None,
    backend: str | None = None,
) -> None:
    """Writes `k` and `v` into the caches, rotating the keys and quantising as `attention(append=...)` does.

    They go either to slot `seqlens_k` on, in caches laid out as for `attention`, or to `slots`: one per token,
    counting through the caches' first two axes, where -1 skips the token.
    """
    _native.append_kv(
        k_cache, v_cache, k, v, cu_seqlens_k, seqlens_k, cache_rows, page_table, slots, cu_seqlens_new,
        rotary, k_scale, v_scale, backend,
    )  # fmt: skip


def append_records(
    records: Array,
    latent: Array,
    rope: Array | None = None,
    *,
    slots: Indices,
    cache_format: CacheFormat,
    backend: str | None = None,
) -> None:
    """Quantises new tokens into a cache of records, `[pages, page_size, bytes]`, as `mla_decode(append=...)` does.

    `latent` is `[tokens, 512]` or `[batch, len, 512]`, and `rope` likewise 64 wide, if the format has a rope key.
    `slots` is as for `append_kv`.
    """
    _native.append_records(records, latent, rope, slots, cache_format, backend)


def merge_states(
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    lse: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Turns attention over disjoint sets of keys into attention over their union.

    `outs` and `lses` are sequences of arrays, or arrays with the states along their first axis. `out` and `lse` may
    be among them. Returns the output, or `(out, lse)` with `return_lse`.
    """
    return _native.merge_states(_states(outs, "outs"), _states(lses, "lses"), out, out_dtype, lse, return_lse, backend)


def _states(states: Iterable[Array], name: str) -> tuple[Array, ...]:
    try:
        return tuple(states)
    except TypeError:
        raise TypeError(f"{name}: got {type(states).__name__}; expected a sequence of arrays") from None
