"""CuPy arrays. They are described directly, since their DLPack export has no FP8 and may synchronise streams."""

import cupy
import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import Adapter, Array, Fields, dtype_name, numpy_dtype


class CuPyAdapter(Adapter):
    settles_launches = True

    def __init__(self) -> None:
        self._captured: list[Array] = []

    def export(self, array: Array, name: str) -> Fields:
        dtype = dtype_name(array.dtype)
        return array.data.ptr, array.device.id, dtype, array.itemsize, array.shape, array.strides

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        with like.device:
            return cupy.empty(shape, numpy_dtype(dtype))

    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array:
        with like.device:
            return cupy.asarray(values)

    def scalar(self, like: Array, value: int) -> Array:
        with like.device:
            return cupy.full((), value, cupy.int32)

    def to_int32(self, array: Array) -> Array:
        # One kernel, and no intermediate array that a captured graph would go on writing to.
        with array.device:
            return _SATURATE(array, self.empty(array, array.shape, "int32"))

    def padded_copy(self, array: Array, width: int) -> Array:
        # CuPy can hold FP8 but not compute with it, so the bits are moved as integers.
        with array.device:
            return super().padded_copy(array.view(f"u{array.itemsize}"), width)

    def is_capturing(self, like: Array) -> bool:
        return _is_capturing(like.device.id)

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def settle(self, gpu: int, temporaries: list[Array]) -> None:
        # CuPy's pool knows nothing of graphs: it would hand this memory out again while replays still use it.
        if _is_capturing(gpu):
            self._captured += temporaries


def _is_capturing(gpu: int) -> bool:
    stream = cupy.cuda.get_current_stream(gpu)
    return bool(stream.ptr != 0 and stream.is_capturing())


_SATURATE = cupy.ElementwiseKernel(
    "int64 wide",
    "int32 narrow",
    "narrow = wide > 2147483647LL ? 2147483647LL : (wide < -2147483648LL ? -2147483648LL : wide)",
    "heedful_saturate",
)

ADAPTER = CuPyAdapter()
