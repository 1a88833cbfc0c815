"""The PTX simulator, where its library was preloaded. Tensors stay on the CPU, and pass for a simulated GPU's."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import re

import pytest

from heedful._frameworks import torch_adapter

_LIBRARY = ctypes.CDLL(None)
IS_LOADED = hasattr(_LIBRARY, "ptxsim_synchronize")


@functools.cache
def _index_of(gpu):
    return _LIBRARY.ptxsim_add_device(gpu.capability, gpu.sms, ctypes.c_size_t(1024 * gpu.shared_kb))


@dataclasses.dataclass(frozen=True)
class Gpu:
    """heedful lists the GPUs only once, so make these before any test runs."""

    capability: int
    sms: int
    shared_kb: int  # of an SM

    def __post_init__(self):
        if IS_LOADED:
            _index_of(self)

    @classmethod
    def parse(cls, text):
        return cls(*map(int, text.split(",")))


# Few SMs, so that small problems give each CTA several items.
GPUS = {"sm75": Gpu(75, 4, 64), "sm80": Gpu(80, 4, 164), "sm90": Gpu(90, 4, 228), "sm100": Gpu(100, 4, 228)}


class _Adapter(torch_adapter.TorchAdapter):
    """Kernels may touch just the tensors of their call, each from its first element to its last."""

    uses_exchange_api = False
    settles_launches = True

    def __init__(self):
        self.gpu = None
        self.postponed = None
        self._mapped = []

    def export(self, array, name):
        address, device, dtype, size, shape, strides = super().export(array, name)
        if self.gpu is None:
            return address, device, dtype, size, shape, strides
        if array.numel():
            span = size + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
            self._mapped.append((ctypes.c_void_p(address), ctypes.c_size_t(span)))
            _LIBRARY.ptxsim_map(*self._mapped[-1])
        return address, _index_of(self.gpu), dtype, size, shape, strides

    def stream(self, gpu):
        return 0

    def settle(self, gpu, temporaries):
        if self.postponed is not None:
            self.postponed.append(temporaries)
            return
        report = _LIBRARY.ptxsim_synchronize()
        while self._mapped:
            _LIBRARY.ptxsim_unmap(*self._mapped.pop())
        if report:
            pytest.fail(report.decode(), pytrace=False)


_ADAPTER = _Adapter()
if IS_LOADED:
    _LIBRARY.ptxsim_synchronize.restype = _LIBRARY.ptxsim_census.restype = ctypes.c_char_p
    torch_adapter.ADAPTER = _ADAPTER


def current_gpu():
    return _ADAPTER.gpu


@contextlib.contextmanager
def running(gpu, order=None):
    """Puts every tensor on this GPU. `order` seeds the order in which warps run and asynchronous work completes."""
    if order is not None:
        _LIBRARY.ptxsim_seed(ctypes.c_uint64(order))
    outer, _ADAPTER.gpu = _ADAPTER.gpu, gpu
    try:
        yield
    finally:
        _ADAPTER.gpu = outer


@contextlib.contextmanager
def back_to_back():
    """The calls inside run together at the end, so that each may start before the one before it has ended."""
    _ADAPTER.postponed = temporaries = []
    try:
        yield
    finally:
        _ADAPTER.postponed = None
        if IS_LOADED:
            _ADAPTER.settle(_ADAPTER.gpu, temporaries)


@contextlib.contextmanager
def editing(pattern, replacement):
    """Applies `re.sub` to the PTX of each kernel that is launched."""
    edited, count = ctypes.create_string_buffer(0), 0

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def edit(ptx):
        nonlocal edited, count
        text, matches = re.subn(pattern, replacement, ptx.decode())
        edited, count = ctypes.create_string_buffer(text.encode()), count + matches
        return ctypes.addressof(edited)

    _LIBRARY.ptxsim_edit(edit)
    try:
        yield
    finally:
        _LIBRARY.ptxsim_edit(None)
        assert count, f"no kernel has {pattern}"


def never_run():
    """The kernel templates of which no instance has been launched so far, and the targets for which nothing has."""
    launches = collections.Counter()
    for line in _LIBRARY.ptxsim_census().decode().splitlines():
        count, target, name = line.split(" ", 2)
        launches.update(dict.fromkeys([target, re.split(r"<|\((?!anonymous)", name)[0]], int(count)))
    return [name for name, count in launches.items() if count == 0]
