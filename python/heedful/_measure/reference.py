"""What a case should give, by the plain formula in FP64, on some or all of its rows."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import Array, numpy_dtype
from heedful._measure.case import Case, by_token, offsets
from heedful._measure.device import Reals
from heedful._measure.workload import Integers, Workload

# The promised relative L2 error on normal random data, by Q's type.
BOUNDS = {"float32": 1e-5, "float16": 6e-4, "bfloat16": 4e-3, "float8_e4m3fn": 5e-2, "float8_e5m2": 5e-2}
ROW_ALLOWANCE = 5
"""No single row may exceed this many times the bound."""

SAMPLED_ROWS = 32
SCORES_PER_BLOCK = 2**22  # keeps the memory small at any length


class Block(NamedTuple):
    """Some queries of one sequence, in the heads that read one KV head."""

    sequence: int
    kv_head: int
    rows: Integers


class Errors(NamedTuple):
    overall: float
    """Relative L2 error."""
    worst_row: float
    """Relative to the larger of the row's norm and the norm that it would have if its terms did not cancel."""

    def within(self, bound: float) -> bool:
        return self.overall <= bound and self.worst_row <= ROW_ALLOWANCE * bound


def output_bound(workload: Workload) -> float:
    return max(BOUNDS[workload.dtype], 3e-3 if workload.sums_in_fp16 else 0.0)


def lse_bound(workload: Workload) -> float:
    return 2e-2 if workload.dtype.startswith("float8") or workload.sums_in_fp16 else 1e-3


def peer_bound(workload: Workload) -> float:
    """A peer only has to compute the same thing, and may round Q and P to the type of an FP8 cache."""
    return ROW_ALLOWANCE * max(output_bound(workload), BOUNDS[workload.kv_dtype])


def sampled_blocks(workload: Workload) -> Iterator[Block]:
    """The last row and random others, of the first and last sequence of each length, in the first and last KV head."""
    random = np.random.default_rng(0)
    first = 0
    for count, len_q, _ in workload.sequences:
        rows = _sampled_rows(random, len_q)
        yield Block(first, 0, rows)
        yield Block(first + count - 1, workload.kv_heads - 1, rows)
        first += count


def extreme_blocks(workload: Workload) -> Iterator[Block]:
    """Sampled rows of the first and last sequence, and of those with the most and the fewest queries and keys."""
    random = np.random.default_rng(0)
    lengths_q, lengths_k = workload.lengths_q, workload.lengths_k
    extremes = [int(pick(lengths)) for lengths in (lengths_q, lengths_k) for pick in (np.argmax, np.argmin)]
    last = (len(lengths_q) - 1, workload.kv_heads - 1)
    others = [(sequence, int(random.integers(workload.kv_heads))) for sequence in sorted(set(extremes))]
    for sequence, kv_head in dict.fromkeys([(0, 0), last, *others]):
        yield Block(sequence, kv_head, _sampled_rows(random, int(lengths_q[sequence])))


def _sampled_rows(random: np.random.Generator, len_q: int) -> Integers:
    return np.union1d(random.integers(len_q, size=SAMPLED_ROWS - 1), [len_q - 1])


