"""Compiles the GPU kernels, and fails on the faults that show in what ptxas makes of them, with no GPU.

A register spill in a main loop, serialised wgmma or an ignored setmaxnreg costs a kernel much of its speed without
making it wrong. An illegal instruction ends it, and the simulator, which reads PTX, cannot see one.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from main_loops import has_clean_main_loops

SOURCE = Path(__file__).resolve().parent.parent

_KERNEL = re.compile(r"Compiling entry function '(?P<name>[^']+)'")
_FUNCTION = re.compile(r"Function properties for (?P<name>\S+)")
_SPILLS = re.compile(r"(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads")
# By their words, since each cause has a code of its own (C7508, C7510, C7514 and more).
_SLOWDOWN = re.compile(r"Potential Performance Loss|warpgroup\.wait is injected")

# A memory descriptor is a pair of uniform registers, so it starts at an even one. See cp_async in arch/copy.cuh.
_ODD_DESCRIPTOR = re.compile(r"LDGSTS[^;]* desc\[UR\d*[13579]\][^;]*")


@dataclass
class Report:
    kernels: int = 0
    problems: list[str] = field(default_factory=list)
    spills: dict[str, str] = field(default_factory=dict)


def read_log(log: str) -> Report:
    report = Report()
    function = "an unnamed function"
    spill_counts = 0
    for line in log.splitlines():
        if _KERNEL.search(line):
            report.kernels += 1
        elif match := _FUNCTION.search(line):
            function = match["name"]
        elif match := _SPILLS.search(line):
            spill_counts += 1
            if int(match["stores"]) or int(match["loads"]):
                report.spills[function] = match[0]
        elif _SLOWDOWN.search(line):
            report.problems.append(line.strip())
    if report.kernels == 0:
        report.problems.append("ptxas reported no kernel, so nothing was checked")
    elif spill_counts < report.kernels:
        report.problems.append(f"ptxas gave spill counts for only {spill_counts} of {report.kernels} kernels")
    return report


def compile_kernels(build: Path, sample: bool, keep_ptx: bool) -> str:
    """The log of a clean build: an incremental one would say nothing of the kernels that are up to date."""
    options = ["-DHEEDFUL_CUDA=ON", "-DHEEDFUL_GPU_FAMILIES=all", "-DCMAKE_CUDA_FLAGS=-Xptxas=-v"]
    options.append(f"-DHEEDFUL_KERNEL_SAMPLE={'ON' if sample else 'OFF'}")
    options.append(f"-DHEEDFUL_SIMULATOR={'ON' if keep_ptx else 'OFF'}")
    if subprocess.run(["cmake", "-G", "Ninja", "-S", SOURCE, "-B", build, *options], check=False).returncode != 0:
        sys.exit("CMake could not configure a GPU build")

    lines = []
    command = ["cmake", "--build", str(build), "--clean-first"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if not line.startswith("ptxas info") and not _SPILLS.search(line):
                print(line, end="", flush=True)
    log = "".join(lines)
    (build / "ptxas.log").write_text(log)
    if process.returncode != 0:
        sys.exit("The GPU build failed")
    return log


def disassemble(library: Path) -> list[tuple[str, str]]:
    """Each function's name and code, once for each target."""
    packaged = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
    environment = os.environ | {"PATH": f"{os.environ['PATH']}{os.pathsep}{packaged}"}
    command = ["cuobjdump", "-sass", str(library)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"cuobjdump failed: {result.stderr}")
    functions = (text.partition("\n") for text in result.stdout.split("Function : ")[1:])
    return [(name.strip(), code) for name, _, code in functions]


def read_code(functions: list[tuple[str, str]], report: Report) -> None:
    """Adds illegal instructions to the report, and takes out the spills that lie outside main loops."""
    if len(functions) < report.kernels:
        report.problems.append(f"cuobjdump gave the code of only {len(functions)} of {report.kernels} kernels")
    for name, code in functions:
        if match := _ODD_DESCRIPTOR.search(code):
            report.problems.append(f"{name}: illegal instruction {match[0].strip()}")
    for spiller in list(report.spills):
        codes = [code for name, code in functions if name == spiller]
        if codes and all(map(has_clean_main_loops, codes)):
            del report.spills[spiller]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=SOURCE / "build" / "kernels", help="the build folder")
    parser.add_argument("--sample", action="store_true", help="compile one instance of each kernel body and tile")
    parser.add_argument("--keep-ptx", action="store_true", help="let the simulator use the same build")
    parser.add_argument(
        "--log", type=Path, help="compile nothing; check this output of `nvcc -Xptxas -v` for any spill"
    )
    parser.add_argument("--library", type=Path, help="what that build made; spills outside its main loops then pass")
    arguments = parser.parse_args()
    if arguments.library and not arguments.log:
        parser.error("--library goes with --log")

    if arguments.log:
        log, library = arguments.log.read_text(), arguments.library
    else:
        log = compile_kernels(arguments.build, arguments.sample, arguments.keep_ptx)
        library = arguments.build / "lib" / "libheedful.so"
    report = read_log(log)
    if library:
        read_code(disassemble(library), report)
    problems = [f"{name}: {spill}" for name, spill in report.spills.items()] + report.problems
    for problem in problems:
        print(problem)
    print(f"kernels: {report.kernels}, problems: {len(problems)}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
