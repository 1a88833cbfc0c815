"""Calls heedful in a second CUDA context, and after a reset of the first. No array library survives that, so this has a
process to itself and copies NumPy arrays to the GPU and back through the driver."""

import ctypes

import numpy as np
import pytest

import heedful
from heedful._frameworks import numpy_adapter

DRIVER = ctypes.CDLL("libcuda.so.1")


def cuda(function, *arguments):
    status = getattr(DRIVER, function)(*arguments)
    assert status == 0, f"{function} gave error {status}"


class Mirror(numpy_adapter.NumPyAdapter):
    settles_launches = True

    def __init__(self):
        self.copies = {}

    def export(self, array, name):
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        if host.value not in self.copies:
            device = ctypes.c_uint64()
            cuda("cuMemAlloc_v2", ctypes.byref(device), size)
            cuda("cuMemcpyHtoD_v2", device, host, size)
            self.copies[host.value] = device, host, size, array
        return self.copies[host.value][0].value, 0, str(array.dtype), array.itemsize, array.shape, array.strides

    def settle(self, gpu, temporaries):
        while self.copies:
            device, host, size, _ = self.copies.popitem()[1]
            cuda("cuMemcpyDtoH_v2", host, device, size)
            cuda("cuMemFree_v2", device)


def enter_primary_context():
    context = ctypes.c_void_p()
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)


def attend(**options):
    """Its kernel needs more shared memory than a context allows until it is asked."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 256, 2, 128)).astype(np.float16)
    return heedful.attention(q, k, v, **options)


def record_a_fault():
    assert np.isnan(attend(seqlens_k=[5000])).all()


def expect_one_fault():
    with pytest.raises(ValueError, match="seqlens_k"):
        heedful.check_errors()
    heedful.check_errors()


numpy_adapter.ADAPTER = Mirror()
cuda("cuInit", 0)
enter_primary_context()
first = attend()
assert np.isfinite(first).all()

second_context = ctypes.c_void_p()
cuda("cuCtxCreate_v2", ctypes.byref(second_context), 0, 0)
np.testing.assert_array_equal(attend(), first)
record_a_fault()
enter_primary_context()
expect_one_fault()
cuda("cuCtxDestroy_v2", second_context)
heedful.check_errors()

cuda("cuDevicePrimaryCtxReset_v2", 0)  # as cudaDeviceReset does
enter_primary_context()
heedful.check_errors()
np.testing.assert_array_equal(attend(), first)
record_a_fault()
expect_one_fault()
