"""Repeatable bits, threads, streams, graphs and the workspace."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import heedful
from harness import Case

RAGGED = Case([(300, 300), (1, 2000), (77, 513), (4, 90)], heads=8, kv_heads=2, q_form="varlen", k_form="varlen")


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (100, 0), "softcap": 5.0}])
def test_the_same_call_gives_the_same_bits(backend, options):
    call = backend.prepare(RAGGED.but(lengths=RAGGED.lengths * backend.sized(cpu=1, gpu=8), **options))
    first = call.check()
    for _ in range(backend.sized(cpu=3, gpu=20)):
        call.launch()
        assert call.collect()[0].same_bits(first)


@pytest.mark.parametrize("causal", [False, True])
def test_batch_invariant_bits_ignore_the_neighbours(backend, causal):
    backend.check_each_sequence_alone(RAGGED.but(causal=causal, batch_invariant=True))


def test_batch_invariant_bits_survive_sharp_scores(backend):
    # Such scores raise a row's row_max at times that must not depend on what its CTA did before.
    lengths = [(400, 300), (300, 700), (513, 130)] * backend.sized(cpu=1, gpu=4)
    options = {"causal": True, "scale": 0.35, "softcap": 60.0, "batch_invariant": True}
    backend.check_each_sequence_alone(RAGGED.but(lengths=lengths, **options))


@pytest.mark.parametrize("sm_margin", [1, 66, 120])
def test_sm_margin(backend, sm_margin):
    backend.check(RAGGED.but(causal=True, sm_margin=sm_margin))


@pytest.mark.parametrize("own_workspace", [False, True])
def test_threads_and_streams_at_once(backend, own_workspace):
    backend.require_hardware()
    calls = [backend.prepare(RAGGED.but(seed=seed, dim=dim, causal=True)) for seed, dim in enumerate([64, 128] * 2)]
    wanted = [call.check().out for call in calls]

    def work(call):
        options = call.options | ({"workspace": call.workspace} if own_workspace else {})
        with torch.cuda.stream(torch.cuda.Stream() if backend.is_gpu else None):
            outs = [heedful.attention(call.q, call.k, call.v, **options) for _ in range(backend.sized(cpu=3, gpu=20))]
            return torch.stack(outs).cpu()

    with ThreadPoolExecutor(len(calls)) as pool:
        for outs, out in zip(pool.map(work, calls), wanted, strict=True):
            assert (outs == out.cpu()).all()


def test_a_graph_captured_on_a_side_stream_sees_new_values(backend):
    call = backend.prepare(Case([(130, 256)]), q=0, v=1)
    replay = backend.capture(call.launch)
    call.v.fill_(2)
    replay()
    assert (call.out == 2).all()


def test_a_graph_can_allocate_its_results(backend):
    call = backend.prepare(RAGGED)
    wanted, outs = call.check().out, []
    replay = backend.capture(lambda: outs.append(call.invoke(heedful.attention)))
    for _ in range(2):
        replay()
        assert torch.equal(outs[-1], wanted)
        outs[-1].zero_()


def test_a_graph_replays_with_other_offsets(backend):
    case = RAGGED.but(causal=True, q_tokens=700, k_tokens=3000)
    captured = backend.prepare(case)
    replay = backend.capture(captured.launch)
    for lengths in ([(1, 1)] * 4, [(0, 0), (700, 3000), (0, 0), (0, 0)], [(129, 700), (0, 5), (400, 400), (9, 0)]):
        backend.prepare(case.but(lengths=lengths)).check_by_replay(captured, replay)


def test_a_call_follows_its_stream_and_never_waits(gpu_backend):
    gpu_backend.require_hardware()
    call = gpu_backend.prepare(RAGGED.but(lengths=[(64, 128)]), q=0, v=1)
    call.v.fill_(1)  # loading a kernel may wait for the GPU, so each runs once beforehand
    call.check()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)  # a fifth of a second
        call.v.fill_(2)
        call.launch()
        assert not stream.query()
        assert (call.out == 2).all()


def test_a_workspace_needs_no_clearing_between_calls(backend):
    calls = [backend.prepare(RAGGED.but(causal=causal)) for causal in (False, True)]
    shared = torch.zeros(max(len(call.workspace) for call in calls), dtype=torch.uint8, device=backend.device)
    for call in calls * 2:
        call.invoke(heedful.attention, out=call.out, lse=call.lse, workspace=shared)
        call.verify()


def test_explain_names_the_back_end_and_writes_nothing(backend):
    backend.require_hardware()
    call = backend.prepare(RAGGED)
    explanation = heedful.explain(call.q, call.k, call.v, **call.options | {"backend": None, "out": call.out})
    usable = [info.name for info in heedful.backends() if info.usable and (info.name != "cpu") == backend.is_gpu]
    assert explanation.backend == [name for name in usable if name != "sm100"][-1]
    assert call.invoke(heedful.explain).backend == backend.name
    assert explanation.kernel
    call.complain(call.memory.stray_writes())
