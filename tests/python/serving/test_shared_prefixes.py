"""Sequences whose page tables begin with the same pages."""

import pytest

import heedful
from harness import Case, MlaCase
from harness.memory import bits

LENGTHS = [(1, 700), (1, 1000), (3, 333), (1, 900), (40, 650), (2, 1200), (1, 640)]
# A system prompt and two groups inside it, whose members lie anywhere. Sequence 3 shares nothing.
TREE = [([0, 1, 2, 4, 5, 6], 20), ([5, 1], 55), ([6, 0], 40)]
LAYOUT = {"q_form": "varlen", "k_form": "paged", "shared_pages": TREE}
STEP = Case(LENGTHS, heads=8, kv_heads=2, causal=True, **LAYOUT)


@pytest.mark.parametrize("case", [STEP, MlaCase(LENGTHS, heads=4, **LAYOUT)], ids=["attention", "mla"])
def test_a_tree(backend, case):
    backend.check(case)


def test_a_chain_of_more_prefixes_than_are_kept(backend):
    groups = [(range(first, 14), 16 * (first + 1)) for first in range(13)]
    backend.check(Case([(1, 3400)] * 14, heads=2, kv_heads=1, dim=32, k_form="paged", shared_pages=groups))


def test_batch_invariance_shares_nothing(backend):
    case = STEP.but(batch_invariant=True)
    values = backend.draw(case)
    assert backend.check(case, values).same_bits(backend.check(case.but(shared_pages=()), values))


def test_a_plan_serves_a_layer_that_shares_other_pages(backend):
    plan = (planned := backend.prepare(STEP)).invoke(planned.make_plan)
    layer = backend.prepare(STEP.but(shared_pages=[([3, 2], 20), ([0, 1], 43)]))
    layer.plan = plan
    layer.check()


@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_other_trees(backend, planned):
    trees = [[([3, 2], 20), ([0, 1], 43)], (), [(range(7), 20)], TREE]
    backend.check_replays(STEP.but(planned=planned), [STEP.but(shared_pages=tree) for tree in trees])


def test_a_bad_page_of_one_sharer_spoils_no_other(backend):
    call = backend.prepare(STEP)
    call.options["page_table"][0, 3] = 10**6
    call.expect_bad_sequence(0, "page_table")


def test_the_cpu_shares_whatever_the_threads(cpu_backend):
    """Sharing changes the order of the sums, so the bits show that it took place."""
    values = cpu_backend.draw(STEP)
    results = []
    try:
        for threads in (1, 2, 7):
            heedful.set_cpu_threads(threads)
            results.append(cpu_backend.check(STEP, values))
    finally:
        heedful.set_cpu_threads(0)
    assert all(result.same_bits(results[0]) for result in results)
    apart = cpu_backend.check(STEP.but(shared_pages=()), values)
    changed = (bits(apart.out) != bits(results[0].out)).flatten(1).any(1) | (apart.lse != results[0].lse).any(1)
    assert [bool(rows.any()) for rows in changed.split(STEP.lens_q)] == [True, True, True, False, False, True, True]
