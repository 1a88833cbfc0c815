import subprocess
import sys

import pytest

import heedful
from heedful._measure.workload import load_workloads
from heedful.cli import check


def test_the_module_runs_as_the_command():
    text = subprocess.check_output([sys.executable, "-m", "heedful", "--version"], text=True)
    assert text == f"heedful {heedful.__version__}\n"


@pytest.mark.parametrize("words", [[], ["frobnicate"], ["info", "extra"], ["check", "--backend", "tpu"]], ids=str)
def test_bad_usage(command, words):
    code, _, err = command(*words)
    assert code == 2
    assert "usage: heedful" in err


def test_a_bad_setting_is_no_crash(command, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CPU_ISA", "mmx")
    code, _, err = command("info")
    assert code == 2
    assert err.startswith('heedful: error: HEEDFUL_CPU_ISA: got "mmx"')


def test_info_names_every_device_and_says_why_a_back_end_is_missing(command):
    code, out, _ = command("info")
    assert code == 0
    assert all(device.name in out for device in heedful.devices())
    for backend in heedful.backends():
        (line,) = [line for line in out.partition("Back ends")[2].splitlines() if line.startswith(f"  {backend.name} ")]
        assert line.endswith(backend.detail)
        assert (" usable: " in line) == backend.usable


def test_check_passes(command, backend):
    code, out, _ = command("check", "--backend", backend.name)
    assert code == 0, out
    runs = [1 if row.dtype.startswith("float8") else len(backend.half_types) for row in load_workloads("check")]
    assert out.count(" ok ") >= sum(runs)


def test_check_refuses_a_back_end_that_cannot_run(command):
    missing = next(backend for backend in heedful.backends() if not backend.usable)
    code, _, err = command("check", "--backend", missing.name)
    assert code == 2
    assert missing.detail in err


def one_bad_row(result, _):
    result[0][1, 7, 1] *= 1.03  # too little to move the overall error past its bound in BF16
    return result


def refuse(*_):
    raise ValueError("softcap: no kernel")


@pytest.mark.parametrize("corrupt", [one_bad_row, lambda result, _: (result[0], result[1] + 2e-3), refuse])
def test_check_fails_on_a_fault(command, corrupt_attention, monkeypatch, corrupt):
    monkeypatch.setattr(check, "load_workloads", lambda table: load_workloads(table)[:1])
    corrupt_attention(corrupt)
    code, out, _ = command("check", "--backend", "cpu")
    assert code == 1
    assert "0 passed, 3 failed" in out
