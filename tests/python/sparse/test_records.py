"""Caches of records: every stored value is read exactly, and appends are checked byte for byte."""

import pytest
import torch

import heedful
from harness import BF16, E4M3, FP32, UINT8, V3_2, V4, MlaCase, RotaryCase
from harness.memory import POISON, bits
from harness.records import FORMATS

CASES = {V3_2: MlaCase([], heads=4, cache_format=V3_2), V4: MlaCase([], heads=4, dim=0, cache_format=V4)}
each_format = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
UNIFORM = {"lengths": [(1, 3), (1, 17), (1, 200)], "appended": [3] * 3}
VARLEN = UNIFORM | {"appended": [1, 0, 150], "new_form": "varlen", "k_form": "paged"}


def append_records(call, slots):
    call.memory.remember()
    options = {name: call.options[name] for name in ("cache_format", "backend")}
    heedful.append_records(call.tensors[2], *call.options["append"], slots=slots, **options)


def read_back(backend, case, records, dtype):
    """Each slot's latent, as the output of a query that lists that slot alone."""
    count = records.shape[0] * records.shape[1]
    q_latent, q_rope = torch.zeros(count, 1, 1, 576, dtype=dtype, device=backend.device).split([512, 64], -1)
    slots = torch.arange(count, dtype=torch.int32, device=backend.device).view(count, 1, 1)
    options = {"key_lists": heedful.KeyLists(slots, slots=True), "cache_format": case.cache_format, "causal": False}
    q_rope = q_rope if case.dim else None
    return heedful.mla_decode(q_latent, q_rope, records, None, scale=1.0, backend=backend.name, **options)[:, 0, 0]


@each_format
def test_every_finite_code_is_read_exactly(backend, dtype, case):
    layout = FORMATS[case.cache_format]
    latent = backend.random().normal(8, 512)
    scales = layout.other_scales(latent)
    fields = layout.encode(latent, latent[:, : case.dim], scales)
    codes = torch.arange(fields.narrow.numel(), device=backend.device).view_as(fields.narrow) % 255
    fields = fields._replace(narrow=codes.masked_fill(codes == 127, 0).to(UINT8))
    records = torch.empty(2, 4, layout.bytes, dtype=UINT8, device=backend.device)
    for view, content in zip(layout.views(records), layout.join(fields), strict=True):
        view.copy_(content.view(2, 4, -1))
    assert torch.equal(read_back(backend, case, records, dtype), layout.decode(fields, dtype)[0])


@each_format
def test_a_round_trip_loses_only_e4m3s_rounding(backend, dtype, case):
    layout, latent = FORMATS[case.cache_format], backend.random().normal(12, 512, dtype=dtype)
    records = torch.zeros(3, 4, layout.bytes, dtype=UINT8, device=backend.device)
    rope, slots = latent[:, :64] if case.dim else None, list(range(12))
    heedful.append_records(records, latent, rope, slots=slots, cache_format=case.cache_format, backend=backend.name)
    half_of_least_step = float(layout.appended_scales(latent).max()) * 2.0**-10
    torch.testing.assert_close(read_back(backend, case, records, dtype), latent, rtol=2.0**-4, atol=half_of_least_step)


@each_format
@pytest.mark.parametrize("records_dtype", [UINT8, E4M3])
@pytest.mark.parametrize("pages", [{}, *({"k_form": "paged", "page_size": size} for size in (1, 7, 64))])
def test_a_dense_step_that_appends(backend, case, pages, records_dtype):
    backend.check(case.but(**UNIFORM, **pages, records_dtype=records_dtype, strides="padded"))


@pytest.mark.parametrize("rotary", [RotaryCase(), RotaryCase(width=24, interleaved=True, positions="qk")], ids=str)
def test_rope_keys_are_rotated_as_they_are_appended(backend, dtype, rotary):
    backend.check(CASES[V3_2].but(**VARLEN, dtype=dtype, rotary=rotary))


@each_format
@pytest.mark.parametrize("tokens", [UNIFORM, VARLEN], ids=["uniform", "varlen"])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_append_records(backend, dtype, case, tokens, index_type):
    call = backend.prepare(case.but(**tokens, dtype=dtype, strides="fused"))
    append_records(call, call.appended_slots().to(index_type))
    call.verify_append()


@each_format
def test_a_slot_of_minus_one_skips_its_token(backend, case):
    call = backend.prepare(case.but(**VARLEN))
    slots = call.appended_slots()
    slots[0] = -1
    append_records(call, slots)
    assert all((bits(part)[call.appended_places][0] == POISON).all() for part in (call.k, call.v))
    call.verify_append(poisoned=0)


@each_format
@pytest.mark.parametrize("slot", [-2, 40 * 16, 2**32])
def test_a_slot_out_of_range(backend, case, slot):
    call = backend.prepare(case.but(**VARLEN))
    slots = call.appended_slots().long()
    slots[0] = slot
    backend.expect_bad_index_data(lambda: append_records(call, slots), "^slots: token 0 has slot ")
    call.verify_append(poisoned=0) if backend.is_gpu else call.complain(call.memory.stray_writes())


@each_format
def test_blocks_of_every_magnitude(backend, dtype, case):
    """Each token's largest channels are 0, a type's extremes, or lie at or beside 448 times a power of two."""
    numbers = torch.finfo(dtype)
    edges = [
        448 * 2.0**power * (1 + step * numbers.eps) for power in (-127, -126, -125, -9, 0, 7) for step in (-1, 0, 1)
    ]
    largest = torch.tensor([0, numbers.tiny * numbers.eps, numbers.tiny / 2, numbers.tiny, numbers.max, *edges])
    latents = backend.random().uniform(-1, 1, len(largest), 1, 512).cpu()
    latents[..., 5::64] = -1
    case = case.but(lengths=[(1, len(largest))], appended=[len(largest)], dtype=dtype)
    call = backend.prepare(case, v_new=latents * largest[:, None, None])
    append_records(call, call.appended_slots())
    call.verify_append()


@each_format
def test_ties_round_to_even(backend, case):
    codes = torch.arange(127, dtype=UINT8).view(E4M3).to(FP32)
    ties = (codes[:-1] + codes[1:]) / 2
    block = torch.cat([ties.view(2, 63), torch.full((2, 1), 448.0)], 1)
    latents = torch.cat([block, -block]).repeat(1, 8)[:, None]
    call = backend.prepare(case.but(lengths=[(1, 4)], appended=[4], dtype=BF16), v_new=latents)
    append_records(call, call.appended_slots())
    call.verify_append()
