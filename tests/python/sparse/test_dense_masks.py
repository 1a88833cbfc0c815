"""A GPU turns a dense mask, or the -inf of a bias, into a block mask where that pays."""

import dataclasses
import math

import pytest
import torch

import heedful
from harness import BF16, FP16, FP32, Case, RangesCase

PROMPT = Case([(700, 1152)], heads=6, dim=64)
FORMS = {"mask": {"mask": "qk"}} | {str(dtype): {"bias": "qk", "bias_dtype": dtype} for dtype in (FP32, BF16, FP16)}


@pytest.fixture(autouse=True)
def _has_sparse_prefill(gpu_backend):
    if gpu_backend.name == "sm75":
        pytest.skip("Turing has no sparse prefill kernel")


def classified(backend, case, **contents):
    call = backend.prepare(backend.on_few_sms(case), **contents)
    assert "sparse" in call.kernel, call.kernel
    return call


def contents_of(visible, case):
    if case.mask:
        return {"mask": visible}
    return {"bias": torch.zeros(visible.shape).masked_fill(~visible, -math.inf)}


def biased(form):
    """A bias is classified only where reading it is a small part of the call."""
    return PROMPT.but(**form) if "mask" in form else PROMPT.but(heads=48, dim=128, lengths=[(256, 1152)], **form)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_hidden_squares_are_not_read(gpu_backend, form):
    case = biased(form)
    visible = torch.ones(case.lengths[0], dtype=torch.bool)
    visible[:, 200:900] = False
    call = classified(gpu_backend, case, **contents_of(visible, case))
    call.v[:, 256:896] = math.nan
    call.check()


@pytest.mark.parametrize("len_k", [1152, 1157])
@pytest.mark.parametrize("place", [(0, 0), (127, 143), (130, 512), (699, 1151)], ids=str)
@pytest.mark.parametrize("is_seen", [False, True])
def test_one_score_that_differs_from_its_square(gpu_backend, len_k, place, is_seen):
    visible = torch.full((700, len_k), not is_seen)
    visible[place] = is_seen
    call = classified(gpu_backend, PROMPT.but(lengths=[(700, len_k)], heads=3, mask="qk"), mask=visible)
    call.v[0, place[1]] *= 512
    call.values.v[place[1]] *= 512
    call.check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (4, 2), (8, 1)])
@pytest.mark.parametrize("len_q", [190, 768])
def test_squares_as_tall_as_items_of_192_rows(gpu_backend, len_q, heads, kv_heads):
    if gpu_backend.name != "sm90":
        pytest.skip("only Hopper has such items")
    queries = torch.arange(len_q)[:, None]
    keys = torch.arange(1152)
    # Each query has keys of its own, so a pattern's row that reached another query would show.
    visible = (keys < 128) | ((keys >= 640) & ((keys - queries) % 257 < 3))
    visible[191:385, 384:512] = True
    case = PROMPT.but(lengths=[(len_q, 1152)], heads=heads, kv_heads=kv_heads, mask="qk")
    call = classified(gpu_backend, case, mask=visible)
    assert "tile 192x128" in call.kernel.partition(", or ")[0]
    call.v[:, 128:384] = math.nan
    call.check()


@pytest.mark.parametrize("len_k", [1141, 1153, 1169])
@pytest.mark.parametrize("is_seen", [False, True])
def test_the_corners_of_a_mask_with_unaligned_rows(gpu_backend, len_k, is_seen):
    visible = torch.full((700, len_k), not is_seen)
    visible[::699, :: len_k - 1] = is_seen
    call = classified(gpu_backend, PROMPT.but(lengths=[(700, len_k)], heads=3, mask="qk"), mask=visible)
    call.v[0, :: len_k - 1] *= 512
    call.values.v[:: len_k - 1] *= 512
    call.check()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("lengths", [(190, 256), (187, 229), (128, 490)], ids=str)
def test_a_tensor_of_so_few_squares_that_all_are_read_at_once(gpu_backend, form, lengths):
    visible = torch.rand(lengths, generator=torch.Generator().manual_seed(0)) < 0.5
    visible[:, :128] = False
    case = PROMPT.but(lengths=[lengths], heads=96, dim=64 if "mask" in form else 128, **form)
    call = classified(gpu_backend, case, **contents_of(visible, case))
    call.v[:, :128] = math.nan
    call.check()


IDLE_TENSORS = {
    "mask": PROMPT.but(mask="qk"),
    "causal": PROMPT.but(mask="qk", causal=True, kv_heads=2, dim=128),
    "keys": PROMPT.but(mask="bk", lengths=[(400, 1100)] * 2),
    "softcap": PROMPT.but(mask="qk", softcap=20.0, dim=128),
    "bias": biased(FORMS[str(BF16)]),
    "counted tiles": PROMPT.but(mask="k", lengths=[(256, 16384)], dim=128, heads=4),
}


@pytest.mark.parametrize("case", IDLE_TENSORS.values(), ids=IDLE_TENSORS)
def test_a_tensor_that_changes_no_score_gives_the_bits_of_none(gpu_backend, case):
    values = gpu_backend.draw(case, **({"mask": True} if case.mask else {"bias": 0}))
    call = gpu_backend.prepare(gpu_backend.on_few_sms(case), values)
    bare = gpu_backend.prepare(call.case.but(mask=None, bias=None), dataclasses.replace(values, mask=None, bias=None))
    assert call.kernel.endswith(f", or {bare.kernel.removesuffix(' multicast')}"), call.kernel
    assert call.check().same_bits(bare.check())


