"""What the extension asks of an array library."""

import abc
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from heedful._frameworks.numbers import integer

Array: TypeAlias = Any
"""A PyTorch, NumPy, CuPy or JAX array."""

Fields: TypeAlias = tuple[int, int, str, int, tuple[int, ...], tuple[int, ...]]
"""A writable array's address, GPU index (or CPU), dtype name, bytes per element, shape, and strides in bytes."""

ArrayStruct: TypeAlias = tuple[object, str]
"""An `__array_struct__` capsule, and the dtype name."""

CPU = -1
INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


@functools.cache
def dtype_name(dtype: Any) -> str:
    """The name that all libraries share, such as "bfloat16", for any library's dtype."""
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype))


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"NumPy has no {name} without the package ml_dtypes; install it") from error
    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def _saturate(values: Any, name: str) -> Any:
    if isinstance(values, list | tuple | range):
        return [_saturate(value, name) for value in values]
    if type(values) is not int:
        values = integer(values, name, "an int32 or int64 array, a list of ints, or an int")
    return min(max(values, INT32_MIN), INT32_MAX)


def _int32_array(values: object, name: str) -> npt.NDArray[np.int32]:
    saturated = _saturate(values, name)
    try:
        return np.array(saturated, np.int32)
    except ValueError:
        raise ValueError(f"{name}: got lists of different lengths; pad them to one length") from None


class Adapter(abc.ABC):
    """Arrays that a method makes are contiguous, on the device of `like`, and ordered on the current stream."""

    uses_exchange_api = False
    """Whether DLPack's C exchange API, where the library has it, may stand in for `export` and `stream`."""

    forward_ad: ModuleType | None = None
    """With the exchange API: the module whose `_current_level` tells whether arrays may have tangents."""

    has_tensor_flags = False
    """Whether arrays have PyTorch's `requires_grad`, `is_neg` and `resolve_neg`."""

    tracing_probes: tuple[Callable[[], object], ...] = ()
    """Every call asks these, so they must be cheap. If one answers true, `refuse_tracing` follows."""

    settles_launches = False
    """Whether `settle` must follow each launch on a GPU."""

    why_read_only = "the array is read-only; pass a writable one"

    @abc.abstractmethod
    def export(self, array: Array, name: str) -> Fields | ArrayStruct | object:
        """Describes the array's memory, perhaps by a DLPack capsule, or raises naming the argument."""

    @abc.abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array: ...

    def empty_like(self, like: Array) -> Array:
        """`like` is contiguous."""
        return self.empty(like, like.shape, dtype_name(like.dtype))

    @abc.abstractmethod
    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array: ...

    def scalar(self, like: Array, value: int) -> Array:
        """An int32 array with no axes. Unlike an upload, this can be captured in a graph."""
        array = self.empty(like, (), "int32")
        array[...] = value
        return array

    def is_capturing(self, like: Array) -> bool:
        return False

    def indices(self, like: Array, values: object, name: str) -> Array:
        """An int, or lists of them, as an int32 array."""
        host = _int32_array(values, name)
        if host.ndim == 0:
            return self.scalar(like, int(host))
        if self.is_capturing(like):
            raise ValueError(f"{name}: a list cannot be captured in a CUDA graph; pass an array on the GPU, or an int")
        return self.upload(like, host)

    def to_int32(self, array: Array) -> Array:
        """Converts int64 to int32, saturating."""
        converted = self.empty(array, tuple(array.shape), "int32")
        converted[...] = array.clip(INT32_MIN, INT32_MAX)
        return converted

    def padded_copy(self, array: Array, width: int) -> Array:
        """A copy whose last axis has room for `width` elements."""
        copy = self.empty(array, (*array.shape[:-1], width), dtype_name(array.dtype))
        copy[..., : array.shape[-1]] = array
        return copy

    def stream(self, gpu: int) -> int:
        """The current cudaStream_t."""
        return 0

    def refuse_tracing(self, name: str) -> None:  # noqa: B027
        """Raises if the library is recording its operations as a graph."""

    def note_write(self, array: Array) -> None:  # noqa: B027
        """Precedes a write to the caller's array."""

    def settle(self, gpu: int, temporaries: list[Array]) -> None:  # noqa: B027
        """Keeps memory valid for as long as the kernels just launched use it."""
