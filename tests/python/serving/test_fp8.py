"""Queries, keys and values all in FP8."""

import pytest

from harness import E4M3, E5M2, Backend, Case, RotaryCase
from harness.values import along_first_channel


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_fp8_prefill(backend, dims, fp8, causal):
    case = Case([(300, 555)] * 2, heads=4, kv_heads=2, dim=dims[0], dim_v=dims[1], dtype=fp8, causal=causal)
    backend.check(case.but(q_scale="bh", k_scale="h", v_scale="bh"))


def test_several_waves_of_fp8_work(backend):
    lengths, heads = backend.sized(cpu=([(700, 900)], 2), gpu=([(2100, 2333)] * 3, 16))
    backend.check(Case(lengths, heads=heads, dtype=E4M3, causal=True))


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [(520, 300)] * 2},
        {"lengths": [(520, 300)], "dim": 64, "dim_v": 48, "v_scale": "h", "rotary": RotaryCase(keys="all")},
        {"lengths": [(520, 333), (1, 0), (70, 129)], "q_form": "varlen", "k_form": "varlen", "causal": True},
        {"lengths": [(520, 333), (1, 90)], "q_form": "varlen", "k_form": "varlen", "batch_invariant": True},
    ],
)
def test_thousands_of_rows_on_each_key(backend, options):
    call = backend.prepare(Case(**options, heads=16, kv_heads=2, dtype=E4M3))
    call.check()
    assert ("copied v" in call.kernel) == (backend.name == "sm90")


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("options", [{"softcap": 30.0}, {"dim": 192, "dim_v": 128}], ids=["general", "wide"])
def test_no_room_is_kept_for_a_copy_of_v_that_no_kernel_reads(options):
    def workspace_bytes(len_k):
        call = Backend("sm90").prepare(Case([(520, len_k)], heads=16, kv_heads=2, dtype=E4M3, **options))
        return call.invoke(call.explain).workspace_bytes

    assert workspace_bytes(8192) == workspace_bytes(4096)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k_form": "varlen", "window": (100, 0)},
        {"k_form": "paged"},
        {"k_form": "paged", "page_size": 7, "splits": 3},
        {"softcap": 3.0},
        {"appended": [1, 1, 1], "rotary": RotaryCase()},
    ],
)
def test_fp8_mixed_batch(backend, options):
    case = Case([(1, 1000), (150, 333), (4, 65)], heads=8, kv_heads=2, dtype=E4M3, causal=True, q_form="varlen")
    backend.check(case.but(**options))


@pytest.mark.parametrize("splits", [1, 32])
@pytest.mark.parametrize("len_q", [1, 65])
def test_a_long_sum_keeps_its_small_terms(backend, len_q, splits):
    result = backend.check(Case([(len_q, 131072)], dtype=E4M3, splits=splits), q=0, v=1.125)
    assert (result.out.float() - 1.125).abs().max() <= 0.01 * 1.125


def test_random_data_at_128k_keys(backend):
    backend.check(Case([(backend.sized(cpu=2, gpu=256), 131072)], dtype=E4M3, splits=1))


@pytest.mark.parametrize("len_q", [1, 130])
def test_small_probs_do_not_vanish(backend, len_q):
    contents = {"q": along_first_channel([1], 128), "k": along_first_channel([0] + [-8] * 4095, 128)}
    result = backend.check(Case([(len_q, 4096)], dtype=E4M3, scale=1.0, splits=1), **contents, v=1)
    assert (result.out.float() - 1).abs().max() <= 0.05


@pytest.mark.gpu("sm90")
def test_hopper_converts_the_values_of_a_long_prompt_beforehand():
    """One case that no sample of the tests leaves out."""
    call = Backend("sm90").prepare(Case([(520, 130)], heads=8, kv_heads=1, dim=64, dtype=E4M3))
    assert "copied v" in call.kernel
    call.check()
