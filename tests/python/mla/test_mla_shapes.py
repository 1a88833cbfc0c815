"""Heads, widths, query tokens and lengths, and what each part of the formula contributes."""

import math

import pytest
import torch

from harness import FP16, MlaCase
from harness.values import along_first_channel, per_token


@pytest.mark.parametrize("heads", [1, 8, 16, 20, 64, 128, 130])
def test_heads(backend, dtype, heads):
    backend.check(MlaCase([(1, 333), (1, 64), (1, 129)], heads=heads, dtype=dtype, k_form="paged", page_size=64))


@pytest.mark.parametrize("heads", [4, 16, 72])
@pytest.mark.parametrize("strides", ["dense", "fused"])
@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (256, 64), (256, 32), (72, 8)])
def test_widths(backend, latent, rope, strides, heads):
    backend.check(MlaCase([(1, 200), (1, 65)], heads=heads, dim=rope, dim_v=latent, strides=strides))


@pytest.mark.parametrize("heads", [3, 50])
@pytest.mark.parametrize(("latent", "rope"), [(1, 1), (37, 6), (5, 130), (512, 512)])
def test_the_cpu_takes_any_widths(cpu_backend, latent, rope, heads):
    cpu_backend.check(MlaCase([(1, 150)], heads=heads, dim=rope, dim_v=latent))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("heads", "len_q"), [(1, 2), (4, 4), (16, 2), (16, 5), (20, 7), (128, 2), (2, 150)])
def test_several_query_tokens(backend, heads, len_q, causal):
    lengths = [(len_q, 257), (len_q, len_q), (len_q, 129)]
    backend.check(MlaCase(lengths, heads=heads, causal=causal, k_form="paged", page_size=64))


@pytest.mark.parametrize("heads", [1, 4, 20, 128])
@pytest.mark.parametrize("form", [{"q_form": "varlen", "q_tokens": 20}, {"q_form": "varlen", "spare_rows": 1}, {}])
def test_ragged_query_tokens(backend, form, heads):
    backend.check(MlaCase([(1, 200), (4, 66), (0, 9), (5, 3), (2, 128)], heads=heads, k_form="paged", **form))


@pytest.mark.parametrize("splits", [None, 4])
@pytest.mark.parametrize("lengths", [[(1, 0), (0, 9), (1, 64), (1, 0)], [(1, 0)] * 3, [(0, 5)] * 2, []])
@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_nothing_to_do(backend, k_form, lengths, splits):
    backend.check(MlaCase(lengths, k_form=k_form, splits=splits))


@pytest.mark.parametrize("heads", [16, 128])
def test_a_skewed_batch(backend, heads):
    longest, short = backend.sized(cpu=(1500, 3), gpu=(30000, 150))
    lengths = [(1, 70)] * short + [(1, longest), (1, longest // 9)]
    backend.check(MlaCase(lengths, heads=heads, k_form="paged", page_size=64, strides="fused"))


@pytest.mark.parametrize("heads", [2, 64])
def test_the_last_query_lines_up_with_the_last_key(backend, heads):
    result = backend.check(MlaCase([(3, 100)], heads=heads, dtype=FP16), q=0, q_latent=0, v=per_token(range(100)))
    assert result.out[:, -1, -1].tolist() == pytest.approx([48.5, 49, 49.5], abs=0.04)
    assert result.lse[:, -1].tolist() == pytest.approx([math.log(98), math.log(99), math.log(100)], abs=1e-3)


@pytest.mark.parametrize("heads", [2, 64])
def test_a_score_is_the_sum_of_both_parts(backend, heads):
    keys = {"k": along_first_channel([2, 0], 64), "v": along_first_channel([1, 4], 512)}
    result = backend.check(MlaCase([(1, 2)], heads=heads, dtype=FP16, scale=0.5), q=3, q_latent=2, **keys)
    assert (result.out[..., 0] == 2.5).all()  # both scores are 4
    assert result.lse[0].tolist() == pytest.approx([4 + math.log(2)] * heads, abs=1e-3)


@pytest.mark.parametrize("splits", [None, 1, 4])
@pytest.mark.parametrize("heads", [8, 64])
def test_huge_scores(backend, heads, splits):
    case, random = MlaCase([(1, 300)], heads=heads, scale=1e4, splits=splits), backend.random()
    shapes = {"q": (heads, 64), "q_latent": (heads, 512), "k": (300, 1, 64), "v": (300, 1, 512)}
    result = backend.check(case, **{name: random.integers(-1, 2, *shape) for name, shape in shapes.items()})
    assert torch.isfinite(result.lse).all()