def all_blocks(workload: Workload) -> Iterator[Block]:
    for sequence, (len_q, len_k) in enumerate(zip(workload.lengths_q, workload.lengths_k, strict=True)):
        step = max(SCORES_PER_BLOCK // (len_k * workload.heads // workload.kv_heads), 1)
        for kv_head in range(workload.kv_heads):
            for first in range(0, len_q, step):
                yield Block(sequence, kv_head, np.arange(first, min(first + step, len_q)))


class BlockData:
    """Reads a block's data from the device. Its rows are (query, head) pairs, with the head running fastest."""

    def __init__(self, case: Case, block: Block) -> None:
        self._case, self._block = case, block
        workload = case.workload
        group = workload.heads // workload.kv_heads
        self._heads = slice(block.kv_head * group, (block.kv_head + 1) * group)
        self._len_q, self._len_k = int(workload.lengths_q[block.sequence]), int(workload.lengths_k[block.sequence])
        self._first_query = offsets(workload.lengths_q)[block.sequence]
        self._positions = np.repeat(block.rows + self._len_k - self._len_q, group)
        self._slots = case.slots[offsets(workload.lengths_k)[block.sequence] :][: self._len_k]

    def rows_of(self, by_query: Array) -> Reals:
        rows = self._read(by_query[:, self._heads], self._first_query + self._block.rows)
        return rows.reshape(-1, rows.shape[-1])

    def exact(self) -> tuple[Reals, Reals, Reals]:
        """The output, the LSE, and the size that each row's error is relative to."""
        q, k, v = self._operands()
        weights, lse = _softmax(self._scores(q @ k.T))
        out = weights @ v
        return out, lse, np.maximum(np.linalg.norm(out, axis=-1), np.sqrt(weights**2 @ (v**2).sum(-1)))

    def naive(self) -> Reals:
        def product(left: Reals, right: Reals) -> Reals:
            return self._stored(left.astype(np.float32) @ right.astype(np.float32))

        q, k, v = self._operands()
        weights, _ = _softmax(self._stored(self._scores(product(q, k.T))))
        return product(self._stored(weights), v)

    def _stored(self, values: npt.NDArray[np.floating[Any]]) -> Reals:
        return values.astype(numpy_dtype(self._case.workload.dtype)).astype(np.float64)

    def _read(self, array: Array, indices: Integers) -> Reals:
        return self._case.device.download(self._case.device.take(array, indices))

    def _operands(self) -> tuple[Reals, Reals, Reals]:
        case, kv_head = self._case, self._block.kv_head
        q = self.rows_of(by_token(case.tensors.q))
        k, v = (self._read(by_token(x)[:, kv_head], self._slots) for x in case.tensors[1:])
        first_new = 0
        if "append" in case.arrays:
            first_new = self._len_k - self._len_q
            tokens = self._first_query + np.arange(self._len_q)
            k[first_new:], v[first_new:] = (self._read(by_token(x)[:, kv_head], tokens) for x in case.arrays["append"])
        if "rotary" in case.arrays:
            q = self._rotate(q, self._positions)
            k[first_new:] = self._rotate(k[first_new:], np.arange(first_new, self._len_k))
        return q, k, v

    def _rotate(self, x: Reals, positions: Integers) -> Reals:
        rotary = self._case.arrays["rotary"]
        cos, sin = self._read(rotary.cos, positions), self._read(rotary.sin, positions)
        half = cos.shape[-1]
        kept, low, high = np.split(x, [-2 * half, -half], axis=-1)
        return self._stored(np.concatenate([kept, low * cos - high * sin, high * cos + low * sin], axis=-1))

    def _scores(self, products: Reals) -> Reals:
        workload, arrays, block = self._case.workload, self._case.arrays, self._block
        keys = np.arange(self._len_k)
        scores: Reals = products * workload.score_scale
        if workload.softcap is not None:
            scores = workload.softcap * np.tanh(scores / workload.softcap)
        if "alibi_slopes" in arrays:
            slopes = np.tile(self._case.device.download(arrays["alibi_slopes"][self._heads]), len(block.rows))
            scores -= slopes[:, None] * np.abs(self._positions[:, None] - keys)
        if "bias" in arrays:
            scores += self._by_score(arrays["bias"])
        first, end = workload.visible_keys(self._positions, self._len_k)
        visible = (first[:, None] <= keys) & (keys < end[:, None])
        if workload.is_sparse:
            visible &= self._chosen_keys()
        elif "mask" in arrays:
            visible &= self._by_score(arrays["mask"]) != 0
        return np.where(visible, scores, -np.inf)

    def _chosen_keys(self) -> npt.NDArray[np.bool_]:
        """Those that each row's pattern or key list shows."""
        workload, rows, keys = self._case.workload, self._block.rows, np.arange(self._len_k)
        if self._case.lists is None:
            chosen = workload.visibility(self._len_k).rule(np.asarray)(rows[:, None] + self._len_k - self._len_q, keys)
        else:
            chosen = [np.isin(keys // workload.top_k_block, own) for own in self._case.lists[self._first_query + rows]]
        return np.repeat(chosen, workload.heads // workload.kv_heads, axis=0)

    def _by_score(self, array: Array) -> Reals:
        """The block's part of an array of rank 4 that broadcasts to `[batch, heads, len_q, len_k]`."""
        sequence, _, rows = self._block
        batch, heads, len_q, _ = array.shape
        own = array[sequence % batch, self._heads if heads > 1 else slice(None), :, : self._len_k]
        shape = (len(rows), self._heads.stop - self._heads.start, self._len_k)
        return np.broadcast_to(self._read(own.swapaxes(0, 1), rows % len_q), shape).reshape(-1, self._len_k)


class Reference:
    def __init__(self, case: Case, blocks: Iterator[Block], reader: type[BlockData] = BlockData) -> None:
        self._case = case
        self._blocks = [reader(case, block) for block in blocks]
        exact = [block.exact() for block in self._blocks]
        self._out, self._lse, self._row_sizes = (np.concatenate(parts) for parts in zip(*exact, strict=True))

    def errors(self, out: Array) -> Errors:
        """Both are NaN if any element at all is not finite."""
        if not self._case.device.all_finite(out):
            return Errors(math.nan, math.nan)
        return self._errors_of(np.concatenate([block.rows_of(by_token(out)) for block in self._blocks]))

    def lse_error(self, lse: Array) -> float:
        by_head = lse.reshape(-1, self._case.workload.heads, 1)
        got = np.concatenate([block.rows_of(by_head) for block in self._blocks])[:, 0]
        differs = got != self._lse  # empty rows are -inf in both
        return float(np.abs(got[differs] - self._lse[differs]).max(initial=0))

    def naive_errors(self) -> Errors:
        """Of matmul-softmax-matmul in the data's own type."""
        return self._errors_of(np.concatenate([block.naive() for block in self._blocks]))

    def _errors_of(self, rows: Reals) -> Errors:
        tiny = np.finfo(np.float32).tiny
        by_row = np.linalg.norm(rows - self._out, axis=-1)
        overall = np.linalg.norm(by_row) / max(np.linalg.norm(self._out), tiny)
        return Errors(float(overall), float((by_row / np.maximum(self._row_sizes, tiny)).max()))


def _softmax(scores: Reals) -> tuple[Reals, Reals]:
    """The weights and the LSE: 0 and -inf in a row that sees nothing."""
    peak = scores.max(axis=-1, keepdims=True).clip(np.finfo(np.float64).min)
    terms = np.exp(scores - peak)
    total = terms.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return terms / np.maximum(total, 1), (peak + np.log(total))[:, 0]
