"""The formula of docs/semantics.md, naively and in FP64. It shares no code with the library."""

import itertools
import math
from typing import NamedTuple

import torch

SCORES_AT_ONCE = 2**25  # bounds the oracle's own memory


class Expected(NamedTuple):
    out: torch.Tensor  # [queries, heads, dim_v]
    lse: torch.Tensor  # [queries, heads]
    spread: torch.Tensor  # sqrt(sum of weight^2 |v|^2): a row's norm if its terms did not cancel


def spans(counts):
    """Where each sequence lies among tokens that are laid end to end."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def round_to(exact, dtype):
    """The nearest value of a type. FP8 saturates."""
    if dtype.itemsize == 1:
        exact = exact.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return exact.to(dtype)


def paired_channels(width, interleaved):
    return (slice(0, width, 2), slice(1, width, 2)) if interleaved else spans([width // 2] * 2)


def rotate(x, cos, sin, positions, interleaved):
    """x is [..., heads, dim], with a position for each token."""
    x = x.double()
    cos, sin = (table[positions.long()].double().unsqueeze(-2) for table in (cos, sin))
    first, second = paired_channels(2 * cos.shape[-1], interleaved)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def key_spans(case):
    """The keys that each sequence's queries choose among."""
    return [slice(0, case.key_count)] * case.batch if case.lists_slots else spans(case.lens_k)


def reachable_keys(case, values):
    """For each live key and KV head, whether the rules and the lists let some query see it."""
    reachable = torch.zeros(case.key_count, case.k_shape[0], dtype=torch.bool, device=values.q.device)
    for len_q, queries, keys in zip(case.lens_q, spans(case.lens_q), key_spans(case), strict=True):
        len_k = keys.stop - keys.start
        p, j = _positions(case, len_q, len_k, reachable.device)
        seen = _allowed(case, p, j)[None]
        if values.key_lists is not None:
            listed = times_listed(values.key_lists, case.key_lists.block_size, queries, len_k) > 0
            seen = seen & listed & _in_range(values, queries, j)
        reachable[keys] |= seen.any(1).T
    return reachable


