"""A test that takes `backend` runs on every back end; with `dtype` too, in each float type that the back end has."""

import collections
import faulthandler
import functools
import os
import zlib

import pytest
import torch

import heedful
from harness import FP32, WORKERS, Backend, brief, simulator

GPU_BACKENDS = ("sm75", "sm80", "sm90")
MLA_GPU_BACKENDS = (*GPU_BACKENDS, "sm100")  # for the tests in mla/
QUICK_SEEDS = "0:150"
HANG_SECONDS = 40
MAX_KEPT_BYTES = 2**30  # of the GPU's memory, by a worker between tests: the others may need it
_TERMINAL = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        default=QUICK_SEEDS,
        metavar="FIRST:END",
        help=f"the seeds of the tests of random mixes, or one seed (default {QUICK_SEEDS})",
    )
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="run only this share of each file's tests on each back end"
    )
    parser.addoption(
        "--orders", default="0", metavar="FIRST:END", help="the seeds of the simulator's order of work, or one seed"
    )
    parser.addoption(
        "--every-kernel", action="store_true", help="fail unless the simulator has run each kernel, in some instance"
    )
    parser.addoption(
        "--simulated-gpu",
        type=simulator.Gpu.parse,
        metavar="CAPABILITY,SMS,KB",
        help="the simulated GPU and the shared memory of each SM (default: one that suits the back end)",
    )
    parser.addoption("--replays", type=int, default=600, help="how many graph replays each GPU back end gets")


def pytest_configure(config):
    if config.getoption("every_kernel") and not simulator.IS_LOADED:
        raise pytest.UsageError("--every-kernel needs the simulator's library in LD_PRELOAD")
    config.stash[_TERMINAL] = os.dup(2)  # before a test's output is captured
    if WORKERS > 1:
        # Idle OpenMP threads spin, so a full team in every worker would crawl. Two still run the threaded paths.
        torch.set_num_threads(max(2, torch.get_num_threads() // WORKERS))


def pytest_make_parametrize_id(val):
    return brief(val) if isinstance(val, torch.dtype | dict | tuple | list) else None


def pytest_generate_tests(metafunc):
    gpus = MLA_GPU_BACKENDS if metafunc.definition.path.parent.name == "mla" else GPU_BACKENDS

    def on(name, *dtype):
        marks = [pytest.mark.gpu(name)] if name in gpus else []
        return pytest.param(Backend(name), *dtype, marks=marks, id="-".join([name, *map(brief, dtype)]))

    wanted = metafunc.fixturenames
    if "gpu_backend" in wanted:
        metafunc.parametrize("gpu_backend", [on(name) for name in gpus])
    elif "backend" in wanted and "dtype" in wanted:
        pairs = [on(name, dtype) for name in ("cpu", *gpus) for dtype in Backend(name).half_types]
        metafunc.parametrize(("backend", "dtype"), [on("cpu", FP32), *pairs])
    elif "backend" in wanted:
        metafunc.parametrize("backend", [on(name) for name in ("cpu", *gpus)])
    if "seed" in wanted:
        metafunc.parametrize("seed", _span(metafunc.config.getoption("seeds")), ids="seed{}".format)
    if simulator.IS_LOADED:
        metafunc.parametrize("_order", _span(metafunc.config.getoption("orders")), ids="order{}".format)


def _span(option):
    first, _, end = option.partition(":")
    return range(int(first), int(end or int(first) + 1))


@functools.cache
def _why_no_gpu(names):
    """Why none of these back ends can run, or None if one can."""
    candidates = [info for info in heedful.backends() if info.name in names]
    if not any(info.built if simulator.IS_LOADED else info.usable for info in candidates):
        return "; ".join(f"needs back end {info.name}: {info.detail}" for info in candidates)
    if simulator.IS_LOADED:
        return None if len(names) == 1 else "needs a real GPU"
    return None if torch.cuda.is_available() else "needs a PyTorch that can use the GPU"


def _left_out(items, one_in):
    """All but a fixed, scattered sample of the tests that take a back end."""
    groups = collections.defaultdict(list)
    for item in items:
        if {"backend", "gpu_backend"} & set(item.fixturenames):
            marker = item.get_closest_marker("gpu")
            groups[item.path, marker and marker.args].append(item)
    scattered = (sorted(group, key=lambda item: zlib.crc32(item.name.encode())) for group in groups.values())
    return {item for group in scattered for index, item in enumerate(group) if index % one_in}


def pytest_collection_modifyitems(config, items):
    if left_out := _left_out(items, config.getoption("one_in")):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        marker = item.get_closest_marker("gpu")
        if marker and (reason := _why_no_gpu(marker.args or GPU_BACKENDS)):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if "HEEDFUL_KERNEL_SAMPLE" in str(error):
            pytest.skip("needs a kernel that a sample build leaves out")
        raise


@pytest.fixture(autouse=True, scope="session")
def _require_every_kernel(request):
    yield
    if request.config.getoption("every_kernel"):
        assert not simulator.never_run()


@pytest.fixture
def cpu_backend():
    return Backend("cpu")


@pytest.fixture
def _order():
    """Only the simulator has a choice."""


@pytest.fixture(autouse=True)
def _simulate(request, _order):
    marker = request.node.get_closest_marker("gpu")
    if not (marker and simulator.IS_LOADED):
        yield
        return
    with simulator.running(request.config.getoption("simulated_gpu") or simulator.GPUS[marker.args[0]], _order):
        yield
        heedful.check_errors()


@pytest.fixture(autouse=True)
def _guard_gpu(request):
    """Ends the process at a hang, or at a fault that would fail every later GPU test. xdist then starts another."""
    if simulator.IS_LOADED or not request.node.get_closest_marker("gpu"):
        yield
        return
    terminal = request.config.stash[_TERMINAL]
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=terminal)
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        reason = f"{request.node.nodeid} left the GPU unusable: {str(error).splitlines()[0]}"
        if WORKERS > 1:
            os.write(terminal, f"\n{reason}\n".encode())
            os._exit(1)
        request.session.shouldstop = reason
    else:
        heedful.check_errors()
        if WORKERS > 1 and torch.cuda.memory_reserved() > MAX_KEPT_BYTES:
            torch.cuda.empty_cache()
    finally:
        faulthandler.cancel_dump_traceback_later()
