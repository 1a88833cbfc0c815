"""tools/check_kernels.py, on reports in the words of ptxas 13.0."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[2] / "tools" / "check_kernels.py"
SERIALISED = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to"


def properties(name, stores=0, loads=0):
    return (
        f"ptxas info    : Function properties for {name}\n"
        f"    {stores} bytes stack frame, {stores} bytes spill stores, {loads} bytes spill loads\n"
    )


def kernel(name, **spills):
    return (
        f"ptxas info    : Compiling entry function '{name}' for 'sm_90a'\n"
        f"{properties(name, **spills)}"
        "ptxas info    : Used 168 registers, used 16 barriers\n"
    )


def run_tool(*arguments):
    return subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def check_log(tmp_path):
    def check(log):
        (tmp_path / "log").write_text(log)
        result = run_tool("--log", tmp_path / "log")
        return result.returncode, result.stdout.splitlines()

    return check


def test_a_clean_report_passes(check_log):
    harmless = (
        "ptxas info    : 0 bytes gmem\n"
        "ptxas info    : (C7519) warpgroup.arrive is injected in around line 812 by compiler to allow use of registers "
        "in GMMA in function 'prefill'\n"
    )
    assert check_log(harmless + kernel("prefill") + kernel("decode")) == (0, ["kernels: 2, problems: 0"])


@pytest.mark.parametrize(("stores", "loads"), [(4, 0), (0, 4), (100, 1020)])
def test_a_spill_fails_and_names_its_kernel(check_log, stores, loads):
    log = kernel("prefill") + kernel("decode", stores=stores, loads=loads) + kernel("merge")
    problem = f"decode: {stores} bytes spill stores, {loads} bytes spill loads"
    assert check_log(log) == (1, [problem, "kernels: 3, problems: 1"])


def test_a_spill_in_a_function_that_was_not_inlined_fails(check_log):
    status, lines = check_log(kernel("prefill") + properties("helper", stores=8))
    assert (status, lines[0]) == (1, "helper: 8 bytes spill stores, 0 bytes spill loads")


@pytest.mark.parametrize(
    "remark",
    [
        f"(C7510) {SERIALISED} wgmma pipeline crossing function boundary at a function call in the function 'prefill'",
        f"(C7511) {SERIALISED} insufficient register resources for the wgmma pipeline in the function 'prefill'",
        f"(C7515) {SERIALISED} non wgmma instructions defining accumulator registers of a wgmma between start and end "
        "of the pipeline stage in the function 'prefill'",
        "(C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to determine register count at entry.",
        "(C7517) warpgroup.wait is injected in around line 90 by compiler to allow use of registers defined by GMMA in "
        "function 'prefill'",
    ],
    ids=lambda remark: remark[1:6],
)
def test_a_slowdown_fails(check_log, remark):
    line = f"ptxas info    : {remark}"
    assert check_log(f"{line}\n{kernel('prefill')}") == (1, [line, "kernels: 1, problems: 1"])


@pytest.mark.parametrize(
    ("log", "problem"),
    [
        ("ninja: no work to do.\n", "ptxas reported no kernel, so nothing was checked"),
        (kernel("a") + kernel("b").replace("spill", "other"), "ptxas gave spill counts for only 1 of 2 kernels"),
    ],
    ids=["no kernels", "unknown wording"],
)
def test_a_report_that_proves_nothing_fails(check_log, log, problem):
    status, lines = check_log(log)
    assert (status, lines[0]) == (1, problem)


@pytest.fixture
def check_build(tmp_path, monkeypatch):
    """Runs the tool with a cmake whose build prints `log`. Gives its result, and the arguments that cmake got."""

    def check(log, *arguments, build_status=0, instructions=("EXIT",)):
        code = "".join(f"  /*{16 * index:04x}*/   {text} ;\n" for index, text in enumerate(instructions))
        (tmp_path / "sass").write_text(f"\t\tFunction : mla\n{code}")
        (tmp_path / "cuobjdump").write_text(f'#!/bin/sh\ncat "{tmp_path}/sass"\n')
        (tmp_path / "cuobjdump").chmod(0o755)
        (tmp_path / "log").write_text(log)
        cmake = tmp_path / "cmake"
        cmake.write_text(
            f'#!/bin/sh\ncd "{tmp_path}"\necho "$@" >>arguments\n'
            f'if [ "$1" = --build ]; then cat log >&2; exit {build_status}; fi\n'
        )
        cmake.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return run_tool("--build", tmp_path, *arguments), (tmp_path / "arguments").read_text().split()

    return check


@pytest.mark.parametrize(("arguments", "sample"), [((), "OFF"), (("--sample",), "ON")])
def test_it_checks_a_clean_verbose_build(check_build, arguments, sample):
    result, given = check_build(kernel("prefill", stores=4), *arguments)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "kernels: 1, problems: 1")
    assert {f"-DHEEDFUL_KERNEL_SAMPLE={sample}", "-DCMAKE_CUDA_FLAGS=-Xptxas=-v", "--clean-first"} <= set(given)


PRODUCT = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24"
SPILL = "LDL.LU R2, [R1+0x4]"


@pytest.mark.parametrize(
    ("instructions", "status"),
    [
        ([SPILL, PRODUCT, "@P0 BRA 0x10", "EXIT"], 0),
        (["NOP", PRODUCT, SPILL, "@P0 BRA 0x10", "EXIT"], 1),
        (["NOP", SPILL, PRODUCT, "@P0 BRA 0x20", "@P1 BRA 0x10", "EXIT"], 0),
        (["NOP", PRODUCT, "@P1 BRA 0x50", "@P0 BRA 0x10", "EXIT", SPILL, "BRA 0x30"], 1),
        (["@P1 BRA 0x40", PRODUCT, "@P0 BRA 0x10", "EXIT", SPILL, "@P0 BRA 0x40", "EXIT"], 0),
        (["NOP", SPILL, "@P0 BRA 0x10", "EXIT"], 1),
        (["NOP", PRODUCT, "STL.128 [R12+0x10], R24", "@P0 BRA 0x10", "EXIT"], 0),
    ],
    ids=["before", "inside", "outer loop", "out of line", "another warp's loop", "no main loop", "a local array"],
)
def test_only_a_spill_outside_the_main_loops_passes(check_build, instructions, status):
    result, _ = check_build(kernel("mla", stores=4), instructions=instructions)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (status, f"kernels: 1, problems: {status}")


@pytest.mark.parametrize(("register", "status"), [("UR1", 1), ("UR21", 1), ("UR18", 0)])
def test_a_copy_with_an_odd_descriptor_fails(check_build, register, status):
    copy = f"LDGSTS.E.BYPASS.LTC128B.128 [R5+UR0], desc[{register}][R2.64], P0"
    result, _ = check_build(kernel("mla"), instructions=[copy, "EXIT"])
    assert result.returncode == status
    assert (f"mla: illegal instruction {copy}" in result.stdout.splitlines()) == bool(status)


@pytest.mark.parametrize(("loop_start", "status"), [("0x10", 0), ("0x0", 1)])
def test_the_code_of_another_build_is_read_with_its_log(check_build, tmp_path, loop_start, status):
    instructions = [SPILL, PRODUCT, f"@P0 BRA {loop_start}", "EXIT"]
    (tmp_path / "arguments").touch()
    options = ["--log", tmp_path / "log", "--library", tmp_path / "libheedful.so"]
    result, given = check_build(kernel("mla", stores=4), *options, instructions=instructions)
    assert (result.returncode, result.stdout.splitlines()[-1], given) == (status, f"kernels: 1, problems: {status}", [])


def test_a_kernel_with_no_code_fails(check_build):
    result, _ = check_build(kernel("mla") + kernel("merge"))
    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "cuobjdump gave the code of only 1 of 2 kernels")


def test_a_failed_build_fails_and_shows_why(check_build):
    result, _ = check_build(kernel("prefill") + "decode.cu(7): error: expected a type\n", build_status=1)
    assert result.returncode == 1
    assert result.stdout == "decode.cu(7): error: expected a type\n"
