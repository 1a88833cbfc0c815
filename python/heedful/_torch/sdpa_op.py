"""A call of SDPA as one of heedful's attention, and as an op whose backward pass PyTorch computes."""

import contextlib
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import heedful
from heedful._torch import call_renaming, traced, warn_once

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask", "causal": "is_causal"}


def compute(
    functions: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
    accumulate: str,
    contiguous: bool,
) -> torch.Tensor:
    """`functions` is what `api()` gives. Unless it is to be `contiguous`, the result has its heads innermost."""
    outer, kv_outer = _outer_axes(query, key, value, enable_gqa)
    if 0 in outer:  # the last of these axes becomes the heads, of which heedful needs one
        return query.new_empty((*outer, query.shape[-2], value.shape[-1]))
    q, k, v = _four_axes(query, outer), _four_axes(key, kv_outer), _four_axes(value, kv_outer)
    options = {"scale": scale, "causal": is_causal, "align": "start", "accumulate": accumulate}
    if attn_mask is not None:
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = _mask_of_four_axes(attn_mask, outer)
    if contiguous:
        options["out"] = q.new_empty((*q.shape[:-1], v.shape[-1])).transpose(1, 2)
    operands = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = call_renaming(functions.attention, _NAMES, *operands, **options).transpose(1, 2)
    return out if len(outer) == 2 else out.reshape(*outer, *out.shape[2:])


def _forward(functions: Any, *call: Any) -> torch.Tensor:
    with torch.no_grad():
        return compute(functions, *call).detach()  # autograd lets nobody write to a view that an op returns


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:  # PyTorch passes these by name
    ctx.save_for_backward(*inputs[:4])
    ctx.options = dict(zip(("is_causal", "scale", "enable_gqa"), inputs[4:7], strict=True))


def _backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    warn_once(
        "heedful does not support gradients, so PyTorch computes the backward pass of scaled_dot_product_attention"
    )
    again = torch.is_grad_enabled()  # the gradients will be differentiated too, which only the plain kernel allows
    kernels = sdpa_kernel(SDPBackend.MATH) if again else contextlib.nullcontext()
    with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False), kernels:
        # One tensor may be several operands, so each gets a view, and a gradient, of its own.
        operands: list[Any] = [None if each is None else each.view_as(each) for each in context.saved_tensors]
        query, key, value, mask = operands
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)  # as autocast does, since PyTorch's GPU kernels take no other type
        out = torch.ops.aten.scaled_dot_product_attention(query, key, value, mask, **context.options)
    wanted = [each for each, needed in zip(operands, context.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=again, allow_unused=True))
    return tuple(next(found) if needed else None for needed in context.needs_input_grad)


trainable = torch.library.custom_op(
    "heedful::trainable_sdpa",
    lambda *call: _forward(heedful, *call),
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, bool enable_gqa,"
    " str accumulate, bool contiguous) -> Tensor",
)
"""`compute`, for a call that needs gradients."""

trainable.register_fake(lambda *call: _forward(traced, *call))
trainable.register_autograd(_backward, setup_context=_save)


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
