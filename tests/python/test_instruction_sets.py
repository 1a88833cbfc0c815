"""The other tests run on the CPU's best instruction set. These run a share of them on each of the others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import heedful

FASTEST_FIRST = ["amx", "avx512_bf16", "avx512", "avx2", "baseline"]
SHARE = [
    "basics/test_cpu_masks.py",
    "basics/test_cpu_squares.py",
    "basics/test_cpu_tiles.py",
    "basics/test_overreads.py",
    "basics/test_scores.py",
    "basics/test_shapes.py::test_odd_dims",
    "mla/test_mla_shapes.py::test_the_cpu_takes_any_widths",
    "mla/test_mla_shapes.py::test_widths",
    "serving/test_apply_rotary.py",
    "serving/test_fp8_cache.py::test_every_finite_fp8_value_is_read_exactly",
    "serving/test_fp8_cache.py::test_append_saturates",
    "serving/test_merge_states.py",
    "serving/test_random_mixes.py",
    "sparse/test_records.py",
    "sparse/test_sparse_random_mixes.py",
]


def python_on(instruction_set, *arguments):
    environment = os.environ | {"HEEDFUL_CPU_ISA": instruction_set}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", FASTEST_FIRST)
def test_instruction_set(name):
    probe = python_on(name, "-c", "import heedful; print(heedful.backends())")
    if "this CPU can run" in probe.stdout + probe.stderr:
        pytest.skip(f"this CPU lacks {name}")
    assert f"{name}," in probe.stdout, probe.stderr
    if f"{name}," not in str(heedful.backends()):
        tests = [str(Path(__file__).parent / test) for test in SHARE]
        run = python_on(name, "-m", "pytest", "-q", "--tb=line", "-m", "not gpu", "--seeds=1000:1080", *tests)
        assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-1000:]
