"""What the adapters for PyTorch share."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import heedful
from heedful._frameworks.torch_gradients import needs_gradients, refuse_tangent
from heedful._native import GPU_ROW_ALIGNMENT
from heedful._torch import traced

_warned: set[str] = set()
_is_compiling = torch.compiler.is_compiling


def is_watched() -> bool:
    """Whether PyTorch is tracing or intercepting operations, and so must see each call as an op."""
    return bool(_is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing())


def api() -> Any:
    """heedful's functions: as custom ops while PyTorch watches, and otherwise without the cost of its dispatcher."""
    return traced if is_watched() else heedful


def call_renaming(function: Callable[..., Any], names: dict[str, str], /, *operands: Any, **options: Any) -> Any:
    """Calls one of heedful's functions. An error begins with the argument's name, which `names` makes the caller's."""
    try:
        return function(*operands, **options)
    except (TypeError, ValueError) as error:
        name, _, complaint = str(error).partition(":")
        if name not in names:
            raise
        raise type(error)(f"{names[name]}:{complaint}") from None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_once(message: str) -> None:
    """torch.compile cannot trace a warning, so it calls this as it traces."""
    if message not in _warned:
        warnings.warn(message, stacklevel=2)
        _warned.add(message)  # not reached if warnings are errors, so that each call then raises


def number(value: Any, name: str) -> Any:
    """PyTorch's extensions take a tensor of one element for a number, and read it from the device.

    One that needs gradients stays a tensor, so that heedful's results depend on it.
    """
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() != 1:
        raise TypeError(f"{name}: got a tensor of shape {list(value.shape)}; expected a number")
    refuse_tangent(value, name)
    return value if needs_gradients(value) else value.item()


def readable(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Keys or values in a layout that heedful reads. Given lengths, it takes them for a cache and copies nothing."""
    step = GPU_ROW_ALIGNMENT // tensor.element_size() if tensor.is_cuda else 1
    *strides, last = tensor.stride()
    excess = 0 if _is_compiling() else tensor.storage_offset() % step  # torch.compile cannot trace the offset.
    for stride in strides:
        excess += stride % step
    if last == 1 and excess == 0:
        return tensor
    warn_once(f"{name}: its rows are strided or misaligned (heedful copied it, which costs time)")
    dim = tensor.shape[-1]
    return tensor.new_empty((*tensor.shape[:-1], dim + -dim % step))[..., :dim].copy_(tensor)


def refuse_dropout(probability: float, name: str) -> None:
    if probability != 0:
        raise ValueError(f"{name}: got {probability}, but heedful has no dropout; pass 0, as a model does after eval()")


def autocast(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The inputs of attention in the types that `torch.autocast` would give them."""
    if _is_compiling() or torch._C._is_any_autocast_enabled():
        return _autocast(query), _autocast(key), _autocast(value)
    return query, key, value


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None  # `tensor.device.type` is slow.
    if device is None or not torch.is_autocast_enabled(device):
        return tensor
    dtype = torch.get_autocast_dtype(device)
    changes = tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point()
    return tensor.to(dtype) if changes else tensor
