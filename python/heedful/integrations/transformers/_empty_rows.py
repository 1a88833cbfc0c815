"""Queries that see no key, such as left padding. A few models let their results reach real tokens."""

import torch

import heedful
from heedful.integrations.transformers._implicit_mask import ImplicitMask


def may_occur(mask: ImplicitMask | torch.Tensor | None, lists: heedful.KeyLists | None, queries: int) -> bool:
    """A lone query is taken to see a key, so that a decoding step reads the values only once."""
    if queries == 1:
        return False
    if mask is None:
        return lists is not None
    if not isinstance(mask, ImplicitMask):
        return bool(mask.dtype == torch.bool)  # an additive mask hides no key outright
    rules = mask.rules
    if rules.window[0] is not None:
        return rules.has_padding()
    return rules.mask is not None or (rules.causal and rules.leftpad_k is not None)


def fill(out: torch.Tensor, empty: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """In "eager", the mask swamps all of such a row's scores alike. Tensors are `[batch, len, heads, dim]`."""
    mean = value.mean(1, keepdim=True).repeat_interleave(out.shape[2] // value.shape[2], 2)
    return torch.where(empty, mean, out)
