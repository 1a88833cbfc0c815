"""Contiguous caches: `seqlens_q`, `seqlens_k`, `leftpad_k` and `cache_rows`."""

import math

import pytest

from harness import FP16, Case

PREFILLS = [(130, 130), (70, 400), (0, 50), (200, 129), (33, 0)]
DECODES = [(1, 1), (1, 700), (1, 0), (1, 129), (1, 64)]
FORMS = [
    {},
    {"q_form": "varlen"},
    {"q_form": "varlen", "spare_rows": 3},
    {"spare_rows": 140, "spare_slots": 300},
    {"k_form": "varlen", "spare_slots": 5},
    {"cache_rows": True},
    {"leftpad": [0, 131, 7, 64, 1]},
    {"leftpad": [9, 1, 0, 300, 17], "k_form": "varlen"},
    {"leftpad": [5, 0, 3, 77, 128], "cache_rows": True, "strides": "transposed", "max_seqlen_slack": 0},
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lengths", [PREFILLS, DECODES], ids=["prefill", "decode"])
def test_cache_forms(backend, dtype, lengths, form):
    backend.check(Case(lengths, heads=4, kv_heads=2, dtype=dtype, causal=True, **form))


@pytest.mark.parametrize("options", [{}, {"window": (50, 3)}, {"causal": True, "align": "start"}])
@pytest.mark.parametrize("lengths", [PREFILLS, DECODES], ids=["prefill", "decode"])
def test_keys_are_numbered_from_the_left_padding(backend, lengths, options):
    backend.check(Case(lengths, heads=2, dim=64, leftpad=[3, 200, 0, 65, 9], **options))


@pytest.mark.parametrize("len_q", [1, 130])
@pytest.mark.parametrize("len_k", [1, 65, 129])
def test_zero_prob_times_garbage(backend, len_k, len_q):
    call = backend.prepare(Case([(len_q, len_k)], k_tokens=256), v=2)
    results = []
    for garbage in (0, math.nan, math.inf):
        call.k[:, len_k:] = call.v[:, len_k:] = garbage
        results.append(call.check())
    assert (results[0].out == 2).all()
    assert all(result.same_bits(results[0]) for result in results)


def test_sequences_may_share_a_cache_row(backend):
    call = backend.prepare(Case([(3, 200), (3, 150)], heads=2, dtype=FP16, causal=True, cache_rows=True))
    call.options["cache_rows"][1] = call.options["cache_rows"][0]
    for tokens in (call.values.k, call.values.v):
        tokens[200:] = tokens[:150]
    call.check()


@pytest.mark.parametrize("lengths", [[(1, 0), (0, 9), (1, 64), (1, 0)], [(1, 0)] * 3, [(0, 9)] * 2])
def test_nothing_to_do(backend, lengths):
    backend.check(Case(lengths, heads=2, q_tokens=1, k_tokens=64))


def test_padding_sequences_may_hold_any_index_data(backend):
    case = Case([(2, 40), (0, 0), (1, 9)], k_form="paged", cache_rows=True, leftpad=[0, 0, 0], appended=[1, 0, 1])
    call = backend.prepare(case.but(new_form="varlen"))
    for name in ("seqlens_k", "leftpad_k", "cache_rows"):
        call.options[name][1] = -1
    call.check()
