"""What only the CPU has: instruction sets, a thread count, and fork."""

import multiprocessing

import numpy as np
import pytest

import heedful
from harness import FP32, Case

THREADED = Case([(300, 600)] * 2, heads=4, kv_heads=2, dim=64, dtype=FP32, causal=True)


@pytest.fixture
def set_threads():
    yield heedful.set_cpu_threads
    heedful.set_cpu_threads(0)


@pytest.mark.parametrize("lengths", [[(300, 600)] * 2, [(1, 9000)]])
@pytest.mark.parametrize("threads", [1, 3, 17])
def test_thread_counts(cpu_backend, set_threads, threads, lengths):
    set_threads(threads)
    cpu_backend.check(THREADED.but(lengths=lengths))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_threads_again(cpu_backend, set_threads):
    set_threads(2)
    call = cpu_backend.prepare(THREADED)
    wanted = call.check().out.numpy()
    q, k, v = (tensor.numpy() for tensor in (call.q, call.k, call.v))

    def in_child():
        assert np.array_equal(heedful.attention(q, k, v, causal=True).reshape(wanted.shape), wanted)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(30)
    exit_code = child.exitcode  # None if it hangs
    child.kill()
    assert exit_code == 0