def times_listed(lists, block_size, queries, len_k):
    """[KV heads or 1, queries, keys]: how many entries in use name each key."""
    entries = lists.indices[queries].transpose(0, 1).long()
    used = entries != -1
    if lists.counts is not None:
        used &= torch.arange(entries.shape[-1], device=used.device) < lists.counts[queries, None]
    times = entries.new_zeros((*entries.shape[:2], len_k // block_size + 1))
    times.scatter_add_(-1, entries * used, used.long())
    return times[..., torch.arange(len_k, device=used.device) // block_size]


def shown_by_block_mask(mask, b, i, j):
    """[heads or 1, queries, keys], for queries `i` as a column and keys `j` as a row."""
    size, b = mask.block_size, b if len(mask.counts) > 1 else 0
    indices, counts = mask.indices[b].long(), mask.counts[b]
    hidden, full, columns = -2, -1, math.ceil(mask.len_k / size)
    in_use = torch.arange(indices.shape[-1], device=i.device) < counts[..., None]
    squares = indices.new_full((*counts.shape, columns + 1), hidden)
    chosen = torch.full_like(indices, full) if mask.patterns is None else mask.pattern_indices[b].long()
    squares.scatter_(-1, indices.where(in_use, columns), chosen)
    square = squares[:, i // size, j // size]
    if mask.patterns is None or len(mask.patterns) == 0:
        return square == full
    words = mask.patterns[square.clamp(min=0), i % size, j % size // 32]
    return (square == full) | ((square != hidden) & ((words >> j % 32) & 1 == 1))


def appended_tokens(case, values):
    """What an append stores in the K and V caches, before rounding."""
    k_new, v_new = values.k_new.double(), values.v_new.double()
    for b, new in enumerate(spans(case.appended)):
        if case.rotated_keys == "new":
            end = case.leftpads[b] + case.lens_k[b]
            slots = torch.arange(end - case.appended[b], end, device=k_new.device)
            k_new[new] = _rotate_tokens(case, values, k_new[new], slots, values.positions_k, new)
        k_new[new] /= _factor(case, values.k_scale, b)
        v_new[new] /= _factor(case, values.v_scale, b)
    return k_new, v_new


def attention(case, values):
    """`values.k` and `values.v` hold all live keys as stored, the appended ones included."""
    rows = values.q.shape[:2]
    blank = {"dtype": torch.float64, "device": values.q.device}
    expected = Expected(*(torch.zeros(shape, **blank) for shape in ((*rows, case.v_shape[1]), rows, rows)))
    for b, (queries, keys) in enumerate(zip(spans(case.lens_q), key_spans(case), strict=True)):
        q, k, v = _real_values(case, values, b, queries, keys)
        len_q, len_k = len(q), keys.stop - keys.start
        step = max(1, SCORES_AT_ONCE // (case.heads * (len(k) + 1)))
        for first in range(0, len_q, step):
            some = slice(first, min(first + step, len_q))
            tokens = slice(queries.start + some.start, queries.start + some.stop)
            scores = _scores(case, values, b, some, tokens, q[some], k[:len_k])
            if values.extra_lists is not None:
                times = times_listed(values.extra_lists, 1, tokens, len(k) - len_k)
                scores = torch.cat([scores, _repeated(_products(case, q[some], k[len_k:]), times)], -1)
            for whole, part in zip(expected, _softmax_times_v(scores, v, values.sink_logits), strict=True):
                whole[queries][some] = part
    if values.out_scale is not None:
        expected.out.mul_(values.out_scale)
        expected.spread.mul_(abs(values.out_scale))
    return expected


def merge(outs, lses):
    outs, lses = torch.stack(outs).double(), torch.stack(lses).double()
    weights, lse = _softmax(lses.movedim(0, -1))
    terms = weights.movedim(-1, 0).unsqueeze(-1) * outs
    return Expected(terms.sum(0), lse, terms.square().sum((0, -1)).sqrt())


def _positions(case, len_q, len_k, device):
    """p as a column and j as a row."""
    p = torch.arange(len_q, device=device) + (len_k - len_q if case.align == "end" else 0)
    return p[:, None], torch.arange(len_k, device=device)[None, :]


def _allowed(case, p, j):
    left, right = case.window
    allowed = torch.ones(p.shape[0], j.shape[1], dtype=torch.bool, device=p.device)
    if case.causal:
        allowed &= j <= p
    if right is not None:
        allowed &= j <= p + right
    if left is not None:
        allowed &= (j >= p - left) | (j < case.sink_tokens)
    if case.chunk is not None:
        allowed &= j // case.chunk == p // case.chunk
    return allowed


def _in_range(values, tokens, j):
    first = 0 if values.first_key is None else values.first_key[tokens, None]
    last = j.shape[1] if values.last_key is None else values.last_key[tokens, None]
    return (first <= j) & (j <= last)


def _factor(case, scale, b, repeats=1):
    """A sequence's scale, ready to multiply [tokens, kv_heads x repeats, dim]."""
    if not isinstance(scale, torch.Tensor):
        return 1.0 if scale is None else scale
    return scale.double().expand(case.batch, case.k_shape[0])[b, :, None].expand(-1, repeats).reshape(-1, 1)


def _rotate_tokens(case, values, x, default_positions, given_positions, tokens):
    positions = default_positions if given_positions is None else given_positions[tokens]
    return rotate(x, values.cos, values.sin, positions, case.rotary.interleaved)


def rotate_last_tokens(case, values, b, x, given_positions, tokens):
    """`x` is the queries of sequence `b`, or all its keys, which `tokens` finds among those of the batch."""
    end = case.leftpads[b] + case.lens_k[b]
    slots = torch.arange(end - len(x), end, device=x.device).clamp(min=0)
    return _rotate_tokens(case, values, x, slots, given_positions, tokens)


def _real_values(case, values, b, queries, keys):
    q, k, v = values.q[queries], values.k[keys], values.v[keys]
    if case.rotary is not None:
        q = round_to(rotate_last_tokens(case, values, b, q, values.positions_q, queries), q.dtype)
        if case.rotated_keys == "all":
            k = round_to(rotate_last_tokens(case, values, b, k, values.positions_k, keys), k.dtype)
    if values.extra_lists is not None:
        k, v = (torch.cat([own.double(), extra.double()]) for own, extra in ((k, values.extra_k), (v, values.extra_v)))
    if values.q_latent is not None:  # MLA: a query and a key are each a latent and a rope part, side by side
        q, k = torch.cat([values.q_latent[queries].double(), q.double()], -1), torch.cat([v.double(), k.double()], -1)
    return (
        q.double() * _factor(case, values.q_scale, b, repeats=case.heads // case.k_shape[0]),
        k.double() * _factor(case, values.k_scale, b),
        v.double() * _factor(case, values.v_scale, b),
    )


def _products(case, q, k):
    return torch.einsum("ighd,jgd->ghij", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1) * case.score_scale


def _repeated(scores, times):
    """A key that comes n times has n times the weight."""
    return scores + times.double().log().repeat_interleave(len(scores) // len(times), 0)


def _scores(case, values, b, some, tokens, q, k):
    """[heads, some queries, keys], with -inf where a key is hidden. `tokens` finds those queries in the batch."""
    len_q, len_k = case.lens_q[b], len(k)
    p, j = _positions(case, len_q, len_k, q.device)
    p = p[some]

    def own_part(tensor):
        tensor = tensor[b if len(tensor) > 1 else 0, :, :, :len_k]
        return tensor[:, some] if tensor.shape[1] > 1 else tensor

    scores = _products(case, q, k)
    if case.softcap is not None:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if values.alibi_slopes is not None:
        scores = scores - values.alibi_slopes.double().expand(case.batch, -1)[b, :, None, None] * (p - j).abs()
    if values.bias is not None:
        scores = scores + own_part(values.bias)
    if values.key_lists is not None:
        scores = _repeated(scores, times_listed(values.key_lists, case.key_lists.block_size, tokens, len_k))

    visible = _allowed(case, p, j) & _in_range(values, tokens, j)
    if values.tree_mask is not None:
        covered = min(len_q, len_k)
        visible[:, len_k - covered :] &= values.tree_mask[b, some, len_q - covered : len_q]
    if values.mask is not None:
        visible = visible & own_part(values.mask)
    if values.block_mask is not None:
        i = torch.arange(some.start, some.stop, device=q.device)[:, None]
        visible = visible & shown_by_block_mask(values.block_mask, b, i, j)
    return scores.masked_fill(~visible, -math.inf)


def _softmax(scores):
    """Weights and LSE along the last axis. A row of -inf has no weight at all."""
    largest = scores.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    powers = (scores - largest).exp()
    total = powers.sum(-1, keepdim=True)
    return powers / total.clamp(min=1.0), (largest + total.log()).squeeze(-1)


def _softmax_times_v(scores, v, sink_logits):
    sink = scores.new_full((*scores.shape[:2], 1), -math.inf)
    if sink_logits is not None:
        sink[:] = sink_logits[:, None, None]
    weights, lse = _softmax(torch.cat([scores, sink], -1))
    weights = weights[..., :-1].unflatten(0, (v.shape[1], -1))
    out = torch.einsum("ghij,jgd->ighd", weights, v).flatten(1, 2)
    spread = torch.einsum("ghij,jg->igh", weights.square(), v.square().sum(-1)).flatten(1, 2).sqrt()
    return out, lse.T, spread
