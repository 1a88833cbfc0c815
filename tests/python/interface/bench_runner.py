"""The benchmark on small versions of its rows."""

import json
from dataclasses import replace

from heedful._measure import timing
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import load_workloads
from heedful.cli import bench

CPU = ("--device", "cpu")


def shrunk(workload):
    """Of a long list of sequences it keeps both ends, where a mixed step has its decodes and its prompts."""
    groups = workload.sequences if len(workload.sequences) <= 4 else workload.sequences[:2] + workload.sequences[-2:]
    sequences = [[min(count, 2), min(len_q, 24), min(len_k, 24)] for count, len_q, len_k in groups]
    window = workload.window_left and 7
    shared = [[0, 2, 16]] if workload.shared else ()
    plain = workload.plain and shrunk(workload.plain)
    return replace(workload, sequences=sequences, window_left=window, shared=shared, plain=plain)


def make_runner(command, monkeypatch, tmp_path):
    """A function that runs the benchmark, and returns its exit code, its text and its JSON."""
    monkeypatch.setattr(bench, "load_workloads", lambda table: list(map(shrunk, load_workloads(table))))
    monkeypatch.setattr(bench, "draw_traffic", lambda seed: list(map(shrunk, draw_traffic(seed))))
    monkeypatch.setattr(timing, "PACE", timing.Pace(1e-4, 0))
    monkeypatch.setattr(timing, "TRAFFIC_PACE", timing.Pace(1e-4, 0))
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)

    def run(*words):
        code, out, err = command("bench", "--rounds", 2, "--json", tmp_path / "results.json", *words)
        return code, out + err, json.loads((tmp_path / "results.json").read_text())

    return run
