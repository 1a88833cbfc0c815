"""A result that costs nothing until it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Stands for the result of `compute`, which runs once, when any operation first takes this tensor."""

    def __new__(cls, name: str, like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> Any:
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __init__(self, name: str, like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> None:
        self._name, self._on_gpu = name, like.is_cuda
        self._was_captured = self._is_capturing()
        self._result: Callable[[], torch.Tensor] | torch.Tensor = compute

    def _is_capturing(self) -> bool:
        return bool(self._on_gpu and torch.cuda.is_current_stream_capturing())

    def _read(self) -> torch.Tensor:
        if not isinstance(self._result, torch.Tensor):
            if self._is_capturing() != self._was_captured:  # The value would not follow the graph's replays.
                raise RuntimeError(
                    f"{self._name}: it is computed when first read, so a CUDA graph must capture both the call and"
                    " that read, or neither; clone it straight after the call"
                )
            self._result = self._result()
        return self._result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__
