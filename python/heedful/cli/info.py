"""Show this machine's devices, and the back ends that are built and usable."""

import argparse
import platform
from importlib import metadata

import heedful
from heedful.cli.common import PASSED, describe

LIBRARIES = {"numpy": "NumPy", "torch": "PyTorch", "cupy": "CuPy", "jax": "JAX"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes no arguments."


def execute(_: argparse.Namespace) -> int:
    print_machine()
    return PASSED


def print_machine() -> None:
    print(f"heedful {heedful.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"Array libraries: {', '.join(_array_libraries())}")
    print("\nDevices")
    for device in heedful.devices():
        label = device.kind if device.kind == "cpu" else f"{device.kind}:{device.number}"
        print(f"  {label:8}{describe(device)}, {device.memory_bytes / 2**30:.0f} GiB")
    print("\nBack ends")
    for backend in heedful.backends():
        state = "usable: " if backend.usable else "built, but unusable: " if backend.built else ""
        print(f"  {backend.name:8}{state}{backend.detail}")


def _array_libraries() -> list[str]:
    """Found without importing them, which takes seconds. CuPy's distributions are named like cupy-cuda13x."""
    versions = {
        str(package.name).partition("-cuda")[0].lower(): package.version for package in metadata.distributions()
    }
    return [f"{title} {versions[name]}" for name, title in LIBRARIES.items() if name in versions]
