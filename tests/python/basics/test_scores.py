"""Scales, softcap, and scores that strain a running softmax."""

import math

import pytest
import torch

import heedful
from harness import BF16, FP16, Case
from harness.values import along_first_channel, per_token

in_decode_and_prefill = pytest.mark.parametrize("len_q", [2, 140])


@in_decode_and_prefill
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.0, -1.0, -0.09, 0.02])
def test_scale(backend, dtype, scale, causal, len_q):
    backend.check(Case([(len_q, 300)], heads=2, dim=64, dtype=dtype, scale=scale, causal=causal))


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_softcap(backend, dtype, softcap, dims):
    backend.check(Case([(200, 333)], heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype, softcap=softcap, causal=True))


@pytest.mark.parametrize("options", [{"scale": -0.1}, {"scale": 0.0}, {"window": (70, 30)}, {"softcap": 1e6}])
def test_softcap_with_other_options(backend, options):
    backend.check(Case([(300, 200)], dtype=FP16, softcap=2.0).but(**options))


@in_decode_and_prefill
@pytest.mark.parametrize("sign", [1, -1])
def test_softcap_does_not_overflow(backend, sign, len_q):
    contents = {"q": along_first_channel([sign * 100], 128), "k": along_first_channel([60, 120], 128)}
    result = backend.check(Case([(len_q, 2)], scale=1.0, softcap=50.0, k_tokens=64), **contents, v=per_token([0, 2]))
    assert (result.out == 1).all()
    assert result.lse[0].item() == pytest.approx(sign * 50 + math.log(2), abs=1e-3)


@pytest.mark.parametrize("softcap", [0.0, -1.0, math.nan])
def test_softcap_must_be_positive(backend, softcap):
    call = backend.prepare(Case([(4, 4)]))
    with pytest.raises(ValueError, match="softcap"):
        call.invoke(heedful.attention, out=call.out, softcap=softcap)
    call.complain(call.memory.stray_writes())


@in_decode_and_prefill
def test_very_negative_scores_are_not_hidden(backend, len_q):
    assert (backend.check(Case([(len_q, 64)]), q=8, k=-128, v=3).out == 3).all()


@in_decode_and_prefill
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [1e4, 1e10, 1e30, -1e30])
def test_huge_scores(backend, dtype, scale, causal, len_q):
    # Small integers make every dot product exact, so that the best keys tie exactly or win outright.
    random = backend.random()
    contents = {"q": random.integers(-2, 3, len_q, 2, 64), "k": random.integers(-2, 3, 400, 2, 64)}
    backend.check(Case([(len_q, 400)], heads=2, dim=64, dtype=dtype, scale=scale, causal=causal), **contents)


@in_decode_and_prefill
@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (-1, 1), (1, -1)])
def test_scores_near_the_largest_float(backend, signs, len_q):
    backend.require_bfloat16()
    keys = [signs[0] * 2.0**64] * 200 + [signs[1] * 2.0**64] * 100
    contents = {"q": along_first_channel([1.75 * 2.0**63], 128), "k": along_first_channel(keys, 128)}
    backend.check(Case([(len_q, 300)], scale=1.0), **contents)


@in_decode_and_prefill
@pytest.mark.parametrize("shape", ["rising", "creeping", "falling", "late_step", "late_spike", "early_spike"])
def test_scores_that_move_along_the_keys(backend, dtype, shape, len_q):
    # A kernel that rescales only after enough growth must neither overflow nor lose the earlier keys.
    j = torch.arange(2000.0)
    trend = {
        "rising": j / 64,
        "creeping": j / 300,
        "falling": -j / 64,
        "late_step": 5.25 * (j >= 1500) + 6 * (j >= 1900),
        "late_spike": 200 * (j == 1990),
        "early_spike": 7 * (j == 3),
    }[shape]
    case = Case([(len_q, 2000)], heads=4, kv_heads=1, dim=64, dtype=dtype)
    values = backend.draw(case)
    # Rows take the trend in different measure, so that neighbours disagree on when to rescale.
    values.q[..., 0] = torch.tensor([8, 4, 0, -1], device=backend.device)
    values.k[:, 0, 0] = trend.to(backend.device)
    backend.check(case, values)


@in_decode_and_prefill
@pytest.mark.parametrize(
    ("data_type", "qk", "v"), [(FP16, 0, 4096), (FP16, 24, 1), (BF16, 0, 131072), (FP16, 0, 65504), (FP16, 256, 1)]
)
def test_sums_beyond_fp16(backend, data_type, qk, v, len_q):
    if data_type == BF16:
        backend.require_bfloat16()
    result = backend.check(Case([(len_q, 4096)], dtype=data_type), q=qk, k=qk, v=v)
    assert result.out[0, 0, 0].item() == pytest.approx(v, rel=6e-4)
