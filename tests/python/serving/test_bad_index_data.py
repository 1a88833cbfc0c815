"""The CPU raises before any write. A GPU gives that sequence NaN, serves its neighbours, and reports it later."""

import pytest

import heedful
from harness import Case, RotaryCase
from harness.memory import POISON, bits

LARGEST = 2**31 - 1
POISONED = 1


def three_sequences(len_q, **options):
    return Case([(len_q, 200), (len_q, 250), (len_q, 150)], heads=4, kv_heads=2, causal=True, **options)


@pytest.mark.parametrize("len_q", [1, 140])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("seqlens_k", value) for value in (-1, 257, LARGEST)],
        *[("seqlens_q", value) for value in (-1, 142)],
        *[("leftpad_k", value) for value in (-1, 251)],
        *[("cache_rows", value) for value in (-1, 5)],
    ],
)
def test_lengths_and_rows_out_of_range(backend, name, value, len_q):
    call = backend.prepare(three_sequences(len_q, k_tokens=256, spare_rows=1, leftpad=[0] * 3, cache_rows=True))
    call.options[name][POISONED] = value
    call.expect_bad_sequence(POISONED, name)


@pytest.mark.parametrize("options", [{}, {"page_size": 5}, {"splits": 3}])
@pytest.mark.parametrize("len_q", [1, 140])
@pytest.mark.parametrize(("column", "page"), [(0, -1), (7, LARGEST), (-1, "one past the last")])
def test_a_page_out_of_range(backend, column, page, len_q, options):
    call = backend.prepare(three_sequences(len_q, k_form="paged", **options))
    call.options["page_table"][POISONED, column] = len(call.k) if isinstance(page, str) else page
    call.expect_bad_sequence(POISONED, "page_table")


@pytest.mark.parametrize(("len_q", "heads"), [(1, 4), (70, 1)])
def test_one_bad_page_in_a_sequence_that_many_ctas_share(backend, len_q, heads):
    call = backend.prepare(Case([(1, 100), (len_q, 20000), (1, 3000)], heads=heads, kv_heads=1, dim=64, k_form="paged"))
    call.options["page_table"][POISONED, 777] = -1
    call.expect_bad_sequence(POISONED, "page_table")


@pytest.mark.parametrize("name", ["max_seqlen_q", "max_seqlen_k"])
def test_a_length_over_its_stated_maximum(backend, name):
    call = backend.prepare(Case([(2, 100), (150, 300), (1, 9)], q_form="varlen", k_form="varlen"))
    call.options[name] = 100
    call.expect_bad_sequence(POISONED, name)


@pytest.mark.parametrize("form", [{}, {"k_form": "paged"}])
def test_an_append_to_a_full_cache(backend, form):
    call = backend.prepare(Case([(1, 10), (1, 64), (1, 64)], appended=[1] * 3, **form))
    call.options["seqlens_k"][POISONED] = 64
    call.expect_bad_sequence(POISONED, "append")


def test_a_length_beyond_the_page_table(backend):
    call = backend.prepare(Case([(1, 64), (1, 63), (1, 64)], k_form="paged"))
    call.options["seqlens_k"][POISONED] = 65
    call.expect_bad_sequence(POISONED, "seqlens_k")


def test_an_append_to_a_missing_page(backend):
    call = backend.prepare(Case([(1, 33)] * 3, k_form="paged", appended=[1] * 3))
    call.options["page_table"][POISONED, 2] = -1
    call.expect_bad_sequence(POISONED, "page_table")


@pytest.mark.parametrize("position", [-1, 250])
@pytest.mark.parametrize("name", ["positions_q", "positions_k"])
def test_a_position_outside_the_rotary_table(backend, name, position):
    call = backend.prepare(three_sequences(2, appended=[2] * 3, rotary=RotaryCase(positions="qk")))
    getattr(call.options["rotary"], name)[POISONED, 1] = position
    call.expect_bad_sequence(POISONED, "rotary")


def test_a_rotary_table_shorter_than_a_sequence(backend):
    call = backend.prepare(three_sequences(2, appended=[2] * 3, rotary=RotaryCase()))
    call.options["rotary"] = heedful.Rotary(call.values.cos[:249], call.values.sin[:249])
    call.expect_bad_sequence(POISONED, "rotary")


@pytest.mark.parametrize("splits", [-1, 0])
def test_splits_out_of_range(backend, splits):
    call = backend.prepare(three_sequences(1, splits=[2, 2, 2]))
    call.options["splits"][POISONED] = splits
    call.expect_bad_sequence(POISONED, "splits")


@pytest.mark.parametrize("len_q", [1, 140])
def test_a_plan_made_for_other_lengths(backend, len_q):
    call = backend.prepare(three_sequences(len_q, k_form="paged"))
    call.options["seqlens_k"][POISONED] = 20
    call.plan = call.invoke(heedful.plan)
    call.options["seqlens_k"][POISONED] = 250
    call.expect_bad_sequence(POISONED, "plan")
    call.plan.update()
    call.check()


def test_key_offsets_that_leave_the_tensor_after_planning(gpu_backend):
    call = gpu_backend.prepare(Case([(3, 100)], q_form="varlen", k_form="varlen"))
    call.plan = call.invoke(heedful.plan)
    call.options["cu_seqlens_k"].sub_(1)
    call.expect_bad_sequence(0, "plan")


@pytest.mark.parametrize(("index", "offset"), [(0, 1), (1, -5), (2, 1), (3, LARGEST)])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_new"])
def test_bad_offsets_poison_the_whole_call(backend, name, index, offset):
    forms = dict.fromkeys(["q_form", "k_form", "new_form"], "varlen")
    call = backend.prepare(three_sequences(3, appended=[3] * 3, q_tokens=12, **forms))
    call.options[name][index] = offset
    call.memory.remember()
    backend.expect_bad_index_data(call.launch, f"^{name}: ")
    if backend.is_gpu:
        assert call.out.isnan().all()
        for tensor in (call.out, call.lse, call.workspace):
            bits(tensor).fill_(POISON)
    call.complain(call.memory.stray_writes())
