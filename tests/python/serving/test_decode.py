"""Few queries on many keys, alone and in one batch with prefills."""

import random

import pytest

from harness import FP16, Case

STEP = [(1, 900), (260, 260), (1, 1), (4, 1300), (0, 0), (1, 129), (70, 1000), (8, 8), (1, 2500)]


@pytest.mark.parametrize("len_q", [1, 4])
@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_decode_dims(backend, dtype, dims, len_q):
    case = Case([(len_q, 777), (len_q, 130)], heads=8, kv_heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype)
    backend.check(case.but(causal=True))


@pytest.mark.parametrize("len_q", [1, 2, 3, 5, 8, 9, 16, 17, 33])
@pytest.mark.parametrize("group", [1, 4, 7, 16])
def test_rows_per_kv_head(backend, group, len_q):
    backend.check(Case([(len_q, 600), (len_q, 65)], heads=2 * group, kv_heads=2, dtype=FP16, causal=True))


@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_every_short_key_length(backend, k_form):
    backend.check(Case([(1, len_k) for len_k in range(260)], heads=4, kv_heads=1, dim=64, dtype=FP16, k_form=k_form))


@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_one_long_sequence(backend, k_form):
    backend.check(Case([(1, backend.sized(cpu=20001, gpu=131073))], heads=8, kv_heads=2, dtype=FP16, k_form=k_form))


def test_a_large_batch_of_unequal_lengths(backend):
    count, max_len, kv_heads = backend.sized(cpu=(12, 1000, 2), gpu=(100, 4000, 8))
    lengths = [(1, len_k) for len_k in random.Random(0).sample(range(max_len), count)]
    backend.check(Case(lengths, heads=4 * kv_heads, kv_heads=kv_heads, k_form="paged"))


@pytest.mark.parametrize("options", [{}, {"window": (200, 0)}, {"softcap": 4.0}, {"max_seqlen_slack": 0}])
@pytest.mark.parametrize("k_form", ["batched", "varlen", "paged"])
def test_prefills_decodes_and_drafts_in_one_batch(backend, k_form, options):
    case = Case(STEP * backend.sized(cpu=1, gpu=3), heads=8, kv_heads=2, causal=True, q_form="varlen", k_form=k_form)
    backend.check(case.but(**options))


@pytest.mark.parametrize("options", [{}, {"splits": 3}, {"window": (300, 0)}])
def test_batch_invariant_bits_in_a_mixed_batch(backend, options):
    case = Case(STEP, heads=8, kv_heads=2, causal=True, q_form="varlen", k_form="paged", batch_invariant=True)
    backend.check_each_sequence_alone(case.but(**options))
