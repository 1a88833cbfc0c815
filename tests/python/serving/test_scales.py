"""`q_scale`, `k_scale`, `v_scale`, `out_scale` and `out_dtype`."""

import pytest
import torch

from harness import BF16, E4M3, E5M2, FP16, FP32, Case
from harness.values import along_first_channel, per_token

MIXED = Case([(1, 700), (140, 200), (3, 0)], heads=4, kv_heads=2, dtype=FP16, causal=True, q_form="varlen")


@pytest.mark.parametrize("form", [0.6, -1.25, "", "b", "h", "bh"])
@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
def test_each_scale_in_each_form(backend, name, form):
    backend.check(MIXED.but(**{name: form}))


def test_scales_follow_the_sequence_not_its_cache_row(backend):
    backend.check(MIXED.but(cache_rows=True, q_scale="bh", k_scale="bh", v_scale="bh", softcap=2.0, splits=2))


@pytest.mark.parametrize("types", [{}, {"kv_dtype": E4M3}, {"dtype": E4M3}])
def test_scales_are_not_dropped(backend, types):
    contents = {"q": along_first_channel([1], 128), "k": along_first_channel([0, 2], 128), "v": per_token([0, 4])}
    result = backend.check(Case([(1, 2)], scale=1.0, k_scale=0.5, v_scale=0.25, **types), **contents)
    assert result.out[0, 0, 0].item() == pytest.approx(0.7311, rel=5e-2 if "dtype" in types else 4e-3)


@pytest.mark.parametrize("splits", [None, 3])
@pytest.mark.parametrize("out_scale", [None, -8.0, ""])
@pytest.mark.parametrize("out_dtype", [None, FP32, E4M3, E5M2])
def test_output_types(backend, out_dtype, out_scale, splits):
    backend.check(MIXED.but(out_dtype=out_dtype, out_scale=out_scale, splits=splits))


@pytest.mark.parametrize("out_dtype", [BF16, FP32, E4M3])
def test_output_types_of_fp8_attention(backend, out_dtype):
    backend.check(MIXED.but(dtype=E4M3, out_dtype=out_dtype, out_scale=4.0))


@pytest.mark.parametrize("len_q", [1, 130])
@pytest.mark.parametrize("out_dtype", [E4M3, E5M2])
def test_fp8_output_saturates(backend, out_dtype, len_q):
    result = backend.check(Case([(len_q, 8)], out_dtype=out_dtype, out_scale=1e6), v=-1)
    assert (result.out.float() == -torch.finfo(out_dtype).max).all()
