"""The attention function that transformers' layers call."""

from typing import Any

import torch

from heedful._torch import api, autocast, readable, sdpa, warn_once
from heedful.integrations.transformers import _empty_rows, _fallback
from heedful.integrations.transformers._implicit_mask import ImplicitMask, Rules

# Layers also pass on many keywords that are not about attention, so unknown ones cannot be refused.
_UNSUPPORTED = {
    "output_attentions": "the attention weights",
    "sinks": "a sink logit for each token",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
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

    As in "eager", only the mask hides keys. `is_causal` and `sliding_window` repeat it for other back ends, and many
    layers leave them out or get them wrong.
    """
    for name, what in _UNSUPPORTED.items():
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name}: heedful does not offer {what}; use attn_implementation="eager"')
    if others.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "cu_seq_lens_q: this integration does not read it; pad the batch, or mark packed sequences by position_ids"
            " with use_cache=False"
        )

    if isinstance(attention_mask, ImplicitMask) and attention_mask.tensor is not None:
        attention_mask = attention_mask.tensor
    if query.shape[0] == 1 and key.shape[0] > 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    query, key, value = autocast(query), autocast(key), autocast(value)
    dropout = dropout if module.training else 0.0  # as in "eager"
    tensors = [each for each in (attention_mask, position_bias, s_aux) if isinstance(each, torch.Tensor)]
    lack = sdpa.lack(query, key, value, tensors, dropout, training=module.training)
    if lack is not None:
        warn_once(f"heedful does not support {lack}, so PyTorch computes the attention of such layers")
        out = _fallback.attention(query, key, value, attention_mask, position_bias, s_aux, scaling, softcap, dropout)
        return out.contiguous(), None

    options: dict[str, Any]
    if isinstance(attention_mask, ImplicitMask):
        options = dict(zip(Rules._fields, attention_mask.rules, strict=True))
    elif attention_mask is None:
        options = {}
    else:
        options = {"mask" if attention_mask.dtype == torch.bool else "bias": attention_mask}
    if position_bias is not None:
        _add_bias(options, position_bias, key)

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if options.get("seqlens_k") is not None or options.get("leftpad_k") is not None:
        k, v = readable(k, "key"), readable(v, "value")
    options.update(scale=scaling, softcap=softcap, sink_logits=s_aux)
    if s_aux is not None or not _empty_rows.may_occur(attention_mask, q.shape[1]):  # a sink leaves no row empty
        return api().attention(q, k, v, **options).contiguous(), None
    out, lse = api().attention(q, k, v, return_lse=True, **options)
    return _empty_rows.fill(out, lse[..., None].isneginf(), v).contiguous(), None


def _add_bias(options: dict[str, Any], bias: torch.Tensor, key: torch.Tensor) -> None:
    options["bias"] = options["bias"] + bias if "bias" in options else bias
    leftpad = options.pop("leftpad_k", None)
    if leftpad is not None:  # this bias has columns for the padding, and heedful's would start after it
        options["mask"] = torch.arange(key.shape[2], device=key.device) >= leftpad[:, None, None, None]
