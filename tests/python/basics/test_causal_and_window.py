"""Which keys a query sees by `causal`, `align` and `window`."""

import math

import pytest
import torch

from harness import FP16, Case
from harness.values import per_token

WINDOWS = [(0, 0), (1, 0), (63, 0), (128, 0), (300, 0), (100, None), (None, 37), (0, 200), (129, 127)]


@pytest.mark.parametrize("align", ["end", "start"])
@pytest.mark.parametrize("lengths", [(1, 300), (7, 129), (129, 700), (700, 129), (300, 1), (256, 384)])
def test_causal(backend, dtype, lengths, align):
    backend.check(Case([lengths], heads=2, kv_heads=1, dim=64, dtype=dtype, causal=True, align=align))


@pytest.mark.parametrize(
    ("lengths", "align", "means"),
    [((2, 4), "end", [2, 2.5]), ((4, 2), "end", [0, 0, 1, 1.5]), ((2, 4), "start", [1, 1.5])],
)
def test_causal_alignment(backend, lengths, align, means):
    counting = per_token(range(1, lengths[1] + 1))
    result = backend.check(Case([lengths], causal=True, align=align), q=0, v=counting)
    assert result.out[:, 0, 0].tolist() == means
    assert (result.lse[:, 0] == -math.inf).tolist() == [mean == 0 for mean in means]


@pytest.mark.parametrize("align", ["end", "start"])
@pytest.mark.parametrize("lengths", [(600, 600), (150, 900), (500, 140), (1, 1000)])
@pytest.mark.parametrize("window", WINDOWS)
def test_window(backend, window, lengths, align):
    backend.check(Case([lengths], heads=2, kv_heads=1, dtype=FP16, window=window, align=align))


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_sliding_window_over_a_long_sequence(backend, dims):
    lengths, heads = backend.sized(cpu=((900, 1300), 2), gpu=((4000, 4500), 16))
    case = Case([lengths], heads=heads, kv_heads=heads // 2, dim=dims[0], dim_v=dims[1])
    backend.check(case.but(causal=True, window=(333, None)))


def test_causal_overrules_a_right_bound(backend):
    backend.check(Case([(200, 260)], causal=True, window=(50, 20)))


@pytest.mark.parametrize("align", ["end", "start"])
@pytest.mark.parametrize("lengths", [(130, 300), (300, 130)])
def test_the_largest_window_is_unbounded(backend, lengths, align):
    case = Case([lengths], align=align)
    assert backend.check(case.but(window=(2**31 - 1, 2**31 - 1))).same_bits(backend.check(case))


def test_window_with_known_means(backend):
    last_hundred = per_token(torch.arange(2048) >= 1948)
    result = backend.check(Case([(200, 2048)], window=(100, None)), q=0, v=last_hundred)
    assert result.out[:, 0, 0].tolist() == pytest.approx([100 / (300 - i) for i in range(200)], rel=4e-3)
