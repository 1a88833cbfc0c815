"""A workspace's contents do not matter, even after two streams have used it at once."""

import contextlib
import re

import pytest
import torch

import heedful
from harness import FP16, Backend, Case, MlaCase, simulator
from harness.memory import POISON, bits

# The last takes its items from a counter, and the others leave partials.
CASES = {
    "decode": Case([(1, 3000), (1, 900)], heads=2, kv_heads=1, dim=64, k_form="paged"),
    "decode in fixed splits": Case([(1, 700)] * 3, heads=2, dim=64, splits=3),
    "mla": MlaCase([(1, 1500)], dtype=FP16),
    "prefill in splits": Case([(70, 2100)], causal=True),
    "prefill": Case([(600, 600)], heads=3, dim=64, causal=True),
}


def launch_is_right(call, launch, right):
    """A wrong result must come with the fault."""
    launch()
    out = call.out.clone()
    bits(call.out).fill_(POISON)
    try:
        heedful.check_errors()
    except ValueError as error:
        assert str(error).startswith("workspace: ")
        return False
    assert torch.equal(bits(out), bits(right))
    return True


def right_output(call):
    call.launch()
    right = call.out.clone()
    call.verify()
    return right


@pytest.mark.parametrize("in_graphs", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_after_two_streams_shared_one(gpu_backend, name, in_graphs):
    gpu_backend.require_hardware()
    case = CASES[name].but(lengths=[(len_q, 10 * len_k) for len_q, len_k in CASES[name].lengths])
    case = case.but(heads=48) if name == "prefill" else case
    call, other = (gpu_backend.prepare(case.but(seed=seed, sm_margin=gpu_backend.sms // 2)) for seed in (0, 1))
    right = right_output(call)
    other.workspace = call.workspace
    launches = [gpu_backend.capture(each.launch) if in_graphs else each.launch for each in (call, other)]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(20):
        torch.cuda.synchronize()
        for stream, launch in zip(streams, launches, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # so that both queues fill
                for _ in range(4):
                    launch()
        with contextlib.suppress(ValueError):
            heedful.check_errors()
        assert launch_is_right(call, launches[0], right) or in_graphs
        assert launch_is_right(call, launches[0], right)


def draws_of(call):
    """A launch draws once for each item."""
    rows = int(re.search(r"tile (\d+)x", call.kernel)[1]) * (2 if "multicast" in call.kernel else 1)
    return call.case.heads * -(-call.case.lens_q[0] // rows)


@pytest.mark.gpu("sm90")
@pytest.mark.skipif(not simulator.IS_LOADED, reason="needs the simulator")
def test_a_replay_that_finds_its_own_count_midway_mends_it():
    """With a %gridid of 0, each launch is a replay of the one before, and a counter's word is its count."""
    call = Backend("sm90").prepare(CASES["prefill"].but(lengths=[(600, 1200)], heads=4, splits=1))
    right = right_output(call)
    with simulator.editing("%gridid", "0"):
        # Two streams can leave only a count at which the queue is empty: after any other, a CTA draws again.
        items = draws_of(call)
        call.workspace.view(torch.int64).fill_(items - 1)
        assert not launch_is_right(call, call.launch, right)
        for _ in range(2):
            assert launch_is_right(call, call.launch, right)
