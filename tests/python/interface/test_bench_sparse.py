"""The benchmark's masks and top-k rows, in small versions."""

import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import heedful
from bench_runner import CPU, TABLES, make_runner, shrunk
from heedful._measure import sparse_peers
from heedful._measure.case import random_case
from heedful._measure.reference import BlockData, Reference, all_blocks, extreme_blocks, output_bound, peer_bound
from heedful._measure.top_k import draw_lists
from heedful._measure.torch_device import TorchDevice
from heedful._measure.torch_reference import TorchBlockData
from heedful._measure.workload import Workload, load_workloads
from heedful.compat import flash_mla

GPU_ROWS = {row.name: row for row in load_workloads("cuda") if row.is_sparse}


@pytest.mark.parametrize("name", GPU_ROWS)
def test_a_gpu_row_is_right_by_both_references(name):
    case = random_case(shrunk(GPU_ROWS[name]), TorchDevice())
    out = case.call()()
    for reader in (BlockData, TorchBlockData):
        assert Reference(case, extreme_blocks(case.workload), reader).errors(out).within(output_bound(case.workload))


@pytest.mark.parametrize("name", [name for name, row in GPU_ROWS.items() if row.is_mla])
def test_flash_mla_gets_the_same_problem(name):
    case = random_case(shrunk(GPU_ROWS[name]), TorchDevice())
    reference = Reference(case, all_blocks(case.workload))
    calls = sparse_peers.flash_mla(flash_mla, [case, case.clone()])
    assert all(reference.errors(call()).within(peer_bound(case.workload)) for call in calls)


@pytest.mark.parametrize("name", [name for name in GPU_ROWS if name.startswith("masks")])
def test_flops_count_what_a_mask_shows(name):
    workload = replace(GPU_ROWS[name], sequences=[[1, 1100, 1100]], heads=1, kv_heads=1, pattern_tokens=9, mask=True)
    assert workload.flops() == random_case(workload, TorchDevice()).arrays["mask"].sum() * 4 * workload.head_dim


@pytest.mark.parametrize(("overlap", "expected"), [(0.88, 0.88), (0.0, 1 / 7)])
def test_neighbours_lists_overlap_as_asked(overlap, expected):
    lists = draw_lists(Workload("", "mla", [[1, 50, 2048]], 1, 1, 8, "float16", False, top_k=512, overlap=overlap))
    ratios = [len(np.intersect1d(*pair)) / len(np.union1d(*pair)) for pair in pairwise(lists)]
    assert np.mean(ratios) == pytest.approx(expected, abs=0.01)


def test_a_causal_list_names_distinct_blocks_that_its_query_can_see():
    workload = Workload("", "prefill", [[1, 99, 99]], 1, 1, 8, "float16", True, top_k=8, top_k_block=4, overlap=0.5)
    for position, entries in enumerate(draw_lists(workload)):
        named = entries[entries != -1]
        assert len(set(named)) == len(named) == min(position // 4 + 1, 8)
        assert named.max() <= position // 4


def test_only_listed_records_count_as_bytes():
    assert GPU_ROWS["top-k-2-decode-b64-h16"].input_bytes() == 64 * (2048 * 656 + 16 * 576 * 2)


def test_masks_are_set_against_flex_attention_alone(command, monkeypatch, tmp_path):
    code, text, results = make_runner(command, monkeypatch, tmp_path)("masks-1", "bare-masks-1", "top-k-0", *CPU)
    assert code == 0, text
    contenders = [list(row["contenders"]) for row in results["rows"]]
    assert contenders == [["heedful", "flex"], ["heedful", "plain", "flex"], ["heedful"]]
    assert [family["family"] for family in results["families"]] == ["masks", "bare-masks"]
    tables = subprocess.check_output([sys.executable, TABLES, tmp_path / "results.json"], text=True)
    assert "### Bare dense masks\n\n| Row | µs | Rate | FlexAttention | Plain row |" in tables
    assert "Traffic" not in tables


@pytest.mark.parametrize(("row", "option"), [("masks-0", "first_key"), ("top-k-2", "key_lists")])
def test_an_ignored_option_is_noticed(command, monkeypatch, tmp_path, row, option):
    attend = heedful.attention
    monkeypatch.setattr(heedful, "attention", lambda *qkv, **options: attend(*qkv, **options | {option: None}))
    code, text, _ = make_runner(command, monkeypatch, tmp_path)(row, "--peers", "none", *CPU)
    assert code == 1
    assert f"heedful is WRONG: {row}" in text
