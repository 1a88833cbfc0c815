"""The CPU raises before any write. A GPU gives that sequence NaN, serves its neighbours, and reports it later."""

import pytest

import heedful
from harness import MlaCase, RotaryCase
from harness.memory import POISON, bits

LARGEST = 2**31 - 1
POISONED = 1


@pytest.fixture(params=[2, 16], ids="{}_heads".format)
def three(request):
    """Hopper's slim kernel takes 2 heads even of all these queries at once, and 16 go to its other one."""
    return MlaCase([(2, 200), (2, 250), (2, 150)], heads=request.param)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seqlens_k", -1), ("seqlens_k", LARGEST), ("seqlens_q", 4), ("leftpad_k", 251), ("cache_rows", 5), ("splits", 0)],
)
def test_lengths_and_rows_out_of_range(backend, three, name, value):
    splits = [2] * 3 if name == "splits" else None
    call = backend.prepare(three.but(k_tokens=256, spare_rows=1, leftpad=[0] * 3, cache_rows=True, splits=splits))
    call.options[name][POISONED] = value
    call.expect_bad_sequence(POISONED, name)


@pytest.mark.parametrize("options", [{}, {"page_size": 5}, {"page_size": 64, "heads": 128}, {"splits": 3}])
@pytest.mark.parametrize(("column", "page"), [(0, -1), (2, LARGEST), (-1, "one past the last")])
def test_a_page_out_of_range(backend, three, column, page, options):
    call = backend.prepare(three.but(k_form="paged", **options))
    call.options["page_table"][POISONED, column] = len(call.k) if isinstance(page, str) else page
    call.expect_bad_sequence(POISONED, "page_table")


def test_one_bad_page_in_a_sequence_that_many_ctas_share(backend):
    call = backend.prepare(MlaCase([(1, 100), (1, backend.sized(cpu=1000, gpu=20000)), (1, 300)], k_form="paged"))
    call.options["page_table"][POISONED, 55] = -1
    call.expect_bad_sequence(POISONED, "page_table")


def test_an_append_to_a_full_cache(backend):
    call = backend.prepare(MlaCase([(1, 10), (1, 64), (1, 64)], appended=[1] * 3, k_form="paged", strides="fused"))
    call.options["seqlens_k"][POISONED] = 64
    call.expect_bad_sequence(POISONED, "append")


@pytest.mark.parametrize("name", ["positions_q", "positions_k"])
def test_a_position_outside_the_rotary_table(backend, three, name):
    call = backend.prepare(three.but(appended=[2] * 3, rotary=RotaryCase(positions="qk")))
    getattr(call.options["rotary"], name)[POISONED, 1] = 250
    call.expect_bad_sequence(POISONED, "rotary")


def test_a_plan_made_for_other_lengths(backend, three):
    call = backend.prepare(three.but(k_form="paged"))
    call.options["seqlens_k"][POISONED] = 20
    call.plan = call.invoke(heedful.plan_mla)
    call.options["seqlens_k"][POISONED] = 250
    call.expect_bad_sequence(POISONED, "plan")
    call.plan.update()
    call.check()


def test_bad_offsets_poison_the_whole_call(backend, three):
    call = backend.prepare(three.but(q_form="varlen", appended=[2] * 3))
    call.options["cu_seqlens_q"][2] = 1
    call.memory.remember()
    backend.expect_bad_index_data(call.launch, "^cu_seqlens_q: ")
    if backend.is_gpu:
        assert call.out.isnan().all()
        for tensor in (call.out, call.lse, call.workspace):
            bits(tensor).fill_(POISON)
    call.complain(call.memory.stray_writes())
