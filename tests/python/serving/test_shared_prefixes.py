"""Sequences whose page tables begin with the same pages."""

import pytest

import heedful
from harness import E4M3, FP32, Case, MlaCase, RotaryCase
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
    step = backend.on_few_sms(STEP)
    backend.check_replays(step.but(planned=planned), [step.but(shared_pages=tree) for tree in trees])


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


def two_groups(kind, len_q=1, **options):
    """Twelve sequences share 512 keys. Five of them, and four others, share 512 more."""
    lengths = [(len_q, 1040 + 13 * index) for index in range(13)]
    tree = [(range(1, 13), 32), ([12, 2, 4, 7, 9], 64), ([3, 1, 11, 8], 64)]
    return kind(lengths, k_form="paged", shared_pages=tree, planned=True, **{"causal": True} | options)


GQA = two_groups(Case, heads=8, kv_heads=2)
SHARING = {
    "decode": GQA,
    "drafts": two_groups(Case, 2, heads=4, kv_heads=2, tree_mask=True),
    "mixed": GQA.but(lengths=[(150, 300), *GQA.lengths[1:]], q_form="varlen"),
    "dim 64": GQA.but(dim=64, kv_heads=1),
    "dim 256": GQA.but(dim=256, heads=3, kv_heads=1),
    "fp8 cache": GQA.but(kv_dtype=E4M3, k_scale="h", v_scale="bh"),
    "softcap and sinks": GQA.but(softcap=20.0, sink_logits=FP32),
    "append": GQA.but(appended=[1] * 13, cache_rows=True),
    "one-token pages": GQA.but(page_size=1, shared_pages=[(group, 16 * pages) for group, pages in GQA.shared_pages]),
    "mla": two_groups(MlaCase, heads=4),
    "mla, fp8 cache": two_groups(MlaCase, heads=4, kv_dtype=E4M3),
    "mla, negative scale": two_groups(MlaCase, 2, heads=2, dim_v=256, scale=-0.04),
}


def with_plan(backend, case):
    call = backend.prepare(backend.on_few_sms(case))
    call.plan = call.invoke(call.make_plan)
    return call


@pytest.mark.parametrize("case", SHARING.values(), ids=SHARING)
def test_a_plan_finds_the_sharing(backend, case):
    call = with_plan(backend, case)
    assert 0 < call.plan.shared_keys <= (11 + 4 + 3) * 512
    assert call.check().same_bits(call.check())


def test_a_plan_counts_the_keys_that_are_not_read(gpu_backend):
    assert with_plan(gpu_backend, GQA).plan.shared_keys == (11 + 4 + 3) * 512


UNSHARED = {
    "other pages": {"shared_pages": ()},
    "batch_invariant": {"batch_invariant": True},
    "alibi": {"alibi_slopes": "h"},
    "window": {"window": (100, 0)},
    "scales by sequence": {"k_scale": "b"},
    "no pages": {"k_form": "batched", "shared_pages": (), "lengths": [(1, 1040)] * 13},
}


@pytest.mark.parametrize("changes", UNSHARED.values(), ids=UNSHARED)
def test_a_plan_that_shares_nothing(backend, changes):
    call = with_plan(backend, GQA.but(**changes))
    assert call.plan.shared_keys == 0
    call.check()


LAYERS = {
    "no sharing": {"shared_pages": ()},
    "shorter prefixes": {"shared_pages": [(range(1, 13), 31), ([12, 2, 4, 7], 63)]},
    "other rows": {"cache_rows": True},
    "alibi": {"alibi_slopes": "bh"},
    "rotary": {"rotary": RotaryCase(keys="none")},
    "scales by sequence": {"q_scale": "b"},
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [(name, changes) for name in ("decode", "drafts", "mla", "mla, fp8 cache") for changes in LAYERS],
)
def test_a_layer_that_cannot_share_as_its_plan_does(backend, name, changes):
    if name.startswith("mla") and changes == "alibi":
        pytest.skip("MLA has no ALiBi")
    layer = backend.prepare(backend.on_few_sms(SHARING[name].but(**LAYERS[changes])))
    layer.plan = with_plan(backend, SHARING[name]).plan
    layer.check()


@pytest.mark.parametrize("name", ["decode", "mla", "mla, fp8 cache"])
@pytest.mark.parametrize(("sequence", "column"), [(1, 0), (1, 40), (4, 7), (12, 63)])
def test_a_page_that_goes_bad_after_planning_spoils_no_other_sharer(backend, name, sequence, column):
    call = with_plan(backend, SHARING[name])
    call.options["page_table"][sequence, column] = -7
    call.expect_bad_sequence(sequence, "page_table")


def test_rows_that_differ_between_the_planners_probes(backend):
    """They agree before and after one page, so the planner takes them to share it."""
    call = backend.prepare(backend.on_few_sms(GQA))
    table = call.options["page_table"]
    table[4, 5] = table[0, 5]
    own, other = (sum(GQA.lens_k[:sequence]) + 5 * 16 for sequence in (4, 0))
    for tokens in (call.values.k, call.values.v):
        tokens[own : own + 16] = tokens[other : other + 16]
    call.check()


def test_more_sequences_than_the_planner_keeps_in_shared_memory(backend):
    groups = [(range(first, 600, 3), 16) for first in range(2)]
    case = Case([(1, 260)] * 600, heads=2, kv_heads=1, dim=64, k_form="paged", shared_pages=groups, spare_slots=1)
    call = with_plan(backend, case)
    assert call.plan.shared_keys > 0
    call.check()
