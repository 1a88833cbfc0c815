"""What the commands share: exit codes, the choice of device, and formats."""

import argparse
import sys

import heedful
from heedful._measure.choice import has_gpu_backend, open_cpu, open_gpu
from heedful._measure.device import Device, UnavailableError

PASSED = 0
FAILED = 1
CANNOT_RUN = 2  # as argparse exits
INTERRUPTED = 130  # as a shell reports SIGINT


class UsageError(Exception):
    """The arguments or the files that they name are at fault."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number from 1")
    return int(text)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the first GPU if it is usable, else the CPU"
    )
    parser.add_argument("--threads", type=positive_int, help="CPU threads (default: OpenMP's)")


def open_device(arguments: argparse.Namespace, *, prefer_torch: bool = False) -> Device:
    """--threads asks for the CPU."""
    if arguments.threads is not None:
        if arguments.device == "cuda":
            raise UsageError("--threads applies to the CPU, not to --device cuda")
        try:
            heedful.set_cpu_threads(arguments.threads)
        except ValueError as error:
            raise UsageError(f"--{error}") from None
    elif arguments.device == "cuda":
        return open_gpu()
    elif arguments.device is None and has_gpu_backend():
        try:
            return open_gpu()
        except UnavailableError as error:
            print(f"Using the CPU, not the GPU: {error}", file=sys.stderr)
    return open_cpu(prefer_torch=prefer_torch)


def describe(device: heedful.DeviceInfo) -> str:
    if device.kind == "cpu":
        return f"{device.name}, {device.processors} thread{'s' * (device.processors != 1)}"
    return f"{device.name}, compute capability {device.compute_capability / 10}, {device.processors} SMs"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


def format_rate(value: float, unit: str) -> str:
    if unit == "TFLOP/s" and value < 10:
        value, unit = value * 1e3, "GFLOP/s"
    return f"{value:.{0 if value >= 100 else 1}f} {unit}"
