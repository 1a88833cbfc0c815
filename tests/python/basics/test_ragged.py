"""Varlen batches: sequences that lie end to end, with `cu_seqlens_q` and `cu_seqlens_k`."""

import math
import random

import pytest

from harness import FP16, Case

MIXED = [(130, 130), (1, 300), (0, 17), (257, 64), (64, 0), (5, 5), (0, 0), (200, 513)]


def ragged(lengths, **options):
    return Case(lengths, q_form="varlen", k_form="varlen", **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"causal": True, "align": "start"}, {"window": (40, 9)}, {"causal": True, "softcap": 3.0}],
)
def test_mixed_lengths(backend, dtype, options):
    backend.check(ragged(MIXED, heads=4, kv_heads=2, dtype=dtype, **options))


@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_many_sequences(backend, dims):
    count, max_len, heads = backend.sized(cpu=(12, 300, 3), gpu=(40, 1500, 12))
    lengths = [(length, length) for length in random.Random(0).sample(range(max_len), count)]
    backend.check(ragged(lengths, heads=heads, kv_heads=heads // 3, dim=dims[0], dim_v=dims[1], causal=True))


def test_more_sequences_than_a_cta_has_threads(backend):
    backend.check(ragged([(b % 3, b % 7) for b in range(1100)], dim=64))


@pytest.mark.parametrize("slack", [0, 1000])
def test_max_seqlen_is_only_an_upper_bound(backend, slack):
    backend.check(ragged(MIXED, heads=2, causal=True, max_seqlen_slack=slack))


@pytest.mark.parametrize("trailing", [1, 300])
def test_rows_past_the_last_sequence_are_empty(backend, trailing):
    backend.check(ragged([(70, 90), (33, 10)], heads=4, kv_heads=2, q_tokens=103 + trailing, k_tokens=100 + trailing))


@pytest.mark.parametrize("lengths", [[(1, 0), (0, 9), (1, 64), (1, 0)], [(3, 0), (200, 0)], [(0, 5), (0, 0)], []])
def test_nothing_to_do(backend, lengths):
    result = backend.check(ragged(lengths, heads=2))
    keyless = [len_k == 0 for len_q, len_k in lengths for _ in range(len_q)]
    assert (result.lse[:, 0] == -math.inf).tolist() == keyless


@pytest.mark.parametrize(("rows", "dim"), [(70, 128), (2000, 64)])
def test_no_sequences_but_trailing_rows(backend, rows, dim):
    backend.check(ragged([], q_tokens=rows, k_tokens=9, dim=dim))


def test_only_queries_varlen(backend):
    backend.check(Case([(1, 200), (150, 200), (0, 200), (31, 200)], heads=2, causal=True, q_form="varlen"))


def test_only_keys_varlen(backend):
    backend.check(Case([(70, 1), (70, 300), (70, 0), (70, 64)], heads=2, causal=True, k_form="varlen"))


def test_a_neighbours_nan_stays_there(backend):
    # The middle sequence has no query, so its keys are NaN, and they share a tile with both neighbours' keys.
    backend.check(ragged([(40, 70), (0, 20), (40, 30)], dtype=FP16))


def test_nan_from_an_earlier_call_is_gone(backend):
    call = backend.prepare(Case([(256, 512)], heads=backend.sized(cpu=4, gpu=140), dtype=FP16), k=math.nan, v=math.nan)
    call.launch()
    assert (backend.check(Case([(7, 77)], dtype=FP16), q=0, v=1).out == 1).all()
