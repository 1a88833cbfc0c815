"""Head dims, types, head ratios, and lengths on every side of a tile's edge."""

import math

import pytest
import torch

import heedful
from harness import FP16, FP32, Backend, Case

TILE_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]
DIMS_BETWEEN = [(8, 8), (32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (160, 160), (192, 192), (224, 224)]
UNEQUAL_DIMS = [(64, 128), (128, 64), (96, 64), (144, 120), (64, 256), (256, 32)]
ODD_DIMS = [(1, 1), (7, 3), (33, 33), (100, 100), (127, 129), (255, 255)]
TILE_EDGES = [1, 2, 16, 17, 63, 64, 65, 79, 81, 127, 128, 129, 175, 177, 191, 192, 193, 255, 256, 257, 385, 513]


@pytest.mark.parametrize("dims", TILE_DIMS)
def test_one_tile(backend, dtype, dims):
    backend.check(Case([(64, 64)], dim=dims[0], dim_v=dims[1], dtype=dtype))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", TILE_DIMS)
def test_several_tiles(backend, dtype, dims, causal):
    backend.check(Case([(300, 555)] * 2, heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype, causal=causal))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", TILE_DIMS)
def test_several_waves_of_work(backend, dims, causal):
    lengths, heads = backend.sized(cpu=([(1030, 1100)], 2), gpu=([(2100, 2333)] * 3, 16))
    backend.check(Case(lengths, heads=heads, kv_heads=heads // 2, dim=dims[0], dim_v=dims[1], causal=causal))


@pytest.mark.parametrize("dims", TILE_DIMS)
def test_many_items_of_one_key_tile(backend, dims):
    backend.check(Case([(70, 50)] * 8, heads=backend.sized(cpu=4, gpu=96), dim=dims[0], dim_v=dims[1], dtype=FP16))


@pytest.mark.parametrize("dims", DIMS_BETWEEN + UNEQUAL_DIMS)
def test_dims_between_tiles(backend, dtype, dims):
    # Padded strides put NaN right after each head's last channel.
    case = Case([(130, 200)], heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype, causal=True)
    backend.check(case.but(strides="padded", out_strides="padded"))


@pytest.mark.parametrize("dims", [(8, 8), (40, 40), (24, 56), (72, 72), (88, 48)])
def test_nan_does_not_reach_later_items_through_padded_channels(backend, dims):
    call = backend.prepare(backend.on_few_sms(Case([(200, 150)] * 6, heads=8, dim=dims[0], dim_v=dims[1])))
    clean = call.check()
    for tensor in call.tensors:
        tensor[::2] = math.nan
    call.launch()
    assert torch.equal(call.out[1::2], clean.out.unflatten(0, (6, 200))[1::2])


@pytest.mark.parametrize("dims", ODD_DIMS)
def test_odd_dims(backend, dtype, dims):
    backend.check(Case([(130, 200)], heads=2, dim=dims[0], dim_v=dims[1], dtype=dtype, causal=True))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", TILE_DIMS)
def test_lengths_around_tile_edges(backend, dims, causal):
    for len_q, len_k in [*zip(TILE_EDGES, TILE_EDGES, strict=True), *zip(TILE_EDGES, TILE_EDGES[::-1], strict=True)]:
        backend.check(Case([(len_q, len_k)], dim=dims[0], dim_v=dims[1], dtype=FP16, causal=causal))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_keys_that_end_around_the_middle_of_a_tile(backend, dim, causal):
    lengths = [(130, 128 + middle + step) for middle in (16, 32, 48, 64, 96) for step in (-1, 0, 1)]
    backend.check(Case(lengths, dim=dim, causal=causal, q_form="varlen", k_form="varlen"))


@pytest.mark.parametrize("keys", [1, 31, 33, 127, 129])
def test_padding_is_not_counted(backend, keys):
    result = backend.check(Case([(1, keys)]), q=0, v=1)
    assert (result.out == 1).all()
    assert result.lse.item() == pytest.approx(math.log(keys), abs=1e-3)


@pytest.mark.parametrize("len_q", [1, 3, 150])
@pytest.mark.parametrize("heads", [(2, 1), (8, 2), (32, 4), (40, 8), (24, 4), (28, 4), (64, 4), (71, 1), (130, 1)])
def test_head_ratios(backend, heads, len_q):
    backend.check(Case([(len_q, 170)], heads=heads[0], kv_heads=heads[1], dim=64, causal=True))


@pytest.mark.parametrize(("heads", "kv_heads"), [(40, 8), (24, 4), (28, 4), (64, 4), (71, 1)])
def test_each_head_reads_its_own_kv_head(backend, heads, kv_heads):
    labels = torch.arange(1.0, kv_heads + 1)[:, None]
    result = backend.check(Case([(5, 64)], heads=heads, kv_heads=kv_heads), q=0, v=labels)
    assert (result.out.cpu() == labels.repeat_interleave(heads // kv_heads, 0)).all()


def test_heads_must_be_a_multiple_of_kv_heads(backend):
    q, kv = (backend.random().normal(1, 4, heads, 128, dtype=backend.half) for heads in (30, 4))
    with pytest.raises(ValueError, match=r"30.*\b4\b|\b4\b.*30"):
        heedful.attention(q, kv, kv)


@pytest.mark.parametrize("lengths", [[], [(0, 9)] * 2, [(5, 0)] * 2, [(0, 0)]])
def test_nothing_to_do(backend, lengths):
    result = backend.check(Case(lengths, heads=2))
    assert (result.out == 0).all()
    assert (result.lse == -math.inf).all()


def test_results_are_allocated_when_not_given(backend, dtype):
    call = backend.prepare(Case([(70, 90)] * 2, heads=4, kv_heads=2, dim=192, dim_v=128, dtype=dtype))
    out, lse = call.invoke(heedful.attention, return_lse=True)
    assert (out.shape, out.dtype, out.device) == ((2, 70, 4, 128), dtype, call.q.device)
    assert (lse.shape, lse.dtype, lse.device) == ((2, 70, 4), FP32, call.q.device)
    assert torch.equal(call.invoke(heedful.attention), out)
    call.out.copy_(out)
    call.lse.copy_(lse)
    call.verify()


def test_a_gpu_refuses_fp32_by_name(gpu_backend):
    q = gpu_backend.random().normal(1, 4, 1, 64)
    with pytest.raises((TypeError, ValueError), match="float32"):
        heedful.attention(q, q, q, backend=gpu_backend.name)


@pytest.mark.parametrize("lengths", [(16, 16), (128, 77), (197, 197), (300, 20)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 5.0}, {"batch_invariant": True}], ids=",".join)
def test_many_short_sequences_for_each_cta(backend, options, lengths):
    backend.check(Case([lengths] * backend.sized(cpu=13, gpu=701), heads=7, dim=64, **options))


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(
    ("length", "options", "tile"), [(128, {}, "128x"), (384, {}, "192x"), (128, {"batch_invariant": True}, "192x")]
)
def test_hopper_drops_a_consumer_that_would_idle(length, options, tile):
    backend = Backend("sm90")
    # A margin keeps the call from the short prefill kernel.
    call = backend.prepare(Case([(length, length)] * 12, heads=backend.sms - 2, dim=64, sm_margin=2, **options))
    assert f"tile {tile}" in call.kernel
    call.check()


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("len_q", [193, 257, 385, 450, 520])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"dim": 40}, {"dim": 72}], ids=str)
def test_hopper_consumers_with_no_query_pass_many_tiles(len_q, options):
    backend = Backend("sm90")
    case = Case([(len_q + 384, 1500)] * 2, heads=6, dim=64).but(**options)
    for schedule in (case, case.but(batch_invariant=True)):
        call = backend.prepare(backend.on_few_sms(schedule))
        assert "tile 192x" in call.kernel or not schedule.batch_invariant
        call.check()
