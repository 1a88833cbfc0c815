"""The benchmark on small versions of its rows."""

import json
from dataclasses import replace
from pathlib import Path

from heedful._measure import sparse_peers, timing
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import load_workloads
from heedful.cli import bench

CPU = ("--device", "cpu")
TABLES = Path(__file__).parents[3] / "tools/performance_tables.py"


def shrunk(workload):
    """Of a long list of sequences it keeps both ends, where a mixed step has its decodes and its prompts."""
    groups = workload.sequences if len(workload.sequences) <= 4 else workload.sequences[:2] + workload.sequences[-2:]
    sequences = [[min(count, 2), min(len_q, 24), min(len_k, 24)] for count, len_q, len_k in groups]
    window = workload.window_left and 7
    shared = [[0, 2, 16]] if workload.shared else ()
    plain = workload.plain and shrunk(workload.plain)
    sparsity = {"pattern_tokens": min(workload.pattern_tokens, 3), "top_k": min(workload.top_k, 4)}
    return replace(workload, sequences=sequences, window_left=window, shared=shared, plain=plain, **sparsity)


def make_runner(command, monkeypatch, tmp_path):
    """A function that runs the benchmark, and returns its exit code, its text and its JSON."""
    monkeypatch.setattr(bench, "load_workloads", lambda table: list(map(shrunk, load_workloads(table))))
    monkeypatch.setattr(bench, "draw_traffic", lambda seed: list(map(shrunk, draw_traffic(seed))))
    monkeypatch.setattr(timing, "PACE", timing.Pace(1e-4, 0))
    monkeypatch.setattr(timing, "TRAFFIC_PACE", timing.Pace(1e-4, 0))
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(sparse_peers, "compiled", lambda function: function)  # Each row would take many seconds.

    def run(*words):
        code, out, err = command("bench", "--rounds", 2, "--json", tmp_path / "results.json", *words)
        return code, out + err, json.loads((tmp_path / "results.json").read_text())

    return run
