import itertools
import os
import resource
import statistics
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from bench_runner import CPU, make_runner
from heedful._measure import timing
from heedful._measure.case import random_case
from heedful._measure.choice import open_gpu
from heedful._measure.device import NumPyCpu
from heedful._measure.peers import Peer
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import Workload, load_workloads
from heedful.cli import bench
from heedful.cli.output_files import write_files


@pytest.fixture
def small_bench(command, monkeypatch, tmp_path):
    return make_runner(command, monkeypatch, tmp_path)


def test_every_row_runs_and_is_right(small_bench, backend):
    code, text, results = small_bench("--device", backend.device.type)
    assert code == 0, text
    assert "WRONG" not in text
    rows = (draw_traffic(1) if backend.device.type == "cuda" else []) + load_workloads(backend.device.type)
    assert [row["name"] for row in results["rows"]] == [row.name for row in rows]
    assert all(row["kernel"].startswith(backend.name) for row in results["rows"])
    assert all(microseconds > 0 for microseconds in results["host_microseconds"].values())


def test_ratios_and_means_follow_from_the_times(small_bench):
    code, text, results = small_bench("llama-1k", "llama-1k-fp32", "llama-1k-alibi", "ragged-*", *CPU)
    rows = {row["name"]: row["contenders"] for row in results["rows"]}
    assert code == 0
    assert list(rows["llama-1k-alibi"]) == ["heedful", "plain"]
    assert rows["ragged-prompts"]["sdpa"] == {"refusal": "no ragged batches through SDPA"}
    assert "PyTorch SDPA cannot run (no ragged batches through SDPA): ragged-prompts" in text
    compared = [rows["llama-1k"], rows["llama-1k-fp32"]]
    ratios = [row["sdpa"]["microseconds"] / row["heedful"]["microseconds"] for row in compared]
    assert [row["sdpa"]["ratio"] for row in compared] == pytest.approx(ratios)
    (summary,) = results["summaries"]
    assert (summary["rows"], summary["geometric_mean"]) == (2, pytest.approx(statistics.geometric_mean(ratios)))


def test_rows_can_be_enlarged(small_bench):
    code, text, results = small_bench("gqa-b8-2k", "llama-1k-alibi", "--batch-times", 2, "--length-times", 3, *CPU)
    assert code == 0, text
    assert [(row["name"], row["workload"]["sequences"], row["workload"]["plain"]) for row in results["rows"]] == [
        ("gqa-b8-2k-batch-x2-length-x3", [[4, 1, 72]], None),
        ("llama-1k-alibi-batch-x2-length-x3", [[2, 72, 72]], "llama-1k-batch-x2-length-x3"),
    ]


@pytest.mark.parametrize("behind", [False, True])
def test_every_contender_can_be_timed_behind_an_addition(small_bench, monkeypatch, behind):
    events = []
    monkeypatch.setattr(timing, "operator", SimpleNamespace(add=lambda *_: events.append("addition")))
    monkeypatch.setattr(
        timing, "make_timer", lambda _, calls, __: lambda: (events.append("timed"), calls[0](), 1.0)[-1]
    )
    code, text, results = small_bench("llama-1k", *CPU, *["--behind-addition"] * behind)
    assert code == 0, text
    assert events[events.index("timed") :] == (["timed", "addition"] if behind else ["timed"]) * 4
    assert results["behind_addition"] == behind == ("per addition and call" in text)


def test_a_refused_row_is_shown_and_the_run_goes_on(small_bench, corrupt_attention):
    def refuse_softcap(out, options):
        if options["softcap"]:
            raise ValueError("softcap: no kernel has it")
        return out

    corrupt_attention(refuse_softcap)
    code, text, results = small_bench("*-softcap", "*-alibi", "--peers", "none", *CPU)
    assert code == 1
    assert "heedful cannot run (softcap: no kernel has it): llama-1k-softcap" in text
    assert results["rows"][1]["contenders"]["heedful"]["correct"]


@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_a_wrong_result_gets_no_ratio(small_bench, corrupt_attention, factor):
    corrupt_attention(lambda out, _: out * factor)
    code, text, results = small_bench("llama-1k", *CPU)
    assert code == 1
    assert "heedful is WRONG: llama-1k" in text
    assert results["summaries"] == []


