"""Test this machine's back ends against FP64. The output suits a bug report."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import heedful
from heedful._measure.case import random_case
from heedful._measure.choice import open_cpu, open_gpu
from heedful._measure.device import Device, UnavailableError
from heedful._measure.reference import Reference, all_blocks, lse_bound, output_bound
from heedful._measure.workload import Workload, load_workloads
from heedful.cli.common import CANNOT_RUN, FAILED, PASSED, UsageError
from heedful.cli.info import print_machine

DTYPES = {"cpu": ("float32", "bfloat16", "float16"), "cuda": ("bfloat16", "float16")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [backend.name for backend in heedful.backends()]
    parser.add_argument("--backend", choices=names, help="test this one alone (default: every usable one)")


def execute(arguments: argparse.Namespace) -> int:
    backends = _chosen_backends(arguments.backend)
    print_machine()
    print(f"\n{'back end':10}{'case':17}{'type':15}{'error':9}{'bound':9}{'LSE error':11}{'result':8}kernel")
    passes: Counter[bool] = Counter()
    untested = []
    for backend in backends:
        try:
            device = open_cpu() if backend.device == "cpu" else open_gpu()
        except UnavailableError as error:
            untested.append(f"{backend.name} was not tested: {error}")
            continue
        for workload in _workloads(backend):
            print(f"{backend.name:10}{workload.name:17}{workload.dtype:15}", end="", flush=True)  # shows where it hangs
            passed, report = _check(workload, device, backend.name)
            print(report)
            passes[passed] += 1
    print(f"\n{passes[True]} passed, {passes[False]} failed", *untested, sep="\n")
    return FAILED if passes[False] else CANNOT_RUN if untested else PASSED


def _chosen_backends(name: str | None) -> list[heedful.BackendInfo]:
    if name is None:
        return [backend for backend in heedful.backends() if backend.usable]
    backend = next(backend for backend in heedful.backends() if backend.name == name)
    if not backend.usable:
        raise UsageError(f"--backend: {name} cannot run: {backend.detail}")
    return [backend]


def _workloads(backend: heedful.BackendInfo) -> Iterator[Workload]:
    for workload in load_workloads("check"):
        is_dense_mla = workload.is_mla and not workload.is_sparse and workload.cache_format is None
        if backend.name == "sm100" and not is_dense_mla:
            continue
        if workload.dtype not in DTYPES[backend.device]:  # all FP8
            yield workload
            continue
        for dtype in DTYPES[backend.device]:
            typed = replace(workload, dtype=dtype)
            if (workload.cache_dtype is None or dtype != "float32") and (backend.name != "sm75" or typed.suits_turing):
                yield typed


def _check(workload: Workload, device: Device, backend: str) -> tuple[bool, str]:
    try:
        case = random_case(workload, device)
        reference = Reference(case, all_blocks(workload))
        out, lse = case.call(backend=backend, return_lse=True)()
        heedful.check_errors()
    except (ValueError, TypeError, RuntimeError) as error:
        return False, f"{'':29}FAILED  {error}"
    errors, lse_error, bound = reference.errors(out), reference.lse_error(lse), output_bound(workload)
    passed = errors.within(bound) and lse_error <= lse_bound(workload)
    figures = f"{errors.overall:<9.1e}{bound:<9.0e}{lse_error:<11.1e}"
    return passed, f"{figures}{'ok' if passed else 'FAILED':8}{case.explain(backend=backend).kernel}"
