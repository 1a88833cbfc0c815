"""A layer's attention in PyTorch, with gradients and dropout."""

import math

import torch

from heedful.integrations.transformers import _empty_rows
from heedful.integrations.transformers._implicit_mask import ImplicitMask

_SDPA = torch.ops.aten.scaled_dot_product_attention  # which route_sdpa and replace_sdpa leave alone


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: ImplicitMask | torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    """Takes `[batch, heads, len, dim]` and gives `[batch, len, heads, dim]`."""
    if (group := query.shape[1] // key.shape[1]) > 1:  # with enable_gqa, a masked call would get SDPA's slowest kernel
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    plain = not softcap and sinks is None
    if plain and bias is None and isinstance(mask, ImplicitMask) and mask.is_lower_triangle():
        return _SDPA(query, key, value, None, dropout, True, scale=scale).transpose(1, 2)

    bias = _with_mask(bias, mask.visible() if isinstance(mask, ImplicitMask) else mask, query)
    empty = None
    if bias is not None and sinks is None:
        bias = bias.to(query.dtype) if plain else bias
        # A softmax over nothing may be NaN, and so may its gradient.
        empty = bias.isneginf().all(-1, keepdim=True)
        bias = bias.masked_fill(empty, 0)
    if plain:
        out = _SDPA(query, key, value, bias, dropout, scale=scale)
    else:
        weights = _weights(query, key, bias, sinks, scale, softcap)
        out = torch.nn.functional.dropout(weights, dropout).to(value.dtype) @ value
    out = out.transpose(1, 2)
    if empty is None:
        return out
    return _empty_rows.fill(out, empty.expand(*query.shape[:3], 1).transpose(1, 2), value.transpose(1, 2))


def _weights(
    query: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1, dtype=wide)[..., : key.shape[2]]


def _with_mask(bias: torch.Tensor | None, mask: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor | None:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, like.new_zeros(()) if bias is None else bias, -math.inf)
    return mask if bias is None else bias + mask
