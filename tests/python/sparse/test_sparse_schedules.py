"""The sparse options under batch_invariant, splits, FP16 sums, plans and graphs."""

import pytest
import torch

import heedful
from harness import V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase

LENGTHS = [(1, 600), (37, 300), (3, 64), (2, 500)]
LATER_LENGTHS = [[(1, 601), (1, 301), (1, 65), (40, 40)], [(0, 0), (0, 0), (1, 640), (0, 0)]]
SIZES = {"q_form": "varlen", "k_form": "paged", "q_tokens": 50, "k_tokens": 640}
ATTENTION = Case(LENGTHS, heads=8, kv_heads=2, causal=True, **SIZES)
MLA = MlaCase(LENGTHS, heads=8, **SIZES)
ALIKE = ListsCase(200, alike=True, past_only=True)
EXTRA = ExtraCacheCase(ListsCase(40, alike=True))
STEPS = {
    "key_ranges": ATTENTION.but(key_ranges=RangesCase(mean_length=200)),
    "block_mask": ATTENTION.but(block_mask=BlockMaskCase(axes="h", lengths=(50, 640))),
    "key_lists": ATTENTION.but(key_lists=ALIKE),
    "blocks": ATTENTION.but(key_lists=ListsCase(50, 4, head_axis="h", alike=True, counts=True)),
    "mla": MLA.but(key_lists=ALIKE),
    "extra_cache": MLA.but(extra_cache=EXTRA),
    "records": MLA.but(cache_format=V3_2, key_lists=ALIKE),
    "slots": MLA.but(
        dim=0, cache_format=V4, causal=False, key_lists=ListsCase(200, slots=True, alike=True), extra_cache=EXTRA
    ),
}
each_step = pytest.mark.parametrize("case", STEPS.values(), ids=STEPS)


@each_step
@pytest.mark.parametrize("splits", [None, 3])
def test_batch_invariant(backend, case, splits):
    backend.check_each_sequence_alone(case.but(batch_invariant=True, splits=splits))


def test_batch_invariant_where_other_sequences_name_the_same_slots(backend):
    case = STEPS["slots"].but(lengths=[(1, 0)] * 5 + [(3, 0)], batch_invariant=True)
    values = backend.draw(case)
    for lists in (values.key_lists, values.extra_lists):
        lists.indices[:, :, 5:] = lists.indices[0, :, 5:].clone()
    backend.check_each_sequence_alone(case, values)


def test_batch_invariant_wherever_the_slots_lie(backend):
    def random(*shape):
        return torch.randn(shape).to(backend.device, backend.half)

    q, cache = random(1, 4, 8, 64), random(2, 300, 1, 64)
    slots = torch.randperm(300)[:200].expand(1, 4, -1)

    def attend(order):
        keys, values = cache[:, order.argsort()][:, None]
        lists = heedful.KeyLists(order[slots].to(backend.device, torch.int32), slots=True)
        return heedful.attention(q, keys, values, key_lists=lists, batch_invariant=True, backend=backend.name)

    assert torch.equal(attend(torch.arange(300)), attend(torch.randperm(300)))


@each_step
def test_results_repeat(backend, case):
    call = backend.prepare(case)
    assert call.check().same_bits(call.check())


@each_step
@pytest.mark.parametrize("splits", [1, 32, [1, 5, 2, 3]], ids=str)
def test_splits(backend, case, splits):
    backend.check(case.but(splits=splits))


@pytest.mark.parametrize("name", ["key_ranges", "block_mask", "key_lists"])
def test_fp16_sums_never_ignore_the_option(backend, name):
    backend.check_unless_refused(STEPS[name].but(accumulate="fp16"), "accumulate")


@pytest.mark.parametrize("name", [name for name in STEPS if name != "slots"])
def test_a_plan_serves_layers_with_and_without_the_option(backend, name):
    options = ("key_ranges", "block_mask", "key_lists", "extra_cache")
    dense = STEPS[name].but(**{option: None for option in options if hasattr(STEPS[name], option)})
    layers = [backend.prepare(case) for case in (dense, STEPS[name], STEPS[name].but(seed=1))]
    for planned in layers[:2]:
        plan = planned.invoke(planned.make_plan)
        for layer in layers:
            layer.plan = plan
            layer.check()


@pytest.mark.parametrize("other", [{"window": (127, 0)}, {"cache_format": V3_2}, {"dim": 0}], ids=",".join)
def test_a_plan_for_another_kind_of_mla_layer_is_an_error(backend, other):
    call, planned = backend.prepare(MLA.but(**other)), backend.prepare(MLA)
    call.plan = planned.invoke(planned.make_plan)
    with pytest.raises(ValueError, match=r"^plan: was made for other options"):
        call.launch()


@each_step
@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_other_lists_and_lengths(backend, case, planned):
    later = [case.but(lengths=lengths, seed=seed) for seed, lengths in enumerate(LATER_LENGTHS, 1)]
    backend.check_replays(case.but(planned=planned), later)
