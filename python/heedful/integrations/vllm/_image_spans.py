"""Image tokens in a causal prompt, which also see the rest of their image."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backends import utils


class ImageSpans:
    """The spans that a step's queries lie in, as each query's first and last key."""

    def __init__(self, spans: np.ndarray[Any, Any], common: Any) -> None:
        """`spans` has, for each token, its image's first and last position, or -1 twice."""
        offsets, device = common.query_start_loc, common.query_start_loc.device
        self._longest = int((spans[:, 1] - spans[:, 0]).max()) + 1
        on_host = torch.from_numpy(spans)
        self._starts, ends = (on_host.pin_memory() if offsets.is_cuda else on_host).to(device, non_blocking=True).T
        # With drafts, only the device knows where the decoding sequences stand.
        tokens = torch.arange(len(spans), dtype=torch.int32, device=device)
        sequences = torch.bucketize(tokens, offsets[1:-1], right=True)
        self._positions = tokens + common.seq_lens[sequences] - offsets[sequences + 1]
        self._last_key = self._positions.maximum(ends)

    @classmethod
    def of(cls, common: Any) -> ImageSpans | None:
        """None unless the step has image tokens, since calls with ranges of keys are slower."""
        ranges = getattr(common, "mm_req_doc_ranges", None)
        if not (ranges and any(ranges.values()) and common.causal):
            return None
        spans = np.empty((common.num_actual_tokens, 2), np.int32)
        offsets, lengths = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        tokens = utils.fill_mm_prefix_query_ranges(spans, ranges, offsets, lengths)
        return cls(spans[:tokens], common) if tokens else None

    def rules(self, layer: Any, window: tuple[int, int] | None, tokens: int) -> dict[str, Any]:
        """What replaces a layer's causal rule and window, in a call of so many tokens."""
        left = None if window is None else window[0]
        ranges = {"last_key": self._last_key}
        # Unless a layer says otherwise, as Gemma 4's do, vLLM exempts a token's own image from the window.
        if left is not None and left < self._longest - 1 and not layer.mm_prefix_clamp_sliding_window:
            in_window = self._positions - left
            ranges["first_key"] = torch.where(self._starts < 0, in_window, in_window.minimum(self._starts))
            left = self._longest - 1
        if padding := tokens - len(self._positions):
            ranges = {name: torch.nn.functional.pad(keys, (0, padding)) for name, keys in ranges.items()}
        return {"causal": False, "window": (left, None), **ranges}
