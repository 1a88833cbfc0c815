"""Workloads: attention problems by their shapes and options, without data."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import numpy_dtype
from heedful._measure.masks import PATTERNS, Ranges, Tiles
from heedful._parts import CacheFormat

KINDS = ("prefill", "decode", "mla", "feature")
MAX_BANDWIDTH_BOUND_ROWS = 128  # with more query rows to each cached token, arithmetic limits MLA
MAX_BANDWIDTH_BOUND_FLOPS_PER_BYTE = 250  # An H100 reaches about 800 TFLOP/s and 3100 GB/s.
RECORD_BYTES = {"deepseek_v3.2": 656, "deepseek_v4": 584}

Integers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    sequences: list[list[int]]
    """Groups of `[count, len_q, len_k]`."""
    heads: int
    kv_heads: int
    head_dim: int
    """In MLA, the latent and the rope part together; `head_dim_v` is the latent."""
    dtype: str
    causal: bool
    head_dim_v: int | None = None
    cache_dtype: str | None = None
    scale: float | None = None
    window_left: int | None = None
    page_size: int | None = None
    softcap: float | None = None
    alibi: bool = False
    mask: bool = False
    bias: bool = False
    document_tokens: int = 0
    """If not 0, the mask or the bias shows a query only its own document, of so many tokens."""
    pattern: str | None = None
    """One of masks.py. With `mask` it is given densely, and otherwise as key ranges or a block mask."""
    pattern_tokens: int = 0
    """The size of its documents, images, blocks, tiles or frames."""
    top_k: int = 0
    """The width of each query's key list. Without `causal` it lists slots."""
    top_k_block: int = 1
    overlap: float = 0.0
    """The Jaccard overlap of neighbouring queries' lists. If it is 0, they are drawn independently."""
    cache_format: CacheFormat | None = None
    shared: Sequence[list[int]] = ()
    """Groups of `[first, count, tokens]`: those sequences begin with the same pages. A later may lie in an earlier."""
    rotary: bool = False
    append: bool = False
    """The last `len_q` keys of each sequence arrive with the call."""
    batch_invariant: bool = False
    accumulate: str = "fp32"
    packed: bool = False
    """Q, K and V are packed beforehand."""
    plain: Workload | None = None
    """The same work without the feature that this one measures."""
    quick: bool = False
    """Part of the short benchmark."""
    family: str | None = None
    """Its family of traffic, of masks or of top-k."""
    table_tokens: int = 0
    """The page table has room for at least this many tokens of each sequence."""

    @property
    def is_sparse(self) -> bool:
        return self.pattern is not None or self.top_k != 0

    @property
    def is_traffic(self) -> bool:
        return self.family is not None and not self.is_sparse

    @property
    def dim_v(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def is_mla(self) -> bool:
        return (self.plain or self).kind == "mla"

    @property
    def rotary_dim(self) -> int:
        """How many of a head's last channels RoPE rotates."""
        return self.head_dim - self.dim_v if self.is_mla else self.head_dim

    @property
    def score_scale(self) -> float:
        return float(self.head_dim**-0.5) if self.scale is None else self.scale

    @property
    def sums_in_fp16(self) -> bool:
        return self.packed or self.accumulate == "fp16"

    @property
    def suits_turing(self) -> bool:
        return self.dtype != "bfloat16" or self.sums_in_fp16

    def in_float16(self) -> Workload:
        """The same in place of bfloat16, in the plain row too."""
        dtype = "float16" if self.dtype == "bfloat16" else self.dtype
        return replace(self, dtype=dtype, plain=self.plain and self.plain.in_float16())

    def enlarged(self, batch_times: int, length_times: int) -> Workload:
        """The plain row too. A whole prompt's queries grow with its keys; a step over a cache keeps its own."""
        sequences = [
            [count * batch_times, len_q * length_times if len_q == len_k else len_q, len_k * length_times]
            for count, len_q, len_k in self.sequences
        ]
        factors = {"batch": batch_times, "length": length_times}
        name = self.name + "".join(f"-{what}-x{times}" for what, times in factors.items() if times > 1)
        plain = self.plain and self.plain.enlarged(batch_times, length_times)
        shared = [
            [first * batch_times, count * batch_times, tokens * length_times] for first, count, tokens in self.shared
        ]
        return replace(self, name=name, sequences=sequences, shared=shared or (), plain=plain)

    @property
    def kv_dtype(self) -> str:
        return self.cache_dtype or self.dtype

    @property
    def lengths_q(self) -> Integers:
        return np.array([len_q for count, len_q, _ in self.sequences for _ in range(count)], np.int64)

    @property
    def lengths_k(self) -> Integers:
        return np.array([len_k for count, _, len_k in self.sequences for _ in range(count)], np.int64)

    @property
    def is_uniform(self) -> bool:
        return len(self.sequences) == 1

    def visible_keys(self, positions: Integers, len_k: int) -> tuple[Integers, Integers]:
        """For the query at each position: its first key, and the one after its last."""
        first = np.zeros_like(positions) if self.window_left is None else positions - min(self.window_left, len_k)
        end = positions + 1 if self.causal else np.full_like(positions, len_k)
        if self.document_tokens:
            start = positions - positions % self.document_tokens
            first, end = np.maximum(first, start), np.minimum(end, start + self.document_tokens)
        return first.clip(0, len_k), end.clip(0, len_k)

    def visibility(self, len_k: int) -> Ranges | Tiles:
        """Of a row with a pattern."""
        return PATTERNS[str(self.pattern)](len_k, self.pattern_tokens)

    def flops(self) -> int:
        """Of the two matrix products, counting only the scores that rules, documents, patterns and lists leave."""
        scores = 0
        for count, len_q, len_k in self.sequences:
            first, end = self.visible_keys(np.arange(len_k - len_q, len_k), len_k)
            seen = self.visibility(len_k).keys_seen()[-len_q:] if self.pattern else end - first
            scores += count * int(seen.clip(0, self.top_k * self.top_k_block or None).sum())
        return 2 * scores * self.heads * (self.head_dim + self.dim_v)

    def input_bytes(self) -> int:
        return self._input_bytes(self.lengths_k)

    def moved_bytes(self) -> int:
        """Of the output, and of the inputs but for the keys and values that lie before every query's window."""
        keys = self.lengths_k
        reached = (
            keys if self.window_left is None else np.minimum(keys, self.lengths_q + min(self.window_left, keys.max()))
        )
        return self._input_bytes(reached) + self.output_bytes()

    def _input_bytes(self, lengths_k: Integers) -> int:
        q = int(self.lengths_q.sum()) * self.heads * self.head_dim
        if self.top_k:
            lengths_k = np.minimum(lengths_k, self.lengths_q * self.top_k * self.top_k_block)
        keys = int(lengths_k.sum()) - self._repeated_keys()
        return q * numpy_dtype(self.dtype).itemsize + keys * self.token_bytes

    @property
    def token_bytes(self) -> int:
        """Of one token in the cache."""
        channels = self.kv_heads * (self.head_dim + (0 if self.is_mla else self.dim_v))
        return RECORD_BYTES[self.cache_format] if self.cache_format else channels * numpy_dtype(self.kv_dtype).itemsize

    def _repeated_keys(self) -> int:
        """Those that an earlier sequence has too."""
        repeated = np.zeros_like(self.lengths_k)
        for first, count, tokens in self.shared:
            repeated[first + 1 : first + count] = tokens
        return int(repeated.sum())

    def output_bytes(self) -> int:
        element = max(numpy_dtype(self.dtype).itemsize, 2)  # FP8 gives BF16
        return int(self.lengths_q.sum()) * self.heads * self.dim_v * element

    def rate(self, seconds: float) -> tuple[float, str]:
        """In the unit of what limits it: bandwidth for most decodes, and otherwise arithmetic."""
        if self._is_bandwidth_bound():
            return self.moved_bytes() / seconds / 1e9, "GB/s"
        return self.flops() / seconds / 1e12, "TFLOP/s"

    def _is_bandwidth_bound(self) -> bool:
        if self.is_traffic:  # One family has rows of both sorts.
            return self.flops() <= MAX_BANDWIDTH_BOUND_FLOPS_PER_BYTE * self.moved_bytes()
        few_rows = self.heads * int(self.lengths_q.max()) <= MAX_BANDWIDTH_BOUND_ROWS
        return (self.plain or self).kind == "decode" or (self.is_mla and few_rows)


def load_workloads(table: str) -> list[Workload]:
    """The rows of rows/TABLE.json. A row that names an earlier one as `plain` takes the fields it lacks from it.

    A row marked `plain_only` serves for that alone, and is not returned.
    """
    rows: dict[str, Workload] = {}
    listed = []
    for fields in json.loads(resources.files("heedful._measure").joinpath(f"rows/{table}.json").read_text()):
        if not fields.pop("plain_only", False):
            listed.append(fields["name"])
        plain = rows[fields.pop("plain")] if "plain" in fields else None
        rows[fields["name"]] = replace(plain, plain=plain, quick=False, **fields) if plain else Workload(**fields)
    return [rows[name] for name in listed]
