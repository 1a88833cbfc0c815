"""Splits, workspaces, plans and graphs change nothing but the schedule."""

import pytest
import torch

import heedful
from harness import E4M3, FP16, Case, MlaCase, RotaryCase

DECODES = MlaCase([(1, 1100), (1, 1), (1, 0), (1, 130), (1, 513)], dtype=FP16, k_form="paged", page_size=64)
STEP = MlaCase([(1, 500), (4, 130), (2, 64), (1, 0)], q_form="varlen", k_form="paged", q_tokens=12, k_tokens=640)
LATER_STEPS = [[(1, 501), (1, 131), (1, 65), (7, 7)], [(0, 0), (0, 0), (1, 640), (0, 0)], [(3, 300)] * 4]


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("splits", [None, 1, 2, 16, 2**31 - 1, [5, 1, 2, 9, 3]])
def test_splits(backend, splits, heads):
    backend.check(DECODES.but(heads=heads, splits=splits))


@pytest.mark.parametrize("heads", [16, 40, 128])
@pytest.mark.parametrize("options", [{}, {"out_dtype": torch.float32, "dim_v": 256}, {"kv_dtype": E4M3}])
def test_a_long_sequence_among_many_short_ones(backend, heads, options):
    """With so many sequences, Hopper combines the partials in the launch that wrote them."""
    longest, others = backend.sized(cpu=(1500, 3), gpu=(50_000, 50))
    lengths = [(1, 200)] * others + [(1, longest), (1, 0), (1, 400)]
    call = backend.prepare(DECODES.but(lengths=lengths, heads=heads, **options))
    assert call.check().same_bits(call.check())


@pytest.mark.parametrize("splits", [2, 7])
def test_splits_that_some_causal_tokens_do_not_reach(backend, splits):
    backend.check(MlaCase([(5, 130), (5, 66), (5, 3)], splits=splits))


def test_splits_with_no_work_never_hang(backend):
    pairs, longest, repeats = backend.sized(cpu=(2, 2048, 5), gpu=(128, 8192, 1000))
    case = MlaCase([(1, 1), (1, longest)] * pairs, k_form="paged", page_size=64, strides="fused", splits=16)
    call = backend.prepare(case)
    first = call.check()
    for _ in range(repeats):
        call.launch()
    assert call.collect()[0].same_bits(first)


@pytest.mark.parametrize("heads", [16, 128])
def test_batch_invariance(backend, heads):
    lengths = [(1, backend.sized(cpu=1100, gpu=9000)), (2, 70), (1, 1), (3, 300)]
    case = MlaCase(lengths, heads=heads, q_form="varlen", k_form="paged", batch_invariant=True)
    backend.check_each_sequence_alone(case)


def test_one_workspace_serves_all_smaller_calls(backend):
    def repeated(*shape):
        return torch.zeros(shape[-1], dtype=backend.half, device=backend.device).expand(shape)

    queries = repeated(256, 1, 64, 512), repeated(256, 1, 64, 64)
    caches = repeated(256, 2048, 512), repeated(256, 2048, 64)
    largest = heedful.explain_mla(*queries, *caches, scale=1.0, seqlens_k=0, backend=backend.name)
    for batch, len_k in [(1, 2048), (3, 500), (backend.sized(cpu=9, gpu=255), 130)]:
        call = backend.prepare(MlaCase([(1, len_k - 1)] * batch, heads=64, k_tokens=len_k))
        call.workspace = call.memory.blank("workspace", (largest.workspace_bytes,), torch.uint8)
        call.check()


def test_too_small_a_workspace_is_an_error_that_states_the_need(gpu_backend):
    call = gpu_backend.prepare(DECODES.but(splits=4))
    with pytest.raises(ValueError, match=rf"workspace.*\b{len(call.workspace)}\b"):
        call.invoke(call.attend, out=call.out, workspace=call.workspace[:-16])
    call.complain(call.memory.stray_writes())


@pytest.mark.parametrize("options", [{}, {"heads": 1}, {"heads": 128}, {"splits": 4}, {"sm_margin": 16}])
def test_layers_share_a_plan(backend, options):
    layers = [backend.prepare(STEP.but(seed=seed, **options)) for seed in range(2)]
    plan = layers[0].invoke(heedful.plan_mla)
    for layer in layers:
        layer.plan = plan
        layer.check()


@pytest.mark.parametrize(
    ("other", "difference"),
    [({"causal": False}, "causal"), ({"heads": 8}, "heads was 8"), ({"dim_v": 256}, "dim of kv_latent was 256")],
)
def test_a_plan_for_other_options_is_an_error(backend, other, difference):
    call = backend.prepare(STEP)
    call.plan = backend.prepare(STEP.but(**other)).invoke(heedful.plan_mla)
    with pytest.raises(ValueError, match=f"^plan: .*{difference}"):
        call.launch()
    call.complain(call.memory.stray_writes())


def test_attention_and_mla_refuse_each_others_plans(backend):
    if backend.name == "sm100":
        pytest.skip("sm100 has no kernel for attention")
    shapes = {"lengths": [(1, 100)], "heads": 16, "kv_heads": 1, "dim": 64, "dim_v": 256, "causal": True}
    attention, mla = backend.prepare(Case(**shapes)), backend.prepare(MlaCase(**shapes))
    attention.plan, mla.plan = mla.invoke(heedful.plan_mla), attention.invoke(heedful.plan)
    with pytest.raises(ValueError, match="operation was mla_decode, and here is attention"):
        attention.launch()
    with pytest.raises(ValueError, match="operation was attention, and here is mla_decode"):
        mla.launch()


@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_other_lengths(backend, planned):
    backend.check_replays(STEP.but(planned=planned), [STEP.but(lengths=lengths) for lengths in LATER_STEPS])


def test_a_graph_appends_and_rotates_at_the_new_lengths(backend):
    case = MlaCase([(1, 5)] * 3, k_form="paged", k_tokens=512, strides="fused", appended=[1] * 3)
    case = case.but(rotary=RotaryCase(table_rows=512))
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    for lens_k in ([1, 16, 17], [512, 300, 33]):
        backend.prepare(case.but(lengths=[(1, len_k) for len_k in lens_k])).check_by_replay(captured, replay)


def test_graph_padding(backend):
    case = MlaCase([(1, 77)] * 8, k_form="paged", page_size=64, k_tokens=backend.sized(cpu=512, gpu=32768))
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    padded = backend.prepare(case.but(lengths=[(1, len_k) for len_k in (300, 1, 17, 0, 0, 0, 0, 0)]))
    assert (padded.check_by_replay(captured, replay).out[3:] == 0).all()