def test_a_wrong_peer_is_left_out_of_the_means(small_bench, monkeypatch):
    echo = Peer("echo", "Echo", "cpu", "numpy", lambda _, copies: [lambda: copies[0].tensors.q])
    monkeypatch.setattr(bench, "PEERS", [echo])
    code, text, results = small_bench("llama-1k", *CPU)
    assert code == 0
    assert "Echo is WRONG: llama-1k" in text
    assert results["summaries"] == []


def test_an_interrupted_run_keeps_its_rows(small_bench, corrupt_attention):
    def interrupt_at_window(out, options):
        if options["window"][0]:
            raise KeyboardInterrupt
        return out

    corrupt_attention(interrupt_at_window)
    code, _, results = small_bench("llama-1k", "window-*", *CPU)
    assert code == 130
    assert [row["name"] for row in results["rows"]] == ["llama-1k"]


def test_numpy_alone_is_enough(small_bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    code, text, results = small_bench("--quick", "--threads", 1)
    assert code == 0
    assert "Leaving out PyTorch SDPA" in text
    assert (results["library"], results["device"]["processors"]) == (f"NumPy {np.__version__}", 1)
    assert [row["name"] for row in results["rows"]] == [row.name for row in load_workloads("cpu") if row.quick]


def test_the_chart_names_rows_and_contenders(small_bench, tmp_path):
    small_bench("llama-1k", "--chart", tmp_path / "chart.SVG", *CPU)
    assert all(label in (tmp_path / "chart.SVG").read_text() for label in ("llama-1k", "PyTorch SDPA"))


def test_results_replace_a_file_only_by_force(small_bench, tmp_path):
    (tmp_path / "results.json").write_text('"earlier"')
    code, text, results = small_bench("llama-1k", *CPU)
    assert (code, results) == (2, "earlier")
    assert "--force" in text
    assert small_bench("llama-1k", "--force", *CPU)[2]["rows"]


@pytest.mark.parametrize(("fault", "expected_code"), [(KeyboardInterrupt, 130), (MemoryError, 2)])
def test_a_run_that_finishes_no_row_replaces_nothing(small_bench, corrupt_attention, tmp_path, fault, expected_code):
    def fail(*_):
        raise fault

    corrupt_attention(fail)
    for name in ("results.json", "chart.svg"):
        (tmp_path / name).write_text('"earlier"')
    code, _, results = small_bench("llama-1k", "--force", "--chart", tmp_path / "chart.svg", *CPU)
    assert (code, results, (tmp_path / "chart.svg").read_text()) == (expected_code, "earlier", '"earlier"')


def test_files_made_during_the_run_are_kept_and_so_are_the_results(small_bench, corrupt_attention, tmp_path):
    def make_files(out, _):
        for name in ("results.json", "chart.svg"):
            (tmp_path / name).write_text('"theirs"')
        return out

    corrupt_attention(make_files)
    code, text, results = small_bench("llama-1k", "--chart", tmp_path / "chart.svg", *CPU)
    assert (code, results, (tmp_path / "chart.svg").read_text()) == (2, "theirs", '"theirs"')
    for pattern in ("results-*.json", "chart-*.svg"):
        (ours,) = tmp_path.glob(pattern)
        assert str(ours) in text
        assert "llama-1k" in ours.read_text()


def test_a_write_that_fails_keeps_the_old_file(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_files([(path, bytes(1000))], force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_force_writes_through_links_and_into_pipes(tmp_path):
    link, target, pipe = (tmp_path / name for name in ("link", "target", "pipe"))
    target.touch(0o600)
    link.symlink_to(target)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_files([(link, b"new"), (pipe, b"piped")], force=True)
        assert reader.read() == b"piped"
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["llama-9k"], "no row for cpu matches 'llama-9k'"),
        (["llama-1k", "--kind", "decode"], "none of the named rows"),
        (["--traffic"], "sized for a GPU"),
        (["--peers", "cudnn"], "some of sdpa"),
        (["--rounds", "0"], "a whole number from 1"),
        (["--length-times", "0.5"], "a whole number from 1"),
        (["--threads", "2", "--device", "cuda"], "--threads applies to the CPU"),
        (["--json", "no/such/folder.json"], "existing folder"),
        (["--chart", "chart.txt"], "ending in .png"),
        (["--json", "x.png", "--chart", "x.png"], "the same file"),
        (["--list", "--json", "x.json"], "--list runs nothing"),
    ],
)
def test_bad_usage_stops_before_any_work(command, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    code, out, err = command("bench", *CPU, *words)
    assert (code, out) == (2, "")
    assert message in err


def test_the_gpu_rows_can_be_listed_anywhere(command):
    code, out, _ = command("bench", "--list", "--device", "cuda", "--kind", "feature", "d128-*")
    assert code == 0
    assert [line.split()[::2] for line in out.splitlines()] == [
        ["d128-4k-full-mask", "d128-4k-full"],
        ["d128-4k-full-bias", "d128-4k-full"],
    ]


@pytest.mark.parametrize(
    ("sequences", "causal", "window", "scores"),
    [([[2, 3, 5]], False, None, 30), ([[1, 3, 5], [1, 4, 2]], True, None, 12 + 3), ([[1, 5, 5]], True, 1, 9)],
)
def test_only_visible_scores_count_as_flops(sequences, causal, window, scores):
    workload = Workload("", "prefill", sequences, 4, 2, 16, "float16", causal, head_dim_v=8, window_left=window)
    assert workload.flops() == scores * 4 * 2 * (16 + 8)


def test_pages_are_shuffled_and_copies_share_no_memory():
    case = random_case(Workload("", "decode", [[2, 1, 64]], 1, 1, 8, "float16", True, page_size=4), NumPyCpu())
    pages = case.arrays["page_table"].ravel().tolist()
    assert pages != sorted(pages) == list(range(32))
    assert not any(map(np.shares_memory, case.tensors, timing.cold_copies(case)[1].tensors))


def test_an_mla_cache_is_counted_and_copied_once():
    workload = Workload("", "mla", [[2, 1, 64]], 4, 1, 24, "float16", True, head_dim_v=16, page_size=4)
    assert workload.input_bytes() == 2 * (2 * 4 + 2 * 64) * 24
    assert [replace(workload, heads=heads).rate(1.0)[1] for heads in (128, 256)] == ["GB/s", "TFLOP/s"]
    case = random_case(workload, NumPyCpu())
    copy = case.clone().tensors
    assert np.shares_memory(copy.k, copy.v)
    assert not any(map(np.shares_memory, case.tensors, copy))


@pytest.mark.parametrize(("kind", "rests"), [("cuda", [timing.PACE.rest_seconds]), ("cpu", [])])
def test_a_gpu_rests_and_a_cpu_warms_up(monkeypatch, kind, rests):
    slept, ran = [], []
    monkeypatch.setattr(timing.time, "sleep", slept.append)
    device = SimpleNamespace(kind=kind, batch=lambda _, count: lambda: ran.append(count) or 1e-3 * count)
    timer = timing.make_timer(device, [None])
    assert (1e-3 * sum(ran) >= timing.WARM_UP_SECONDS) == (kind == "cpu")
    assert timer() == pytest.approx(1e-3)
    assert slept == rests


@pytest.mark.gpu("sm75", "sm80", "sm90")
def test_a_graph_that_is_garbage_does_not_spoil_a_capture():
    device = open_gpu()
    count = device.zeros((1,), "float32").add_(1)
    earlier = [device.batch(itertools.repeat(lambda: count.add_(1)), 1)]

    def call():
        cycle = [earlier.pop()]
        cycle.append(cycle)
        del cycle
        count.add_(len([[] for _ in range(10_000)]))

    device.batch(iter([call]), 1)
    assert count.item() == 10_002


def test_timers_run_in_abba_order_and_give_medians():
    ticks = iter(range(6))
    squares = dict.fromkeys("ab", lambda: next(ticks) ** 2)
    assert timing.median_seconds(squares, 3) == {"a": 3**2, "b": 2**2}  # a runs at 0, 3 and 4; b at 1, 2 and 5
