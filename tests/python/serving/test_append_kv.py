"""The append on its own, by lengths or by a list of slots."""

import pytest
import torch

import heedful
from harness import E4M3, E5M2, Case, RotaryCase
from harness.memory import POISON, bits

PLACING = ("seqlens_k", "cu_seqlens_new", "cu_seqlens_k", "cache_rows", "page_table")
UNIFORM = Case([(1, 3), (1, 17), (1, 200)], heads=2, dim=64, dim_v=96, appended=[3] * 3)
VARLEN = UNIFORM.but(appended=[1, 0, 150], new_form="varlen")
CONVERSIONS = [
    {},
    {"kv_dtype": E4M3, "k_scale": 0.3, "v_scale": "h"},
    {"kv_dtype": E5M2, "k_scale": "h", "rotary": RotaryCase(width=24, positions="k")},
]


def append_kv(call, **placing):
    names = ("k_scale", "v_scale", "rotary", "backend", *(() if placing else PLACING))
    options = {name: call.options[name] for name in names if name in call.options}
    call.memory.remember()
    heedful.append_kv(call.k, call.v, *call.options["append"], **options, **placing)


@pytest.mark.parametrize("conversion", [*CONVERSIONS, {"rotary": RotaryCase(interleaved=True), "v_scale": "bh"}])
@pytest.mark.parametrize("cache", [{"cache_rows": True}, {"k_form": "varlen"}, {"k_form": "paged", "page_size": 7}])
@pytest.mark.parametrize("case", [UNIFORM, VARLEN], ids=["uniform", "varlen"])
def test_by_lengths(backend, case, cache, conversion):
    call = backend.prepare(case.but(**cache, **conversion))
    append_kv(call)
    call.verify_append()


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("case", [UNIFORM, VARLEN], ids=["uniform", "varlen"])
def test_by_slots(backend, case, conversion):
    call = backend.prepare(case.but(k_form="paged", strides="transposed", **conversion))
    append_kv(call, slots=call.appended_slots())
    call.verify_append()


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_a_slot_of_minus_one_skips_its_token(backend, index_type):
    call = backend.prepare(VARLEN.but(k_form="paged"))
    slots = call.appended_slots().to(index_type)
    slots[0] = -1
    append_kv(call, slots=slots)
    assert (bits(call.k)[call.appended_places][0] == POISON).all()
    call.verify_append(poisoned=0)


def test_on_the_cpu_the_later_token_for_a_slot_stays(cpu_backend):
    call = cpu_backend.prepare(VARLEN)
    slots = call.appended_slots()
    slots[0] = slots[-1]
    append_kv(call, slots=slots)
    call.verify_append(poisoned=0)


@pytest.mark.parametrize("slot", [-2, 600])
def test_a_slot_out_of_range(backend, slot):
    call = backend.prepare(VARLEN)
    slots = call.appended_slots()
    slots[0] = slot
    backend.expect_bad_index_data(lambda: append_kv(call, slots=slots), f"^slots: token 0 has slot {slot}")
    call.verify_append(poisoned=0) if backend.is_gpu else call.complain(call.memory.stray_writes())


@pytest.mark.parametrize(("slot", "shown"), [(2**32, 2**31 - 1), (-(2**32) - 1, -(2**31))])
def test_an_int64_slot_does_not_wrap_around(backend, slot, shown):
    call = backend.prepare(VARLEN)
    slots = call.appended_slots().long()
    slots[0] = slot
    backend.expect_bad_index_data(lambda: append_kv(call, slots=slots), f"^slots: token 0 has slot {shown}")


def test_a_full_cache(backend):
    call = backend.prepare(UNIFORM)
    call.options["seqlens_k"][2] += 1
    backend.expect_bad_index_data(lambda: append_kv(call), "^append: sequence 2 ")
    call.verify_append(poisoned=2) if backend.is_gpu else call.complain(call.memory.stray_writes())
