"""FlashAttention-3's form of MLA: `q` and `k` are the rotary parts, and `qv` and `v` the latent ones."""

from typing import Any

import torch

from heedful._torch import call_renaming
from heedful.compat import _flash, _latent, _local

_NAMES = {
    "q_latent": "qv",
    "q_rope": "q",
    "kv_latent": "v",
    "k_rope": "k",
    "append.latent": "append.v",
    "append.rope": "append.k",
}
_NOT_WITH_MLA = ("softcap", "q_scale", "k_scale", "v_scale")


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, qv: torch.Tensor, options: dict[str, Any]) -> Any:
    """Takes the options of `heedful.attention`."""
    for name in _NOT_WITH_MLA:
        if options.pop(name) is not None:
            raise ValueError(f"{name}: heedful does not offer it together with qv; leave it at its default")
    if options["scale"] is None:
        options["scale"] = (q.shape[-1] + qv.shape[-1]) ** -0.5
    window, chunk = options.pop("window"), options.pop("chunk")
    is_local = window != (None, None) or chunk is not None
    if is_local and "append" in options:
        _flash.append_first(k, v, options)
    elif "append" in options:
        options["append"] = options["append"][::-1]

    names, offsets = _NAMES, options.pop("cu_seqlens_k", None)
    if offsets is not None:  # varlen keys are one cache row, in which the earlier sequences are left padding
        starts, ends, used = offsets[:-1], offsets[1:], options["seqlens_k"]
        names = names | {"leftpad_k": "cu_seqlens_k"}
        if used is None:
            names |= {"seqlens_k": "cu_seqlens_k"}
        else:  # a length that leaves its sequence becomes bad index data, with no wait for a GPU
            ends = torch.where((used >= 0) & (used <= ends - starts), starts + used, -1)
        options.update(cache_rows=torch.zeros_like(starts), leftpad_k=starts, seqlens_k=ends)
        k, v = k[None], v[None]
    if is_local:
        return call_renaming(_local.decode, names, qv, q, v, k, window=window, chunk=chunk, **options)
    return call_renaming(_latent.decode, names, qv, q, v, k, options)
