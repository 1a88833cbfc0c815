"""FlashAttention-3's form of MLA: `q` and `k` are the rotary parts, and `qv` and `v` the latent ones."""

from typing import Any

import torch

from heedful._torch import api, call_renaming

_NAMES = {
    "q_latent": "qv",
    "q_rope": "q",
    "kv_latent": "v",
    "k_rope": "k",
    "append.latent": "append.v",
    "append.rope": "append.k",
}
_NOT_WITH_MLA = ("window", "chunk", "softcap", "q_scale", "k_scale", "v_scale")


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, qv: torch.Tensor, **options: Any) -> Any:
    """Takes the options of `heedful.attention`."""
    for name in _NOT_WITH_MLA:
        value = options.pop(name)
        if value is not None and not (name == "window" and value == (None, None)):
            raise ValueError(f"{name}: heedful does not offer it together with qv; leave it at its default")
    if options["scale"] is None:
        options["scale"] = (q.shape[-1] + qv.shape[-1]) ** -0.5
    if options.get("append") is not None:
        k_new, v_new = options["append"]
        options["append"] = (_only_head(v_new, "append.v"), _only_head(k_new, "append.k"))
    latent, rope = _only_head(v, "v"), _only_head(k, "k")

    names, offsets = _NAMES, options.pop("cu_seqlens_k", None)
    if offsets is not None:  # packed keys are one cache row, in which the earlier sequences are left padding
        starts, ends, used = offsets[:-1], offsets[1:], options["seqlens_k"]
        names = names | {"leftpad_k": "cu_seqlens_k"}
        if used is None:
            names |= {"seqlens_k": "cu_seqlens_k"}
        else:  # a length that leaves its sequence becomes bad index data, with no wait for a GPU
            ends = torch.where((used >= 0) & (used <= ends - starts), starts + used, -1)
        options.update(cache_rows=0, leftpad_k=starts, seqlens_k=ends)
        latent, rope = latent[None], rope[None]
    return call_renaming(api().mla_decode, names, qv, q, latent, rope, **options)


def _only_head(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.ndim < 3 or tensor.shape[-2] != 1:
        raise ValueError(f"{name}: got shape {list(tensor.shape)}; with qv, expected one KV head")
    return tensor.squeeze(-2)
