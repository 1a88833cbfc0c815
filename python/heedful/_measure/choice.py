"""Choosing a device, and the array library that serves it. PyTorch is imported only where it is used."""

import importlib.util

import heedful
from heedful._measure.device import Device, NumPyCpu, UnavailableError


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def has_gpu_backend() -> bool:
    return any(backend.usable and backend.device == "cuda" for backend in heedful.backends())


def open_gpu() -> Device:
    """The first GPU. The library allocates nothing there, so PyTorch holds the arrays."""
    if not has_gpu_backend():
        raise UnavailableError("no GPU back end is usable; `heedful info` says why")
    if not has_torch():
        raise UnavailableError("this command needs PyTorch to make arrays on a GPU; run `pip install torch`")
    from heedful._measure.torch_device import TorchGpu

    return TorchGpu()


def open_cpu(*, prefer_torch: bool = False) -> Device:
    if not (prefer_torch and has_torch()):
        return NumPyCpu()
    from heedful._measure.torch_device import TorchDevice

    return TorchDevice()
