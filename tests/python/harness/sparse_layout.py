"""Key ranges, block masks and key lists as arguments. Rows that belong to no query hold a bad index."""

import torch

import heedful

from .sparse_values import INT32


def options(layout):
    case, values = layout.case, layout.values
    found = {}
    if case.key_ranges is not None:
        found |= {name: _ends(layout, name) for name in case.key_ranges.ends}
    if case.block_mask is not None:
        found["block_mask"] = _block_mask(layout)
    if case.key_lists is not None:
        tensors = lists(layout, "key_lists", case.key_lists, values.key_lists)
        found["key_lists"] = heedful.KeyLists(*tensors, case.key_lists.block_size, case.key_lists.slots)
    return found


def lists(layout, name, lists_case, content):
    """The indices and the counts."""
    indices = _per_token(layout, f"{name}.indices", content.indices, lists_case.strides)
    if lists_case.head_axis is None:
        indices = indices.squeeze(-2)
    if content.counts is None:
        return indices, None
    return indices, _per_token(layout, f"{name}.counts", content.counts, _for_numbers(lists_case.strides))


def _for_numbers(strides):
    """An arrangement that needs no axes of heads and channels."""
    return "dense" if strides == "dense" else "every_other_channel"


def _per_token(layout, name, content, strides, *, shared=False):
    tokens, places = layout.q.shape[:-2], layout.q_places
    if shared:
        tokens, places = (1, tokens[1]), (torch.zeros_like(places[0]), places[1])
    tensor = layout.memory.blank(name, (*tokens, *content.shape[1:]), torch.int32, strides).fill_(INT32.max)
    tensor[places] = content
    return tensor


def _ends(layout, name):
    ranges = layout.case.key_ranges
    shared = ranges.shared and layout.case.q_form == "batched"
    return _per_token(layout, name, getattr(layout.values, name), _for_numbers(ranges.strides), shared=shared)


def _block_mask(layout):
    strides = layout.case.block_mask.strides
    arrangements = {"indices": strides, "counts": _for_numbers(strides), "patterns": "dense"}
    arrangements["pattern_indices"] = _for_numbers(strides)
    fields = layout.values.block_mask._asdict()
    for name, arrangement in arrangements.items():
        if fields[name] is not None:
            fields[name] = layout.memory.holding(f"block_mask.{name}", fields[name], arrangement)
    return heedful.BlockMask(**fields)
