"""The CPU skips the tiles that a mask or a bias hides, and runs those that it leaves alone unmasked."""

import math

import pytest
import torch

import heedful
from harness import BF16, FP16, FP32, Case

# One for each kernel.
ROWS = [(1, 2), (1, 8), (1, 16), (300, 2)]
FORMS = [torch.bool, FP32, BF16, FP16]


def as_option(visible, dtype):
    if dtype == torch.bool:
        return {"mask": visible}
    return {"bias": torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, -math.inf)}


def inputs(len_q, heads, len_k):
    generator = torch.Generator().manual_seed(0)
    shapes = (len_q, heads), (len_k, 1), (len_k, 1)
    return [torch.randn(1, *shape, 64, generator=generator).bfloat16() for shape in shapes]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(("len_q", "heads"), ROWS)
def test_hidden_tiles_are_not_read(len_q, heads, form):
    q, k, v = inputs(len_q, heads, 2000)
    visible = torch.ones(len_q, 2000, dtype=torch.bool)
    visible[:, 300:1500] = False
    expected = heedful.attention(q, k, v, **as_option(visible, form))
    v[:, 500:1300] = math.nan
    assert torch.equal(heedful.attention(q, k, v, **as_option(visible, form)), expected)


@pytest.mark.parametrize("left", [None, 330, 331])
@pytest.mark.parametrize("draw", range(8))
@pytest.mark.parametrize(("len_q", "heads"), ROWS)
def test_padding_that_ends_inside_a_tile_changes_no_bit(cpu_backend, len_q, heads, draw, left):
    case = Case([(len_q, 700)], heads=heads, kv_heads=1, dim=64, out_dtype=FP32, window=(left, None), seed=draw)
    call = cpu_backend.prepare(case.but(mask="k", in_runs=True))
    skipping = call.check()
    call.options["mask"] = call.options["mask"].repeat_interleave(2, -1)[..., ::2]
    assert call.check().same_bits(skipping)


@pytest.mark.parametrize(("len_k", "left"), [(1000, None), (20_000, None), (1000, 830), (1000, 667)])
@pytest.mark.parametrize(("len_q", "heads"), ROWS)
def test_skipping_changes_no_bit(cpu_backend, len_q, heads, len_k, left):
    """A mask whose keys are not adjacent is not scanned."""
    case = Case([(len_q, len_k)], heads=heads, kv_heads=1, dim=64, mask="hqk", in_blocks=True, window=(left, None))
    call = cpu_backend.prepare(case)
    skipping = call.check()
    call.options["mask"] = call.options["mask"].repeat_interleave(2, -1)[..., ::2]
    assert call.check().same_bits(skipping)


@pytest.mark.parametrize("dtype", FORMS[1:], ids=str)
def test_the_lowest_finite_bias_hides_nothing(dtype):
    q, k, v = inputs(40, 2, 1000)
    bias = torch.zeros(40, 1000, dtype=dtype)
    bias[:, 300:] = bias[7] = torch.finfo(dtype).min
    out = heedful.attention(q * 0, k, v, bias=bias, out_dtype=FP32)
    torch.testing.assert_close(out[0, 7], v[0].float().mean(0).expand(2, -1), atol=1e-5, rtol=0)
    torch.testing.assert_close(out[0, 8], v[0, :300].float().mean(0).expand(2, -1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("key", [0, 31, 32, 500, 999])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_one_key_that_differs_from_its_span_is_noticed(form, key):
    q, k, v = inputs(40, 2, 1000)
    visible = torch.zeros(40, 1000, dtype=torch.bool)
    visible[:, key] = True
    assert torch.equal(heedful.attention(q, k, v, **as_option(visible, form)), v[:, key, None].expand_as(q))
    expected = heedful.attention(q, k, v, **as_option(~visible, form))
    v[:, key] = 1e6
    assert torch.equal(heedful.attention(q, k, v, **as_option(~visible, form)), expected)
