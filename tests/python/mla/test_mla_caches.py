"""Where the latent cache lies, and appending to it. Every slot and table entry out of reach is NaN or -1."""

import math

import pytest
import torch

import heedful
from harness import BF16, E4M3, FP16, MlaCase, RotaryCase


@pytest.mark.parametrize("heads", [8, 16, 20, 128])
@pytest.mark.parametrize("page_size", [1, 16, 17, 48, 64, 100, 256, 1072])
def test_page_sizes(backend, page_size, heads):
    case = MlaCase([(1, 1000)], heads=heads, dtype=FP16, k_form="paged", page_size=page_size, strides="fused")
    backend.check(case)


def test_garbage_in_the_last_page(backend):
    result = backend.check(MlaCase([(1, 19)], k_form="paged", k_tokens=256), q=0, q_latent=0, k=1, v=1)
    assert (result.out == 1).all()
    assert result.lse[0].tolist() == pytest.approx([math.log(19)] * 16, abs=1e-3)


def test_garbage_in_a_call_before(backend):
    poisoned = backend.prepare(MlaCase([(1, 256)] * backend.sized(cpu=2, gpu=264)), k=math.nan, v=math.nan)
    poisoned.launch()
    assert (backend.check(MlaCase([(1, 77)]), q=0, q_latent=0, v=1).out == 1).all()


@pytest.mark.parametrize("heads", [8, 16])
@pytest.mark.parametrize("k_form", ["batched", "paged"])
@pytest.mark.parametrize(
    "form",
    [
        {"strides": "dense"},
        {"strides": "fused"},
        {"strides": "padded", "out_strides": "padded"},
        {"strides": "transposed", "out_strides": "transposed"},
        {"strides": "outer_last"},
        {"leftpad": [16, 64]},
        {"leftpad": [3, 141]},
        {"cache_rows": True},
        {"max_seqlen_slack": 0, "spare_slots": 200},
    ],
)
def test_forms(backend, form, k_form, heads):
    backend.check(MlaCase([(2, 200), (2, 129)], heads=heads, k_form=k_form, **form))


@pytest.mark.parametrize("heads", [8, 16])
@pytest.mark.parametrize("k_form", ["batched", "paged"])
@pytest.mark.parametrize("strides", ["dense", "fused"])
@pytest.mark.parametrize("rotary", [None, RotaryCase(), RotaryCase(interleaved=True, table_dtype=BF16, positions="qk")])
def test_append(backend, rotary, strides, k_form, heads):
    case = MlaCase([(2, 2), (2, 65), (2, 200)], appended=[2] * 3, k_form=k_form, strides=strides, rotary=rotary)
    backend.check(case.but(heads=heads))


@pytest.mark.parametrize("heads", [2, 16, 128])
@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3, "kv_scale": 0.75}, {"leftpad": [5, 0, 0, 70]}])
def test_a_ragged_append_with_rotary(backend, options, heads):
    case = MlaCase([(1, 130), (3, 64), (0, 9), (2, 2)], heads=heads, appended=[1, 3, 0, 2], rotary=RotaryCase())
    backend.check(case.but(q_form="varlen", new_form="varlen", k_form="paged", strides="fused", **options))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("rotary", [RotaryCase(keys="all"), RotaryCase(keys="none"), RotaryCase(width=16, keys="all")])
def test_rotary_without_append(backend, rotary, heads):
    backend.check(MlaCase([(1, 200), (1, 70)], heads=heads, k_form="paged", rotary=rotary))


def test_append_kv_fills_a_latent_cache(backend):
    call = backend.prepare(MlaCase([(2, 2), (2, 65)], appended=[2, 2], k_form="paged", strides="fused"))
    latent, rope = (tokens[..., None, :] for tokens in call.options["append"])
    places = {name: call.options[name] for name in ("page_table", "seqlens_k")}
    heedful.append_kv(call.k, call.v, rope, latent, backend=backend.name, **places)
    call.verify_append()


def test_rotary_leaves_the_appended_latent_alone(backend):
    call = backend.prepare(MlaCase([(1, 50)], appended=[1], strides="fused", rotary=RotaryCase()))
    call.launch()
    assert torch.equal(call.v[0, 49], call.values.v_new[0])
    assert not torch.equal(call.k[0, 49], call.values.k_new[0])
