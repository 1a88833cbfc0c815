"""An FP8 cache under 16-bit queries, which must be as accurate as the queries' type."""

import pytest
import torch

from harness import BF16, E4M3, E5M2, FP16, Case, RotaryCase

FP8_TYPES = [E4M3, E5M2]
SCALED = Case([(2, 300), (2, 40)], heads=4, kv_heads=2, causal=True, k_scale="bh", v_scale="bh")


@pytest.mark.parametrize("len_q", [1, 200])
@pytest.mark.parametrize("q_type", [BF16, FP16])
@pytest.mark.parametrize("cache_type", FP8_TYPES)
@pytest.mark.parametrize("dims", [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
def test_fp8_cache(backend, dims, cache_type, q_type, len_q):
    case = SCALED.but(lengths=[(len_q, 555), (len_q, 129)], dim=dims[0], dim_v=dims[1])
    backend.check(case.but(dtype=q_type, kv_dtype=cache_type))


@pytest.mark.parametrize("len_q", [1, 150])
@pytest.mark.parametrize("page_size", [1, 16, 100])
def test_paged_fp8_cache(backend, page_size, len_q):
    lengths = [(len_q, backend.sized(cpu=700, gpu=5000)), (len_q, 33)]
    backend.check(SCALED.but(lengths=lengths, kv_dtype=E4M3, k_form="paged", page_size=page_size, window=(600, 0)))


@pytest.mark.parametrize("len_q", [1, 130])
@pytest.mark.parametrize("q_type", [BF16, FP16])
@pytest.mark.parametrize("cache_type", FP8_TYPES)
def test_every_finite_fp8_value_is_read_exactly(backend, cache_type, q_type, len_q):
    every = torch.arange(256).to(torch.uint8).view(cache_type).float().nan_to_num(0, 0, 0)
    result = backend.check(Case([(len_q, 1)], dim=256, dtype=q_type, kv_dtype=cache_type), q=0, v=every)
    assert (result.out.cpu() == every).all()


@pytest.mark.parametrize("rotary", [None, RotaryCase(), RotaryCase(width=32, interleaved=True)], ids=repr)
@pytest.mark.parametrize("cache_type", FP8_TYPES)
def test_append_quantises(backend, cache_type, rotary):
    backend.check(SCALED.but(kv_dtype=cache_type, k_form="paged", appended=[2, 2], rotary=rotary))


@pytest.mark.parametrize("cache_type", FP8_TYPES)
def test_append_saturates(backend, cache_type):
    case = Case([(1, 1)], kv_dtype=cache_type, appended=[1], v_scale=0.5)
    result = backend.check(case, q=0, k_new=65000, v_new=-65000)
    assert (result.out == -0.5 * torch.finfo(cache_type).max).all()
