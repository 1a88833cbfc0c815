"""Sparse layers, whose indexers give each query `indices` of keys or `block_indices`."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

import heedful
from heedful.integrations.transformers._implicit_mask import ImplicitMask

_MINIMAX = "transformers.models.minimax_m3_vl"
_TOKEN_COUNTS = "heedful_token_counts"


def install() -> None:
    if importlib.util.find_spec(_MINIMAX) is not None:
        code = importlib.import_module(f"{_MINIMAX}.modeling_minimax_m3_vl")
        if hasattr(code, "create_compression_mask"):
            code.MiniMaxM3VLAttention.forward = _passing_on_the_padding(code.MiniMaxM3VLAttention.forward)


def _passing_on_the_padding(forward: Callable[..., Any]) -> Callable[..., Any]:
    """MiniMax M3's sparse layers give a back end their blocks and no mask, though a block may hold padding."""

    @functools.wraps(forward)
    def wrapper(
        layer: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if layer.indexer is not None and layer.config._attn_implementation == "heedful":
            kwargs[_TOKEN_COUNTS] = attention_mask
        return forward(layer, hidden_states, position_embeddings, attention_mask, *args, **kwargs)

    return wrapper


def selection(
    module: Any, mask: ImplicitMask | torch.Tensor | None, keywords: dict[str, Any], len_k: int
) -> tuple[torch.Tensor | None, ImplicitMask | torch.Tensor | None]:
    """The keys that a layer lists, as `[batch, KV heads or 1, len_q, width]`, and the mask that applies to them."""
    if (blocks := keywords.get("block_indices")) is not None:
        if _TOKEN_COUNTS in keywords:
            mask = _causal_mask(keywords[_TOKEN_COUNTS], blocks.shape[2], len_k)
        if mask is None:
            raise ValueError('block_indices: got them with no mask to go by; use attn_implementation="eager"')
        size = module.indexer.block_size
        within = torch.arange(size, dtype=torch.int32, device=blocks.device)
        listed = (blocks.int()[..., None] * size + within).flatten(-2)
    elif (indices := keywords.get("indices")) is not None:
        listed, mask = indices[:, None], None if _makes_its_mask_from_its_lists(type(module)) else mask
    else:
        return None, mask
    return listed.masked_fill((listed < 0) | (listed >= len_k), -1), mask


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _makes_its_mask_from_its_lists(layer_class: type) -> bool:
    """In older releases the lists name hidden keys too, and the mask is the usual one."""
    return hasattr(sys.modules.get(layer_class.__module__), "build_attention_mask_from_topk")


def _causal_mask(counts: torch.Tensor, len_q: int, len_k: int) -> torch.Tensor:
    """`counts` is the running count of real tokens. A static cache's unused slots come before it, counting up to 0."""
    unused, keys = -counts[:, :1], torch.arange(len_k, device=counts.device)
    real = counts.diff().gather(1, (keys + unused).clamp(max=len_k - 1)) > 0
    queries = keys[len_k - len_q :] - unused
    return (real[:, None] & (keys <= queries[..., None]))[:, None]


def as_lists(listed: torch.Tensor, mask: ImplicitMask | torch.Tensor | None, len_k: int) -> heedful.KeyLists:
    """The listed keys that `mask` shows. It is not an additive tensor."""
    if mask is not None:
        visible = mask.visible() if isinstance(mask, ImplicitMask) else mask
        shown = visible.expand(*listed.shape[:3], len_k).gather(-1, listed.clamp(min=0).long())
        listed = listed.masked_fill(~shown, -1)
    return heedful.KeyLists(listed.transpose(1, 2))


def fit_lists(mask: ImplicitMask | torch.Tensor | None) -> bool:
    """Lists can say which keys a mask hides from all heads, but not what it adds to a score."""
    return not isinstance(mask, torch.Tensor) or (mask.dtype == torch.bool and mask.shape[1] == 1)


def as_mask(listed: torch.Tensor, mask: ImplicitMask | torch.Tensor | None, heads: int, len_k: int) -> torch.Tensor:
    """`mask`, hiding also the keys that are not listed."""
    chosen = listed.new_zeros((*listed.shape[:3], 1 + len_k), dtype=torch.bool).scatter_(-1, listed.long() + 1, True)
    chosen = chosen[..., 1:] if listed.shape[1] == 1 else chosen[..., 1:].repeat_interleave(heads // listed.shape[1], 1)
    if mask is None:
        return chosen
    mask = mask.visible() if isinstance(mask, ImplicitMask) else mask
    return chosen & mask if mask.dtype == torch.bool else torch.where(chosen, mask, torch.finfo(mask.dtype).min)