@pytest.mark.parametrize("case", IDLE_TENSORS.values(), ids=IDLE_TENSORS)
def test_each_replay_looks_at_the_tensor_anew(gpu_backend, case):
    def hiding(keys):
        visible = torch.arange(case.lengths[0][1]) >= keys
        return classified(gpu_backend, case, **contents_of(visible, case))

    captured = hiding(0)
    captured.check()
    replay = gpu_backend.capture(captured.launch)
    for keys in (300, 0, 0, 1):
        hiding(keys).check_by_replay(captured, replay)


MIXES = {
    "keys": {"mask": "bk", "lengths": [(300, 1100), (260, 700)]},
    "queries": {"mask": "bq", "lengths": [(400, 1100)] * 2},
    "heads": {"mask": "hqk", "dim": 128},
    "ragged": {"mask": "bqk", "lengths": [(300, 1100), (0, 5), (520, 700)], "q_form": "varlen", "k_form": "varlen"},
    "causal": {"mask": "qk", "causal": True, "kv_heads": 2},
    "dim 256": {"mask": "qk", "softcap": 20.0, "dim": 256, "heads": 2},
    "softcap": {"mask": "qk", "softcap": 20.0, "dim": 128},
    "sink tokens": {"mask": "qk", "window": (600, 0), "sink_tokens": 3, "dim": 128, "k_form": "paged", "page_size": 3},
    "bias too": {"mask": "qk", "bias": "hk", "dim": 128},
    "ranges": {"mask": "qk", "key_ranges": RangesCase(mean_length=500)},
    "pages": {"mask": "qk", "k_form": "paged", "page_size": 64, "planned": True, "spare_slots": 1},
}


@pytest.mark.parametrize("changes", MIXES.values(), ids=MIXES)
def test_beside_other_options(gpu_backend, changes):
    classified(gpu_backend, PROMPT.but(in_blocks=True, **changes)).check()


def test_a_decode_under_key_padding(gpu_backend):
    case = Case([(1, 9000)] * 3, heads=12, kv_heads=12, mask="bk")
    visible = (torch.arange(9000) >= torch.tensor([0, 4000, 8999])[:, None])[:, None, None]
    call = classified(gpu_backend, case, mask=visible)
    call.v[1:, :3968] = math.nan
    call.check()


@pytest.mark.parametrize("form", list(FORMS.values())[1:], ids=list(FORMS)[1:])
def test_one_bias_among_zeros(gpu_backend, form):
    case = biased(form)
    bias = torch.zeros(case.lengths[0])
    bias[0, 0] = bias[131, 527] = bias[255, 1151] = 9.0
    classified(gpu_backend, case, bias=bias).check()


@pytest.mark.parametrize("form", list(FORMS.values())[1:], ids=list(FORMS)[1:])
def test_squares_that_each_hold_one_bias(gpu_backend, form):
    case = biased(form).but(lengths=[(250, 1100)])
    bias = (torch.arange(1100) // 128 * 0.75 - 3) * (torch.arange(250)[:, None] // 128 * 2 - 1)
    bias[249, 1099] = bias[128, 0] = 4.0
    classified(gpu_backend, case, bias=bias).check()


def test_the_lowest_finite_bias_hides_nothing(gpu_backend):
    case = biased(FORMS[str(BF16)]).but(scale=0.0)
    bias = torch.zeros(case.lengths[0])
    bias[:, 300:] = bias[7] = torch.finfo(BF16).min
    classified(gpu_backend, case, bias=bias).check()


def band(length, device):
    """Each query sees the keys within 300 of it. The mask is a view of one row, with the queries in reverse order."""
    row = (torch.arange(2 * length, device=device) - (length - 1)).abs() <= 300
    return row.as_strided((length, length), (1, 1))


@pytest.mark.parametrize("length", [2**14, 2**17, 2**21])
def test_the_workspace_does_not_grow_with_the_scores(gpu_backend, length):
    mask = band(length, gpu_backend.device)
    q = heedful.Placeholder((1, length, 1, 64), gpu_backend.half, mask)
    plain, masked = (heedful.explain(q, q, q, mask=each, backend=gpu_backend.name) for each in (None, mask))
    assert masked.workspace_bytes - plain.workspace_bytes <= max(2 * length * 64 * 2, 2**24)


def test_a_mask_whose_patterns_would_be_too_large(gpu_backend):
    gpu_backend.require_hardware()
    length = 2**14
    q, k, v = (torch.randn(1, length, 3, 64, device=gpu_backend.device).half() for _ in "qkv")
    options = {"backend": gpu_backend.name, "mask": band(length, q.device).contiguous()}
    assert gpu_backend.name != "sm90" or "sparse" in heedful.explain(q, k, v, **options).kernel
    expected = heedful.attention(q.flip(1), k, v, window=(300, 300), backend=gpu_backend.name).flip(1)
    torch.testing.assert_close(heedful.attention(q, k, v, **options), expected, atol=1e-3, rtol=0)
