"""Checks what a wheel holds, then installs it in a fresh environment and runs `heedful check` there."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
MAX_BYTES = 60_000_000
# Anything else, such as the NVIDIA driver, libpython or PyTorch, would tie the wheel to one machine or one version.
_SYSTEM_LIBRARY = re.compile(r"(ld-linux[\w-]*|lib(c|dl|gcc_s|gomp|heedful|m|pthread|rt|stdc\+\+))\.so[.\d]*")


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
    if "-cp310-abi3-" not in wheel.name:
        problems.append("it is not tagged cp310-abi3, for every Python from 3.10")
    wanted = ["heedful/py.typed", "heedful/_native.pyi"]
    wanted += [f".dist-info/licenses/notices/{notice.name}" for notice in sorted((SOURCE / "notices").iterdir())]
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        problems += [f"it lacks {ending}" for ending in wanted if not any(name.endswith(ending) for name in names)]
        for name in names:
            libraries = needed_libraries(archive.read(name)) if name.endswith(".so") else []
            problems += [f"{name} needs {each}" for each in libraries if not _SYSTEM_LIBRARY.fullmatch(each)]
    return problems


def works_when_installed(wheel: Path) -> bool:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        install = [f"{folder}/bin/pip", "install", "--quiet", "--disable-pip-version-check", str(wheel.resolve())]
        # The CPU alone: on a GPU the command needs PyTorch, which the wheel must do without.
        check = [f"{folder}/bin/heedful", "check", "--backend", "cpu"]
        return all(subprocess.call(command, cwd=folder, env=environment) == 0 for command in (install, check))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    if not zipfile.is_zipfile(wheel):
        parser.error(f"{wheel} is not a wheel")

    problems = find_problems(wheel)
    if not problems and not works_when_installed(wheel):
        problems.append("it fails in a fresh environment")
    for problem in problems:
        print(problem)
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, problems: {len(problems)}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
