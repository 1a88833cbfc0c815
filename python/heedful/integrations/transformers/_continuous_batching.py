"""The way into `generate_batch`, which has no place to register a back end.

Two of transformers' methods are wrapped. For a model with any other attention they do what they did.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache

import heedful
from heedful.integrations.transformers import _paged, _paged_cache, _probe
from heedful.integrations.transformers._packed import token_rows

_HANDOVER = "heedful_handover"
# For each cache, the latest step of each group of layers.
_steps: weakref.WeakKeyDictionary[Any, dict[int, _paged.Step]] = weakref.WeakKeyDictionary()


def install() -> None:
    manager: Any = ContinuousBatchingManager
    cache: Any = PagedAttentionCache
    manager.switch_to_cb_friendly_attn = _keeping_heedful(manager.switch_to_cb_friendly_attn)
    cache.update = _leaving_it_to_attention(cache.update)


def _keeping_heedful(switch: Callable[..., None]) -> Callable[..., None]:
    """transformers would replace heedful with FlashAttention, or refuse its name."""

    @functools.wraps(switch)
    def wrapper(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config.get_text_config()._attn_implementation != "heedful":
            return switch(manager, model, *args, **kwargs)
        if (obstacle := _probe.obstacle(model)) is not None:
            name = type(model).__name__
            raise ValueError(f"attn_implementation: cannot batch {name} continuously, since {obstacle}; use generate()")
        return None

    return wrapper


def _leaving_it_to_attention(update: Callable[..., Any]) -> Callable[..., Any]:
    """In newer transformers a layer calls `update` itself, which would copy all of its keys out of the cache."""

    @functools.wraps(update)
    def wrapper(cache: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **options: Any) -> Any:
        keywords = options.get("kwargs", args[0] if args else None)  # those that the layer passes to its attention
        if cache.config._attn_implementation != "heedful" or not isinstance(keywords, dict):
            return update(cache, key_states, value_states, layer_idx, *args, **options)
        keywords[_HANDOVER] = cache, layer_idx
        if _paged_cache.holds_latents(cache, layer_idx):
            return update(cache, key_states, value_states, layer_idx, keywords)
        return key_states, value_states

    return wrapper


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: torch.nn.Module, states: tuple[torch.Tensor, ...], batch: dict[str, Any], scoring: dict[str, Any]
) -> Any:
    """Takes the query, key and value as `[1, heads, tokens, dim]`, and gives `[tokens, heads, dim]`."""
    q, k, v = map(token_rows, states, ("query", "key", "value"))
    if _HANDOVER in batch:
        cache, layer = batch[_HANDOVER]
        if _paged_cache.holds_latents(cache, layer):  # The layer has read them all, and made keys and values of them.
            return heedful.attention(q, k, v, causal=True, **_paged_cache.ragged_lengths(batch, None), **scoring)
    elif isinstance(batch.get("cache"), PagedAttentionCache):
        cache, layer = batch["cache"], module.layer_idx
    else:
        raise ValueError(f"cache: {type(module).__name__} has no paged cache of its own; use generate()")

    own = _paged_cache.of_layer(cache, layer)
    if (k.shape[1:], v.shape[1:]) != (own.keys.shape[1:], own.values.shape[1:]):
        raise ValueError(
            f"key: layer {layer} attends to heads of {list(k.shape[1:])} and {list(v.shape[1:])}, but its paged cache"
            f" holds {list(own.keys.shape[1:])}; use generate()"
        )
    # A group's first layer works for the others each time it runs, so a captured graph holds that work.
    steps = _steps.setdefault(cache, {})
    if own.group not in steps or steps[own.group].first_layer == layer:
        steps[own.group] = _paged.Step(layer, own, batch)
    return steps[own.group].attention(layer, own, q, k, v, scoring)
