"""The CPU back end's threads: their count, forks, and PyTorch in the same process."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

import heedful
from harness import BF16, FP32, Case, MlaCase

THREADED = Case([(300, 600)] * 2, heads=4, kv_heads=2, dim=64, dtype=FP32, causal=True)


@pytest.fixture
def set_threads():
    yield heedful.set_cpu_threads
    heedful.set_cpu_threads(0)


def assert_same_bits_on_any_threads(call, set_threads):
    results = []
    for threads in (1, 3, 17):
        set_threads(threads)
        results.append(call.check())
    assert all(result.same_bits(results[0]) for result in results)


@pytest.mark.parametrize("lengths", [[(300, 600)] * 2, [(1, 9000)], [(100, 5000)], [(1, 3000), (200, 200), (3, 1100)]])
@pytest.mark.parametrize("options", [{}, {"dtype": BF16}, {"dtype": BF16, "window": (205, 0), "sink_tokens": 37}])
def test_bits_do_not_depend_on_the_thread_count(cpu_backend, set_threads, lengths, options):
    call = cpu_backend.prepare(THREADED.but(lengths=lengths, **options))
    assert_same_bits_on_any_threads(call, set_threads)


@pytest.mark.parametrize("len_q", [1, 3, 4, 7])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_bits_do_not_depend_on_how_heads_are_grouped(cpu_backend, set_threads, len_q, dtype):
    call = cpu_backend.prepare(THREADED.but(lengths=[(len_q, 1100)], heads=44, kv_heads=11, dtype=dtype))
    assert_same_bits_on_any_threads(call, set_threads)


@pytest.mark.parametrize(("heads", "kv_heads"), [(35, 5), (48, 3), (100, 1)])
def test_combines_that_divide_a_blocks_rows(cpu_backend, set_threads, heads, kv_heads):
    case = Case([(1, 4200)], heads=heads, kv_heads=kv_heads, dim=96, v_scale="h", sink_logits=FP32)
    assert_same_bits_on_any_threads(cpu_backend.prepare(case), set_threads)


@pytest.mark.parametrize("case", [Case([(1, 700)], heads=71, kv_heads=1, dim=64), MlaCase([(1, 2100)], heads=128)])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_bits_do_not_depend_on_how_a_lone_querys_heads_are_divided(cpu_backend, set_threads, case, dtype):
    assert_same_bits_on_any_threads(cpu_backend.prepare(case.but(dtype=dtype)), set_threads)


def test_a_lone_querys_heads_keep_their_own_masks_when_divided(cpu_backend, set_threads):
    case = Case(
        [(1, 900)], heads=142, kv_heads=2, dim=64, window=(500, 0), sink_tokens=37, alibi_slopes="h", sink_logits=FP32
    )
    assert_same_bits_on_any_threads(cpu_backend.prepare(case), set_threads)


def exit_code_of_fork(work, seconds):
    """None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(seconds)
    exit_code = child.exitcode
    child.kill()
    return exit_code


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_and_its_own_child_can_use_threads_again(cpu_backend, set_threads):
    set_threads(2)
    call = cpu_backend.prepare(THREADED)
    wanted = call.check().out.numpy()
    q, k, v = (tensor.numpy() for tensor in (call.q, call.k, call.v))

    def attend_twice():
        for _ in range(2):
            assert np.array_equal(heedful.attention(q, k, v, causal=True).reshape(wanted.shape), wanted)

    def attend_and_fork():
        attend_twice()
        assert exit_code_of_fork(attend_twice, seconds=20) == 0

    assert exit_code_of_fork(attend_and_fork, seconds=40) == 0


SHARED_TEAM = """
import os, {modules}
torch.set_num_threads(3)
q = torch.randn(1, 512, 4, 64).exp()
threads = len(os.listdir("/proc/self/task"))
heedful.attention(q, q, q)
assert len(os.listdir("/proc/self/task")) == threads, "a second team was started"
assert "3 threads" in str(heedful.backends())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("modules", ["torch, heedful", "heedful, torch"])
def test_pytorchs_threads_are_shared(modules):
    script = SHARED_TEAM.format(modules=modules)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
