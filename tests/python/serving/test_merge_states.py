"""Attention over disjoint sets of keys becomes attention over their union."""

import math

import pytest
import torch

import heedful
from harness import BF16, E4M3, FP16, FP32, Case, accuracy, oracle
from harness.memory import POISON, Memory, bits


def merge(backend, outs, lses, **options):
    return heedful.merge_states(outs, lses, return_lse=True, backend=backend.name, **options)


def random_states(backend, count, shape, data_type):
    """A third of the rows are empty."""
    random = backend.random()
    outs, lses = random.normal(count, *shape, dtype=data_type), 3 * random.normal(count, *shape[:-1])
    empty = random.uniform(0, 3, *lses.shape) < 1
    return list(outs.masked_fill(empty[..., None], 0)), list(lses.masked_fill(empty, -math.inf))


def assert_merged(out, lse, expected, data_type):
    flat = oracle.Expected(*(tensor.flatten(0, lse.ndim - 2) for tensor in expected))
    out, lse = out.flatten(0, -3), lse.flatten(0, -2)
    assert accuracy.judge(out, lse, flat, data_type, [len(out)]) is None


@pytest.mark.parametrize("count", [1, 2, 5, 256])
@pytest.mark.parametrize("shape", [(2, 9, 3, 128), (33, 2, 512), (5, 4, 7), (2, 1, 1100)])
def test_merge(backend, dtype, shape, count):
    outs, lses = random_states(backend, count, shape, dtype)
    out, lse = merge(backend, outs, lses)
    assert (out.dtype, out.shape) == (dtype, shape)
    assert_merged(out, lse, oracle.merge(outs, lses), dtype)


@pytest.mark.parametrize("out_type", [FP32, BF16, FP16, E4M3])
def test_fp32_states_into_any_type_and_strides(backend, out_type):
    outs, lses = random_states(backend, 3, (2, 9, 3, 64), FP32)
    memory = Memory(backend.device)
    out = memory.blank("out", (2, 9, 3, 64), out_type, "padded")
    lse = memory.blank("lse", (2, 9, 3, 1), FP32, "transposed")[..., 0]
    memory.remember()
    merge(backend, outs, lses, out=out, lse=lse)
    assert_merged(out, lse, oracle.merge(outs, lses), FP32)
    for tensor in (out, lse):
        bits(tensor).fill_(POISON)
    assert memory.stray_writes() is None


@pytest.mark.parametrize(("count", "target"), [(2, 0), (2, 1), (70, 35), (70, 69)])
def test_in_place(backend, count, target):
    outs, lses = random_states(backend, count, (50, 4, 256), BF16)
    expected = oracle.merge(outs, lses)
    merge(backend, outs, lses, out=outs[target], lse=lses[target])
    assert_merged(outs[target], lses[target], expected, BF16)


def test_a_gpu_refuses_more_states_than_it_can_merge(gpu_backend):
    with pytest.raises(ValueError, match=r"^outs: got 257 .*256"):
        merge(gpu_backend, *random_states(gpu_backend, 257, (1, 1, 64), BF16))


def test_infinity_minus_infinity(backend):
    zeros, ones = torch.zeros(1, 1, 128, dtype=BF16, device=backend.device), torch.ones(1, 1, device=backend.device)
    out, lse = merge(backend, [zeros, zeros], [-math.inf * ones] * 2)
    assert (out == 0).all()
    assert lse.item() == -math.inf
    out, lse = merge(backend, [out, zeros + 3], [lse, 0.5 * ones])
    assert (out == 3).all()
    assert lse.item() == 0.5


def test_huge_lses(backend):
    outs, lses = random_states(backend, 4, (40, 2, 64), FP16)
    lses = [1e30 * lse for lse in lses]
    assert_merged(*merge(backend, outs, lses), oracle.merge(outs, lses), FP16)


def test_the_lse_is_a_natural_log(backend):
    parts = [backend.check(Case([(1, keys)]), q=0, v=v) for keys, v in [(3072, 0), (64, 1)]]
    assert [part.lse.item() for part in parts] == pytest.approx([8.0301, 4.1589], abs=1e-3)
    out, _ = merge(backend, *zip(*parts, strict=True))
    assert out[0, 0, 0].item() == pytest.approx(0.020408, rel=4e-3)


def test_two_halves_make_the_whole(backend):
    case = Case([(70, 500)], heads=4, kv_heads=2, sink_logits=FP32)
    values = backend.draw(case)

    def attend(keys, **sink_logits):
        q, k, v = values.q[None], values.k[None, keys], values.v[None, keys]
        return heedful.attention(q, k, v, out_dtype=FP32, return_lse=True, backend=backend.name, **sink_logits)

    halves = attend(slice(200), sink_logits=values.sink_logits), attend(slice(200, None))
    out, lse = merge(backend, *zip(*halves, strict=True), out_dtype=BF16)
    assert_merged(out[0], lse[0], oracle.attention(case, values), BF16)


def test_an_lse_of_plus_infinity_is_an_empty_state(backend):
    """FlashAttention-2 and FlashMLA mark an empty row so."""
    outs, lses = random_states(backend, 3, (40, 2, 64), FP16)
    marked = [lse.nan_to_num(neginf=math.inf) for lse in lses]
    assert torch.stack(marked).isinf().all(0).any()
    assert_merged(*merge(backend, outs, marked), oracle.merge(outs, lses), FP16)
