"""NumPy arrays. They are described directly, since their DLPack export refuses the types of ml_dtypes."""

import numpy as np
import numpy.typing as npt

from heedful._frameworks.base import Adapter, Array, ArrayStruct, dtype_name, numpy_dtype


class NumPyAdapter(Adapter):
    def export(self, array: Array, name: str) -> ArrayStruct:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name}: got a masked array, whose mask would be ignored; pass a plain array")
        return array.__array_struct__, dtype_name(array.dtype)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def empty_like(self, like: Array) -> Array:
        return np.empty(like.shape, like.dtype)

    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array:
        return values


ADAPTER = NumPyAdapter()
