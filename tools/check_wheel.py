"""Checks what a wheel holds, then installs it in a fresh environment and uses it there, from Python and from C."""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
MAX_BYTES = 60_000_000
TAG = "cp310-abi3-manylinux_2_28_x86_64"
FILES = ["py.typed", "_native.pyi", "libgomp.so.1", "include/heedful/heedful.h", "cmake/heedfulConfig.cmake"]
# Anything else, such as the NVIDIA driver, libpython or PyTorch, would tie the wheel to one machine or one version.
# A libgomp that auditwheel had renamed would be a second one beside PyTorch's.
_SYSTEM_LIBRARY = re.compile(r"(ld-linux[\w-]*|lib(c|dl|gcc_s|gomp|heedful|m|pthread|rt))\.so[.\d]*")

_OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
_ADVICE = "the NVIDIA driver is for CUDA 11.8; this build needs one for CUDA 12.0 (driver 525) or later"
_ADVICE_CHECK = f"""
import heedful
for backend in heedful.backends():
    assert backend.name == "cpu" or not backend.built or {_ADVICE!r} in backend.detail, backend.detail
"""


def needed_libraries(binary: bytes) -> list[str]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        dynamic = subprocess.check_output(["readelf", "--dynamic", file.name], text=True)
    return re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)


def find_problems(wheel: Path) -> list[str]:
    problems = []
    if wheel.stat().st_size >= MAX_BYTES:
        problems.append(f"it has {wheel.stat().st_size} bytes; the limit is {MAX_BYTES}")
    if not wheel.stem.endswith(TAG):
        problems.append(f"it is not tagged {TAG}")
    wanted = [f"heedful/{name}" for name in FILES]
    wanted += [f".dist-info/licenses/notices/{notice.name}" for notice in sorted((SOURCE / "notices").iterdir())]
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        problems += [f"it lacks {ending}" for ending in wanted if not any(name.endswith(ending) for name in names)]
        for name in names:
            libraries = needed_libraries(archive.read(name)) if name.endswith(".so") else []
            problems += [f"{name} needs {each}" for each in libraries if not _SYSTEM_LIBRARY.fullmatch(each)]
    return problems


def try_installed(wheel: Path) -> list[str]:
    """The first step that fails in a fresh environment, if any does."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        Path(folder, "driver.c").write_text(_OLD_DRIVER)
        package = Path(sysconfig.get_path("platlib", "posix_prefix", {"platbase": folder}), "heedful")
        steps: list[list[str | Path]] = [
            ["bin/pip", "install", "--quiet", "--disable-pip-version-check", wheel.resolve()],
            # The CPU alone: on a GPU the command needs PyTorch, which the wheel must do without.
            ["bin/heedful", "check", "--backend", "cpu"],
            ["cmake", "--log-level=WARNING", "-S", SOURCE / "examples/c", "-B", "example", f"-Dheedful_ROOT={package}"],
            ["cmake", "--build", "example"],
            ["example/serving_step"],
            ["cc", "-shared", "driver.c", "-o", "libcuda.so.1"],
            ["env", f"LD_LIBRARY_PATH={folder}", "bin/python", "-c", _ADVICE_CHECK],
        ]
        for step in steps:
            if subprocess.call(step, cwd=folder, env=environment) != 0:
                return [f"in a fresh environment, this fails: {' '.join(map(str, step))}"]
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    if not zipfile.is_zipfile(wheel):
        parser.error(f"{wheel} is not a wheel")

    problems = find_problems(wheel) or try_installed(wheel)
    for problem in problems:
        print(problem)
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, problems: {len(problems)}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
