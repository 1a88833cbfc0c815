"""The description of one attention call: what is computed, and how it lies in memory."""

import dataclasses
import math
from collections.abc import Sequence

import torch

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2, UINT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8
TYPE_NAMES = {FP32: "FP32", FP16: "FP16", BF16: "BF16", E4M3: "E4M3", E5M2: "E5M2", UINT8: "UINT8"}
V3_2, V4 = "deepseek_v3.2", "deepseek_v4"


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
class RangesCase:
    kind: str = "documents"  # or "spans" (images in a causal prompt), "random" or "wild"
    ends: Sequence[str] = ("first_key", "last_key")
    mean_length: int = 60  # of a document or a span
    shared: bool = False  # batched queries have one row of ranges for all sequences
    strides: str = "dense"


@dataclasses.dataclass(frozen=True)
class BlockMaskCase:
    block_size: int = 64
    axes: str = ""  # which of "b" and "h" it varies along
    density: float = 0.6
    patterns: int | None = 6  # how many there are; None: no pattern_indices either
    width: int | None = None  # None: one entry for each column
    lengths: tuple[int, int] | None = None  # None: the longest
    strides: str = "dense"


@dataclasses.dataclass(frozen=True)
class ListsCase:
    """Each list is a top-k, padded with -1, and then disturbed as these fields say."""

    width: int
    block_size: int = 1
    slots: bool = False  # all sequences then draw from one cache, which has as many slots as they have keys
    head_axis: str | None = None  # "h": a list for each KV head; "": an axis of 1
    alike: bool = False  # a sequence's queries choose mostly the same keys
    past_only: bool = False  # no entry starts after its query's position
    ascending: bool = False
    holes: float = 0.0  # the share of entries that become -1
    repeats: float = 0.0  # and that become a copy of another
    counts: bool = False
    strides: str = "dense"


@dataclasses.dataclass(frozen=True)
class ExtraCacheCase:
    lists: ListsCase
    pages: int = 5
    page_size: int = 16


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
    key_ranges: RangesCase | None = None
    block_mask: BlockMaskCase | None = None
    key_lists: ListsCase | None = None
    bias: str | None = None
    bias_dtype: torch.dtype = FP32
    in_blocks: bool = False  # the mask and the bias hide some blocks of scores, and leave others alone
    in_runs: bool = False  # each of their rows shows one run of keys, and leaves those alone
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
    k_tokens: int | None = None  # likewise k's, the slots of a page-table row, or all that lists of slots draw from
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
    def lists_slots(self):
        return self.key_lists is not None and self.key_lists.slots

    @property
    def key_count(self):
        """Lists of slots may name any in the cache, so there its last page is full too."""
        if not self.lists_slots:
            return sum(self.lens_k)
        return math.ceil((self.k_tokens or sum(self.lens_k)) / self.page_size) * self.page_size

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
    dim: int = 64  # 0: no rope part
    dim_v: int = 512
    causal: bool = True
    kv_scale: float | str | None = None  # a number, or "" for a tensor
    extra_cache: ExtraCacheCase | None = None
    cache_format: str | None = None
    records_dtype: torch.dtype = UINT8

    __repr__ = brief

    @property
    def score_scale(self):
        """By default that which gives scores of unit variance, as attention's does."""
        return (self.dim + self.dim_v) ** -0.5 if self.scale is None else self.scale
