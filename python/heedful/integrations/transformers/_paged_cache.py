"""Where transformers' continuous batching keeps things, in each of its versions."""

from typing import Any, NamedTuple

import torch


class LayerCache(NamedTuple):
    """A layer's keys and values, as `[slots, kv_heads, dim]`. A group of layers shares its slot numbers."""

    keys: torch.Tensor
    values: torch.Tensor
    page_size: int
    group: int
    window: int | None
    sentinel: int
    """What stands for a new token in the list of a window's slots."""


def of_layer(cache: Any, layer: int) -> LayerCache:
    if not hasattr(cache, "layer_to_allocator"):  # transformers 5.17
        group, place = cache.layer_index_to_group_indices[layer]
        window = None if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
        keys, values = cache.key_cache[place], cache.value_cache[place]
        return LayerCache(keys, values, cache.block_size, group, window, cache.sentinel_index)
    allocator = cache.layer_to_allocator[layer]
    # Each view starts a page later in one buffer. Cut to the shortest, they have one shape and can share a plan.
    views = allocator._kv_token_views
    slots = views[allocator.layer_indices[-1]][1].shape[0]
    keys, values = (each[:slots] for each in views[layer])
    window = getattr(allocator, "sliding_window", None)
    return LayerCache(keys, values, allocator.tokens_per_page, allocator.index, window, allocator.sentinel_index)


def holds_latents(cache: Any, layer: int) -> bool:
    return hasattr(cache.layer_to_allocator[layer], "kv_lora_rank")


def ragged_lengths(batch: dict[str, Any], window: int | None) -> dict[str, Any]:
    """A step's lengths as arguments of `heedful.attention`. transformers replays a graph only within their bounds."""
    bound = "max_length" if "max_length_q" in batch else "max_seqlen"  # The latter is the older name.
    kind = "full_attention" if window is None else "sliding_attention"
    offsets, longest = (
        each[kind] if isinstance(each, dict) else each for each in (batch["cu_seq_lens_k"], batch[f"{bound}_k"])
    )
    queries = {"cu_seqlens_q": batch["cu_seq_lens_q"], "max_seqlen_q": batch[f"{bound}_q"]}
    return queries | {"cu_seqlens_k": offsets, "max_seqlen_k": longest}
