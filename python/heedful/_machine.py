"""This build and this machine."""

from typing import NamedTuple

from heedful import _native


class BackendInfo(NamedTuple):
    name: str
    device: str
    """The kind of device that it serves: "cpu" or "cuda"."""
    built: bool
    usable: bool
    detail: str
    """What it runs on, or why it cannot run."""


class DeviceInfo(NamedTuple):
    kind: str
    """Either "cpu" or "cuda"."""
    number: int
    name: str
    processors: int
    """CPU threads, or SMs."""
    compute_capability: int
    """90 for 9.0; 0 for the CPU."""
    memory_bytes: int


def backends() -> list[BackendInfo]:
    """Every back end: whether it is built, and whether it runs on this machine."""
    return [BackendInfo(*fields) for fields in _native.backends()]


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU."""
    return [DeviceInfo(*fields) for fields in _native.devices()]


def check_errors() -> None:
    """Waits for each GPU in use, then raises ValueError for bad index data that it met since the last check."""
    _native.check_errors()


def set_cpu_threads(threads: int) -> None:
    """Sets the threads that CPU calls use; 0 restores the default, which is OpenMP's."""
    _native.set_cpu_threads(threads)
