"""A workload with data on a device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import heedful
from heedful._frameworks.base import Array, numpy_dtype
from heedful._measure.device import Call, Device
from heedful._measure.masks import Ranges
from heedful._measure.top_k import draw_lists
from heedful._measure.workload import Integers, Workload
from heedful._parts import CacheFormat

ROTARY_BASE = 10_000.0


class Tensors(NamedTuple):
    """MLA is held as the attention that it equals: one KV head, and a `v` that is a view of k's first channels."""

    q: Array
    k: Array
    v: Array


@dataclass(frozen=True)
class Case:
    workload: Workload
    device: Device
    tensors: Tensors
    slots: Integers
    """Where each key lies along k's leading axes, sequence after sequence."""
    arrays: dict[str, Any] = field(default_factory=dict)
    """The options of `heedful.attention` that depend on the data's layout or hold arrays."""
    lists: Integers | None = None
    """Each query's key list, counting through its sequence even if the call's counts through the cache."""
    records: Array | None = None
    """The cache that calls read in place of `k`, whose values it holds exactly."""

    @property
    def options(self) -> dict[str, Any]:
        rules = self.workload
        shared = self.arrays | ({"batch_invariant": True} if rules.batch_invariant else {})
        if rules.is_mla:
            append = {"append": self._mla_keys(self.arrays["append"][0])} if "append" in self.arrays else {}
            records = {"cache_format": rules.cache_format}
            return {"causal": rules.causal, "scale": rules.score_scale} | records | shared | append
        window = (rules.window_left, None)
        options = {"causal": rules.causal, "scale": rules.scale, "window": window, "softcap": rules.softcap}
        return options | ({} if rules.packed else {"accumulate": rules.accumulate}) | shared

    @property
    def arguments(self) -> tuple[Array, ...]:
        """The tensors as `heedful.attention` or `heedful.mla_decode` takes them."""
        q, k, _ = self.tensors
        if not self.workload.is_mla:
            return self.tensors
        return *self._latent_and_rope(q), *(self._mla_keys(k) if self.records is None else (self.records, None))

    @property
    def table_tokens(self) -> int:
        """The most keys that the page table has room for, which is all that the host knows of a sequence's length."""
        return int(self.arrays["page_table"].shape[1] * self.tensors.k.shape[1])

    def call(self, **options: Any) -> Call:
        if self.workload.packed:
            q, k, v = self.tensors
            backend = options.get("backend")
            packed = heedful.pack_q(q, backend=backend), *heedful.pack_kv(k, v, backend=backend)
            return partial(heedful.attention_packed, *packed, **(self.options | options))
        function: Callable[..., Array] = heedful.mla_decode if self.workload.is_mla else heedful.attention
        return partial(function, *self.arguments, **(self.options | options))

    def plan(self) -> heedful.Plan:
        function: Callable[..., heedful.Plan] = heedful.plan_mla if self.workload.is_mla else heedful.plan
        return function(*self.arguments, **self.options)

    def explain(self, **options: Any) -> heedful.Explanation:
        if self.workload.packed:  # it has one kernel on each back end
            explanation = heedful.explain(*self.tensors, accumulate="fp16", **options)
            return explanation._replace(kernel="attention_packed", workspace_bytes=0)
        function: Callable[..., heedful.Explanation] = heedful.explain_mla if self.workload.is_mla else heedful.explain
        return function(*self.arguments, **(self.options | options))

    def clone(self) -> "Case":
        if self.records is not None:
            tensors = self.tensors._replace(q=self.device.clone(self.tensors.q))
            return replace(self, tensors=tensors, records=self.device.clone(self.records))
        q, k = map(self.device.clone, self.tensors[:2])
        v = k[..., : self.workload.dim_v] if self.workload.is_mla else self.device.clone(self.tensors.v)
        return replace(self, tensors=Tensors(q, k, v))

    def unpaged(self) -> "Case":
        """The same queries, keys and values without pages, and without any other array."""
        if self.workload.page_size is None:
            return self
        workload = replace(self.workload, page_size=None)
        q, k, v = map(by_token, self.tensors)
        return _contiguous(workload, self.device, q, self.device.take(k, self.slots), self.device.take(v, self.slots))

    def with_records(self, cache_format: CacheFormat) -> "Case":
        """The keys are redrawn as FP8 values, which the records' powers of two scale without loss."""
        keys, device = self.tensors.k, self.device
        keys[...] = device.normal(tuple(keys.shape), "float8_e4m3fn")
        records = device.zeros((*keys.shape[:2], self.workload.token_bytes), "uint8")
        slots = upload_indices(device, np.arange(keys.shape[0] * keys.shape[1]))
        heedful.append_records(records, *self._mla_keys(by_token(keys)), slots=slots, cache_format=cache_format)
        return replace(self, records=records)

    def _latent_and_rope(self, array: Array) -> tuple[Array, Array]:
        latent = self.workload.dim_v
        return array[..., :latent], array[..., latent:] if self.workload.rotary_dim else None

    def _mla_keys(self, keys: Array) -> tuple[Array, Array]:
        return self._latent_and_rope(keys[..., 0, :])


