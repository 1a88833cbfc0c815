"""Run attention on q, k and v from .safetensors or .npz files, and report the kernel, the time and the error."""

import argparse
from pathlib import Path

import numpy as np

import heedful
from heedful._measure import timing
from heedful._measure.case import Case
from heedful._measure.reference import BOUNDS, Reference, all_blocks, sampled_blocks
from heedful.cli.common import (
    FAILED,
    PASSED,
    UsageError,
    add_device_arguments,
    describe,
    format_rate,
    microseconds,
    open_device,
)
from heedful.cli.stored_case import load_case

NAIVE_ALLOWANCE = 2
"""Real activations may exceed the bound for random data, but not this many times the error of naive attention."""

MAX_SCORES_CHECKED = 2**27  # a few seconds of FP64; beyond it rows are sampled
ROUNDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="q, k and v as [batch, len, heads, dim]")
    parser.add_argument("--heads-first", action="store_true", help="the tensors are [batch, heads, len, dim]")
    parser.add_argument("--dtype", choices=list(BOUNDS), help="convert the tensors first")
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, help="default: the file's, else no")
    parser.add_argument("--scale", type=float, help="default: the file's, else dim ** -0.5")
    parser.add_argument(
        "--window", type=int, metavar="LEFT", help="see at most this many earlier keys (default: the file's)"
    )
    parser.add_argument("--softcap", type=float, help="limit scores to this by tanh (default: the file's)")
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    device = open_device(arguments)
    print(f"heedful {heedful.__version__} on {describe(device.info)}")
    passes = []
    for path in arguments.files:
        try:
            case, unused = load_case(path, arguments, device)
        except (UsageError, ValueError, TypeError) as error:
            raise UsageError(f"{path}: {error}") from None
        print(f"\n{path}")
        passes.append(_report(case, unused))
    return PASSED if all(passes) else FAILED


def _report(case: Case, unused: list[str]) -> bool:
    workload, device = case.workload, case.device
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in case.tensors._asdict().items())
    rules = {"scale": workload.scale, "window": workload.window_left, "softcap": workload.softcap}
    given = [f"{name} {value:g}" for name, value in rules.items() if value is not None]
    given += [f"{name} {list(array.shape)}" for name, array in case.arrays.items()]
    print(f"  tensors  {shapes}, {' over '.join(dict.fromkeys([workload.dtype, workload.kv_dtype]))}")
    print(f"  options  {', '.join(['causal' if workload.causal else 'not causal', *given])}")
    if unused:
        print(f"  unused   {', '.join(unused)}")
    print(f"  kernel   {case.explain()}", flush=True)

    out = case.call()()
    seconds = timing.median_seconds({"": timing.make_timer(device, [case.call()])}, ROUNDS)[""]
    print(f"  time     {microseconds(seconds)} us, {format_rate(*workload.rate(seconds))}", flush=True)

    sampled = workload.heads * int(workload.lengths_q @ workload.lengths_k) > MAX_SCORES_CHECKED
    reference = Reference(case, sampled_blocks(workload) if sampled else all_blocks(workload))
    error, naive = reference.errors(out).overall, reference.naive_errors().overall
    passed = error <= np.fmax(BOUNDS[workload.dtype], NAIVE_ALLOWANCE * naive)  # naive attention may overflow
    print(
        f"  error    {error:.1e} against FP64 on {'sampled' if sampled else 'all'} rows; "
        f"matmul-softmax-matmul in {workload.dtype} has {naive:.1e}: {'ok' if passed else 'FAILED'}"
    )
    return bool(passed)
