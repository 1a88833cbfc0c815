"""One plan for all layers, and graphs that replay with other lengths."""

import pytest
import torch

import heedful
from harness import Case, RotaryCase

STEP = Case(
    [(1, 900), (140, 300), (3, 64), (1, 0)],
    heads=8,
    kv_heads=2,
    causal=True,
    q_form="varlen",
    k_form="paged",
    q_tokens=400,
    k_tokens=2048,
)
LATER_STEPS = [[(1, 901), (1, 301), (1, 65), (300, 300)], [(0, 0), (0, 0), (1, 2048), (0, 0)], [(100, 2000)] * 4]


@pytest.mark.parametrize("options", [{}, {"window": (100, 0)}, {"splits": 4}, {"sm_margin": 16}])
def test_layers_share_a_plan(backend, options):
    layers = [backend.prepare(STEP.but(seed=seed, **options)) for seed in range(3)]
    plan = layers[0].invoke(heedful.plan)
    for layer in layers:
        layer.plan = plan
        layer.check()


def test_a_plan_for_a_uniform_batch(backend):
    backend.check(Case([(200, 300)] * 2, heads=2, causal=True, planned=True))


@pytest.mark.parametrize("other", [{"causal": False}, {"window": (10, 0)}, {"heads": 16}, {"lengths": [(1, 5)]}])
def test_a_plan_for_other_options_is_an_error(backend, other):
    call = backend.prepare(STEP)
    call.plan = backend.prepare(STEP.but(**other)).invoke(heedful.plan)
    with pytest.raises(ValueError, match="plan"):
        call.launch()
    call.complain(call.memory.stray_writes())


def test_a_plan_for_an_empty_append_does_not_serve_a_call_without_one(backend):
    call = backend.prepare(STEP)
    call.plan = call.invoke(heedful.plan, append=(call.k[:4, :0], call.v[:4, :0]))
    with pytest.raises(ValueError, match="tokens to append was 0, and here is none"):
        call.launch()


@pytest.mark.parametrize("page_sizes", [(16, 4), (4, 16)])
def test_a_plan_for_other_pages_is_right(backend, page_sizes):
    planned, call = (backend.prepare(STEP.but(page_size=size, q_scale="b")) for size in page_sizes)
    call.plan = planned.invoke(heedful.plan)
    call.check()


@pytest.mark.parametrize("other", [{"softcap": 5.0}, {"alibi_slopes": "h"}, {"out_dtype": torch.float32}], ids=",".join)
def test_a_layer_with_other_tiles_than_its_plan_is_right(backend, other):
    planned, call = (backend.prepare(STEP.but(dim=64, **options)) for options in ({}, other))
    call.plan = planned.invoke(heedful.plan)
    call.check()


@pytest.mark.parametrize("len_q", [3, 200])
def test_offsets_that_go_bad_after_planning_poison_a_call_that_appends(gpu_backend, len_q):
    call = gpu_backend.prepare(Case([(len_q, 300)] * 4, k_form="paged", appended=[3] * 4, new_form="varlen"))
    call.plan = call.invoke(heedful.plan)
    call.options["cu_seqlens_new"][-1] = 1000
    gpu_backend.expect_bad_index_data(call.launch, "^(cu_seqlens_new|plan|append): ")
    assert call.out.isnan().all()


@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_other_lengths(backend, planned):
    backend.check_replays(STEP.but(planned=planned), [STEP.but(lengths=lengths) for lengths in LATER_STEPS])


def test_a_graph_appends_and_rotates_at_the_new_lengths(backend):
    case = Case([(1, 5)] * 3, heads=4, kv_heads=2, k_form="paged", k_tokens=512, appended=[1] * 3)
    case = case.but(rotary=RotaryCase(table_rows=512))
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    for lens_k in ([1, 16, 17], [512, 300, 33]):
        backend.prepare(case.but(lengths=[(1, len_k) for len_k in lens_k])).check_by_replay(captured, replay)


def test_graph_padding(backend):
    case = Case([(1, 77)] * 8, k_form="paged", page_size=256, k_tokens=backend.sized(cpu=8192, gpu=131072))
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    padded = backend.prepare(case.but(lengths=[(1, len_k) for len_k in (300, 1, 17, 0, 0, 0, 0, 0)]))
    assert (padded.check_by_replay(captured, replay).out[3:] == 0).all()
