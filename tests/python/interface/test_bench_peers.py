"""How the benchmark calls the GPU's peers. Stand-ins take the same arguments, and compute on the CPU."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import heedful
from bench_runner import shrunk
from heedful._measure import flashinfer_peers
from heedful._measure.case import random_case
from heedful._measure.device import UnavailableError
from heedful._measure.peers import PEERS
from heedful._measure.reference import Reference, all_blocks, peer_bound
from heedful._measure.torch_device import TorchDevice
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import load_workloads
from heedful.compat import flash_attn_3, flash_mla


def page_table(offsets, pages):
    lists = [pages[first:end] for first, end in pairwise(offsets)]
    return torch.nn.utils.rnn.pad_sequence(lists, batch_first=True)


def rules(sm_scale, q_data_type, kv_data_type, causal=True, head_dim_vo=None, window_left=-1):
    return {"scale": sm_scale, "causal": causal, "window": (None if window_left < 0 else window_left, None)}


class Ragged:
    def __init__(self, workspace, **_):
        self.step = None

    def plan(self, qo_indptr, kv_indptr, heads, kv_heads, head_dim, **options):
        self.step = {"cu_seqlens_q": qo_indptr, "cu_seqlens_k": kv_indptr, **rules(**options)}

    def run(self, q, k, v):
        return heedful.attention(q, k, v, **self.step)


class Paged(Ragged):
    def plan(self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, head_dim, page_size, **options):
        self.step = {"cu_seqlens_q": qo_indptr, "page_table": page_table(indptr, indices), **rules(**options)}
        self.step["seqlens_k"] = (indptr.diff() - 1) * page_size + last_page_len

    def run(self, q, cache):
        return super().run(q, *cache)


class Decode(Paged):
    def plan(self, indptr, *arguments, **options):
        super().plan(torch.arange(len(indptr), dtype=torch.int32), indptr, *arguments, **options)


class Cascade:
    def __init__(self, levels, workspace):
        self.levels = [Paged(workspace) for _ in range(levels)]

    def plan(self, qo_indptrs, indptrs, indices, last_page_lens, *shapes, **options):
        for level, *arrays in zip(self.levels, qo_indptrs, indptrs, indices, last_page_lens, strict=True):
            level.plan(*arrays, *shapes, **options)

    def run(self, q, cache):
        states = [heedful.attention(q, *cache, **level.step, return_lse=True) for level in self.levels]
        return heedful.merge_states(*zip(*states, strict=True))


class Mla(Ragged):
    def plan(self, *, qo_indptr, kv_indptr, kv_indices, kv_len_arr, causal, sm_scale, **_):
        self.step = {"cu_seqlens_q": qo_indptr, "page_table": page_table(kv_indptr, kv_indices)}
        self.step |= {"seqlens_k": kv_len_arr, "causal": causal, "scale": sm_scale}

    def run(self, *tensors):
        return heedful.mla_decode(*tensors, **self.step)


def xqa(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale, window_left):
    step = {"page_table": block_tables, "seqlens_k": seq_lens, **rules(bmm1_scale, None, None, window_left=window_left)}
    return heedful.attention(query[:, None], *kv_cache, **step)[:, 0]


STAND_INS = {
    "torch": torch,
    "flash_attn_interface": flash_attn_3,
    "flash_mla": flash_mla,
    "flashinfer": SimpleNamespace(
        BatchPrefillWithRaggedKVCacheWrapper=Ragged,
        BatchPrefillWithPagedKVCacheWrapper=Paged,
        BatchDecodeWithPagedKVCacheWrapper=Decode,
        MultiLevelCascadeAttentionWrapper=Cascade,
        BatchMLAPagedAttentionWrapper=Mla,
        decode=SimpleNamespace(xqa_batch_decode_with_kv_cache=xqa),
    ),
}
STEPS = {"decode", "drafts", "cache-hits", "mixed", "shared-prefix"}
FAMILIES_RUN = {
    "fa3": STEPS | {"fp8-cache", "prompts", "dense", "mla"},
    "flashmla": {"mla"},
    "fi-fa2": STEPS | {"fp8-cache", "prompts", "dense"},
    "fi-fa3": STEPS | {"prompts", "dense"},
    "fi-mla": {"mla"},
    "xqa": {"decode", "fp8-cache", "shared-prefix"},
}


def prepare(name, copies):
    peer = next(peer for peer in PEERS if peer.name == name)
    return peer.prepare(STAND_INS[peer.module], copies)


def small_case(workload):
    """Sequences over a cache get different lengths, so that a mistake in their pages shows."""
    workload = shrunk(workload)
    if workload.page_size:
        groups = [[count, len_q, len_k + 37 * index] for index, (count, len_q, len_k) in enumerate(workload.sequences)]
        workload = replace(workload, sequences=groups)
    return random_case(workload, TorchDevice())


@pytest.mark.parametrize("name", FAMILIES_RUN)
def test_a_peer_computes_the_families_that_it_takes(monkeypatch, name):
    monkeypatch.setattr(flashinfer_peers, "WORKSPACE_BYTES", 16)
    families = set()
    for workload in (row for row in draw_traffic(1) if row.quick):
        case = small_case(workload)
        try:
            calls = prepare(name, [case, case.clone()])
        except UnavailableError:
            continue
        families.add(workload.family)
        reference = Reference(case, all_blocks(case.workload))
        assert all(reference.errors(call()).within(peer_bound(workload)) for call in calls), workload.name
    assert families == FAMILIES_RUN[name]


def test_the_cascade_gets_a_level_for_each_depth(monkeypatch):
    monkeypatch.setattr(flashinfer_peers, "WORKSPACE_BYTES", 16)
    row = next(row for row in draw_traffic(1) if row.shared)
    sequences = [[1, 1, 100 + 9 * index] for index in range(4)]
    case = random_case(replace(row, sequences=sequences, shared=[[0, 4, 32], [0, 2, 64], [2, 2, 96]]), TorchDevice())
    (call,) = prepare("fi-cascade", [case])
    assert len(call.func.__self__.levels) == 3
    assert Reference(case, all_blocks(case.workload)).errors(call()).within(peer_bound(row))


@pytest.mark.parametrize("name", ["cudnn", "fa2"])
def test_a_peer_that_needs_the_lengths_on_the_host_takes_no_pages(name):
    with pytest.raises(UnavailableError, match="no pages"):
        prepare(name, [small_case(draw_traffic(1)[0])])


@pytest.mark.parametrize("name", ["fa3", "flashmla"])
def test_a_drop_in_is_not_timed_under_a_peers_name(monkeypatch, name):
    peer = next(peer for peer in PEERS if peer.name == name)
    monkeypatch.setitem(sys.modules, peer.module, STAND_INS[peer.module])
    assert "heedful's own drop-in" in peer.why_missing()
    with pytest.raises(ImportError, match="heedful's own drop-in"):
        peer.calls([])


def test_pytorchs_sdpa_is_timed_even_if_heedful_has_replaced_it(request):
    request.addfinalizer(heedful.restore_sdpa)
    heedful.replace_sdpa()
    (call,) = prepare("sdpa", [small_case(load_workloads("cpu")[0])])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    assert "aten::scaled_dot_product_attention" in {event.name for event in profile.events()}
