"""What is particular to mla_decode's Python arguments. Messages name them, and not attention's."""

import inspect

import numpy as np
import pytest
import torch

import heedful
from harness import BF16, MlaCase
from harness.values import rotary_tables


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def arguments(**changes):
    tensors = {"q_latent": ones(2, 1, 4, 16), "q_rope": ones(2, 1, 4, 8), "kv_latent": ones(2, 9, 16)}
    return tensors | {"k_rope": ones(2, 9, 8), "scale": 0.1} | changes


def test_it_is_causal_by_default_and_returns_the_callers_array_type():
    latents = np.arange(9, dtype=np.float32)[:, None] * ones(2, 9, 16)
    out = heedful.mla_decode(**arguments(q_latent=0 * ones(2, 2, 4, 16), q_rope=ones(2, 2, 4, 8), kv_latent=latents))
    assert isinstance(out, np.ndarray)
    assert out[1, :, 3, 15].tolist() == pytest.approx([3.5, 4])


@pytest.mark.parametrize("function", [heedful.mla_decode, heedful.explain_mla, heedful.plan_mla])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale": None}, ValueError, "scale: is absent"),
        ({"causal": "yes"}, TypeError, "causal: "),
        ({"q_rope": [1.0]}, TypeError, "q_rope: "),
        ({"q_rope": ones(2, 1, 3, 8)}, ValueError, "q_rope: .* the shape of q_latent"),
        ({"kv_latent": ones(2, 9, 1, 16)}, ValueError, "kv_latent: .* no head axis"),
        ({"kv_latent": ones(2, 9, 16, dtype=np.float16)}, TypeError, "kv_latent: .* the type of q_latent"),
        ({"kv_latent": ones(2, 9, 32)[..., ::2]}, ValueError, "kv_latent: .* never copied"),
        ({"k_rope": ones(2, 9, 4)}, ValueError, "k_rope: .* as in q_rope"),
        ({"kv_scale": ones(2)}, ValueError, "kv_scale: .* one element"),
        ({"append": ones(2, 1, 24), "seqlens_k": 3}, TypeError, r"append: .*\(latent, rope\)"),
        ({"append": (ones(2, 1, 8), ones(2, 1, 16)), "seqlens_k": 3}, ValueError, r"append\.rope: .* of k_rope"),
        ({"cu_seqlens_new": [0, 1, 2]}, ValueError, r"cu_seqlens_new: .*\(latent, rope\)"),
        ({"softcap": 30.0}, TypeError, ".*softcap"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_refusals(function, changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        function(**arguments(**changes))


@pytest.mark.parametrize("function", [heedful.explain_mla, heedful.plan_mla])
def test_explain_and_plan_show_the_same_parameters(function):
    assert inspect.signature(function).parameters == inspect.signature(heedful.mla_decode).parameters


@pytest.mark.parametrize("name", ["q_latent", "q_rope"])
def test_a_misaligned_query_is_copied_with_a_warning(backend, name):
    call = backend.prepare(MlaCase([(1, 70)]))
    expected = call.check()
    tensors = dict(zip(("q_latent", "q_rope", "kv_latent", "k_rope"), call.tensors, strict=True))
    tensors[name] = call.memory.holding("strided", tensors[name], "every_other_channel")
    with pytest.warns(UserWarning, match=f"^{name}: .*heedful copied"):
        assert torch.equal(heedful.mla_decode(**tensors, **call.options)[0], expected.out)


@pytest.mark.parametrize("name", ["kv_latent", "k_rope"])
def test_a_gpu_refuses_a_misaligned_cache_by_name(gpu_backend, name):
    call = gpu_backend.prepare(MlaCase([(1, 70)]))
    tensors = dict(zip(("q_latent", "q_rope", "kv_latent", "k_rope"), call.tensors, strict=True))
    tensors[name] = call.memory.holding("shifted", tensors[name], "shifted")
    with pytest.raises(ValueError, match=f"^{name}: .*never copied"):
        heedful.mla_decode(**tensors, **call.options)


def test_one_int_is_every_tokens_position(cpu_backend):
    call = cpu_backend.prepare(MlaCase([(1, 8)] * 2, appended=[1, 1]))
    tables = rotary_tables(8, 64, BF16, "cpu")
    by_default = call.invoke(call.attend, rotary=heedful.Rotary(*tables))
    assert torch.equal(
        call.invoke(call.attend, rotary=heedful.Rotary(*tables, positions_q=7, positions_k=7)), by_default
    )
