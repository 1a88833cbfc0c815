"""tools/check_wheel.py finds each kind of fault. `make dist` runs it on a sound wheel."""

import subprocess
import sys
import zipfile
from pathlib import Path

TOOL = Path(__file__).resolve().parents[2] / "tools" / "check_wheel.py"


def test_a_wheel_with_every_fault(tmp_path):
    def link(name, *libraries):
        command = ["c++", "-shared", "-o", name, "-x", "c++", "/dev/null", "-L.", "-Wl,--no-as-needed", *libraries]
        subprocess.run(command, cwd=tmp_path, check=True)
        return tmp_path / name

    link("libcuda.so")
    wheel = tmp_path / "heedful-1.0-cp312-cp312-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(link("libheedful.so", "-lcuda"), "heedful/libheedful.so")
        archive.writestr("heedful/_native.pyi", bytes(60_000_000))
        archive.writestr("heedful-1.0.dist-info/licenses/notices/README.md", "")
    result = subprocess.run([sys.executable, TOOL, wheel], capture_output=True, text=True, check=False)

    assert result.returncode == 1
    assert result.stdout.splitlines()[:-1] == [
        f"it has {wheel.stat().st_size} bytes; the limit is 60000000",
        "it is not tagged cp310-abi3-manylinux_2_28_x86_64",
        "it lacks heedful/py.typed",
        "it lacks heedful/libgomp.so.1",
        "it lacks heedful/include/heedful/heedful.h",
        "it lacks heedful/cmake/heedfulConfig.cmake",
        "it lacks .dist-info/licenses/notices/cuda-runtime.txt",
        "it lacks .dist-info/licenses/notices/dlpack.txt",
        "it lacks .dist-info/licenses/notices/gcc-runtime.txt",
        "heedful/libheedful.so needs libcuda.so",
        "heedful/libheedful.so needs libstdc++.so.6",
    ]
