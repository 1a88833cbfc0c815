"""Ctrl-C stops attention on the CPU. Left alone, the script's calls would run for hours, over one page that repeats."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import heedful
from libraries import NUMPY

# The signal follows the append, and so comes while the call computes.
SCRIPT = """
import os, signal, threading, time
import numpy as np, heedful

def interrupt():
    while not k[0, 0, 0, 0]:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
heedful.set_cpu_threads({threads})
dim, page = 256, 2**15
q, new = np.ones((1, 1, 256, dim), "f"), np.ones((1, 1, 1, dim), "f")
k, v = np.zeros((2, 2, page, 1, dim), "f")
out = np.full_like(q, np.nan)
table = np.ones((1, 2**15 + 1), "i")
table[0, -1] = 0
step = dict(page_table=table, seqlens_k=2**30, splits=1, out=out, backend="cpu")
threading.Thread(target=interrupt).start()
try:
    {call}
except KeyboardInterrupt:
    print(np.isnan(out).all(), v[0, 0].all(), (heedful.attention(new, new, new, backend="cpu") == 1).all())
"""
ATTENTION = "heedful.attention(q, k, v, append=(new, new), **step)"
MLA = "heedful.mla_decode(q, q, k[:, :, 0], v[:, :, 0], scale=0.1, append=(new[0], new[0]), **step)"


@pytest.mark.parametrize(("call", "threads"), [(ATTENTION, 1), (ATTENTION, 2), (MLA, 1)])
def test_ctrl_c_stops_a_call_inside_its_first_task(call, threads):
    script = SCRIPT.format(call=call, threads=threads)
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True True True\n"


@pytest.fixture
def interrupt_during():
    """Runs a call that writes `out`, and sends SIGINT to `handler` once the first of its rows is written."""

    def run(call, out, handler):
        def interrupt():
            while np.isnan(out[:, :: len(out[0]) // 64]).all() and not ended.wait(0.001):
                pass
            os.kill(os.getpid(), signal.SIGINT)

        out[...] = np.nan
        signal.signal(signal.SIGINT, handler)
        ended, sender = threading.Event(), threading.Thread(target=interrupt)
        sender.start()
        try:
            call()
        finally:
            ended.set()
            sender.join()

    previous = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, previous)


def test_packed_attention_stops_too(interrupt_during):
    q, k = NUMPY.normal((1, 2**19, 1, 8), (1, 2**15, 1, 8))
    operands, out = (heedful.pack_q(q, backend="cpu"), *heedful.pack_kv(k, k, backend="cpu")), np.empty_like(q)
    with pytest.raises(KeyboardInterrupt):
        interrupt_during(
            lambda: heedful.attention_packed(*operands, out=out, backend="cpu"), out, signal.default_int_handler
        )
    assert np.isnan(out).any()


@pytest.mark.parametrize("ignored", [False, True])
def test_a_call_outlives_a_signal_that_raises_nothing(interrupt_during, ignored):
    def handle(*_):
        handled.append(heedful.attention(q[:, :1024], k, k, backend="cpu"))

    (q, k), handled = NUMPY.normal((1, 8192, 1, 64), (1, 4096, 1, 64), dtype="float32"), []
    expected, out = heedful.attention(q, k, k, backend="cpu"), np.empty_like(q)
    interrupt_during(
        lambda: heedful.attention(q, k, k, out=out, backend="cpu"), out, signal.SIG_IGN if ignored else handle
    )
    NUMPY.assert_same(out, expected)
    assert len(handled) == (0 if ignored else 1)
