"""MLA over caches that have an axis of KV heads."""

from typing import Any

import torch

from heedful._torch import api
from heedful.compat import _flash


def decode(
    q_latent: torch.Tensor, q_rope: torch.Tensor, kv_latent: torch.Tensor, k_rope: torch.Tensor, options: dict[str, Any]
) -> Any:
    """`heedful.mla_decode` with these options, once for each KV head."""
    kv_heads = kv_latent.shape[-2] if kv_latent.ndim > 2 else 0
    if kv_heads == 0 or q_latent.ndim < 3 or q_latent.shape[-2] % kv_heads != 0:
        shapes = f"got shape {list(kv_latent.shape)} for queries of {list(q_latent.shape)}"
        raise ValueError(f"kv_latent: {shapes}; expected KV heads that divide the queries' heads")
    keys = [_heads(kv_latent, "kv_latent", kv_heads), _heads(k_rope, "k_rope", kv_heads)]
    if (append := options.pop("append", None)) is not None:
        keys += [_heads(append[0], "append.latent", kv_heads), _heads(append[1], "append.rope", kv_heads)]
    queries = [(q,) if kv_heads == 1 else q.tensor_split(kv_heads, -2) for q in (q_latent, q_rope)]
    if kv_heads == 1:
        options.update(_flash.lse_options(q_latent, options["return_lse"]))
    results = [
        api().mla_decode(*tensors[:4], append=tensors[4:] or None, **options)
        for tensors in zip(*queries, *keys, strict=True)
    ]
    if kv_heads == 1:
        return results[0]
    if not options["return_lse"]:
        return torch.cat(results, -2)
    return torch.cat([out for out, _ in results], -2), torch.cat([lse for _, lse in results], -1)


def _heads(tensor: torch.Tensor, name: str, count: int) -> Any:
    if tensor.ndim < 3 or tensor.shape[-2] != count:
        raise ValueError(f"{name}: got shape {list(tensor.shape)}; expected {count} KV heads")
    return (tensor.squeeze(-2),) if count == 1 else tensor.unbind(-2)  # The usual case takes the cheaper view.