def by_token(array: Array) -> Array:
    """`[tokens, heads, dim]`, whatever axes the tokens had."""
    return array.reshape(-1, *array.shape[-2:])


def offsets(lengths: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(lengths)])


def random_case(workload: Workload, device: Device) -> Case:
    """Normal random data, in shuffled pages if the workload has pages."""
    q = device.normal((int(workload.lengths_q.sum()), workload.heads, workload.head_dim), workload.dtype)
    if workload.page_size is None:
        keys = _random_keys(workload, device, (int(workload.lengths_k.sum()),), workload.kv_dtype)
        case = _contiguous(workload, device, q, *keys)
    else:
        case = _paged(workload, workload.page_size, device, q)
    if workload.cache_format:
        case = case.with_records(workload.cache_format)
    if workload.top_k:
        case = _with_key_lists(case)
    return replace(case, arrays=case.arrays | _features(case))


def _random_keys(workload: Workload, device: Device, tokens: tuple[int, ...], dtype: str) -> tuple[Array, Array]:
    shape = (*tokens, workload.kv_heads)
    k = device.normal((*shape, workload.head_dim), dtype)
    return k, k[..., : workload.dim_v] if workload.is_mla else device.normal((*shape, workload.dim_v), dtype)


def upload_indices(device: Device, values: npt.NDArray[np.integer[Any]]) -> Array:
    return device.upload(values.astype(np.int32))


def _by_sequence(array: Array, workload: Workload) -> Array:
    return array.reshape(len(workload.lengths_q), -1, *array.shape[-2:])


def _varlen_options(device: Device, side: str, lengths: Integers) -> dict[str, Any]:
    return {f"cu_seqlens_{side}": upload_indices(device, offsets(lengths)), f"max_seqlen_{side}": int(lengths.max())}


def _contiguous(workload: Workload, device: Device, q: Array, k: Array, v: Array) -> Case:
    slots = np.arange(len(k))
    if workload.is_uniform:
        return Case(workload, device, Tensors(*(_by_sequence(x, workload) for x in (q, k, v))), slots)
    arrays = _varlen_options(device, "q", workload.lengths_q) | _varlen_options(device, "k", workload.lengths_k)
    return Case(workload, device, Tensors(q, k, v), slots, arrays)


