"""Appends that would lose a token: two for one slot, or one under a scale that cannot be divided by."""

import math

import pytest
import torch

import heedful
from harness import E4M3, Case, MlaCase, oracle
from harness.memory import POISON, bits

PLACING = ("seqlens_k", "cache_rows", "page_table", "k_scale", "v_scale", "backend")
STEP = Case([(1, 6), (1, 40), (1, 6)], heads=4, kv_heads=2, appended=[1] * 3, planned=True)
NO_DIVISORS = [0.0, math.nan, math.inf, -math.inf, 1e-40]


def append_kv(call):
    options = {name: call.options[name] for name in PLACING if name in call.options}
    heedful.append_kv(call.k, call.v, *call.options["append"], **options)


def expect_shared_slot(call, argument, sequences):
    """Those sequences get NaN on a GPU, and no others do."""
    call.memory.remember()
    call.backend.expect_bad_index_data(call.launch, f"^{argument}: sequence [{sequences}] appends to a slot")
    if not call.backend.is_gpu:
        return call.complain(call.memory.stray_writes())
    out = call.collect()[0].out
    for index, rows in enumerate(oracle.spans(call.case.lens_q)):
        assert (out[rows].isnan() == (str(index) in sequences)).all()
    return None


@pytest.mark.parametrize(
    "case",
    [
        STEP,
        STEP.but(accumulate="fp16"),
        STEP.but(lengths=[(140, 150), (1, 40), (3, 130)], appended=[140, 1, 3], q_form="varlen", new_form="varlen"),
        MlaCase(STEP.lengths, appended=STEP.appended, planned=True),
    ],
    ids=["decode", "fp16 sums", "mixed", "mla"],
)
@pytest.mark.parametrize("argument", ["page_table", "cache_rows"])
def test_two_sequences_append_to_one_slot(backend, case, argument):
    call = backend.prepare(case.but(k_form="paged") if argument == "page_table" else case.but(cache_rows=True))
    call.options[argument][2] = call.options[argument][0]
    expect_shared_slot(call, argument, "02")


def test_a_row_that_repeats_a_page(backend):
    call = backend.prepare(STEP.but(lengths=[(1, 20), (1, 20)], appended=[20, 20], k_form="paged"))
    call.options["page_table"][1, 1] = call.options["page_table"][1, 0]
    expect_shared_slot(call, "page_table", "1")


def test_one_clash_among_many_tokens(backend):
    call = backend.prepare(STEP.but(lengths=[(1, 300)] * 5, appended=[300] * 5, dim=16, k_form="paged", page_size=1))
    call.options["page_table"][3, 299] = call.options["page_table"][1, 7]
    expect_shared_slot(call, "page_table", "13")


@pytest.mark.parametrize("argument", ["page_table", "cache_rows"])
def test_the_cpu_needs_no_plan_to_find_a_shared_slot(cpu_backend, argument):
    call = cpu_backend.prepare(STEP.but(k_form="paged", cache_rows=argument == "cache_rows", planned=False))
    call.options[argument][2] = call.options[argument][0]
    expect_shared_slot(call, argument, "02")
    cpu_backend.expect_bad_index_data(lambda: append_kv(call), f"^{argument}: sequence 2 .* sequence 0")
    call.complain(call.memory.stray_writes())


def test_a_plan_made_from_another_page_table_finds_no_fault(backend):
    call = backend.prepare(STEP.but(k_form="paged"))
    call.plan = call.invoke(heedful.plan, page_table=torch.zeros_like(call.options["page_table"]))
    call.check()


def test_an_updated_plan_forgets_a_clash(backend):
    call = backend.prepare(STEP.but(k_form="paged"))
    table = call.options["page_table"]
    own_page = table[2, 0].clone()
    table[2, 0] = table[0, 0]
    expect_shared_slot(call, "page_table", "02")
    table[2, 0] = own_page
    call.plan.update()
    call.check()


def test_padding_may_point_at_one_slot(backend):
    call = backend.prepare(STEP.but(k_form="paged", spare_rows=1))
    call.options["seqlens_q"][1:] = 0
    for name in ("page_table", "seqlens_k"):
        call.options[name][1:] = call.options[name][0]
    call.launch()
    heedful.check_errors()
    assert call.out.isfinite().all()


@pytest.mark.parametrize("scale", NO_DIVISORS)
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("options", [{}, {"lengths": [(140, 150)] * 3}, {"accumulate": "fp16"}])
def test_attention_under_a_bad_scale_tensor(backend, options, name, scale):
    call = backend.prepare(STEP.but(kv_dtype=E4M3, planned=False, **{name: "bh"}, **options))
    call.options[name][1, 1] = scale
    call.expect_bad_sequence(1, name)


@pytest.mark.parametrize("scale", NO_DIVISORS)
def test_append_kv_under_a_bad_scale_tensor(backend, scale):
    call = backend.prepare(STEP.but(kv_dtype=E4M3, v_scale="bh"))
    call.options["v_scale"][1, 1] = scale
    call.memory.remember()
    backend.expect_bad_index_data(lambda: append_kv(call), "^v_scale: sequence 1 has .* for KV head 1")
    assert (bits(call.v)[call.appended_places][1, 1] == POISON).all()
    call.verify_append(poisoned=1) if backend.is_gpu else call.complain(call.memory.stray_writes())


def test_mla_names_its_own_scale(backend):
    call = backend.prepare(MlaCase([(1, 6)], appended=[1], kv_dtype=E4M3, kv_scale=""))
    call.options["kv_scale"].zero_()
    call.expect_bad_sequence(0, "kv_scale")


def test_a_subnormal_number_is_refused_on_the_host(backend):
    with pytest.raises(ValueError, match=r"^k_scale: got .*subnormal"):
        backend.prepare(STEP.but(k_scale=1e-40))
