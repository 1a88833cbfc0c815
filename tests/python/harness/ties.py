"""Keeps random inputs clear of rounding ties that the contract leaves open.

A rotation is done in FP32 and then rounded, so one that lies on a tie may go either way. No reference can know which,
and a step of BF16 or FP8 in a query or a key moves the result by more than the promised accuracy.
"""

import torch

from . import oracle
from .accuracy import FP32_ROUNDINGS
from .case import FP32
from .values import share_tokens, shared_tokens


def clear_rotary_ties(case, values):
    """Zeroes those pairs of channels of the queries, and of keys that are rotated as they are read."""
    if case.rotary is None or case.dtype == FP32:
        return
    for b, queries in enumerate(oracle.spans(case.lens_q)):
        _clear(values.q[queries], _ties(case, values, b, values.q[queries], values.positions_q, queries))
    if case.rotated_keys != "all":
        return
    stored_new = None if case.appended is None else oracle.appended_tokens(case, values)[0]
    for b, keys in enumerate(oracle.spans(case.lens_k)):
        stored = values.k[keys].clone()
        if case.appended is not None:
            new, first_new = oracle.spans(case.appended)[b], len(stored) - case.appended[b]
            stored[first_new:] = oracle.round_to(stored_new[new], stored.dtype)
        ties = _ties(case, values, b, stored, values.positions_k, keys)
        _clear(values.k[keys], ties)
        if case.appended is not None:
            _clear(values.k_new[new], ties[first_new:])
    # Sharers may rotate one key by different positions.
    for own, source in shared_tokens(case):
        _clear(values.k[source], values.k[own].float() == 0)
    share_tokens(case, values)


def _ties(case, values, b, x, positions, tokens):
    exact = oracle.rotate_last_tokens(case, values, b, x, positions, tokens)
    pair = oracle.paired_channels(2 * values.cos.shape[-1], case.rotary.interleaved)
    slack = FP32_ROUNDINGS * sum(exact[..., channels].abs() for channels in pair)
    ties = torch.zeros_like(exact, dtype=torch.bool)
    for channels in pair:
        low, high = (oracle.round_to(exact[..., channels] + sign * slack, x.dtype).double() for sign in (-1, 1))
        for either in pair:
            ties[..., either] |= low != high
    return ties


def _clear(x, where):
    x.copy_(x.double().masked_fill(where, 0))
