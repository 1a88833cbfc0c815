"""The kernel that keeps all of a sequence's keys in shared memory."""

import math

import pytest
import torch

from harness import E4M3, FP16, FP32, Case, RotaryCase

CROSS = Case([(200, 77)] * 2, heads=4, dim=64)


@pytest.fixture(autouse=True)
def _has_short_prefill(gpu_backend):
    if gpu_backend.name == "sm75":
        pytest.skip("Turing has no such kernel")


def short(backend, case):
    """A call must have work for every SM, or the decode kernel may be priced lower."""
    times = -(-backend.sms // case.heads)
    call = backend.prepare(case.but(heads=case.heads * times, kv_heads=(case.kv_heads or case.heads) * times))
    assert "short prefill" in call.kernel, call.kernel
    return call


@pytest.mark.parametrize("len_k", [1, 15, 64, 65, 80, 81, 128, 150])
@pytest.mark.parametrize("dims", [(8, 8), (40, 40), (32, 48), (64, 64), (72, 24), (80, 80)], ids=str)
def test_dims_and_keys(gpu_backend, dims, len_k):
    # Padded strides put NaN right after each head's last channel.
    case = CROSS.but(lengths=[(130, len_k)], dim=dims[0], dim_v=dims[1], strides="padded", out_strides="padded")
    short(gpu_backend, case).check()


@pytest.mark.parametrize("lengths", [(1020, 77), (250, 128), (197, 64), (64, 64)], ids=str)
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_items_of_many_m_tiles(gpu_backend, lengths, kv_heads):
    short(gpu_backend, Case([lengths] * 3, heads=3, kv_heads=kv_heads, dim=64)).check()


RAGGED = [(270, 70), (0, 5), (1, 1), (256, 80), (33, 0), (265, 77)]
OPTIONS = {
    "float16": {"dtype": FP16},
    "gqa": {"heads": 14, "kv_heads": 2},
    "varlen": {"lengths": RAGGED, "q_form": "varlen", "k_form": "varlen", "max_seqlen_slack": 0},
    "planned": {"lengths": RAGGED, "q_form": "varlen", "k_form": "varlen", "max_seqlen_slack": 0, "planned": True},
    "cache": {"lengths": [(200, 77), (200, 30)], "leftpad": [3, 40], "cache_rows": True},
    "append": {"appended": [30, 9], "new_form": "varlen", "lengths": [(200, 50), (200, 30)]},
    "one split": {"splits": 1},
    "scales": {"q_scale": "bh", "v_scale": "bh", "scale": -0.1},
    "sink logits": {"sink_logits": FP32},
}


@pytest.mark.parametrize("changes", OPTIONS.values(), ids=OPTIONS)
def test_beside_other_options(gpu_backend, changes):
    short(gpu_backend, CROSS.but(**changes)).check()


TERMS = {
    "causal": {"causal": True, "lengths": [(64, 50)] * 2},
    "window": {"window": (20, 9), "lengths": [(60, 64)] * 2},
    "key mask": {"mask": "bk"},
    "bias": {"bias": "hqk"},
    "two tiles": {"softcap": 5.0, "window": (70, 9), "align": "start", "lengths": [(128, 128)] * 4},
    "softcap": {"softcap": 5.0, "dtype": FP16},
    "alibi": {"alibi_slopes": "h", "causal": True},
}


@pytest.mark.parametrize("changes", TERMS.values(), ids=TERMS)
def test_score_terms_and_windows(gpu_backend, changes):
    case = CROSS.but(**changes)
    (short(gpu_backend, case) if gpu_backend.name == "sm90" else gpu_backend.prepare(case)).check()


LEFT_TO_OTHERS = {
    "odd dim": {"dim": 33, "dim_v": 48},
    "pages": {"k_form": "paged"},
    "rotary": {"rotary": RotaryCase()},
    "fp8 cache": {"kv_dtype": E4M3},
    "fp32 output": {"out_dtype": FP32},
    "sink tokens": {"window": (20, 0), "sink_tokens": 2},
    "splits": {"splits": 2},
    "batch invariance": {"batch_invariant": True},
    "margin": {"sm_margin": 1},
    "many keys": {"lengths": [(200, 1000)]},
}


@pytest.mark.parametrize("changes", LEFT_TO_OTHERS.values(), ids=LEFT_TO_OTHERS)
def test_what_it_cannot_honour_goes_to_another_kernel(gpu_backend, changes):
    call = gpu_backend.prepare(CROSS.but(**changes))
    assert "short" not in call.kernel
    call.check()


def test_warpgroups_that_share_keys_through_several_rounds(gpu_backend):
    short(gpu_backend, Case([(1020, 190)], dim=64)).check()


def test_nan_stays_in_its_sequence(gpu_backend):
    call = short(gpu_backend, Case([(70, 70)] * 6, heads=8, dim=40))
    clean = call.check()
    for tensor in call.tensors:
        tensor[::2] = math.nan
    call.launch()
    assert torch.equal(call.out[1::2], clean.out.unflatten(0, (6, 70))[1::2])
