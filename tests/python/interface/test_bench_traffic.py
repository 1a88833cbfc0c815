"""The benchmark's traffic. Its rows are meant for a GPU, so small versions stand in for the CPU's own rows here."""

import statistics
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest

import heedful
from bench_runner import CPU, TABLES, make_runner, shrunk
from heedful._measure import timing
from heedful._measure.case import random_case
from heedful._measure.peers import Peer
from heedful._measure.reference import BlockData, extreme_blocks
from heedful._measure.torch_device import TorchDevice
from heedful._measure.torch_reference import TorchBlockData
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import Workload
from heedful.cli import bench

FAMILIES = ["decode", "fp8-cache", "drafts", "cache-hits", "mixed", "shared-prefix", "prompts", "dense", "mla"]
LOSS = {"heedful": 10, "unplanned": 20, "a": 5, "b": 40, "c": 1}
WIN = {"heedful": 10, "a": 90, "b": 80, "c": 1}


@pytest.fixture
def traffic_bench(command, monkeypatch, tmp_path):
    run = make_runner(command, monkeypatch, tmp_path)
    monkeypatch.setattr(bench, "load_workloads", lambda _: bench.draw_traffic(1))
    monkeypatch.setattr(bench, "open_device", lambda *_, **__: TorchDevice())
    monkeypatch.setattr(bench, "PEERS", [])
    return run


@pytest.fixture
def set_times(monkeypatch):
    """Installs the peers a, b and c, of which c is wrong. It returns a function that takes each row's microseconds."""

    def right(_, copies):
        return [copy.call() for copy in copies]

    def wrong(_, copies):
        return [lambda: copies[0].tensors.q]

    peers = {"a": right, "b": right, "c": wrong}
    monkeypatch.setattr(bench, "PEERS", [Peer(name, name.upper(), "cpu", "numpy", peers[name]) for name in peers])

    def install(*rows):
        times = iter(rows)
        monkeypatch.setattr(timing, "median_seconds", lambda *_: {name: us / 1e6 for name, us in next(times).items()})

    return install


@pytest.mark.parametrize(("number", "digest"), [(1, 1652826010), (2, 2171823049)])
def test_a_seed_always_draws_the_same_rows(number, digest):
    rows = draw_traffic(number)
    assert [row.family for row in rows] == [family for family in FAMILIES for _ in range(12)]
    assert zlib.crc32(repr([(row.name, row.sequences) for row in rows]).encode()) == digest


@pytest.mark.parametrize(
    ("words", "count", "first"),
    [
        (["--traffic"], 108, "decode-0-gpt-oss"),
        (["--traffic", "--quick"], 9, "decode-0-gpt-oss"),
        (["mla", "drafts"], 24, "drafts-0-gpt-oss-window"),
        (["decode-1"], 1, "decode-1-qwen3-next"),
        (["decode-9", "--seed", 2], 1, "decode-9-gemma-12b"),
        (["dense-*-sd15*"], 2, "dense-3-sd15-cross"),
        (["--kind", "mla"], 19, "mla-0-h64"),
    ],
)
def test_traffic_is_chosen_by_family_index_or_pattern(command, words, count, first):
    code, out, _ = command("bench", "--list", "--device", "cuda", *words)
    assert (code, len(out.splitlines()), out.split()[0]) == (0, count, first)


def test_every_row_is_right_with_a_plan_and_without(traffic_bench):
    code, text, results = traffic_bench(*CPU)
    assert (code, len(results["rows"]), results["seed"]) == (0, 108, 1), text
    assert all(list(row["contenders"]) == ["heedful", "unplanned"] for row in results["rows"])
    assert all(row["behind_addition"] for row in results["rows"])


def test_calls_are_made_as_an_engine_makes_them(traffic_bench, corrupt_attention):
    calls = []
    corrupt_attention(lambda out, options: calls.append((out.ndim, options)) or out)
    traffic_bench("drafts-1", "mixed-0", *CPU)
    steps = [(rank, options) for rank, options in calls if "page_table" in options]
    steps = [(rank, options) for rank, options in steps if len(options["seqlens_k"]) > 1]  # The rest time the host.
    assert {options["page_table"].shape[1] * 16 for _, options in steps} == {131_072}
    assert not any("max_seqlen_k" in options for _, options in steps)
    assert {(rank, options.get("max_seqlen_q")) for rank, options in steps} == {(4, None), (3, 24)}
    assert len({id(options["plan"]) for _, options in steps if "plan" in options}) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_on_the_device_equals_that_on_the_host(family):
    workload = next(row for row in draw_traffic(1) if row.family == family)
    case = random_case(shrunk(workload), TorchDevice())
    for block in extreme_blocks(case.workload):
        for got, wanted in zip(TorchBlockData(case, block).exact(), BlockData(case, block).exact(), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-12)


