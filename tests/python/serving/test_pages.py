"""Paged caches. Pages are shuffled, and every table entry that no query can reach is -1."""

import math

import pytest

from harness import FP16, Case


def paged(lengths, **options):
    return Case(lengths, k_form="paged", **options)


@pytest.mark.parametrize("len_q", [1, 200])
@pytest.mark.parametrize("page_size", [1, 16, 17, 48, 64, 100, 256, 1072])
def test_page_sizes(backend, page_size, len_q):
    backend.check(paged([(len_q, 1000)] * 2, heads=4, kv_heads=2, dtype=FP16, causal=True, page_size=page_size))


@pytest.mark.parametrize("heads", [8, 16, 20, 128])
def test_many_heads_on_one_paged_kv_head(backend, heads):
    backend.check(paged([(1, 1000), (2, 333)], heads=heads, kv_heads=1, page_size=48, causal=True))


@pytest.mark.parametrize("page_size", [5, 16, 128])
@pytest.mark.parametrize("dims", [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
def test_paged_prefill_in_every_tile(backend, dims, page_size):
    repeats, heads = backend.sized(cpu=(1, 2), gpu=(3, 16))
    case = paged([(300, 1111), (129, 129), (190, 500)] * repeats, heads=heads, kv_heads=heads // 2, q_form="varlen")
    case = case.but(dim=dims[0], dim_v=dims[1], page_size=page_size, causal=True)
    backend.check_variant(case, sm90="gathered" if page_size == 5 else "prefill")


@pytest.mark.parametrize("len_q", [1, 150])
@pytest.mark.parametrize(
    "form",
    [
        {"leftpad": [16, 64]},
        {"leftpad": [3, 141]},
        {"cache_rows": True},
        {"strides": "transposed"},
        {"strides": "padded"},
        {"strides": "fused"},
        {"window": (70, 0)},
    ],
)
def test_paged_forms(backend, form, len_q):
    backend.check(paged([(len_q, 400), (len_q, 257)], heads=4, kv_heads=2, **form))


def test_garbage_in_the_last_page(backend):
    result = backend.check(paged([(1, 19)], heads=16, kv_heads=1, k_tokens=256), q=0, k=1, v=1)
    assert (result.out == 1).all()
    assert result.lse[0].tolist() == pytest.approx([math.log(19)] * 16, abs=1e-3)


@pytest.mark.parametrize("freed", [-1, 2**31 - 1])
def test_freed_pages(backend, freed):
    call = backend.prepare(paged([(1, 4096)], window=(1023, 0)))
    assert (call.options["page_table"][0, :192] == -1).all()
    call.options["page_table"][0, :192] = freed
    call.check()


def test_sequences_may_share_a_prefix(backend):
    call = backend.prepare(paged([(1, 200), (70, 300)], heads=2, causal=True, q_form="varlen"))
    table = call.options["page_table"]
    table[1, :8] = table[0, :8]
    for tokens in (call.values.k, call.values.v):
        tokens[200:328] = tokens[:128]
    call.check()
