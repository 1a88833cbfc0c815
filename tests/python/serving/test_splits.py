"""Splitting a sequence's keys changes nothing but the schedule."""

import pytest
import torch

import heedful
from harness import FP16, FP32, Case
from harness.values import per_token

DECODES = Case([(1, 3000), (1, 1), (1, 0), (1, 130), (1, 1025)], heads=8, kv_heads=2, dtype=FP16)


@pytest.mark.parametrize("splits", [1, 2, 3, 16, 128, 2**31 - 1, [5, 1, 2, 9, 3], [2**31 - 1] * 5])
@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_split_decode(backend, k_form, splits):
    backend.check(DECODES.but(k_form=k_form, splits=splits))


@pytest.mark.parametrize("splits", [2, 7])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 0)}, {"out_dtype": FP32}])
def test_split_prefill(backend, options, splits):
    backend.check(Case([(300, 1100), (150, 100)], heads=4, kv_heads=2, q_form="varlen", splits=splits, **options))


@pytest.mark.parametrize("splits", [1, 8])
def test_window_across_splits(backend, splits):
    last_hundred = per_token(torch.arange(2048) >= 1948)
    result = backend.check(Case([(200, 2048)], window=(100, None), splits=splits), q=0, v=last_hundred)
    assert result.out[:, 0, 0].tolist() == pytest.approx([100 / (300 - i) for i in range(200)], rel=4e-3)


def test_huge_scores_across_splits(backend):
    random = backend.random()
    contents = {"q": random.integers(-1, 2, 1, 8, 16), "k": random.integers(-1, 2, 3000, 1, 16)}
    backend.check(Case([(1, 3000)], heads=8, kv_heads=1, dim=16, scale=1e4, splits=8), **contents)


def test_splits_with_no_work_never_hang(backend):
    pairs, repeats = backend.sized(cpu=(4, 5), gpu=(128, 1000))
    call = backend.prepare(Case([(1, 1), (1, 8192)] * pairs, heads=16, kv_heads=1, dim=64, k_form="paged", splits=16))
    first = call.check()
    for _ in range(repeats):
        call.launch()
    assert call.collect()[0].same_bits(first)


def test_one_workspace_serves_all_smaller_calls(backend):
    def repeated(*shape):
        return torch.zeros(shape[-1], dtype=backend.half, device=backend.device).expand(shape)

    lengths = torch.zeros(528, dtype=torch.int32, device=backend.device)
    cache = repeated(528, 4096, 4, 256)
    largest = heedful.explain(repeated(528, 1, 64, 256), cache, cache, seqlens_k=lengths, backend=backend.name)
    for batch, len_k in [(1, 4096), (3, 1000), (33, 130), (backend.sized(cpu=40, gpu=527), 17)]:
        call = backend.prepare(Case([(1, len_k - 1)] * batch, heads=64, kv_heads=4, dim=256, k_tokens=len_k))
        call.workspace = call.memory.blank("workspace", (largest.workspace_bytes,), torch.uint8)
        call.check()


@pytest.mark.parametrize(("heads", "dim", "dim_v"), [(29, 64, 64), (4, 192, 128)])
def test_a_long_prompts_workspace_serves_a_short_one_wherever_its_output_lies(gpu_backend, heads, dim, dim_v):
    def empty(*shape):
        return torch.empty(shape, dtype=gpu_backend.half, device=gpu_backend.device)

    def need(len_q, offset):
        out = empty(len_q * heads * dim_v + offset)[offset:].view(1, len_q, heads, dim_v)
        tensors = empty(1, len_q, heads, dim), empty(1, 8192, 1, dim), empty(1, 8192, 1, dim_v)
        return heedful.explain(*tensors, out=out, backend=gpu_backend.name).workspace_bytes

    assert max(need(len_q, offset) for len_q in (1, 4, 64, 300) for offset in (0, 1)) <= need(4096, 0)


def test_too_small_a_workspace_is_an_error_that_states_the_need(gpu_backend):
    call = gpu_backend.prepare(DECODES.but(splits=4))
    with pytest.raises(ValueError, match=rf"workspace.*\b{len(call.workspace)}\b"):
        call.invoke(heedful.attention, out=call.out, workspace=call.workspace[:-16])
    call.complain(call.memory.stray_writes())


@pytest.mark.parametrize(("len_q", "heads"), [(1, 4), (16, 4), (200, 1)])
def test_an_infinite_value_leaves_the_other_channels_of_a_split_alone(backend, len_q, heads):
    q, k, v = (
        backend.random(seed).normal(1, tokens, count, 64, dtype=backend.half)
        for seed, (tokens, count) in enumerate([(len_q, heads), (900, 1), (900, 1)])
    )
    clean = heedful.attention(q, k, v, splits=3, backend=backend.name)
    v[0, 450, 0, 9] = torch.inf
    out = heedful.attention(q, k, v, splits=3, backend=backend.name)
    others = torch.arange(64) != 9
    assert not out[..., 9].isfinite().any()
    torch.testing.assert_close(out[..., others], clean[..., others], atol=4e-3, rtol=0)
