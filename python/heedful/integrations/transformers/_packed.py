"""Several sequences in one row of a batch, marked by `position_ids` or by `cu_seq_lens_q`."""

import inspect
import math
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful._torch import readable
from heedful.integrations.transformers._implicit_mask import ImplicitMask, Rules


def rules_of(mask_function: Any) -> Rules | None:
    """The rules of a mask function that keeps packed sequences apart, and does nothing else unusual.

    transformers tells of packing only through the closures that it composes, which torch.compile cannot open.
    """
    if torch.compiler.is_compiling():
        return None
    pattern, packing = _intersected(mask_function)
    sequences = _captured(packing, "packed_sequence_mask_function", "packed_sequence_mask")
    if sequences is None:
        return None
    # Inside a sequence, positions are as far apart as indices are.
    pattern = _captured(pattern, "remap_positions_for_packed_sequence", "mask_function") or pattern
    overlay, base = _intersected(pattern)
    if pattern in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return Rules(pattern is masking_utils.causal_mask_function, (None, None), sequences=sequences)
    size = _captured(overlay, "sliding_window_overlay", "sliding_window")
    if size is not None and base is masking_utils.causal_mask_function:
        return Rules(True, (size - 1, None), sequences=sequences)
    size = _captured(overlay, "sliding_window_bidirectional_overlay", "sliding_window")
    if size is not None and base is masking_utils.bidirectional_mask_function:
        return Rules(False, (size, size), sequences=sequences)
    return None


def _intersected(function: Any) -> tuple[Any, Any]:
    parts = _captured(function, "and_masks", "mask_functions")
    return parts if parts is not None and len(parts) == 2 else (None, None)


def _captured(function: Any, maker: str, name: str) -> Any:
    """The argument `name` of transformers' `maker`, if that made `function`."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return None
    if not function.__qualname__.startswith(f"{maker}."):
        return None
    return inspect.getclosurevars(function).nonlocals.get(name)


def given_lengths(query: torch.Tensor, key: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any] | None:
    """A layer's keywords for FlashAttention as those of `heedful.attention`, or None if it has none."""
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets_q is None:
        if offsets_k is not None:
            raise ValueError("cu_seq_lens_k: got it alone; pass cu_seq_lens_q too")
        return None
    if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
        raise ValueError(
            f"cu_seq_lens_q: got {query.shape[0]} rows of {query.shape[2]} queries and {key.shape[2]} keys; expected"
            " one row that attends to itself, with no earlier tokens and no static cache"
        )
    return {
        "cu_seqlens_q": offsets_q.to(query.device),
        "cu_seqlens_k": (offsets_q if offsets_k is None else offsets_k).to(query.device),
        "max_seqlen_q": keywords.get("max_length_q"),
        "max_seqlen_k": keywords.get("max_length_k"),
    }


def ragged_options(mask: ImplicitMask | torch.Tensor | None, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """The lengths and rules of a ragged call, if the batch is packed and they say all that the mask does."""
    if mask is None:
        return given
    if isinstance(mask, torch.Tensor) or mask.rules.has_padding():
        return None
    lengths = given
    if mask.rules.sequences is not None:
        # The layers share the mask, so only the first waits for the GPU.
        offsets = None if given is None else given["cu_seqlens_q"]
        if mask.packing is None or mask.packing[0] is not offsets:
            mask.packing = offsets, _marked_lengths(mask.rules.sequences, given)
        lengths = mask.packing[1]
    return None if lengths is None else lengths | {"causal": mask.rules.causal, "window": mask.rules.window}


def _marked_lengths(sequences: torch.Tensor, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """The lengths of `sequences`, with its rows laid end to end. None if `given` does not keep them apart too."""
    counts = sequences[:, -1:] + 1
    numbers = (sequences + counts.cumsum(0) - counts).flatten()
    offsets = torch.searchsorted(numbers, torch.arange(len(numbers) + 1, device=numbers.device), out_int32=True)
    if given is not None:
        return given if not is_tracing(offsets) and torch.isin(offsets, given["cu_seqlens_q"]).all() else None
    count, longest = len(numbers), sequences.shape[1]  # Any replay of a graph stays within these.
    if not is_tracing(offsets):
        count, longest = torch.stack([counts.sum(), offsets.diff().max()]).tolist()
    offsets = offsets[: count + 1]
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}


def with_boundaries(
    mask: ImplicitMask | torch.Tensor | None, given: dict[str, Any] | None, tokens: int
) -> ImplicitMask | torch.Tensor | None:
    """The mask of a call that cannot be ragged. If the batch is packed, that is a dense one."""
    if given is None:
        return mask.dense() if isinstance(mask, ImplicitMask) and mask.rules.sequences is not None else mask
    offsets = given["cu_seqlens_q"]
    if not is_tracing(offsets):
        if offsets[0] != 0 or offsets[-1] > tokens or (offsets.diff() < 0).any():
            raise ValueError(f"cu_seq_lens_q: got {offsets.tolist()}; expected a rise from 0 to at most {tokens}")
        if offsets.tolist() != given["cu_seqlens_k"].tolist():
            raise ValueError("cu_seq_lens_k: differs from cu_seq_lens_q; in a call with a dense mask they are equal")
    sequences = torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)
    together = (sequences[:, None] == sequences)[None, None]
    if mask is None:
        return together
    dense = mask.dense() if isinstance(mask, ImplicitMask) else mask
    return dense & together if dense.dtype == torch.bool else torch.where(together, dense, -math.inf)


def token_rows(states: torch.Tensor, name: str) -> torch.Tensor:
    """`[batch, heads, len, dim]` as `[tokens, heads, dim]`."""
    return readable(states.transpose(1, 2).flatten(0, 1), name)
