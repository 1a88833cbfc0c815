"""PyTorch's scaled_dot_product_attention, and the routing of PyTorch's own function to it."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode

import heedful
from heedful._frameworks.torch_adapter import needs_gradients
from heedful._native import LARGEST_DIM, LARGEST_PACKED_DIM
from heedful._torch import api, autocast, call_renaming, number, warn_once

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask", "causal": "is_causal"}
_TURING = 75
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # torch.export traces with the last


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on `[..., heads, len, dim]` tensors.

    A call that heedful cannot compute, such as one with gradients or dropout, goes to PyTorch with one warning.
    """
    return attend("fp32", query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def route_sdpa(*, accumulate: Literal["fp32", "fp16"] = "fp32") -> "Route":
    """A context in which this thread's calls of PyTorch's `scaled_dot_product_attention` go to heedful's.

    `accumulate` is as in `heedful.attention`, except that head dims over 128 keep FP32 sums.
    """
    check_accumulate(accumulate)
    return Route(functools.partial(attend, accumulate))


def check_accumulate(accumulate: str) -> None:
    if accumulate not in ("fp32", "fp16"):
        raise ValueError(f'accumulate: got {accumulate!r}; expected "fp32" or "fp16"')


class Route(TorchFunctionMode):  # type: ignore[misc]
    """Sends PyTorch's function to `target`. Unlike a patch, it catches references to it that were taken earlier."""

    def __init__(self, target: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.target = target
        self.used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.used = True
            function = self.target
        elif function is torch.nn.functional.multi_head_attention_forward:
            warn_once("heedful cannot reach the attention inside torch.nn.MultiheadAttention, so PyTorch computes it")
        elif function is torch.Tensor.unflatten:
            function = torch.unflatten  # the same, but torch.compile can trace it from here
        return function(*args, **(kwargs or {}))


def attend(
    accumulate: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: got {type(tensor).__name__}; expected a PyTorch tensor")
        if tensor.ndim < (3 if enable_gqa else 2):
            raise ValueError(f"{name}: got shape {list(tensor.shape)}; expected [..., heads, len, dim]")
    query, key, value = autocast(query), autocast(key), autocast(value)
    if accumulate == "fp16" and max(query.shape[-1], value.shape[-1]) > LARGEST_PACKED_DIM:
        accumulate = "fp32"  # the option allows narrow sums, and one model may have heads of both kinds
    lack = _lack(query, key, value, attn_mask, dropout_p, enable_gqa, accumulate)
    if lack is not None:
        warn_once(f"heedful does not support {lack}, so PyTorch computes such calls of scaled_dot_product_attention")
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    outer, kv_outer = _outer_axes(query, key, value, enable_gqa)
    if 0 in outer:  # the last of these axes becomes the heads, of which heedful needs one
        return query.new_empty((*outer, query.shape[-2], value.shape[-1]))
    q, k, v = _four_axes(query, outer), _four_axes(key, kv_outer), _four_axes(value, kv_outer)
    options = {"scale": number(scale, "scale"), "causal": is_causal, "align": "start", "accumulate": accumulate}
    if attn_mask is not None:
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = _mask_of_four_axes(attn_mask, outer)
    if query.is_contiguous():  # PyTorch's result follows the query's layout, and callers view() it accordingly
        options["out"] = q.new_empty((*q.shape[:-1], v.shape[-1])).transpose(1, 2)
    operands = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = call_renaming(api().attention, _NAMES, *operands, **options).transpose(1, 2)
    return out if len(outer) == 2 else out.reshape(*outer, *out.shape[2:])


def _lack(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    enable_gqa: bool,
    accumulate: str,
) -> str | None:
    """What this call needs that only PyTorch has."""
    if torch._C._are_functorch_transforms_active():
        return "vmap and the other transforms of torch.func"
    for tensor in (query, key, value) if mask is None else (query, key, value, mask):
        if type(tensor) not in _PLAIN_TENSORS or tensor.is_nested:
            return "nested tensors or tensor subclasses"
        if needs_gradients(tensor):
            return "gradients"
    if dropout_p != 0:
        return "dropout"
    if not (query.is_cpu or (query.is_cuda and _has_gpu_backend())):
        return f"this {query.device.type} device"
    if query.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"{query.dtype} inputs"
    if query.dtype == torch.float32 and query.is_cuda:
        return "FP32 on a GPU"
    if query.is_cuda and query.dtype == torch.bfloat16 and accumulate == "fp32" and _is_turing(query.device.index):
        return "BF16 with FP32 sums on a Turing GPU"
    if not (0 < query.shape[-1] <= LARGEST_DIM and 0 < value.shape[-1] <= LARGEST_DIM):
        return f"head dims outside 1 to {LARGEST_DIM}"
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        return "keys and values with different numbers of heads"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_gpu_backend() -> bool:
    return "cuda" in _usable_devices()


@functools.cache
def _usable_devices() -> set[str]:
    return {backend.device for backend in heedful.backends() if backend.usable}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_turing(gpu: int) -> bool:
    return gpu in _turing_gpus()


@functools.cache
def _turing_gpus() -> set[int]:
    return {device.number for device in heedful.devices() if device.compute_capability == _TURING}


def _outer_axes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What the axes before [len, dim] broadcast to: for the query, and for the key and value."""
    outer, kv_outer = query.shape[:-2], key.shape[:-2]
    if kv_outer == value.shape[:-2] and (outer == kv_outer or (enable_gqa and outer[:-1] == kv_outer[:-1])):
        return outer, kv_outer  # the usual case, for which broadcast_shapes is too slow
    try:
        if enable_gqa:
            batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
            return (*batch, outer[-1]), (*batch, kv_outer[-1])
        outer = torch.broadcast_shapes(outer, kv_outer, value.shape[:-2])
    except RuntimeError:
        raise ValueError(
            f"key: got shape {list(key.shape)}, with a query of {list(query.shape)} and a value of {list(value.shape)};"
            " the axes before the last two must broadcast, and fewer heads need enable_gqa=True"
        ) from None
    return outer, outer


def _four_axes(tensor: torch.Tensor, outer: tuple[int, ...]) -> torch.Tensor:
    if tensor.ndim == 4 and tensor.shape[:2] == outer:
        return tensor
    heads = outer[-1] if outer else 1
    return tensor.expand(*outer, -1, -1).reshape(math.prod(outer[:-1]), heads, *tensor.shape[-2:])


def _mask_of_four_axes(mask: torch.Tensor, outer: tuple[int, ...]) -> torch.Tensor:
    """heedful broadcasts a mask itself, but over one batch axis only."""
    if len(outer) <= 2 or mask.ndim <= 3:
        return mask
    return _four_axes(mask, (*outer[:-1], mask.shape[-3]))
