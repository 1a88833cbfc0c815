"""Strides are free: any view serves as its contiguous copy would."""

import numpy as np
import pytest
import torch

import heedful
from harness import FP16, Case

SELF_ATTENTION = Case([(150, 150)] * 2, heads=4, kv_heads=2, causal=True)


@pytest.mark.parametrize("form", ["batched", "varlen"])
@pytest.mark.parametrize("strides", ["transposed", "outer_last", "padded", "fused"])
def test_views_run_without_a_copy(backend, strides, form):
    backend.check(SELF_ATTENTION.but(q_form=form, k_form=form, strides=strides))


@pytest.mark.parametrize("form", ["batched", "varlen"])
@pytest.mark.parametrize("strides", ["transposed", "outer_last", "padded"])
def test_strided_output_and_lse(backend, strides, form):
    backend.check(SELF_ATTENTION.but(q_form=form, k_form=form, out_strides=strides))


@pytest.mark.parametrize("strides", ["shifted", "every_other_channel"])
def test_misaligned_or_strided_channels(backend, strides):
    backend.check(SELF_ATTENTION.but(strides=strides))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("names", ["q", "kv"])
def test_zero_strides(backend, names, axis):
    call = backend.prepare(Case([(70, 200)] * 2, heads=4, kv_heads=2))
    for name in names:
        tensor = getattr(call, name)
        repeated = tensor.narrow(axis, 0, 1).expand_as(tensor)
        setattr(call, name, repeated)
        setattr(call.values, name, repeated.flatten(0, 1))
    call.check()


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 1, 2)])
def test_negative_strides(cpu_backend, axes):
    call = cpu_backend.prepare(SELF_ATTENTION.but(dtype=FP16))
    q, k, v = (np.flip(np.flip(tensor.numpy(), axes).copy(), axes) for tensor in (call.q, call.k, call.v))
    out = np.flip(np.empty(q.shape, q.dtype), axes)
    heedful.attention(q, k, v, causal=True, out=out)
    assert np.array_equal(out, call.check().out.view(q.shape).numpy())


def test_an_axis_of_one_may_have_any_stride(backend):
    call = backend.prepare(Case([(1, 100)]))
    call.q = call.q.as_strided(call.q.shape, (0, 2**40, 8, 1))
    call.k = call.k.as_strided(call.k.shape, (2**40, 128, 0, 1))
    call.check()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(backend, axis):
    call = backend.prepare(Case([(3, 3)] * 3, heads=3, dtype=FP16))
    # Only the few pages that are touched take memory on the CPU.
    far_apart = torch.empty(2**31 + 2**17, dtype=FP16, device=backend.device)
    strides = [*call.q.stride()]
    strides[axis] = 2**30 + 2**15
    q, k, v, out = (far_apart.as_strided(call.q.shape, strides, 4096 * index) for index in range(4))
    call.q, call.k, call.v = q.copy_(call.q), k.copy_(call.k), v.copy_(call.v)
    call.invoke(heedful.attention, out=out.fill_(torch.nan), lse=call.lse)
    call.out.copy_(out)
    call.verify()