def _page_table(workload: Workload, page_size: int) -> tuple[Integers, int]:
    """The table, and the number of pages that it names."""
    counts = -(-workload.lengths_k // page_size)
    used = np.arange(max(counts.max(), workload.table_tokens // page_size)) < counts[:, None]
    table = np.arange(used.size).reshape(used.shape)
    for first, count, tokens in workload.shared:
        table[first : first + count, : tokens // page_size] = table[first, : tokens // page_size]
    distinct, numbers = np.unique(table[used], return_inverse=True)
    table[used], table[~used] = np.random.default_rng(0).permutation(len(distinct))[numbers], 0
    return table, len(distinct)


def _paged(workload: Workload, page_size: int, device: Device, q: Array) -> Case:
    lengths_q, lengths_k = workload.lengths_q, workload.lengths_k
    table, pages = _page_table(workload, page_size)
    slots = [
        (row[: -(-length // page_size), None] * page_size + np.arange(page_size)).ravel()[:length]
        for row, length in zip(table, lengths_k, strict=True)
    ]
    cached = lengths_k - lengths_q if workload.append else lengths_k
    arrays = {"page_table": upload_indices(device, table), "seqlens_k": upload_indices(device, cached)}
    if (lengths_q == lengths_q[0]).all():
        q = _by_sequence(q, workload)
    else:
        arrays |= _varlen_options(device, "q", lengths_q)
    k, v = _random_keys(workload, device, (pages, page_size), workload.kv_dtype)
    return Case(workload, device, Tensors(q, k, v), np.concatenate(slots), arrays)


def _documents(workload: Workload, device: Device, tokens: int) -> dict[str, Array]:
    document = np.arange(tokens) // workload.document_tokens
    same = (document[:, None] == document)[None, None]
    if workload.mask:
        return {"mask": device.upload(same)}
    return {"bias": device.upload(np.where(same, np.float32(0), -np.inf).astype(numpy_dtype(workload.dtype)))}


def _with_key_lists(case: Case) -> Case:
    workload, arrays = case.workload, case.arrays
    entries = lists = draw_lists(workload)
    if not workload.causal:
        first_keys = np.repeat(offsets(workload.lengths_k)[:-1], workload.lengths_q)
        entries = np.where(lists < 0, -1, case.slots[first_keys[:, None] + lists])
        arrays = {name: array for name, array in arrays.items() if name in ("cu_seqlens_q", "max_seqlen_q")}
    indices = upload_indices(case.device, entries.reshape(*case.tensors.q.shape[:-2], -1))
    key_lists = heedful.KeyLists(indices, block_size=workload.top_k_block, slots=not workload.causal)
    return replace(case, arrays=arrays | {"key_lists": key_lists}, lists=lists)


def _pattern(workload: Workload, device: Device) -> dict[str, Any]:
    ((_, len_q, len_k),) = workload.sequences
    pattern = workload.visibility(len_k)
    if isinstance(pattern, Ranges) and not workload.mask:
        first, last = (upload_indices(device, bound[None, -len_q:]) for bound in pattern)
        return {"first_key": first, "last_key": last}
    positions = device.upload(np.arange(len_k))
    mask = pattern.rule(device.upload)(positions[-len_q:, None], positions)[None, None]
    if workload.mask:
        return {"mask": mask}
    return {"block_mask": heedful.BlockMask.from_dense(mask, 64 if workload.pattern_tokens < 128 else 128)}


def _features(case: Case) -> dict[str, Any]:
    workload, device = case.workload, case.device
    scores = (int(workload.lengths_q.max()), int(workload.lengths_k.max()))
    arrays: dict[str, Any] = {}
    if workload.alibi:
        slopes = 2.0 ** (-8 * np.arange(1, workload.heads + 1) / workload.heads)
        arrays["alibi_slopes"] = device.upload(slopes.astype(np.float32))
    if workload.pattern:
        arrays |= _pattern(workload, device)
    elif workload.document_tokens:
        arrays |= _documents(workload, device, scores[1])
    elif workload.mask:  # one per sequence, hiding a sixth of the keys
        arrays["mask"] = device.normal((len(workload.lengths_q), 1, *scores), "float32") > -1
    elif workload.bias:  # one per head
        arrays["bias"] = device.normal((1, workload.heads, *scores), workload.dtype)
    if workload.rotary:
        frequencies = ROTARY_BASE ** (-np.arange(0, workload.rotary_dim, 2) / workload.rotary_dim)
        angles = np.outer(np.arange(scores[1]), frequencies)
        cos, sin = (device.upload(table.astype(np.float32)) for table in (np.cos(angles), np.sin(angles)))
        arrays["rotary"] = heedful.Rotary(cos, sin)
    if workload.append:
        arrays["append"] = _random_keys(workload, device, tuple(case.tensors.q.shape[:-2]), workload.dtype)
    return arrays
