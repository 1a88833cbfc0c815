"""Attention with FP16 sums on Q, K and V that are stored beforehand in the order in which tensor cores take them."""

from typing import Any, Literal, NamedTuple

from heedful import _native
from heedful._frameworks.base import Array, dtype_name
from heedful._frameworks.numbers import integer
from heedful._parts import Factor, Indices, Rotary, Window


class Packed(NamedTuple):
    """A packed Q, K or V. docs/packing.md has the layout, for those who write it themselves.

    Attributes:
        data: Contiguous FP16 `[batch, heads, blocks, 128 * width]`, where the width is 64 or 128.
        exponents: Contiguous int32 `[batch, heads, blocks]`. Real value = stored value x 2 ** exponent.
        length: The tokens that it holds.
        dim: Its channels in use.
        dtype: The type that it was packed from. That of Q sets the output's default.
    """

    data: Array
    exponents: Array
    length: int
    dim: int
    dtype: Any = "float16"


def pack_q(
    q: Array,
    *,
    rotary: Rotary | None = None,
    seqlens: Indices | None = None,
    out: Packed | None = None,
    offset: int = 0,
    capacity: int | None = None,
    dim_v: int | None = None,
    backend: str | None = None,
) -> Packed:
    """Packs `q`, which is `[batch, len, heads, dim]` with a dim up to 128, and brings it into FP16's range.

    Args:
        rotary: Rotates it first, by default at each token's index in the result.
        seqlens: One per sequence. Later tokens are not read, and count as zero.
        out, offset: Packs into `out`, after its first `offset` tokens. The result shares its arrays.
        capacity: Makes room for this many tokens in a new result.
        dim_v: The dim of the values that it will attend to, if that is larger. All three are packed to one width.
    """
    return _describe(_native.pack_q(q, rotary, seqlens, out, offset, capacity, dim_v, backend), q, offset)


def pack_kv(
    k: Array,
    v: Array,
    *,
    rotary: Rotary | None = None,
    seqlens: Indices | None = None,
    out: tuple[Packed, Packed] | None = None,
    offset: int = 0,
    capacity: int | None = None,
    backend: str | None = None,
) -> tuple[Packed, Packed]:
    """As `pack_q`, for keys and values. `rotary` rotates the keys."""
    if out is not None and not (isinstance(out, tuple | list) and [isinstance(x, Packed) for x in out] == [True] * 2):
        raise TypeError(f"out: got {type(out).__name__}; expected a pair of heedful.Packed")
    packed_k, packed_v = _native.pack_kv(k, v, rotary, seqlens, out, offset, capacity, backend)
    return _describe(packed_k, k, offset), _describe(packed_v, v, offset)


def attention_packed(
    q: Packed,
    k: Packed,
    v: Packed,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: Literal["end", "start"] = "end",
    window: Window | None = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    mask: Array | None = None,
    tree_mask: Array | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    sink_logits: Array | None = None,
    seqlens_q: Indices | None = None,
    seqlens_k: Indices | None = None,
    out_scale: Factor | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    lse: Array | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    backend: str | None = None,
) -> Any:
    """`attention(..., accumulate="fp16")` without its packing. The options mean what they do there."""
    return _native.attention_packed(
        q, k, v, scale, causal, align, window, sink_tokens, chunk, mask, tree_mask,
        softcap, alibi_slopes, bias, sink_logits,
        seqlens_q, seqlens_k, out_scale, out, out_dtype, lse, return_lse, sm_margin, backend,
    )  # fmt: skip


def _describe(arrays: tuple[Array, Array], source: Array, offset: int) -> Packed:
    return Packed(*arrays, integer(offset, "offset") + source.shape[1], source.shape[3], dtype_name(source.dtype))
