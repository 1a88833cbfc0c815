"""The usual eager call of an adapter, handed to the extension with no views, since it may take only microseconds.

Only PyTorch's state is checked here. The extension checks shapes, types and gradients, which it reads anyway.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from heedful._attention import ORDER
from heedful._native import attempt_attention
from heedful._torch import autocast

Form: TypeAlias = tuple[Any, ...]
"""What many calls share: the arguments of `heedful.attention`, where q, k and v tell if they come heads first."""

_are_transforms_active = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def form(*, q_heads_first: bool, kv_heads_first: bool, **options: Any) -> Form:
    """The result has its axes in the query's order. `attempt` gives the scale, `causal`, the mask and the bias."""
    return ORDER.arrange((q_heads_first, kv_heads_first, kv_heads_first), options)


def attempt(
    shared: Form, query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, scale: Any, enable_gqa: bool
) -> Tensor | None:
    """The result, or None for a call that needs the general path, which also explains any refusal."""
    if is_dynamo_compiling() or is_in_torch_dispatch_mode() or _are_transforms_active():
        return None
    if not (type(query) is type(key) is type(value) is Tensor and query.ndim == 4):
        return None
    mask = bias = None
    if attn_mask is not None:
        if type(attn_mask) is not Tensor:
            return None
        mask, bias = (attn_mask, None) if attn_mask.dtype is torch.bool else (None, attn_mask)
    if _is_any_autocast_enabled():
        query, key, value = autocast(query, key, value)
    out: Tensor | None = attempt_attention(shared, query, key, value, scale, is_causal, mask, bias, enable_gqa)
    return out
