"""Where measurements run: making arrays there, reading them back, and timing calls."""

import abc
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

import heedful
from heedful._frameworks.base import Array, numpy_dtype

Call: TypeAlias = Callable[[], Array]
Reals: TypeAlias = npt.NDArray[np.float64]

COLD_BYTES = 200_000_000  # several times the last-level cache


class UnavailableError(Exception):
    """This machine, this build or this library cannot do what was asked."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnavailableError(otherwise)


class Device(abc.ABC):
    kind = "cpu"

    @property
    def info(self) -> heedful.DeviceInfo:
        return next(info for info in heedful.devices() if info.kind == self.kind)

    @property
    @abc.abstractmethod
    def library(self) -> str:
        """The array library and its version."""

    @abc.abstractmethod
    def normal(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abc.abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abc.abstractmethod
    def upload(self, values: npt.NDArray[Any]) -> Array: ...

    @abc.abstractmethod
    def download(self, array: Array) -> Reals: ...

    @abc.abstractmethod
    def clone(self, array: Array) -> Array: ...

    @abc.abstractmethod
    def take(self, array: Array, indices: npt.NDArray[np.int64]) -> Array:
        """Entries of the first axis."""

    @abc.abstractmethod
    def all_finite(self, array: Array) -> bool: ...

    def batch(self, calls: Iterator[Call], count: int) -> Callable[[], float]:
        """A function that makes `count` of the calls, and returns the seconds that they took."""

        def run() -> float:
            start = time.perf_counter()
            for call in islice(calls, count):
                call()
            return time.perf_counter() - start

        return run

    def wait(self) -> None:  # noqa: B027
        """Returns once earlier calls have finished."""

    def release(self) -> None:  # noqa: B027
        """Gives back the memory of arrays and batches that are gone."""

    def works(self) -> bool:
        """After a fault in a kernel, a GPU fails every later call of the process."""
        try:
            self.wait()
        except RuntimeError:
            return False
        return True


class NumPyCpu(Device):
    library = f"NumPy {np.__version__}"

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._random.standard_normal(shape, np.float32).astype(numpy_dtype(dtype), copy=False)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, numpy_dtype(dtype))

    def upload(self, values: npt.NDArray[Any]) -> Array:
        return values

    def download(self, array: Array) -> Reals:
        return np.asarray(array, np.float64)

    def clone(self, array: Array) -> Array:
        return array.copy()

    def take(self, array: Array, indices: npt.NDArray[np.int64]) -> Array:
        return array[indices]

    def all_finite(self, array: Array) -> bool:
        return bool(np.isfinite(array).all())
