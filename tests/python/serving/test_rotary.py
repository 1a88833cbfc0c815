"""Rotary embeddings inside the attention call."""

import pytest
import torch

import heedful
from harness import BF16, FP16, Case, RotaryCase, oracle

DECODE = Case([(2, 300), (2, 2), (2, 65)], heads=4, kv_heads=2, causal=True, appended=[2] * 3)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [None, 2, 20, 64])
def test_append_with_rotary(backend, dtype, width, interleaved):
    backend.check(DECODE.but(dtype=dtype, rotary=RotaryCase(width=width, interleaved=interleaved)))


@pytest.mark.parametrize("data_type", [BF16, FP16])
def test_tables_in_the_datas_type(backend, data_type):
    backend.check(DECODE.but(dtype=data_type, rotary=RotaryCase(table_dtype=data_type)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_as_if_rotated_beforehand(backend, interleaved):
    case = Case([(3, 8)], appended=[3], rotary=RotaryCase(interleaved=interleaved))
    values = backend.draw(case)
    fused = backend.check(case, values)

    def rotated(x):
        return oracle.rotate(x, values.cos, values.sin, torch.tensor([5, 6, 7], device=x.device), interleaved)

    contents = {"q": rotated(values.q), "k_new": rotated(values.k_new), "k": values.k, "v": values.v}
    beforehand = backend.check(case.but(rotary=None), **contents, v_new=values.v_new)
    assert (fused.out - beforehand.out).abs().max() <= 2**-6


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "width"), [(96, 24), (80, 20), (80, 80)])
def test_widths_at_a_far_position(backend, dim, width, interleaved):
    case = Case([(1, 2)], heads=2, dim=dim, appended=[1])
    rotary = RotaryCase(width=width, interleaved=interleaved, positions="qk", table_rows=100001)
    backend.check(case.but(rotary=rotary), positions_q=100000, positions_k=100000)


@pytest.mark.parametrize("positions", ["", "q", "k", "qk"])
@pytest.mark.parametrize(
    "form",
    [
        {"leftpad": [7, 0, 100]},
        {"k_form": "paged", "cache_rows": True, "spare_rows": 2},
        {"q_form": "varlen", "new_form": "varlen", "appended": [1, 2, 0]},
    ],
)
def test_positions(backend, form, positions):
    backend.check(DECODE.but(rotary=RotaryCase(positions=positions), **form))


@pytest.mark.parametrize("positions", ["", "qk"])
@pytest.mark.parametrize("lengths", [(200, 200), (70, 333), (150, 40)])
def test_all_keys_are_rotated_in_a_call_without_a_cache(backend, lengths, positions):
    backend.check(Case([lengths] * 2, heads=4, kv_heads=2, causal=True, rotary=RotaryCase(positions=positions)))


@pytest.mark.parametrize("keys", ["all", "none"])
@pytest.mark.parametrize(
    "form",
    [
        {"appended": None, "leftpad": [7, 0, 100]},
        {"appended": None, "q_form": "varlen", "k_form": "varlen"},
        {"k_form": "paged", "window": (40, 0)},
    ],
)
def test_named_keys(backend, form, keys):
    backend.check(DECODE.but(rotary=RotaryCase(keys=keys), **form))


def test_prefill_with_append_and_rotary(backend):
    tokens, heads = backend.sized(cpu=(400, 4), gpu=(2000, 32))
    case = Case([(tokens, tokens + 50), (1, 99)], heads=heads, kv_heads=heads // 4, q_form="varlen", k_form="paged")
    backend.check(case.but(causal=True, appended=[tokens, 1], new_form="varlen", rotary=RotaryCase()))


def test_a_cache_without_an_append_needs_keys_named(backend):
    call = backend.prepare(DECODE.but(appended=None, rotary=RotaryCase(keys="none")))
    with pytest.raises(ValueError, match="keys"):
        call.invoke(heedful.attention, rotary=heedful.Rotary(call.values.cos, call.values.sin))
