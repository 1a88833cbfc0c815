"""One step of continuous batching, read from transformers' paged cache in place.

Nothing here waits for the GPU or branches on a tensor's values, so a step can be captured in a CUDA graph.
"""

from typing import Any

import torch

import heedful
from heedful.integrations._step_plans import StepPlans
from heedful.integrations.transformers._paged_cache import LayerCache, ragged_lengths


class Step:
    """The page tables and plans that a group of layers shares."""

    def __init__(self, first_layer: int, cache: LayerCache, batch: dict[str, Any]) -> None:
        self.first_layer = first_layer
        self._plans = StepPlans()
        self._writes, reads = batch["write_index"][cache.group], batch["read_index"][cache.group]
        ragged = ragged_lengths(batch, cache.window)
        queries = {name: ragged[name] for name in ("cu_seqlens_q", "max_seqlen_q")}
        offsets, longest, window = ragged["cu_seqlens_k"], ragged["max_seqlen_k"], cache.window
        # A window's slots are a ring, so its oldest key may be anywhere in a page.
        self._page_size = cache.page_size if window is None else 1
        self._causal: dict[str, Any] = {"causal": True, "window": None if window is None else (window - 1, None)}
        self._past: list[dict[str, Any]] = []

        if len(reads) and window is None:
            self._causal |= queries | self._pages(reads, offsets, longest) | {"seqlens_k": offsets.diff()}
        elif len(reads) and window is not None and (queries["max_seqlen_q"] == 1 or longest <= window):
            reads = reads.masked_scatter(reads == cache.sentinel, self._writes)
            self._causal |= queries | self._pages(reads, offsets, min(longest, window)) | {"seqlens_k": offsets.diff()}
        else:
            self._causal |= queries | {"cu_seqlens_k": queries["cu_seqlens_q"], "max_seqlen_k": queries["max_seqlen_q"]}
            if len(reads) and window is not None:  # New tokens may overwrite keys that earlier new tokens see.
                shared = queries | self._pages(reads, offsets, min(longest, window))
                self._past = [shared | each for each in _past_of_a_ring(queries["cu_seqlens_q"], offsets, window)]

    def _pages(self, reads: torch.Tensor, offsets: torch.Tensor, longest: int) -> dict[str, Any]:
        """transformers lists the slot of every key. Those that begin a page make the page table."""
        firsts = offsets[:-1, None] + torch.arange(0, longest, self._page_size, device=offsets.device)
        slots = reads[firsts.clamp(max=len(reads) - 1)]  # Entries past a sequence's end are never read.
        return {"page_table": (slots // self._page_size).int(), "max_seqlen_k": longest}

    def _store(self, cache: LayerCache, k: torch.Tensor, v: torch.Tensor) -> None:
        """transformers' views of keys and of values overlap, which `append_kv` refuses."""
        cache.keys.index_copy_(0, self._writes, k)
        cache.values.index_copy_(0, self._writes, v)

    def attention(
        self, layer: int, cache: LayerCache, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: dict[str, Any]
    ) -> Any:
        """Stores the new tokens `k` and `v`, and attends. All are `[tokens, heads, dim]`."""
        pages = cache.keys.unflatten(0, (-1, self._page_size)), cache.values.unflatten(0, (-1, self._page_size))
        if not self._past:
            self._store(cache, k, v)
            keys, values = pages if "page_table" in self._causal else (k, v)
            return self._plans.attention(layer, q, keys, values, **self._causal, **scoring)

        partial = scoring | {"out_dtype": torch.float32, "return_lse": True}
        states = [
            self._plans.attention(layer, q, pages[0], pages[1], **each, **partial | {"sink_logits": None})
            for each in self._past
        ]
        states.append(self._plans.attention(layer, q, k, v, **self._causal, **partial))
        self._store(cache, k, v)
        return heedful.merge_states(*zip(*states, strict=True), out_dtype=q.dtype)


def _past_of_a_ring(offsets_q: torch.Tensor, offsets_k: torch.Tensor, window: int) -> list[dict[str, Any]]:
    """Two calls that together give each query the cached keys in its window.

    A sequence's queries see all of those keys until the window is full, and from there each sees one fewer. So the
    sequence is cut in two at that query, and each call gives keys to one of the halves.
    """
    past = offsets_k.diff() - offsets_q.diff()
    cuts = torch.minimum(offsets_q[:-1] + (window - 1 - past), offsets_q[1:])
    halves = {
        "cu_seqlens_q": torch.cat([_interleaved(offsets_q[:-1], cuts), offsets_q[-1:]]),
        "cache_rows": torch.arange(2 * len(past), dtype=torch.int32, device=past.device) // 2,
    }
    none = torch.zeros_like(past)
    return [
        halves | {"seqlens_k": _interleaved(past, none)},
        halves | {"seqlens_k": _interleaved(none, past), "align": "start", "window": (0, None)},
    ]


def _interleaved(even: torch.Tensor, odd: torch.Tensor) -> torch.Tensor:
    return torch.stack([even, odd], 1).flatten()
