"""FlashMLA's sparse attention, whose lists name slots and whose LSE leaves the sink out."""

import math
from collections.abc import Callable
from typing import Any

import torch

from heedful._torch import api, is_watched
from heedful.compat._deferred import Deferred

_FORMATS = {656: "deepseek_v3.2", 584: "deepseek_v4"}
# At so many times the scale, the LSE exceeds the largest logit by under 1e-11 once it is scaled back.
_SHARPENING = 2.0**42


def split_channels(tensor: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The latent part, and the rope part if there is one."""
    return (tensor, None) if tensor.shape[-1] == width else (tensor[..., :width], tensor[..., width:])


def cache_parts(
    cache: torch.Tensor, name: str, dim: int, width: int, has_records: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`kv_latent` and `k_rope` from `[pages, page_size, 1, dim or bytes]`."""
    if cache.ndim != 4 or cache.shape[2] != 1 or not (has_records or cache.shape[3] == dim):
        last = "bytes" if has_records else dim
        raise ValueError(f"{name}: got shape {list(cache.shape)}; expected [pages, page_size, 1, {last}]")
    if not has_records:
        return split_channels(cache.squeeze(2), width)
    return (cache.view(torch.uint8) if cache.dtype == torch.int8 else cache).squeeze(2), None


def record_format(k_cache: torch.Tensor) -> str:
    for size, name in _FORMATS.items():
        if k_cache.shape[-1] == size:
            return name
    raise ValueError(f"k_cache: got records of {k_cache.shape[-1]} bytes; heedful reads those of 656 and 584")


def for_each_query(lengths: torch.Tensor | None, name: str, q: torch.Tensor) -> torch.Tensor | None:
    if lengths is None:
        return None
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{name}: got shape {list(lengths.shape)}; expected [{q.shape[0]}], one for each sequence")
    return lengths[:, None].expand(q.shape[:2])


def attend(
    parts: tuple[torch.Tensor | None, ...], attn_sink: torch.Tensor | None, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and heedful's LSE, which is that of the keys alone."""
    q: Any = parts[0]
    if attn_sink is not None and attn_sink.shape != q.shape[-2:-1]:
        raise ValueError(f"attn_sink: got shape {list(attn_sink.shape)}; expected [{q.shape[-2]}], one for each head")
    out, lse = api().mla_decode(*parts, causal=False, **options | {"return_lse": True})
    if attn_sink is not None:
        # A sink that dominates could not be taken out of an LSE again, so it takes its share afterwards.
        out.mul_((lse.clamp(min=torch.finfo(lse.dtype).min) - attn_sink).sigmoid()[..., None])
    return out, lse


def largest_logits(lse_at: Callable[[float], torch.Tensor], scale: float, lse: torch.Tensor) -> torch.Tensor:
    """Each row's largest logit, given the call as a function of its scale. Callers that drop it pay nothing."""

    def compute() -> torch.Tensor:
        return lse_at(scale * _SHARPENING) / _SHARPENING

    def compute_later() -> torch.Tensor:
        # The same call gives the same bits. Version counters would miss inference tensors and other kernels' writes.
        changed = ~lse_at(scale).isclose(lse, rtol=0, atol=0, equal_nan=True)
        if changed.is_cpu and changed.any():
            raise RuntimeError(
                "max_logits: it is computed when first read, but the call's tensors have changed since;"
                " clone it straight after the call"
            )
        return compute().masked_fill(changed, math.nan)

    # A compiler removes a call whose result has no use.
    return compute() if is_watched() else Deferred("max_logits", lse, compute_later)
