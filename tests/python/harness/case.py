"""The description of one attention call: what is computed, and how it lies in memory."""

import dataclasses
from collections.abc import Sequence

import torch

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TYPE_NAMES = {FP32: "FP32", FP16: "FP16", BF16: "BF16", E4M3: "E4M3", E5M2: "E5M2"}


def brief(value):
    """A short form for test ids and failure lines; that of a case is Python that rebuilds it."""
    if isinstance(value, torch.dtype):
        return TYPE_NAMES[value]
    if dataclasses.is_dataclass(value):
        changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return f"{type(value).__name__}({','.join(f'{name}={brief(getattr(value, name))}' for name in changed)})"
    if isinstance(value, dict):
        return ",".join(f"{name}={brief(item)}" for name, item in value.items()) or "plain"
    if isinstance(value, list) and len(value) > 8:
        return f"{brief(value[:3])}+{len(value) - 3}more"
    return repr(value).replace(" ", "")


@dataclasses.dataclass(frozen=True)
class RotaryCase:
    width: int | None = None  # None: the whole head
    interleaved: bool = False
    keys: str | None = None
    table_dtype: torch.dtype = FP32
    positions: str = ""  # which of "q" and "k" get random positions, one per token
    table_rows: int | None = None  # None: just enough


@dataclasses.dataclass(frozen=True)
class Case:
    """A tensor that broadcasts is given by the axes that it varies along: (b)atch, (h)ead, (q)uery, (k)ey."""

    lengths: Sequence[tuple[int, int]]  # each sequence's queries and live keys, appended ones included
    heads: int = 1
    kv_heads: int | None = None  # None: as `heads`
    dim: int = 128
    dim_v: int | None = None  # None: as `dim`
    dtype: torch.dtype = BF16
    kv_dtype: torch.dtype | None = None  # None: as `dtype`
    out_dtype: torch.dtype | None = None
    seed: int = 0

    # The formula.
    scale: float | None = None
    causal: bool = False
    align: str = "end"
    window: tuple[int | None, int | None] = (None, None)
    sink_tokens: int = 0
    chunk: int | None = None
    softcap: float | None = None
    mask: str | None = None
    tree_mask: bool = False
    bias: str | None = None
    bias_dtype: torch.dtype = FP32
    in_blocks: bool = False  # the mask and the bias hide some blocks of scores, and leave others alone
    alibi_slopes: str | None = None
    sink_logits: torch.dtype | None = None
    q_scale: float | str | None = None  # a number, or axes
    k_scale: float | str | None = None
    v_scale: float | str | None = None
    out_scale: float | str | None = None
    rotary: RotaryCase | None = None
    accumulate: str = "fp32"

    # The layout. Length tensors are passed wherever the shapes do not tell the lengths.
    q_form: str = "batched"  # or "varlen"
    k_form: str = "batched"  # or "varlen", or "paged"
    new_form: str = "batched"  # or "varlen"
    page_size: int = 16
    q_tokens: int | None = None  # the size of q's token axis; None: just enough
    k_tokens: int | None = None  # likewise k's, or the slots of a page-table row
    spare_rows: int = 0  # unused rows after each sequence's queries
    spare_slots: int = 0  # and slots after its keys
    leftpad: Sequence[int] | None = None
    # These sequences begin with so many of the same pages. A later group may lie inside an earlier one.
    shared_pages: Sequence[tuple[Sequence[int], int]] = ()
    cache_rows: bool = False  # scatter the sequences over a cache with more rows
    appended: Sequence[int] | None = None  # how many of each sequence's keys arrive by `append`
    max_seqlen_slack: int | None = None  # pass max_seqlen_q and max_seqlen_k, this far above the longest
    strides: str = "dense"  # an arrangement of memory.py, or "fused"
    out_strides: str = "dense"

    # The schedule.
    splits: int | Sequence[int] | None = None
    batch_invariant: bool = False
    sm_margin: int = 0
    planned: bool = False

    __repr__ = brief

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def batch(self):
        return len(self.lengths)

    @property
    def lens_q(self):
        return [len_q for len_q, _ in self.lengths]

    @property
    def lens_k(self):
        return [len_k for _, len_k in self.lengths]

    @property
    def lens_new(self):
        return list(self.appended or [0] * self.batch)

    @property
    def leftpads(self):
        return list(self.leftpad or [0] * self.batch)

    @property
    def k_shape(self):
        return self.kv_heads or self.heads, self.dim

    @property
    def v_shape(self):
        return self.kv_heads or self.heads, self.dim_v or self.dim

    @property
    def score_scale(self):
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def cache_type(self):
        return self.kv_dtype or self.dtype

    @property
    def out_type(self):
        return self.out_dtype or (BF16 if self.dtype.itemsize == 1 else self.dtype)

    @property
    def rotated_keys(self):
        if self.rotary is None:
            return "none"
        return self.rotary.keys or ("all" if self.appended is None else "new")


@dataclasses.dataclass(frozen=True)
class MlaCase(Case):
    """An mla_decode call. Here and in its values, q and k are the rope parts, and v is the latent cache."""

    heads: int = 16
    kv_heads: int = 1
    dim: int = 64
    dim_v: int = 512
    causal: bool = True
    kv_scale: float | str | None = None  # a number, or "" for a tensor

    __repr__ = brief

    @property
    def score_scale(self):
        """By default that which gives scores of unit variance, as attention's does."""
        return (self.dim + self.dim_v) ** -0.5 if self.scale is None else self.scale
