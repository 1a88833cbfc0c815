"""Run attention on q, k and v from .safetensors or .npz files, and report the kernel, the time and the error."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import heedful
from heedful._frameworks.base import numpy_dtype
from heedful._measure import timing
from heedful._measure.case import Case, Tensors
from heedful._measure.device import Device
from heedful._measure.reference import BOUNDS, Reference, all_blocks, sampled_blocks
from heedful._measure.workload import Workload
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
from heedful.cli.tensor_files import read_tensor_file

NAIVE_ALLOWANCE = 2
"""Real activations may exceed the bound for random data, but not this many times the error of naive attention."""

MOST_SCORES_CHECKED = 2**27  # a few seconds of FP64; beyond it rows are sampled
ROUNDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="q, k and v as [batch, len, heads, dim]")
    parser.add_argument("--heads-first", action="store_true", help="the tensors are [batch, heads, len, dim]")
    parser.add_argument("--dtype", choices=list(BOUNDS), help="convert the tensors first")
    parser.add_argument("--causal", action=argparse.BooleanOptionalAction, help="default: the file's metadata, else no")
    parser.add_argument("--scale", type=float, help="default: the file's metadata, else dim ** -0.5")
    parser.add_argument("--window", type=int, metavar="LEFT", help="see at most this many earlier keys")
    parser.add_argument("--softcap", type=float, help="limit scores to this by tanh")
    add_device_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    device = open_device(arguments)
    print(f"heedful {heedful.__version__} on {describe(device.info)}")
    passes = []
    for path in arguments.files:
        try:
            case = _load_case(path, arguments, device)
        except (UsageError, ValueError, TypeError) as error:
            raise UsageError(f"{path}: {error}") from None
        print(f"\n{path}")
        passes.append(_report(case))
    return PASSED if all(passes) else FAILED


def _load_case(path: Path, arguments: argparse.Namespace, device: Device) -> Case:
    stored, metadata = read_tensor_file(path)
    tensors = Tensors(*(device.upload(_prepared(name, tensor, arguments)) for name, tensor in stored.items()))
    batch, len_q, heads, dim = tensors.q.shape
    _, len_k, kv_heads, dim_v = tensors.v.shape
    workload = Workload(
        name=path.name,
        kind="decode" if len_q == 1 else "prefill",
        sequences=[[batch, len_q, len_k]],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        head_dim_v=dim_v,
        dtype=arguments.dtype or stored["q"].dtype.name,
        cache_dtype=arguments.dtype or stored["k"].dtype.name,
        causal=_stored_causal(metadata) if arguments.causal is None else arguments.causal,
        scale=_stored_scale(metadata) if arguments.scale is None else arguments.scale,
        window_left=arguments.window,
        softcap=arguments.softcap,
    )
    case = Case(workload, device, tensors, slots=np.arange(batch * len_k))
    case.explain()  # raises what a call would
    return case


def _prepared(name: str, tensor: npt.NDArray[Any], arguments: argparse.Namespace) -> npt.NDArray[Any]:
    if tensor.ndim not in (3, 4) or tensor.size == 0:
        raise UsageError(f"{name}: got shape {list(tensor.shape)}; expected [batch, len, heads, dim], none of them 0")
    dtype = arguments.dtype or tensor.dtype.name
    if dtype not in BOUNDS:
        raise UsageError(f"{name}: got {dtype}; convert it with --dtype")
    batched = tensor if tensor.ndim == 4 else tensor[None]
    with np.errstate(over="ignore"):
        tensor = np.ascontiguousarray(batched.swapaxes(1, 2) if arguments.heads_first else batched, numpy_dtype(dtype))
    if not np.isfinite(tensor).all():
        raise UsageError(f"{name}: it holds values that are not finite in {dtype}")
    return tensor


def _stored_causal(metadata: dict[str, str]) -> bool:
    text = metadata.get("causal", "false")
    if text.lower() not in ("true", "false"):
        raise UsageError(f"its metadata gives causal as {text!r}; pass --causal or --no-causal")
    return text.lower() == "true"


def _stored_scale(metadata: dict[str, str]) -> float | None:
    try:
        return float(metadata["scale"]) if "scale" in metadata else None
    except ValueError:
        raise UsageError(f"its metadata gives scale as {metadata['scale']!r}; pass --scale") from None


def _report(case: Case) -> bool:
    workload, device = case.workload, case.device
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in case.tensors._asdict().items())
    rules = {"scale": workload.scale, "window": workload.window_left, "softcap": workload.softcap}
    given = [f"{name} {value:g}" for name, value in rules.items() if value is not None]
    print(f"  tensors  {shapes}, {' over '.join(dict.fromkeys([workload.dtype, workload.kv_dtype]))}")
    print(f"  options  {', '.join(['causal' if workload.causal else 'not causal', *given])}")
    print(f"  kernel   {case.explain()}", flush=True)

    out = case.call()()
    seconds = timing.median_seconds({"": timing.make_timer(device, [case.call()])}, ROUNDS)[""]
    print(f"  time     {microseconds(seconds)} us, {format_rate(*workload.rate(seconds))}", flush=True)

    sampled = workload.heads * int(workload.lengths_q @ workload.lengths_k) > MOST_SCORES_CHECKED
    reference = Reference(case, sampled_blocks(workload) if sampled else all_blocks(workload))
    error, naive = reference.errors(out).overall, reference.naive_errors().overall
    passed = error <= np.fmax(BOUNDS[workload.dtype], NAIVE_ALLOWANCE * naive)  # naive attention may overflow
    print(
        f"  error    {error:.1e} against FP64 on {'sampled' if sampled else 'all'} rows; "
        f"matmul-softmax-matmul in {workload.dtype} has {naive:.1e}: {'ok' if passed else 'FAILED'}"
    )
    return bool(passed)
