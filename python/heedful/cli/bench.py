"""Time heedful beside other attention libraries, and check every result against FP64."""

import argparse
import fnmatch
import sys
from collections.abc import Iterator
from pathlib import Path

import heedful
from heedful._measure.benchmark import OURS, measure_host_time, measure_row
from heedful._measure.device import UnavailableError
from heedful._measure.peers import PEERS, Peer
from heedful._measure.traffic import draw_traffic
from heedful._measure.workload import KINDS, Workload, load_workloads
from heedful.cli.bench_report import Report
from heedful.cli.common import FAILED, PASSED, UsageError, add_device_arguments, open_device, positive_int
from heedful.cli.output_files import write_files

ROUNDS = 10
QUICK_ROUNDS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    peers = ", ".join(dict.fromkeys(peer.name for peer in PEERS))
    parser.add_argument("rows", nargs="*", metavar="ROW", help="such as drafts, drafts-6 or 'llama-*' (default: all)")
    parser.add_argument("--traffic", action="store_true", help="only the rows of traffic, which are for a GPU")
    parser.add_argument("--seed", type=int, default=1, help="draws the traffic (default: 1)")
    parser.add_argument("--kind", choices=KINDS, action="append", help="only rows of this kind; may be repeated")
    parser.add_argument("--quick", action="store_true", help="fewer rounds and, unless rows are named, a few rows")
    parser.add_argument("--batch-times", type=positive_int, default=1, metavar="N", help="N times the sequences")
    parser.add_argument("--length-times", type=positive_int, default=1, metavar="N", help="sequences N times as long")
    parser.add_argument("--behind-addition", action="store_true", help="put a small addition before every call")
    parser.add_argument("--list", action="store_true", help="name the chosen rows, and run nothing")
    parser.add_argument("--peers", metavar="A,B", help=f"some of {peers}; or none (default: all that are installed)")
    parser.add_argument(
        "--rounds",
        type=positive_int,
        help=f"timings to take the median of (default: {ROUNDS}; {QUICK_ROUNDS} for traffic alone)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    parser.add_argument("--force", action="store_true", help="let --json and --chart replace existing files")
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    if arguments.list:
        for workload in _chosen_rows(arguments, arguments.device or open_device(arguments).kind):
            print(f"{workload.name:30} {workload.kind:9}{workload.plain.name if workload.plain else ''}".rstrip())
        return PASSED

    device = open_device(arguments, prefer_torch=arguments.peers != "none")
    workloads = _chosen_rows(arguments, device.kind)
    if device.kind == "cuda" and [backend.name for backend in heedful.backends() if backend.usable] == ["cpu", "sm75"]:
        print("Turing has no bfloat16 arithmetic, so those rows run in float16", file=sys.stderr)
        workloads = [workload.in_float16() for workload in workloads]
    peers = _chosen_peers(arguments.peers, device.kind, workloads)
    is_brief = arguments.quick or all(workload.is_traffic for workload in workloads)
    rounds = arguments.rounds or (QUICK_ROUNDS if is_brief else ROUNDS)
    report = Report(device, peers, rounds, arguments.behind_addition, arguments.seed)
    report.print_heading(workloads)
    try:
        for index, workload in enumerate(workloads):
            report.print_progress(index, workloads)
            report.add(measure_row(workload, device, peers, rounds, arguments.behind_addition))
            if not device.works():
                left = " ".join(later.name for later in workloads[index + 1 :]) or "none"
                print(f"{workload.name} left the GPU unusable to this process; rows not run: {left}", file=sys.stderr)
                return FAILED
            device.release()
        report.host_times = measure_host_time(device)
    finally:  # what was measured before an interruption or a fault is kept
        report.print_summary()
        if report.rows:
            write_files(_outputs(report, arguments), force=arguments.force)
    ours = [row.outcomes[name] for row in report.rows for name in OURS if name in row.outcomes]
    return PASSED if all(outcome.correct for outcome in ours) else FAILED


def _outputs(report: Report, arguments: argparse.Namespace) -> Iterator[tuple[Path, bytes]]:
    """One at a time, so that a chart which cannot be drawn does not cost the JSON."""
    if arguments.json:
        yield arguments.json, report.as_json()
    if arguments.chart:
        yield arguments.chart, report.as_chart(arguments.chart.suffix)


def _check_outputs(arguments: argparse.Namespace) -> None:
    paths = {option: path for option in ("json", "chart") if (path := getattr(arguments, option))}
    if paths and arguments.list:
        raise UsageError("--list runs nothing, so there is nothing for --json or --chart to write")
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise UsageError("--json and --chart name the same file")
    for option, path in paths.items():
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"--{option}: got {path}; expected a file in an existing folder")
        if path.exists() and not arguments.force:
            raise UsageError(f"--{option}: {path} exists; name another file, or pass --force")
    if arguments.chart:
        try:
            from heedful._measure.chart import SUFFIXES
        except ImportError as error:
            raise UnavailableError(f"--chart needs Matplotlib ({error}); run `pip install matplotlib`") from None
        if arguments.chart.suffix.lower() not in SUFFIXES:
            raise UsageError(f"--chart: got {arguments.chart}; expected a name ending in {', '.join(SUFFIXES)}")


def _chosen_rows(arguments: argparse.Namespace, device: str) -> list[Workload]:
    if arguments.traffic and device != "cuda":
        raise UsageError("--traffic: its rows are sized for a GPU, and the device is the CPU")
    workloads = draw_traffic(arguments.seed) if device == "cuda" else []
    workloads += [] if arguments.traffic else load_workloads(device)
    for pattern in arguments.rows:
        if not any(_matches(workload, pattern) for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            raise UsageError(f"no row for {device} matches {pattern!r}; the rows are {names}")
    if arguments.rows:
        workloads = [row for row in workloads if any(_matches(row, pattern) for pattern in arguments.rows)]
    elif arguments.quick and not arguments.kind:
        workloads = [workload for workload in workloads if workload.quick]
    workloads = [workload for workload in workloads if workload.kind in (arguments.kind or KINDS)]
    if not workloads:
        raise UsageError(f"none of the named rows is of kind {' or '.join(arguments.kind)}")
    return [workload.enlarged(arguments.batch_times, arguments.length_times) for workload in workloads]


def _matches(workload: Workload, pattern: str) -> bool:
    """A row of a family also goes by the start of its name, such as its family, or its family and index."""
    name = workload.name
    return fnmatch.fnmatch(name, pattern) or (workload.family is not None and fnmatch.fnmatch(name, f"{pattern}-*"))


def _chosen_peers(names: str | None, device: str, workloads: list[Workload]) -> list[Peer]:
    if names == "none":
        return []
    known = {peer.name: peer for peer in PEERS if peer.device == device}
    peers = []
    competing = [name for name, peer in known.items() if any(map(peer.competes_on, workloads))]
    for name in competing if names is None else dict.fromkeys(names.replace(" ", "").split(",")):
        if name not in known:
            raise UsageError(f"--peers: got {name!r}; expected none or, on {device}, some of {', '.join(known)}")
        reason = known[name].why_missing()
        if reason is None:
            peers.append(known[name])
        elif names is None:
            print(f"Leaving out {known[name].title}: {reason}", file=sys.stderr)
        else:
            raise UnavailableError(f"--peers: cannot import {name}: {reason}")
    return peers
