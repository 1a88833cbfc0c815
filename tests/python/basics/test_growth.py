"""The CPU's memory at ten times the usual batch and length."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory in /proc")

# A fresh process, so that the peak is this call's. The arrays are touched beforehand, and have no temporaries.
MEASURE = """
import sys
from pathlib import Path
import ml_dtypes, numpy as np
import heedful

def resident(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024

batch, len_q, len_k = map(int, sys.argv[1:])
q, out = (np.full((batch, len_q, 8, 32), value, ml_dtypes.bfloat16) for value in (1, -1))
cache = np.full((batch, len_k, 1, 32), 2, ml_dtypes.bfloat16)
heedful.set_cpu_threads(2)
explanation = heedful.explain(q, cache, cache, causal=True)
before = resident("VmRSS")
heedful.attention(q, cache, cache, causal=True, out=out)
print(resident("VmHWM") - before, explanation.workspace_bytes, explanation.plan_bytes)
assert (out == 2).all()
"""

# At the larger sizes, an FP32 copy of the largest tensor would exceed this, and the scores by far.
MAX_EXTRA_BYTES = 6 * 2**20


@pytest.mark.parametrize(
    ("batch", "len_q", "len_k"), [(1, 1024, 1024), (10, 1024, 1024), (1, 10240, 10240), (8, 1, 2048), (80, 1, 20480)]
)
def test_extra_memory_is_small_at_any_size(batch, len_q, len_k):
    command = [sys.executable, "-c", MEASURE, *map(str, (batch, len_q, len_k))]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    peak, workspace_bytes, plan_bytes = map(int, run.stdout.split())
    assert peak < MAX_EXTRA_BYTES
    assert (workspace_bytes, plan_bytes) == (0, 8 + 8 * batch)
