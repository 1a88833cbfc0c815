"""Caches whose head dim a GPU cannot read in place. FlashAttention-2 pads such caches for each call, too."""

from typing import Any

import torch
from torch.nn.functional import pad

from heedful._native import GPU_ROW_ALIGNMENT
from heedful._torch import api, warn_once
from heedful.compat import _flash


def is_needed(cache: torch.Tensor) -> bool:
    return bool(cache.is_cuda) and _missing_channels(cache) != 0


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
    """`heedful.attention` on copies with channels of zeros added, which change no score."""
    warn_once(
        f"a cache's heads do not fill a multiple of {GPU_ROW_ALIGNMENT} bytes (heedful copied it, which costs time)"
    )
    if options.get("append") is not None:
        _flash.append_first(k, v, options)  # An append on its own takes any head dim.
    if options["scale"] is None:
        options["scale"] = q.shape[-1] ** -0.5
    extra_k, extra_v = (0, _missing_channels(k)), (0, _missing_channels(v))
    result = api().attention(pad(q, extra_k), pad(k, extra_k), pad(v, extra_v), **options)
    return (result[0][..., : v.shape[-1]], result[1]) if options["return_lse"] else result[..., : v.shape[-1]]


def _missing_channels(cache: torch.Tensor) -> Any:
    return -cache.shape[-1] % (GPU_ROW_ALIGNMENT // cache.element_size())
