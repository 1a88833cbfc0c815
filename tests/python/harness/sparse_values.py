"""Random key ranges, block masks and key lists. Entries that are not in use hold junk."""

import math
from typing import NamedTuple

import torch

from .oracle import key_spans

INT32 = torch.iinfo(torch.int32)
JUNK = (INT32.min, INT32.max, -2, 1 << 20, 0, 1)  # the last two look valid, so only the result shows their use


class Lists(NamedTuple):
    indices: torch.Tensor  # [queries, kv_heads or 1, width]
    counts: torch.Tensor | None


class Squares(NamedTuple):
    """The fields of a block mask, in their order."""

    indices: torch.Tensor
    counts: torch.Tensor
    len_q: int
    len_k: int
    block_size: int
    pattern_indices: torch.Tensor | None
    patterns: torch.Tensor | None


def draw_key_ranges(case, random):
    """`first_key`, `last_key` or both, by name."""
    ranges, draw = case.key_ranges, _RANGES[case.key_ranges.kind]
    if ranges.shared:
        for_all = draw(ranges, max(case.lens_q), max(case.lens_k), random)
        ends = torch.cat([for_all[:, :len_q] for len_q in case.lens_q], 1)
    else:
        ends = torch.cat([draw(ranges, *lengths, random) for lengths in case.lengths], 1)
    return {name: end for name, end in zip(("first_key", "last_key"), ends.int(), strict=True) if name in ranges.ends}


def draw_block_mask(case, random):
    mask = case.block_mask
    len_q, len_k = mask.lengths or (max(case.lens_q), max(case.lens_k))
    rows, columns = (math.ceil(length / mask.block_size) for length in (len_q, len_k))
    shape = (case.batch if "b" in mask.axes else 1, case.heads if "h" in mask.axes else 1, rows)
    width = columns if mask.width is None else mask.width
    listed = (random.uniform(0, 1, *shape, columns) < mask.density) & (random.uniform(0, 1, *shape, 1) < 0.9)
    counts = listed.sum(-1).clamp(max=width).int()
    indices = _with_junk(_fit((~listed).int().argsort(dim=-1, stable=True), width), counts, random)
    if mask.patterns is None:
        return Squares(indices, counts, len_q, len_k, mask.block_size, None, None)
    chosen = _with_junk(random.integers(-mask.patterns - 1, mask.patterns, *shape, width).clamp(min=-1), counts, random)
    return Squares(indices, counts, len_q, len_k, mask.block_size, chosen, _patterns(mask, random))


def draw_key_lists(case, random):
    return _draw_lists(case, case.key_lists, [keys.stop - keys.start for keys in key_spans(case)], random)


def draw_extra_lists(case, random):
    extra = case.extra_cache
    return _draw_lists(case, extra.lists, [extra.pages * extra.page_size] * case.batch, random)


def _positions(len_q, len_k, random):
    return torch.arange(len_k - len_q, len_k, device=random.device)


def _documents(ranges, len_q, len_k, random):
    document = (random.uniform(0, 1, max(len_k, 1)) < 1 / ranges.mean_length).cumsum(0)
    own = document[_positions(len_q, len_k, random).clamp(min=0)]
    return torch.stack([torch.searchsorted(document, own), torch.searchsorted(document, own, right=True) - 1])


def _spans(ranges, len_q, len_k, random):
    """Text sees up to itself, and an image up to its end. Both see a window back from their start."""
    first, last = _documents(ranges, len_q, len_k, random)
    is_text, p = first % 2 == 0, _positions(len_q, len_k, random)
    return torch.stack([p.where(is_text, first) - 2 * ranges.mean_length, p.where(is_text, last)])


def _anywhere(_ranges, len_q, len_k, random):
    return random.integers(0, len_k + 1, 2, len_q).sort(0).values


def _wild(_ranges, len_q, len_k, random):
    ends = random.integers(-len_k - 3, 2 * len_k + 3, 2, len_q)
    return ends.where(random.uniform(0, 1, 2, len_q) < 0.7, _junk(ends.shape, random))


_RANGES = {"documents": _documents, "spans": _spans, "random": _anywhere, "wild": _wild}


def _patterns(mask, random):
    """In turn: half the bits, a triangle, few bits, whole rows, all bits and none."""
    r = torch.arange(mask.block_size, device=random.device)[:, None]
    noise = random.uniform(0, 1, mask.patterns, mask.block_size, mask.block_size)
    shown = torch.empty_like(noise, dtype=torch.bool)
    for index, each in enumerate(noise):
        kinds = (each < 0.5, r >= r.T, each < 0.02, each[:, :1] < 0.5, True, False)
        shown[index] = kinds[index % len(kinds)]
    words = shown.unflatten(-1, (mask.block_size // 32, 32)).long() << torch.arange(32, device=random.device)
    return words.sum(-1).int()


def _draw_lists(case, lists, lens_k, random):
    heads = case.k_shape[0] if lists.head_axis == "h" else 1
    indices = torch.cat([_top_k(lists, heads, *lengths, random) for lengths in zip(case.lens_q, lens_k, strict=True)])
    if lists.repeats and lists.width:
        copies = indices.gather(-1, random.integers(0, lists.width, *indices.shape).long())
        indices = copies.where(random.uniform(0, 1, *indices.shape) < lists.repeats, indices)
    if lists.ascending:
        indices = indices.where(indices >= 0, INT32.max).sort().values
        indices[indices == INT32.max] = -1
    else:
        indices = indices.gather(-1, random.uniform(0, 1, *indices.shape).argsort())
    indices[random.uniform(0, 1, *indices.shape) < lists.holes] = -1
    if not lists.counts:
        return Lists(indices, None)
    counts = random.integers(-lists.width // 8, 3 * lists.width // 2 + 1, len(indices)).clamp(0, lists.width)
    return Lists(_with_junk(indices, counts[:, None], random), counts)


def _top_k(lists, heads, len_q, len_k, random):
    starts = torch.arange(0, len_k, lists.block_size, device=random.device)
    worth = random.uniform(0, 1, len_q, heads, len(starts))
    if lists.alike:
        worth = worth * (0.3 * lists.width / max(len(starts), 1)) + random.uniform(0, 1, heads, len(starts))
    if lists.past_only:
        worth.masked_fill_(starts > _positions(len_q, len_k, random)[:, None, None], -math.inf)
    best, entries = worth.topk(min(lists.width, len(starts)))
    return _fit(entries.masked_fill(best == -math.inf, -1), lists.width)


def _fit(entries, width):
    fitted = entries.new_full((*entries.shape[:-1], width), -1, dtype=torch.int32)
    fitted[..., : entries.shape[-1]] = entries[..., :width]
    return fitted


def _junk(shape, random):
    return torch.tensor(JUNK, dtype=torch.int32, device=random.device)[random.integers(0, len(JUNK), *shape)]


def _with_junk(entries, counts, random):
    in_use = torch.arange(entries.shape[-1], device=random.device) < counts[..., None]
    return entries.where(in_use, _junk(entries.shape, random))
