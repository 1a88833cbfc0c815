"""The attention function that transformers' layers call."""

from typing import Any

import torch

import heedful
from heedful._frameworks.stand_ins import HeadsFirst
from heedful._torch import api, autocast, call_renaming, readable, sdpa, warn_once
from heedful.integrations.transformers import (
    _continuous_batching,
    _direct,
    _empty_rows,
    _fallback,
    _key_lists,
    _packed,
    _probe,
)
from heedful.integrations.transformers._implicit_mask import NO_RULES, ImplicitMask, Rules

# Layers also pass on many keywords that are not about attention, so unknown ones cannot be refused.
_UNSUPPORTED = {"output_attentions": "the attention weights", "sinks": "a sink logit for each token"}
_THEIR_NAMES = {
    "cu_seqlens_q": "cu_seq_lens_q",
    "cu_seqlens_k": "cu_seq_lens_k",
    "max_seqlen_q": "max_length_q",
    "max_seqlen_k": "max_length_k",
}


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: ImplicitMask | torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[batch, heads, len, dim]` and gives `[batch, len, heads, dim]`.

    As in "eager", only the mask and a sparse layer's lists hide keys. `is_causal` and `sliding_window` repeat the mask
    for other back ends, and many layers leave them out or get them wrong.
    """
    for name, what in _UNSUPPORTED.items():
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name}: heedful does not offer {what}; use attn_implementation="eager"')

    if isinstance(attention_mask, ImplicitMask) and attention_mask.tensor is not None:
        attention_mask = attention_mask.tensor
    listed, attention_mask = _key_lists.selection(module, attention_mask, others, key.shape[2])
    if _probe.KEYWORD in others:
        others[_probe.KEYWORD].append((module, attention_mask, position_bias, listed))
    scoring = {"scale": scaling, "softcap": softcap, "sink_logits": s_aux}
    if "write_index" in others:  # a step of continuous batching, whose cache says what each query sees
        return _continuous_batching.attention(module, (query, key, value), others, scoring)[None], None

    if query.shape[0] == 1 and key.shape[0] > 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    training = module.training
    dropout = dropout if training else 0.0  # as in "eager"
    given = _packed.given_lengths(query, key, others)
    if given is None and listed is None and position_bias is None and dropout == 0:
        out = _direct.attempt(query, key, value, attention_mask, scaling, softcap, s_aux)
        if out is not None:
            return out, None

    query, key, value = autocast(query, key, value)
    tensors = [each for each in (attention_mask, position_bias, s_aux) if isinstance(each, torch.Tensor)]
    lack = sdpa.lack(query, key, value, tensors, dropout, training=training)
    unbiased = lack is None and position_bias is None
    # A ragged call would start a bias, or the numbers in a list, again in each sequence.
    if unbiased and listed is None and (ragged := _packed.ragged_options(attention_mask, given)):
        q, k, v = map(_packed.token_rows, (query, key, value), ("query", "key", "value"))
        out = call_renaming(api().attention, _THEIR_NAMES, q, k, v, **ragged, **scoring)
        return out.unflatten(0, (query.shape[0], -1)), None
    attention_mask = _packed.with_boundaries(attention_mask, given, query.shape[2])

    if listed is not None:
        if unbiased and _key_lists.fit_lists(attention_mask):
            lists = _key_lists.as_lists(listed, attention_mask, key.shape[2])
            return _batched(query, key, value, None, None, scoring, lists), None
        attention_mask = _key_lists.as_mask(listed, attention_mask, query.shape[1], key.shape[2])
    if lack is not None:
        warn_once(f"heedful does not support {lack}, so PyTorch computes the attention of such layers")
        out = _fallback.attention(query, key, value, attention_mask, position_bias, s_aux, scaling, softcap, dropout)
        return out.contiguous(), None
    return _batched(query, key, value, attention_mask, position_bias, scoring), None


def _batched(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: ImplicitMask | torch.Tensor | None,
    position_bias: torch.Tensor | None,
    scoring: dict[str, Any],
    lists: heedful.KeyLists | None = None,
) -> Any:
    rules, bias = NO_RULES, position_bias
    if isinstance(attention_mask, ImplicitMask):
        rules = attention_mask.rules
    elif attention_mask is not None and attention_mask.dtype == torch.bool:
        rules = Rules(False, (None, None), mask=attention_mask)
    elif attention_mask is not None:
        bias = attention_mask if bias is None else attention_mask + bias
    causal, window, align, seqlens, leftpad, mask, _ = rules
    if bias is not None and leftpad is not None:  # The bias has columns for the padding, and heedful's start after it.
        mask, leftpad = torch.arange(key.shape[2], device=key.device) >= leftpad[:, None, None, None], None
    if seqlens is not None or leftpad is not None:
        key, value = readable(key, "key"), readable(value, "value")

    functions = api()
    if functions is heedful:
        k, v = HeadsFirst((key,)), HeadsFirst((value,))
    else:
        k, v = key.transpose(1, 2), value.transpose(1, 2)
    # A sink fills every row.
    may_be_empty = scoring["sink_logits"] is None and _empty_rows.may_occur(attention_mask, lists, query.shape[2])
    result = functions.attention(
        query.transpose(1, 2), k, v, causal=causal, align=align, window=window, mask=mask, bias=bias,
        key_lists=lists, seqlens_k=seqlens, leftpad_k=leftpad, return_lse=may_be_empty, **scoring,
    )  # fmt: skip
    if not may_be_empty:
        return result
    out, lse = result
    return _empty_rows.fill(out, lse[..., None].isneginf(), value.transpose(1, 2)).contiguous()
