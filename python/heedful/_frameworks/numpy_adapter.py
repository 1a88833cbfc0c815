"""NumPy arrays. They are described directly, since their DLPack export refuses the types of ml_dtypes."""

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import CPU, Adapter, Array, Export, dtype_name, numpy_dtype


class NumPyAdapter(Adapter):
    def export(self, array: Array, name: str) -> Export:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name}: got a masked array, whose mask would be ignored; pass a plain array")
        address, read_only = array.__array_interface__["data"]
        return address, CPU, dtype_name(array.dtype), array.itemsize, array.shape, array.strides, not read_only

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array:
        return values


ADAPTER = NumPyAdapter()
