"""A layer's usual eager call, whose rules and lengths are put in order once for all the layers that share a mask."""

from typing import Any

import torch

from heedful._torch import direct, is_watched
from heedful.integrations.transformers import _empty_rows
from heedful.integrations.transformers._implicit_mask import NO_RULES, ImplicitMask, Rules


def attempt(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: ImplicitMask | torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor | None:
    """`[batch, len, heads, dim]`, or None for a call that needs the general path."""
    if is_watched() or (sinks is None and _empty_rows.may_occur(mask, None, query.shape[2])):
        return None
    if isinstance(mask, ImplicitMask):
        if mask.form is None:
            mask.form = _form(mask.rules)
        rules, form, tensor = mask.rules, mask.form, mask.rules.mask
    else:
        rules, form, tensor = NO_RULES, _FORM_OF_NO_RULES, mask
    if rules.sequences is not None or not (sinks is None or type(sinks) in (torch.Tensor, torch.nn.Parameter)):
        return None
    if softcap is not None or sinks is not None:
        form = _form(rules, softcap=softcap, sink_logits=sinks)
    return direct.attempt(form, query.transpose(1, 2), key, value, tensor, rules.causal, scale, True)


def _form(rules: Rules, **scoring: Any) -> direct.Form:
    return direct.form(
        q_heads_first=False, kv_heads_first=True, align=rules.align, window=rules.window, seqlens_k=rules.seqlens_k,
        leftpad_k=rules.leftpad_k, **scoring,
    )  # fmt: skip


_FORM_OF_NO_RULES = _form(NO_RULES)
