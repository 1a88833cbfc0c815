"""The usual eager call of SDPA, handed to heedful with no views and few checks, since it may take only microseconds.

Only what heedful would take in another sense than PyTorch's is checked here. It refuses the rest by itself.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._attention import ORDER
from heedful._frameworks.stand_ins import HeadsFirst
from heedful._native import LARGEST_PACKED_DIM, attention
from heedful._torch import autocast, is_watched

_HALVES = (torch.float16, torch.bfloat16)
_are_transforms_active = torch._C._are_functorch_transforms_active
_AFTER_ALIGN = ORDER.defaults_after("align", before="mask")
_AFTER_MASK = ORDER.defaults_after("mask", before="bias")
_AFTER_BIAS = ORDER.defaults_after("bias", before="accumulate")
_AFTER_ACCUMULATE = ORDER.defaults_after("accumulate")


def attempt(
    query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, scale: Any, enable_gqa: bool, accumulate: str
) -> Tensor | None:
    """The result, or None for a call that needs the general path, which also explains any refusal."""
    if is_watched() or _are_transforms_active():
        return None
    if not (type(query) is type(key) is type(value) is Tensor) or query.is_nested or key.is_nested:
        return None
    mask = bias = None
    if attn_mask is not None:
        if type(attn_mask) is not Tensor or attn_mask.requires_grad:
            return None
        mask, bias = (attn_mask, None) if attn_mask.dtype is torch.bool else (None, attn_mask)
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return None
    q_shape, k_shape = query.shape, key.shape
    if not (len(q_shape) == len(k_shape) == 4 and q_shape[0] == k_shape[0]):
        return None
    if not (enable_gqa or q_shape[1] == k_shape[1]) or (accumulate == "fp16" and q_shape[3] > LARGEST_PACKED_DIM):
        return None
    query, key, value = autocast(query, key, value)
    dtype = query.dtype
    if not (dtype in _HALVES or (dtype is torch.float32 and query.is_cpu)):
        return None
    try:
        # This is the order of heedful.attention, whose own frame would add a tenth to the call.
        out: Tensor = attention(
            HeadsFirst((query,)), HeadsFirst((key,)), HeadsFirst((value,)), scale, is_causal, "start", *_AFTER_ALIGN,
            mask, *_AFTER_MASK, bias, *_AFTER_BIAS, accumulate, *_AFTER_ACCUMULATE,
        )  # fmt: skip
    except (TypeError, ValueError):
        return None
    return out
