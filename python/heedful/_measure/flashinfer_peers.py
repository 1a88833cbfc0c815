"""FlashInfer's kernels as peers. Each is planned once for all copies of a case, as for all layers of a step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from heedful._frameworks.base import Array
from heedful._measure.case import Case, by_token, offsets, upload_indices
from heedful._measure.device import Call, require
from heedful._measure.workload import Integers

WORKSPACE_BYTES = 2**29  # Split-KV over 64 heads overflows the recommended 128 MiB.
HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))  # Other dims would be compiled for a minute, and then fail.


def attention(backend: str, flashinfer: Any, copies: Sequence[Case]) -> list[Call]:
    case, workload = copies[0], copies[0].workload
    _require_plain_heads(case)
    require(backend == "fa2" or workload.cache_dtype is None, "no FP8 cache under 16-bit queries")
    heads = (workload.heads, workload.kv_heads, workload.head_dim)
    rules = _shared_rules(case) | {"window_left": _window_left(case)}
    queries = upload_indices(case.device, offsets(workload.lengths_q))
    if workload.page_size is None:
        keys = upload_indices(case.device, offsets(workload.lengths_k))
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(case), backend=backend)
        wrapper.plan(queries, keys, *heads, head_dim_vo=workload.dim_v, causal=workload.causal, **rules)
        return [partial(wrapper.run, *map(by_token, copy.tensors)) for copy in copies]

    last_page_lengths = upload_indices(case.device, (workload.lengths_k - 1) % workload.page_size + 1)
    pages = (*_page_lists(case), last_page_lengths)
    if workload.lengths_q.max() == 1:
        names = ("paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")
        buffers = {name: array.clone() for name, array in zip(names, pages, strict=True)}
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            _workspace(case), use_cuda_graph=True, use_tensor_cores=True, backend=backend, **buffers
        )
        wrapper.plan(*pages, *heads, workload.page_size, **rules)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(case), backend=backend)
        wrapper.plan(queries, *pages, *heads, workload.page_size, causal=workload.causal, **rules)
    return [partial(wrapper.run, by_token(q), (k, v)) for q, k, v in (copy.tensors for copy in copies)]


def cascade(flashinfer: Any, copies: Sequence[Case]) -> list[Call]:
    """It is told which pages are shared: a level for each depth of the tree, and one for each sequence's own."""
    case, workload = copies[0], copies[0].workload
    _require_plain_heads(case)
    page_size, batch = case.tensors.k.shape[1], len(workload.lengths_k)
    starts, pages = _host_page_lists(case)
    levels: list[list[tuple[int, int, Integers]]] = []  # each group's first sequence, keys and pages
    depths, taken = np.zeros(batch, int), np.zeros(batch, int)
    own = [(sequence, 1, keys) for sequence, keys in enumerate(workload.lengths_k)]
    for first, count, keys in (*workload.shared, *own):
        if depths[first] == len(levels):
            levels.append([])
        columns = slice(starts[first] + taken[first] // page_size, starts[first] - (-keys // page_size))
        levels[depths[first]].append((first, keys, pages[columns]))
        depths[first : first + count] += 1
        taken[first : first + count] = keys
    require((depths == len(levels)).all(), "only sequences with equally many prefixes")

    def arrays(level: list[tuple[int, int, Integers]]) -> list[Array]:
        firsts, keys, lists = zip(*level, strict=True)
        queries = offsets(workload.lengths_q)[[*firsts, batch]]
        last_pages = (np.array(keys) - 1) % page_size + 1
        tables = queries, offsets(np.array([*map(len, lists)])), np.concatenate(lists), last_pages
        return [upload_indices(case.device, table) for table in tables]

    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(levels), _workspace(case))
    by_kind = map(list, zip(*map(arrays, levels), strict=True))
    heads = (workload.heads, workload.kv_heads, workload.head_dim)
    wrapper.plan(*by_kind, *heads, page_size, causal=bool(workload.lengths_q.max() > 1), **_shared_rules(case))
    return [partial(wrapper.run, by_token(q), (k, v)) for q, k, v in (copy.tensors for copy in copies)]


def mla(flashinfer: Any, copies: Sequence[Case]) -> list[Call]:
    case, workload = copies[0], copies[0].workload
    require(workload.is_mla, "only MLA")
    page_offsets, pages = _page_lists(case)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace(case))
    wrapper.plan(
        qo_indptr=upload_indices(case.device, offsets(workload.lengths_q)),
        kv_indptr=page_offsets,
        kv_indices=pages,
        kv_len_arr=case.arrays["seqlens_k"],
        num_heads=workload.heads,
        head_dim_ckv=workload.dim_v,
        head_dim_kpe=workload.rotary_dim,
        page_size=workload.page_size,
        causal=workload.causal,
        **_shared_rules(case),
    )
    return [
        partial(wrapper.run, by_token(q_latent), by_token(q_rope), kv_latent, k_rope)
        for q_latent, q_rope, kv_latent, k_rope in (copy.arguments for copy in copies)
    ]


def xqa(flashinfer: Any, copies: Sequence[Case]) -> list[Call]:
    case, workload = copies[0], copies[0].workload
    _require_plain_heads(case)
    require(workload.page_size is not None and workload.lengths_q.max() == 1, "only one query a sequence, over pages")
    attend = partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        workspace_buffer=_workspace(case),
        block_tables=case.arrays["page_table"],
        seq_lens=case.arrays["seqlens_k"],
        max_seq_len=case.table_tokens,
        bmm1_scale=workload.score_scale,
        window_left=_window_left(case),
    )
    return [partial(attend, by_token(q), (k, v)) for q, k, v in (copy.tensors for copy in copies)]


def _require_plain_heads(case: Case) -> None:
    workload = case.workload
    require(not workload.is_mla, "no MLA")
    require(not workload.dtype.startswith("float8"), "no FP8 queries")
    require((workload.head_dim, workload.dim_v) in HEAD_DIMS, "no such head dim")


def _workspace(case: Case) -> Array:
    """It is zeroed, since XQA keeps its semaphores there."""
    return case.device.zeros((WORKSPACE_BYTES,), "uint8")


def _shared_rules(case: Case) -> dict[str, Any]:
    q, k, _ = case.tensors
    return {"sm_scale": case.workload.score_scale, "q_data_type": q.dtype, "kv_data_type": k.dtype}


def _window_left(case: Case) -> int:
    return -1 if case.workload.window_left is None else case.workload.window_left


def _page_lists(case: Case) -> tuple[Array, Array]:
    starts, pages = _host_page_lists(case)
    return upload_indices(case.device, starts), upload_indices(case.device, pages)


def _host_page_lists(case: Case) -> tuple[Integers, Integers]:
    """The page table as FlashInfer takes it: where each sequence's pages start in one list, and that list."""
    page_size = case.tensors.k.shape[1]
    first_slots = case.slots[case.slots % page_size == 0]
    counts = -(-case.workload.lengths_k // page_size)
    return offsets(counts), first_slots // page_size
