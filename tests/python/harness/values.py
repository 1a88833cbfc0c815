"""Random contents for a case. Tokens of all sequences lie end to end, whatever the layout will be."""

import dataclasses
import math

import torch

from .case import FP32, MlaCase
from .oracle import spans
from .sparse_values import Lists, Squares, draw_block_mask, draw_extra_lists, draw_key_lists, draw_key_ranges


@dataclasses.dataclass
class Values:
    q: torch.Tensor  # [queries, heads, dim]
    k: torch.Tensor  # [live keys, kv_heads, dim]; an append replaces the last of each sequence
    v: torch.Tensor
    q_latent: torch.Tensor | None = None  # MLA's [queries, heads, dim_v]
    k_new: torch.Tensor | None = None
    v_new: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    sink_logits: torch.Tensor | None = None
    q_scale: torch.Tensor | float | None = None
    k_scale: torch.Tensor | float | None = None
    v_scale: torch.Tensor | float | None = None
    out_scale: torch.Tensor | float | None = None
    cos: torch.Tensor | None = None
    sin: torch.Tensor | None = None
    positions_q: torch.Tensor | None = None  # one per query
    positions_k: torch.Tensor | None = None  # one per rotated key
    first_key: torch.Tensor | None = None  # one per query
    last_key: torch.Tensor | None = None
    block_mask: Squares | None = None
    key_lists: Lists | None = None
    extra_k: torch.Tensor | None = None  # one for each slot of MLA's extra cache
    extra_v: torch.Tensor | None = None
    extra_lists: Lists | None = None

    def tokens_at(self, queries, keys):
        """The values of a case that has only these queries and keys."""

        def of_queries(content):
            if isinstance(content, Lists):
                return Lists(*map(of_queries, content))
            return None if content is None else content[queries]

        per_query = ("q", "q_latent", "first_key", "last_key", "key_lists", "extra_lists")
        contents = {name: of_queries(getattr(self, name)) for name in per_query}
        return dataclasses.replace(self, k=self.k[keys], v=self.v[keys], **contents)

    def assign(self, **contents):
        """Overwrites tensors with numbers, or with anything that broadcasts to them."""
        for name, content in contents.items():
            tensor = getattr(self, name)
            tensor.copy_(torch.as_tensor(content, device=tensor.device))


class Random:
    def __init__(self, seed, device):
        self.device = device
        self._source = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

    def normal(self, *shape, dtype=FP32):
        return torch.randn(shape, **self._source).to(dtype)

    def uniform(self, low, high, *shape):
        return low + (high - low) * torch.rand(shape, **self._source)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.int32, **self._source)


def per_token(numbers):
    """Content that fills each token with its own number."""
    return torch.as_tensor(numbers, dtype=FP32)[:, None, None]


def along_first_channel(numbers, dim):
    """Content that holds each token's number in channel 0, and zeros."""
    return torch.nn.functional.pad(per_token(numbers), (0, dim - 1))


