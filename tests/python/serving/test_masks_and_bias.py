"""Boolean masks, speculative-tree masks, bias and ALiBi."""

import math

import pytest
import torch

from harness import BF16, FP16, FP32, Case
from harness.values import per_token

UNIFORM = Case([(150, 333)] * 2, heads=4, kv_heads=2, dtype=FP16)
MIXED = UNIFORM.but(lengths=[(1, 700), (140, 200), (4, 65), (30, 9)], q_form="varlen", k_form="paged", causal=True)
DRAFTS = UNIFORM.but(lengths=[(7, 300), (7, 7), (7, 130)])
AXES = ["bhqk", "bqk", "hqk", "qk", "bk", "k", "bhq", ""]


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_broadcasting(backend, name, axes):
    backend.check(UNIFORM.but(**{name: axes}))


@pytest.mark.parametrize("bias_dtype", [FP32, FP16, BF16])
def test_bias_types(backend, dtype, bias_dtype):
    backend.check(UNIFORM.but(lengths=[(70, 256)], dtype=dtype, bias="hqk", bias_dtype=bias_dtype))


@pytest.mark.parametrize("term", [{"mask": "bhqk"}, {"bias": "bhqk"}, {"alibi_slopes": "bh"}, {"tree_mask": True}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False, "leftpad": [3, 0, 70, 16]},
        {"align": "start", "causal": False},
        {"window": (90, 0), "splits": 3},
        {"softcap": 2.0, "scale": -0.1},
        {"scale": 0.0, "dim": 64},
        {"dim": 256, "q_form": "batched", "k_form": "batched", "cache_rows": True},
    ],
)
def test_terms_in_a_mixed_batch(backend, options, term):
    backend.check(MIXED.but(**term, **options))


def test_all_terms_at_once(backend):
    terms = {"mask": "bqk", "bias": "hqk", "alibi_slopes": "h", "tree_mask": True, "sink_logits": FP32}
    backend.check(MIXED.but(**terms, softcap=5.0, window=(100, 0), sink_tokens=3))


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("view", ["transposed", "shifted", "two_axes"])
def test_views_of_a_mask_or_bias(backend, name, view):
    call = backend.prepare(UNIFORM.but(**{name: "qk"}))
    dense = call.options[name]
    call.options[name] = {
        "transposed": dense.mT.contiguous().mT,
        "shifted": call.memory.holding(name, dense, "shifted"),
        "two_axes": dense[0, 0],
    }[view]
    call.check()


@pytest.mark.parametrize("hidden_keys", [slice(128), slice(128, None)], ids=["first", "last"])
@pytest.mark.parametrize("hider", [False, -math.inf, torch.finfo(FP32).min])
def test_hidden_tiles(backend, hider, hidden_keys):
    name = "mask" if hider is False else "bias"
    term = torch.ones(256, 256, dtype=torch.bool) if hider is False else torch.zeros(256, 256)
    term[:, hidden_keys] = term[200] = hider
    v = torch.ones(256)
    v[hidden_keys] = 100
    result = backend.check(Case([(256, 256)], **{name: "qk"}), q=0, v=per_token(v), **{name: term})
    # A finite bias, however low, hides nothing from a row that has no better key.
    wholly_hidden = 50.5 if hider == torch.finfo(FP32).min else 0
    assert result.out[:, 0, 0].tolist() == [1] * 200 + [wholly_hidden] + [1] * 55


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("axes", ["h", "bh"])
def test_alibi(backend, dtype, axes, causal):
    backend.check(UNIFORM.but(dtype=dtype, alibi_slopes=axes, causal=causal))


@pytest.mark.parametrize("len_q", [1, 130])
def test_steep_alibi_far_into_a_sequence(backend, len_q):
    case = Case([(len_q, backend.sized(cpu=20000, gpu=100000))], heads=2, kv_heads=1, dim=64, dtype=FP16)
    backend.check(case.but(causal=True, alibi_slopes="h"), alibi_slopes=[0.84, 0.3])


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"splits": 4}, {"appended": [7] * 3, "k_form": "paged"}])
def test_tree_mask(backend, options):
    backend.check(DRAFTS.but(tree_mask=True, **options))


def test_a_draft_sees_the_prefix_and_its_ancestors(backend):
    ancestors = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    v = per_token([0, 0, 3, 1, 5, 2])
    result = backend.check(Case([(4, 6)], tree_mask=True), q=0, v=v, tree_mask=ancestors)
    assert result.out[:, 0, 0].tolist() == [1, 1, 2, 2]
