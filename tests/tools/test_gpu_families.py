"""Which GPU families cmake/gpu_families.cmake chooses, on machines made of a stand-in nvcc and nvidia-smi."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).resolve().parents[2] / "cmake" / "gpu_families.cmake"
CMAKE = shutil.which("cmake")
SCRIPT = f"""
cmake_minimum_required(VERSION 3.24)
include("{MODULE}")
heedful_choose_gpu_families(families reason targets)
message(STATUS "${{families}}|${{reason}}|${{targets}}")
"""

pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs cmake")


@pytest.fixture
def configure(tmp_path):
    def add_program(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    def run(nvcc="13.0", gpus=(), cuda="AUTO", families=""):
        if nvcc:
            add_program("nvcc", f"Cuda compilation tools, release {nvcc}, V{nvcc}.88")
        if gpus:
            add_program("nvidia-smi", "\n".join(gpus))
        (tmp_path / "choose.cmake").write_text(SCRIPT)
        options = [f"-DHEEDFUL_CUDA={cuda}", f"-DHEEDFUL_GPU_FAMILIES={families}"]
        hide_real_programs = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path.parent}", "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]
        command = [CMAKE, *options, *hide_real_programs, "-P", tmp_path / "choose.cmake"]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("machine", "families"),
    [
        ({}, "sm75;sm80;sm90;sm100"),
        ({"gpus": ["7.5"]}, "sm75"),
        ({"gpus": ["9.0", "9.0"]}, "sm90"),
        ({"gpus": ["8.6"]}, "sm80"),
        ({"gpus": ["9.0", "8.0"]}, "sm80;sm90"),
        ({"gpus": ["9.0"], "families": "sm80"}, "sm80"),
        ({"gpus": ["9.0"], "families": "all"}, "sm75;sm80;sm90;sm100"),
        ({"gpus": ["10.0"]}, "sm80;sm100"),
        ({"gpus": ["10.3", "12.0"]}, "sm80"),
        ({"nvcc": "12.8"}, "sm75;sm80;sm90;sm100"),
    ],
)
def test_it_builds_for_the_gpus_present_or_else_for_all(configure, machine, families):
    assert configure(**machine).stdout.startswith(f"-- {families}|")


@pytest.mark.parametrize(
    ("machine", "targets"),
    [
        ({}, "80;100;120"),
        ({"gpus": ["8.9", "8.0", "9.0"]}, "80"),
        ({"gpus": ["12.1"]}, "120"),
        ({"gpus": ["10.3", "8.6"]}, "100;80"),
        ({"gpus": ["12.0"], "families": "sm80"}, "80;100;120"),
    ],
)
def test_sm80_is_assembled_for_the_gpus_present_or_else_for_all(configure, machine, targets):
    assert configure(**machine).stdout.endswith(f"|{targets}\n")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"nvcc": None, "gpus": ["9.0"]}, "nvcc was not found"),
        ({"nvcc": "12.6"}, "nvcc was 12.6, and 12.8 or later is needed"),
        ({"gpus": ["6.1"]}, "the building machine's GPU had compute capability 6.1"),
        ({"cuda": "OFF", "gpus": ["9.0"]}, "HEEDFUL_CUDA was OFF"),
    ],
)
def test_a_cpu_build_has_a_reason(configure, machine, reason):
    assert configure(**machine).stdout.startswith(f"-- |{reason}|")


@pytest.mark.parametrize(
    ("machine", "complaint"),
    [
        ({"cuda": "ON", "nvcc": None}, "A GPU build was asked for, but nvcc was not found"),
        ({"families": "sm90", "nvcc": None}, "A GPU build was asked for, but nvcc was not found"),
        ({"cuda": "ON", "gpus": ["6.1"]}, "A GPU build was asked for"),
        ({"cuda": "OFF", "families": "sm90"}, "HEEDFUL_GPU_FAMILIES: got 'sm90', but HEEDFUL_CUDA is OFF"),
        ({"families": "sm100", "nvcc": "12.6"}, "A GPU build was asked for, but nvcc was 12.6"),
        ({"cuda": "maybe"}, "HEEDFUL_CUDA: got 'maybe'"),
        ({"families": "sm61"}, "HEEDFUL_GPU_FAMILIES: got 'sm61'"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(configure, machine, complaint):
    result = configure(**machine)
    assert result.returncode != 0
    assert complaint in result.stderr
