"""PyTorch's scaled_dot_product_attention, and the routing of PyTorch's own function to it."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch._subclasses import FakeTensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import heedful
from heedful._frameworks.torch_gradients import has_tangent
from heedful._native import LARGEST_DIM, LARGEST_PACKED_DIM
from heedful._torch import api, autocast, direct, number, sdpa_name, sdpa_op, warn_once
from heedful._torch.sdpa_name import PYTORCH_SDPA

_TURING = 75
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # torch.export traces with the last
_FORMS = {
    sums: direct.form(q_heads_first=True, kv_heads_first=True, align="start", accumulate=sums)
    for sums in ("fp32", "fp16")
}
_count_modes = torch._C._len_torch_function_stack

_replaced = PYTORCH_SDPA  # what restore_sdpa puts back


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

    A call that heedful cannot compute, such as one with dropout, goes to PyTorch with one warning. So does the backward
    pass.
    """
    if _count_modes() and _stands_in() and any(isinstance(mode, Route) for mode in _get_current_function_mode_stack()):
        # A route has options of its own, and sees only PyTorch's function.
        return PYTORCH_SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return attend("fp32", None, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def replace_sdpa() -> None:
    """Makes heedful's function `torch.nn.functional.scaled_dot_product_attention`, in every thread.

    References to PyTorch's that were taken earlier stay as they are.
    """
    global _replaced
    if not _stands_in():
        _replaced = sdpa_name.current()
        sdpa_name.assign(scaled_dot_product_attention)
    sdpa_name.keep_causal_bias_working()


def restore_sdpa() -> None:
    """Undoes `replace_sdpa`."""
    if _stands_in():
        sdpa_name.assign(_replaced)


def _stands_in() -> bool:
    return sdpa_name.current() is scaled_dot_product_attention


def route_sdpa(*, accumulate: Literal["fp32", "fp16"] = "fp32") -> "Route":
    """A context in which this thread's calls of PyTorch's `scaled_dot_product_attention` go to heedful's.

    `accumulate` is as in `heedful.attention`, except that head dims over 128 keep FP32 sums.
    """
    check_accumulate(accumulate)
    return Route(functools.partial(attend, accumulate, None))


def check_accumulate(accumulate: str) -> None:
    if accumulate not in ("fp32", "fp16"):
        raise ValueError(f'accumulate: got {accumulate!r}; expected "fp32" or "fp16"')


class Route(TorchFunctionMode):  # type: ignore[misc]
    """Sends PyTorch's function to `target`. Unlike a patch, it catches references to it that were taken earlier."""

    def __init__(self, target: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is PYTORCH_SDPA:
            function = self.target
        elif function is torch.nn.functional.multi_head_attention_forward and not _stands_in():
            warn_once("heedful cannot reach the attention inside torch.nn.MultiheadAttention, so PyTorch computes it")
        elif function is torch.Tensor.unflatten:
            function = torch.unflatten  # the same, but torch.compile can trace it from here
        return function(*args, **(kwargs or {}))


def attend(
    accumulate: str,
    training: bool | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`training` is the mode of the calling layer, if known. In evaluation, the backward pass raises."""
    if dropout_p == 0:
        out = direct.attempt(_FORMS[accumulate], query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: got {type(tensor).__name__}; expected a PyTorch tensor")
        if tensor.ndim < (3 if enable_gqa else 2):
            raise ValueError(f"{name}: got shape {list(tensor.shape)}; expected [..., heads, len, dim]")
    query, key, value = autocast(query, key, value)
    if accumulate == "fp16" and max(query.shape[-1], value.shape[-1]) > LARGEST_PACKED_DIM:
        accumulate = "fp32"  # the option allows FP16 sums, and one model may have heads of both kinds
    masks = [] if attn_mask is None else [attn_mask]
    lacking = lack(query, key, value, masks, dropout_p, enable_gqa, accumulate, training=bool(training))
    if lacking is not None:
        warn_once(f"heedful does not support {lacking}, so PyTorch computes such calls of scaled_dot_product_attention")
        if isinstance(attn_mask, CausalBias) and torch.nn.functional.scaled_dot_product_attention is not PYTORCH_SDPA:
            sdpa_name.keep_causal_bias_working()
        return PYTORCH_SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    scale = number(scale, "scale")
    # PyTorch's result follows the query's layout, and callers view() it accordingly.
    call = query, key, value, attn_mask, is_causal, scale, enable_gqa, accumulate, query.is_contiguous()
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in call[:4])
    # PyTorch has no gradient for the scale, so with one that needs it the backward pass raises.
    if trains and training is None and not isinstance(scale, torch.Tensor):
        return sdpa_op.trainable(*call)
    return sdpa_op.compute(api(), *call)


def lack(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    others: list[torch.Tensor],
    dropout_p: float,
    enable_gqa: bool = False,
    accumulate: str = "fp32",
    *,
    training: bool = False,
) -> str | None:
    """What this call needs that only PyTorch has."""
    if torch._C._are_functorch_transforms_active():
        return "vmap and the other transforms of torch.func"
    trains = training and torch.is_grad_enabled()
    for tensor in (query, key, value, *others):
        if type(tensor) not in _PLAIN_TENSORS or tensor.is_nested:
            return "nested tensors or tensor subclasses"
        if has_tangent(tensor):
            return "gradients in forward mode"
        if trains and tensor.requires_grad:
            return "gradients for a layer in training mode"
    if dropout_p != 0:
        return "dropout"
    dtype, on_gpu = query.dtype, query.is_cuda
    if not (_has_gpu_backend() if on_gpu else query.is_cpu):
        return f"this {query.device.type} device"
    if dtype not in _TYPES:
        return f"{dtype} inputs"
    if on_gpu and dtype == torch.float32:
        return "FP32 on a GPU"
    if on_gpu and dtype == torch.bfloat16 and accumulate == "fp32" and _is_turing(query.get_device()):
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
