"""FP8, scales and output types."""

import pytest
import torch

from harness import BF16, E4M3, E5M2, FP16, FP32, MlaCase
from harness.memory import same_bits

STEP = MlaCase([(1, 300), (1, 65)], k_form="paged", page_size=64, strides="fused")


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
@pytest.mark.parametrize("q_dtype", [BF16, FP16])
def test_an_fp8_cache(backend, q_dtype, kv_dtype, heads):
    backend.check(STEP.but(heads=heads, dtype=q_dtype, kv_dtype=kv_dtype, kv_scale=0.75))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_all_fp8(backend, fp8, heads):
    assert backend.check(STEP.but(heads=heads, dtype=fp8, q_scale="b", kv_scale="")).out.dtype == BF16


@pytest.mark.parametrize(("q_size", "scale"), [(2.0**40, 2.0**-45), (2.0**-40, 2.0**35)])
def test_bfloat16_queries_keep_their_range_over_an_fp8_cache(backend, q_size, scale):
    backend.require_bfloat16()
    case = STEP.but(kv_dtype=E4M3, scale=scale)
    values = backend.draw(case)
    values.q.mul_(q_size)
    values.q_latent.mul_(q_size)
    values.q_latent[:, 3].mul_(2.0**-20)
    backend.check(case, values)


@pytest.mark.parametrize("dim_v", [256, 512])
def test_the_next_queries_never_overwrite_a_converted_tile(gpu_backend, dim_v):
    copies, repeats = gpu_backend.sized(cpu=(1, 1), gpu=(6, 50))
    lengths = [(1, 2382), (5, 529), (5, 2826), (2, 130)] * copies
    call = gpu_backend.prepare(STEP.but(lengths=lengths, heads=64, dim_v=dim_v, kv_dtype=E4M3, page_size=3))
    first = call.check()
    for _ in range(repeats):
        call.launch()
        assert call.collect()[0].same_bits(first)


@pytest.mark.parametrize("scale", [0.5, ""])
@pytest.mark.parametrize("name", ["q_scale", "kv_scale", "out_scale"])
def test_each_scale_as_a_number_and_as_a_tensor(backend, name, scale):
    backend.check(STEP.but(**{name: scale}))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("out_dtype", [FP32, E4M3, E5M2])
def test_output_types(backend, out_dtype, splits):
    backend.check(STEP.but(out_dtype=out_dtype, out_scale=8.0, splits=splits))


def test_fp8_output_saturates(backend):
    result = backend.check(STEP.but(out_dtype=E4M3, out_scale=1000.0), q_latent=0, v=1)
    assert (result.out.float() == torch.finfo(E4M3).max).all()


@pytest.mark.parametrize("splits", [None, 1, 3])
def test_results_are_allocated_and_the_lse_is_optional(backend, splits):
    call = backend.prepare(STEP.but(splits=splits))
    expected = call.check()
    out, lse = call.invoke(call.attend, return_lse=True)
    assert same_bits(out[:, 0], expected.out)
    assert same_bits(lse[:, 0], expected.lse)
    assert same_bits(call.invoke(call.attend), out)
