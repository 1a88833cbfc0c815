"""Head dims from 257 to 512."""

import pytest

import heedful
from harness import E4M3, Case

WIDE = Case([(1, 500), (140, 200), (4, 65)], heads=4, kv_heads=2, dim=512, causal=True, q_form="varlen")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", [(512, 512), (264, 264), (320, 320), (384, 384), (512, 64), (64, 512), (511, 257)])
def test_wide_prefill(backend, dtype, dims, causal):
    backend.check(Case([(130, 200)], heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype, causal=causal))


def test_several_waves_of_wide_work(backend):
    lengths, heads = backend.sized(cpu=([(400, 500)], 1), gpu=([(1100, 1333)] * 2, 16))
    backend.check(Case(lengths, heads=heads, dim=512, causal=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k_form": "paged", "page_size": 17},
        {"k_form": "paged", "appended": [1] * 3, "splits": 3},
        {"softcap": 5.0, "window": (70, 0), "bias": "qk"},
        {"kv_dtype": E4M3},
        {"dtype": E4M3},
    ],
)
def test_wide_mixed_batch(backend, options):
    backend.check(WIDE.but(**options))


@pytest.mark.parametrize("strides", ["dense", "shifted"])
@pytest.mark.parametrize("len_k", [33, 65])
def test_views_with_a_mask(backend, len_k, strides):
    call = backend.prepare(Case([(5, len_k)], heads=4, kv_heads=1, dim=512, mask="bhqk", strides=strides))
    call.k, call.v = (cache.expand(-1, -1, 4, -1) for cache in (call.k, call.v))
    call.invoke(heedful.attention, out=call.out, lse=call.lse)
    call.verify()


def test_a_dim_past_512_is_an_error(backend):
    q = backend.random().normal(1, 4, 1, 520, dtype=backend.half)
    with pytest.raises(ValueError, match="512"):
        heedful.attention(q, q, q, backend=backend.name)
