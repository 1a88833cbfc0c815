"""New keys and values written to the cache by the attention call itself."""

import pytest
import torch

import heedful
from harness import FP16, Case, RotaryCase

CACHES = [
    {},
    {"cache_rows": True, "strides": "transposed"},
    {"leftpad": [3, 0, 70]},
    {"k_form": "varlen", "spare_slots": 2},
    {"k_form": "paged"},
    {"k_form": "paged", "page_size": 1, "cache_rows": True},
    {"k_form": "paged", "page_size": 17, "leftpad": [20, 1, 0], "strides": "fused"},
]


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("cache", CACHES)
def test_uniform_append(backend, cache, count):
    lengths = [(count, count + cached) for cached in (0, 15, 300)]
    backend.check(Case(lengths, heads=4, kv_heads=2, causal=True, appended=[count] * 3, **cache))


@pytest.mark.parametrize("cache", CACHES)
def test_ragged_append(backend, cache):
    case = Case([(1, 200), (150, 170), (3, 48)], heads=4, kv_heads=2, causal=True, q_form="varlen", **cache)
    backend.check(case.but(appended=[1, 150, 0], new_form="varlen"))


@pytest.mark.parametrize("dims", [(8, 8), (64, 64), (192, 128), (72, 256)])
def test_append_dims(backend, dtype, dims):
    backend.check(Case([(2, 50)] * 2, heads=3, dim=dims[0], dim_v=dims[1], dtype=dtype, appended=[2, 2]))


@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_keys_outside_the_window_reach_the_cache_too(backend, k_form):
    backend.check(Case([(1, 1024)], window=(128, 0), appended=[1024], k_form=k_form))


def test_a_sequence_with_seqlens_q_of_zero_appends_nothing(backend):
    call = backend.prepare(Case([(1, 30), (0, 20), (1, 9)], appended=[1, 0, 1], spare_slots=4))
    for new in call.options["append"]:
        new[1] = 5
    call.check()


def test_a_varlen_sequence_with_no_queries_still_appends(backend):
    backend.check(Case([(1, 30), (0, 20)], q_form="varlen", appended=[2, 2], k_form="paged"))


@pytest.mark.parametrize("heads", [8, 160])
@pytest.mark.parametrize("count", [1, 16])
def test_new_keys_across_tiles_and_splits(backend, count, heads):
    lengths = [(1, len_k) for len_k in (16, 33, 40, 64, 1000, 2056)] * backend.sized(cpu=1, gpu=6)
    case = Case(lengths, heads=heads, kv_heads=1, k_form="paged", appended=[count] * len(lengths), k_scale=0.75)
    backend.check(case.but(rotary=RotaryCase()))


def test_append_into_splits(backend):
    backend.check(Case([(2, 2049), (2, 130)], heads=4, kv_heads=1, causal=True, appended=[2, 2], splits=5))


def test_cache_offsets_beyond_32_bits(backend):
    # Only the few pages that are touched take memory on the CPU.
    memory = torch.empty(4 * 2**30 + 1024, dtype=FP16, device=backend.device)
    k, v = (memory.as_strided((5, 4, 1, 128), (2**30, 128, 128, 1), offset).fill_(7) for offset in (0, 512))
    ones = torch.ones(1, 1, 1, 128, dtype=FP16, device=backend.device)
    out = heedful.attention(ones, k, v, append=(ones, ones), cache_rows=[4], seqlens_k=[0], backend=backend.name)
    assert (out == 1).all()
    for cache in (k, v):
        assert cache[:, :, 0, 0].tolist() == [[7] * 4] * 4 + [[1, 7, 7, 7]]
