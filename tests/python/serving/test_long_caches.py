"""Few queries over many keys, which a prefill kernel splits so as to fill the GPU."""

import re

import pytest
import torch

from harness import E4M3, FP16, FP32, Case, RotaryCase
from harness.values import per_token

PREFILL = Case([(70, 2100)], causal=True)


def ragged(backend, lengths):
    """Enough heads that the splits of such a batch fill the GPU."""
    return PREFILL.but(lengths=lengths, heads=max(backend.sms // 16, 1), q_form="varlen", k_form="paged")


@pytest.mark.parametrize("k_form", ["batched", "paged"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False, "dtype": FP16},
        {"dim": 64},
        {"dim": 40, "softcap": 5.0},
        {"dim": 192, "dim_v": 128},
        {"dim": 256},
        {"dim": 256, "sink_logits": FP32, "alibi_slopes": "h"},
        {"dim": 512},
        {"lengths": [(30, 2100)], "heads": 4, "kv_heads": 1},
        {"kv_dtype": E4M3, "v_scale": 0.5},
        {"kv_dtype": E4M3, "dim": 64},
        {"dtype": E4M3},
        {"out_dtype": FP32, "sink_logits": FP32},
        {"mask": "qk", "bias": "hk"},
        {"window": (1700, 0), "sink_tokens": 130},
        {"chunk": 2050},
        {"leftpad": [37]},
        {"rotary": RotaryCase(), "appended": [70]},
        {"spare_rows": 200},
    ],
)
def test_options(backend, k_form, options):
    call = backend.prepare(PREFILL.but(k_form=k_form, **options))
    assert "split-KV" in call.kernel or backend.sms < 16
    call.check()


@pytest.mark.parametrize("k_form", ["batched", "paged"])
def test_a_gpu_splits_the_keys_unless_told_not_to(backend, k_form):
    case = PREFILL.but(k_form=k_form, out_dtype=FP32)
    values = backend.draw(case)
    chosen, whole = (backend.check(case.but(**schedule), values) for schedule in ({}, {"splits": 1}))
    if backend.is_gpu:
        assert not whole.same_bits(chosen)
        assert "split-KV" not in backend.prepare(case.but(splits=1)).kernel


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "lengths",
    [
        [(70, 4500), (90, 90), (1, 700), (0, 900), (130, 0)],
        [(70, 4500), (100, 4400), (80, 100)],
        [(600, 9000), (70, 70)],  # in clusters of two CTAs
        [(70, 9000), (900, 900)],
    ],
)
def test_among_other_sequences(backend, lengths, dim, planned):
    backend.check(ragged(backend, lengths).but(dim=dim, planned=planned))


@pytest.mark.parametrize("share", [0.3, 0.4, 0.5, 0.6, 0.7])
def test_any_share_of_the_gpu(backend, share):
    heads = max(round(share * backend.sms), 1)
    backend.check(PREFILL.but(lengths=[(70, backend.sized(cpu=4000, gpu=20_000))], heads=heads))


@pytest.mark.parametrize("length", [800, 1100, 2000])
def test_early_queries_of_a_prompt_have_fewer_splits(backend, length):
    backend.check(PREFILL.but(lengths=[(length, length)]))


@pytest.mark.parametrize("first", [0, 1000, 2000])
def test_one_split_outweighs_the_others(backend, first):
    tokens = torch.arange(2100)
    chosen = (tokens >= first) & (tokens < first + 16)
    result = backend.check(PREFILL.but(scale=10.0), q=1, k=per_token(chosen), v=per_token(chosen))
    assert (result.out == 1).all()


def test_partials_combine_alike_in_every_launch(backend):
    call = backend.prepare(ragged(backend, [(70, 4500), (100, 3000)]))
    first = call.check()
    for _ in range(backend.sized(cpu=2, gpu=200)):
        call.launch()
        assert call.collect()[0].same_bits(first)


@pytest.mark.parametrize("k_form", ["varlen", "paged"])
@pytest.mark.parametrize(
    "options", [{"dim": 64, "window": (128, 0)}, {"heads": 20, "window": (512, 512)}], ids=",".join
)
def test_a_batch_invariant_prompt_has_the_same_kernel_in_any_form(backend, k_form, options):
    dense = Case([(1000, 1000)], heads=8, kv_heads=4, batch_invariant=True).but(**options)
    tiles = (
        re.findall(r"tile \S+", backend.prepare(case).kernel)
        for case in (dense, dense.but(q_form="varlen", k_form=k_form))
    )
    assert len({tuple(tile.rstrip(",") for tile in each) for each in tiles}) == 1


def test_a_last_wave_that_would_be_nearly_empty(backend):
    blocks = backend.sms + max(backend.sms // 16, 1)
    backend.check(Case([(4 * blocks, backend.sized(cpu=1500, gpu=9000))], heads=32, kv_heads=1, k_form="paged"))
