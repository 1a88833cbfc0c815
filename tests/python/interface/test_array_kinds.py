"""Each library's arrays go in without a copy, and come back as that library's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import heedful
from libraries import NUMPY, assert_attends, on_libraries, on_writable_libraries

pytestmark = pytest.mark.filterwarnings("error:.*heedful copied")

Q, KV = (2, 5, 2, 64), (2, 19, 2, 64)


@on_libraries()
def test_results_are_arrays_of_the_callers_library(library):
    q, k, v = library.normal(Q, KV, KV)
    out, lse = heedful.attention(q, k, v, return_lse=True)
    assert (type(out), out.dtype, out.device) == (type(q), q.dtype, q.device)
    assert (type(lse), tuple(lse.shape)) == (type(q), Q[:-1])
    assert_attends(library, out, q, k, v)


@on_libraries("numpy", "torch", "jax")
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 4e-3), ("float8_e4m3fn", 5e-2), ("float8_e5m2", 5e-2)])
def test_types_that_numpy_lacks(library, dtype, bound):
    q, k, v = library.normal(Q, KV, KV, dtype=dtype)
    out = heedful.attention(q, k, v)
    assert str(out.dtype).endswith("bfloat16")
    assert_attends(library, out, q, k, v, bound)


@on_libraries()
def test_results_share_no_memory_with_one_another(library):
    q, k, v, other = library.normal(Q, KV, KV, KV)
    first = heedful.attention(q, k, v)
    heedful.attention(q, k, other)
    assert_attends(library, first, q, k, v)


@on_libraries()
@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32"), torch.float32], ids=repr)
def test_out_dtype_by_any_name(library, dtype):
    q, k, v = library.normal(Q, KV, KV)
    out = heedful.attention(q, k, v, out_dtype=dtype)
    assert str(out.dtype).endswith("float32")
    assert_attends(library, out, q, k, v)


@on_writable_libraries
def test_writes_reach_the_callers_memory_through_views(library):
    q, fused, new, out = library.normal(Q, (2, 19, 2, 2, 64), (2, 1, 2, 64), Q)
    k, v = fused[:, :, 0], fused[:, :, 1]
    assert heedful.attention(q, k, v, seqlens_k=18, append=(new, new), out=out) is out
    library.assert_same(fused[:, 18:, 1], new)
    assert_attends(library, out, q, k, v)


@on_libraries()
@pytest.mark.parametrize("form", ["int32", "int64", "list", "tuple", "int"])
def test_forms_of_index_data(library, form):
    q, k, v = library.normal(Q, KV, KV)
    plain = {"list": [7, 7], "tuple": (7, np.int64(7)), "int": 7}
    lengths = plain[form] if form in plain else library.array(np.array([7, 7], form))
    assert_attends(library, heedful.attention(q, k, v, seqlens_k=lengths), q, k[:, :7], v[:, :7])


@on_writable_libraries
@pytest.mark.parametrize("as_array", [True, False])
def test_wide_indices_saturate_and_do_not_wrap(library, as_array):
    q, k, v = library.normal(Q, KV, KV)
    lengths = [7, 2**32 + 7]
    with pytest.raises(ValueError, match="seqlens_k"):
        heedful.attention(q, k, v, seqlens_k=library.array(lengths) if as_array else lengths)
        heedful.check_errors()


@on_libraries()
def test_merge_states_and_apply_rotary(library):
    q, k, v = library.normal(Q, KV, KV)
    parts = [
        heedful.attention(q, k[:, keys], v[:, keys], out_dtype="float32", return_lse=True)
        for keys in (slice(0, 8), slice(8, None))
    ]
    merged = heedful.merge_states(*zip(*parts, strict=True))
    assert type(merged) is type(q)
    assert_attends(library, merged, q, k, v)
    by_180_degrees = heedful.Rotary(*(library.array(np.full((5, 32), value, np.float32)) for value in (-1, 0)))
    library.assert_same(heedful.apply_rotary(q, by_180_degrees), -q)


@on_writable_libraries
def test_a_plan_follows_its_lengths_when_updated(library):
    q, k, v = library.normal(Q, KV, KV)
    lengths = library.array(np.array([3, 3], np.int64))
    plan = heedful.plan(q, k, v, seqlens_k=lengths)
    lengths += 9
    plan.update()
    assert_attends(library, heedful.attention(q, k, v, seqlens_k=lengths, plan=plan), q, k[:, :12], v[:, :12])


@on_libraries("jax")
def test_jax_refuses_writes_and_tracers(library):
    q, k, v = library.normal(Q, KV, KV)
    with pytest.raises(ValueError, match=r"^out: .*immutable"):
        heedful.attention(q, k, v, out=q + 1)
    with pytest.raises(ValueError, match=r"^k_cache: .*immutable"):
        heedful.append_kv(k, v, q, q, seqlens_k=0)
    with pytest.raises(TypeError, match=r"^q: .*tracer"):
        library.module.jit(heedful.attention)(q, k, v)


def test_a_read_only_numpy_array_is_read_but_not_written():
    q, k, v, out = NUMPY.normal(Q, KV, KV, Q)
    q.flags.writeable = out.flags.writeable = False
    assert_attends(NUMPY, heedful.attention(q, k, v), q, k, v)
    with pytest.raises(ValueError, match=r"^out: .*read-only"):
        heedful.attention(q, k, v, out=out)


class WithoutExchangeApi(torch.Tensor):
    """As tensors are in older versions of PyTorch."""

    __dlpack_c_exchange_api__ = None


@on_libraries("torch")
@pytest.mark.parametrize("kind", [torch.Tensor, WithoutExchangeApi])
def test_tensors_with_and_without_the_exchange_api(library, kind):
    q, k, v = (x.as_subclass(kind) for x in library.normal(Q, KV, KV))
    assert_attends(library, heedful.attention(q, k, v, splits=2), q, k, v)


def negated_lazily(tensor, kind):
    """The same values, from memory that holds their negatives."""
    return torch._neg_view(-tensor).as_subclass(kind)


@on_libraries("torch")
@pytest.mark.parametrize("kind", [torch.Tensor, WithoutExchangeApi])
@pytest.mark.parametrize(
    "name", ["q", "k", "v", "bias", "alibi_slopes", "sink_logits", "v_scale", "seqlens_q", "cos", "sin", "positions_q"]
)
def test_an_input_with_the_negative_bit_has_its_own_sign(library, kind, name):
    def attend(cos, sin, positions_q, **others):
        return heedful.attention(**others, rotary=heedful.Rotary(cos, sin, positions_q=positions_q))

    names = ("bias", "alibi_slopes", "sink_logits", "v_scale", "cos", "sin")
    arguments = dict(zip("qkv", library.normal(Q, KV, KV), strict=True))
    arguments |= zip(names, library.normal((5, 19), (2,), (2,), (), (19, 32), (19, 32), dtype="float32"), strict=True)
    arguments |= {"seqlens_q": library.array(np.int32([5, 3])), "positions_q": library.array(np.ones((2, 5), np.int32))}
    with pytest.warns(UserWarning, match=f"{name}: it is a lazily negated view"):
        out = attend(**arguments | {name: negated_lazily(arguments[name], kind)})
    library.assert_same(out, attend(**arguments))


@on_libraries("torch")
@pytest.mark.parametrize("kind", [torch.Tensor, WithoutExchangeApi])
@pytest.mark.parametrize("name", ["k", "v", "out", "lse"])
def test_a_cache_or_an_output_with_the_negative_bit_is_refused(library, kind, name):
    arguments = dict(zip(("q", "k", "v", "out"), library.normal(Q, KV, KV, Q), strict=True))
    arguments["lse"] = library.array(np.zeros(Q[:-1], np.float32))
    with pytest.raises(ValueError, match=f"^{name}: .*resolve_neg"):
        heedful.attention(**arguments | {name: negated_lazily(arguments[name], kind)}, seqlens_k=7)


@on_libraries("torch")
def test_other_lazy_tensors_are_right_or_refused(library):
    q, k, v = library.normal(Q, KV, KV)
    wide = negated_lazily(library.array(np.int64([7, 7])), torch.Tensor)
    assert_attends(library, heedful.attention(q, k, v, seqlens_k=wide), q, k[:, :7], v[:, :7])
    with pytest.raises(TypeError, match=r"^v: .*no memory of its own"):
        heedful.attention(q, k, torch._efficientzerotensor(KV, dtype=v.dtype, device=v.device))
    with pytest.raises(TypeError, match=r"^v: .*complex64"):
        heedful.attention(q, k, v.to(torch.complex64).conj())


@on_libraries("torch")
def test_autograd_notices_a_write(library):
    q, k, v, out = library.normal(Q, KV, KV, Q)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    heedful.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_libraries("torch")
def test_inference_tensors_can_be_written(library):
    with torch.inference_mode():
        q, k, v, out = library.normal(Q, KV, KV, Q)
        assert_attends(library, heedful.attention(q, k, v, out=out), q, k, v)


def test_no_framework_is_imported_for_numpy_arrays():
    script = (
        "import sys, numpy, heedful; x = numpy.ones((1, 1, 1, 8), 'float32'); heedful.attention(x, x, x);"
        "print(sorted({'torch', 'jax', 'cupy', 'ml_dtypes', 'safetensors'} & set(sys.modules)))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "HEEDFUL_BACKEND"}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment) == "[]\n"