def test_the_longest_and_shortest_sequences_are_checked():
    sequences = [[1, 2, 50], [1, 2, 900], [1, 2, 60], [1, 1, 40], [1, 3, 3], [1, 30, 70], [1, 2, 50]]
    blocks = extreme_blocks(Workload("", "decode", sequences, 4, 2, 8, "float16", True))
    assert {block.sequence for block in blocks} == {0, 1, 3, 4, 5, 6}


def test_a_wrong_result_without_a_plan_fails_the_run(traffic_bench, corrupt_attention):
    corrupt_attention(lambda out, options: out if "plan" in options else out * 1.02)
    code, text, _ = traffic_bench("decode-0", *CPU)
    assert code == 1
    assert "without a plan is WRONG: decode-0-gpt-oss" in text


@pytest.mark.parametrize("failing", ["plan", "check_errors"])
def test_a_row_that_raises_costs_no_other(traffic_bench, monkeypatch, failing):
    faults, function = [RuntimeError("out of luck")], getattr(heedful, failing)

    def fail_once(*arguments, **options):
        if faults:
            raise faults.pop()
        return function(*arguments, **options)

    monkeypatch.setattr(heedful, failing, fail_once)
    code, text, results = traffic_bench("decode-0", "decode-1", *CPU)
    first, second = (row["contenders"]["heedful"] for row in results["rows"])
    assert (code, first, second["correct"]) == (1, {"refusal": "out of luck"}, True)
    assert "heedful cannot run (out of luck): decode-0-gpt-oss" in text


def test_a_fault_that_ruins_the_device_ends_the_run_and_names_the_rest(traffic_bench, monkeypatch):
    def wait(_):
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr(TorchDevice, "wait", wait)
    code, text, results = traffic_bench("decode-0", "decode-1", *CPU)
    assert (code, len(results["rows"])) == (1, 1)
    assert "rows not run: decode-1-qwen3-next" in text


def test_a_family_is_set_against_the_best_right_peer_of_each_row(traffic_bench, set_times, tmp_path):
    set_times(LOSS, WIN | {"unplanned": 10})
    code, text, results = traffic_bench("decode-0", "decode-1", "--chart", tmp_path / "chart.svg", *CPU)
    assert code == 0
    assert [row["best_peer"] for row in results["rows"]] == ["a", "b"]
    mean = pytest.approx(statistics.geometric_mean([0.5, 8]))
    worst = {"worst_ratio": pytest.approx(0.5), "worst_row": "decode-0-gpt-oss"}
    assert results["families"] == [{"family": "decode", "rows": 2, "geometric_mean": mean, **worst}]
    assert "decode against the best peer of each row: geometric mean 2.000x over 2 rows, least 0.50x" in text


def test_the_tables_follow_from_the_json(traffic_bench, set_times, monkeypatch, tmp_path):
    first, second = bench.draw_traffic(1)[:2]
    monkeypatch.setattr(bench, "load_workloads", lambda _: [first, replace(second, name="fixed", family=None)])
    set_times(LOSS, WIN)
    traffic_bench(*CPU)
    command = [sys.executable, TABLES, tmp_path / "results.json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "| decode | 1 | 0.50 | 0.25 | `decode-0-gpt-oss` | 0.50 |" in lines
    assert "| `decode-0-gpt-oss` | 10.0 | A | 5.0 | 0.50 |" in lines
    assert "| Row | µs | Rate | A | B |" in lines
    assert "| Geometric mean | | | 9.00 | 8.00 |" in lines


def test_a_window_limits_the_bytes_that_count():
    workload = Workload("", "decode", [[1, 2, 100], [1, 1, 5]], 1, 1, 8, "float16", True, window_left=9)
    assert workload.moved_bytes() == 2 * 8 * (3 + 2 * (11 + 5) + 3)


def test_shared_pages_are_stored_and_counted_once():
    shared = [[0, 4, 16], [2, 2, 48]]
    workload = Workload("", "decode", [[4, 1, 64]], 1, 1, 8, "float16", True, page_size=16, shared=shared)
    table = random_case(workload, TorchDevice()).arrays["page_table"]
    assert [len(column.unique()) for column in table.T] == [1, 3, 3, 4]
    assert workload.input_bytes() == 2 * 8 * (4 + 2 * 16 * 11)