def rotary_tables(rows, width, dtype, device):
    frequencies = 10000.0 ** (torch.arange(0, width, 2, dtype=torch.float64, device=device) / -width)
    angles = torch.arange(rows, device=device)[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def draw_values(case, device):
    random = Random(case.seed, device)
    keys = case.key_count
    values = Values(
        q=random.normal(sum(case.lens_q), case.heads, case.dim, dtype=case.dtype),
        k=random.normal(keys, *case.k_shape, dtype=case.cache_type),
        v=random.normal(keys, *case.v_shape, dtype=case.cache_type),
    )
    if case.appended is not None:
        values.k_new = random.normal(sum(case.appended), *case.k_shape, dtype=case.dtype)
        values.v_new = random.normal(sum(case.appended), *case.v_shape, dtype=case.dtype)
    share_tokens(case, values)
    _draw_score_terms(case, values, random)
    if case.in_blocks:
        _cut_into_blocks(values, random)
    if case.in_runs:
        _cut_to_runs(values, random)
    _draw_scales(case, values, random)
    if isinstance(case, MlaCase):
        _draw_mla(case, values, random)
    if case.rotary is not None:
        _draw_rotary(case, values, random)
    _draw_sparsity(case, values, random)
    return values


def shared_tokens(case):
    """Pairs of a sharer's keys and the same keys of the sharer with the least left padding, which has them all."""
    starts = [keys.start - leftpad for keys, leftpad in zip(spans(case.lens_k), case.leftpads, strict=True)]
    for sharers, pages in case.shared_pages:
        source, end = min(sharers, key=case.leftpads.__getitem__), pages * case.page_size
        for sharer in sharers:
            first = min(case.leftpads[sharer], end)
            yield [slice(starts[each] + first, starts[each] + end) for each in (sharer, source)]


def share_tokens(case, values):
    for own, source in shared_tokens(case):
        values.k[own], values.v[own] = values.k[source].clone(), values.v[source].clone()


def _cut_into_blocks(values, random):
    """Of the blocks, half are hidden, a third are untouched, and the rest stay random."""
    for tensor, hidden, untouched in ((values.mask, False, True), (values.bias, -math.inf, 0.0)):
        if tensor is not None:
            queries, keys = (
                (random.uniform(0, 1, size) < 1 / mean).cumsum(0)
                for size, mean in zip(tensor.shape[2:], (100, 200), strict=True)
            )
            kinds = random.integers(0, 6, *tensor.shape[:2], int(queries[-1]) + 1, int(keys[-1]) + 1)
            kinds = kinds[:, :, queries][..., keys]
            tensor.masked_fill_(kinds < 3, hidden).masked_fill_(kinds > 3, untouched)


def _cut_to_runs(values, random):
    """A run often starts at the first key or ends at the last."""
    for tensor, hidden, untouched in ((values.mask, False, True), (values.bias, -math.inf, 0.0)):
        if tensor is not None:
            ends = random.uniform(-0.5, 1.5, *tensor.shape[:3], 2).sort().values * tensor.shape[3]
            keys = torch.arange(tensor.shape[3], device=tensor.device)
            tensor.fill_(untouched).masked_fill_((keys < ends[..., :1]) | (keys >= ends[..., 1:]), hidden)


def _shape(varying, **sizes):
    return [size if axis in varying else 1 for axis, size in sizes.items()]


def _draw_score_terms(case, values, random):
    sizes = {"b": case.batch, "h": case.heads, "q": max([1, *case.lens_q]), "k": max([1, *case.lens_k])}
    if case.mask is not None:
        values.mask = random.uniform(0, 1, *_shape(case.mask, **sizes)) < 0.7
    if case.tree_mask:
        values.tree_mask = random.uniform(0, 1, case.batch, sizes["q"], sizes["q"]) < 0.5
    if case.bias is not None:
        values.bias = random.normal(*_shape(case.bias, **sizes), dtype=case.bias_dtype)
    if case.alibi_slopes is not None:
        values.alibi_slopes = torch.exp2(random.uniform(-9, -3, *(sizes[axis] for axis in case.alibi_slopes)))
    if case.sink_logits is not None:
        values.sink_logits = random.uniform(-1, 4, case.heads).to(case.sink_logits)


def _draw_scale(case, scale, random):
    if not isinstance(scale, str):
        return scale
    return random.uniform(0.5, 1.25, *(_shape(scale, b=case.batch, h=case.k_shape[0]) if scale else []))


def _draw_scales(case, values, random):
    for name in ("q_scale", "k_scale", "v_scale", "out_scale"):
        setattr(values, name, _draw_scale(case, getattr(case, name), random))


def _draw_mla(case, values, random):
    values.q_latent = random.normal(sum(case.lens_q), case.heads, case.dim_v, dtype=case.dtype)
    values.k_scale = values.v_scale = _draw_scale(case, case.kv_scale, random)
    if extra := case.extra_cache:
        values.extra_k = random.normal(extra.pages * extra.page_size, *case.k_shape, dtype=case.cache_type)
        values.extra_v = random.normal(extra.pages * extra.page_size, *case.v_shape, dtype=case.cache_type)
        values.extra_lists = draw_extra_lists(case, random)
    if case.cache_format is not None and case.appended is not None:  # so that a record's blocks differ in scale
        values.v_new.unflatten(-1, (-1, 64)).mul_(2.0 ** random.integers(-3, 1, len(values.v_new), 1, 8, 1))


def _draw_sparsity(case, values, random):
    if case.key_ranges is not None:
        for name, ends in draw_key_ranges(case, random).items():
            setattr(values, name, ends)
    if case.block_mask is not None:
        values.block_mask = draw_block_mask(case, random)
    if case.key_lists is not None:
        values.key_lists = draw_key_lists(case, random)


def _draw_rotary(case, values, random):
    rotary = case.rotary
    rows = rotary.table_rows or max([1, *map(sum, zip(case.leftpads, case.lens_k, strict=True))])
    values.cos, values.sin = rotary_tables(rows, rotary.width or case.dim, rotary.table_dtype, values.q.device)
    if "q" in rotary.positions:
        values.positions_q = random.integers(0, rows, sum(case.lens_q))
    if "k" in rotary.positions:
        values.positions_k = random.integers(0, rows, sum(case.lens_k if case.rotated_keys == "all" else case.lens_new))
