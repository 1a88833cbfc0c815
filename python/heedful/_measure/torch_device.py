"""The CPU and the GPU through PyTorch."""

import gc
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from heedful._frameworks.base import Array
from heedful._measure.device import COLD_BYTES, Call, Device, Reals, UnavailableError

KEPT_SHARE = 0.25  # PyTorch keeps this much of the GPU's memory between rows, since allocating it anew is slow.


class TorchDevice(Device):
    library = f"PyTorch {torch.__version__}"

    def __init__(self) -> None:
        self._random = torch.Generator(self.kind).manual_seed(0)
        if self.kind == "cpu":
            torch.set_num_threads(self.info.processors)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Array:
        return torch.randn(shape, generator=self._random, device=self.kind).to(getattr(torch, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.kind)

    def upload(self, values: npt.NDArray[Any]) -> Array:
        # As integers, since PyTorch does not take NumPy's BF16 and FP8.
        bits = torch.from_numpy(np.array(values, order="C").view(f"i{values.itemsize}"))
        return bits.to(self.kind).view(getattr(torch, values.dtype.name))

    def download(self, array: Array) -> Reals:
        return np.asarray(array.float().cpu().numpy(), np.float64)

    def clone(self, array: Array) -> Array:
        return array.clone()

    def take(self, array: Array, indices: npt.NDArray[np.int64]) -> Array:
        indexable = array.view(torch.uint8) if array.element_size() == 1 else array  # FP8 is not
        return indexable[self.upload(indices)].view(array.dtype)

    def all_finite(self, array: Array) -> bool:
        return bool(array.isfinite().all())


class TorchGpu(TorchDevice):
    kind = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(f"{self.library} cannot use the GPU; install a build with CUDA")
        super().__init__()
        self._capture_stream = torch.cuda.Stream()

    @cached_property
    def _filler(self) -> Array:
        return torch.zeros(COLD_BYTES // 4, dtype=torch.float32, device=self.kind)

    def batch(self, calls: Iterator[Call], count: int) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        self.wait()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="thread_local")  # else JAX's polling thread would get an error
            gc.disable()  # Freeing an earlier row's graph would spoil the capture.
            try:
                for call in islice(calls, count):
                    call()
            finally:
                gc.enable()
                graph.capture_end()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def replay() -> float:
            # This read evicts the last replay's data from L2, and keeps the GPU busy while the host launches the graph.
            self._filler.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        replay()  # the first one uploads the graph
        return replay

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        if torch.cuda.memory_reserved() > KEPT_SHARE * torch.cuda.get_device_properties(0).total_memory:
            torch.cuda.empty_cache()
