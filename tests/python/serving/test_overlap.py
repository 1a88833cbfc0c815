"""Calls that share the GPU: with the one before them, whose end they overlap, or with another stream's."""

import math

import pytest
import torch

import heedful
from harness import FP16, Case, MlaCase, simulator

LENGTHS = [700, 1, 65, 1500]
STEP = Case([(1, length) for length in LENGTHS], heads=8, kv_heads=2, causal=True, k_form="paged", k_tokens=1536)
STEPS = {
    "attention": STEP,
    "speculative": STEP.but(lengths=[(2, length) for length in LENGTHS]),
    "many_heads": STEP.but(heads=47, kv_heads=1),
    "splits": STEP.but(splits=3),
    "append": STEP.but(appended=[1] * len(LENGTHS)),
    "mla": MlaCase(STEP.lengths, heads=16, dtype=FP16, k_form="paged", page_size=64, k_tokens=1536),
    "mla_wide": MlaCase(STEP.lengths, heads=64, dtype=FP16, k_form="paged", page_size=64, k_tokens=1536),
    "mla_multicast": MlaCase(STEP.lengths, heads=128, dtype=FP16, k_form="paged", page_size=64, k_tokens=1536),
}
STALE = {
    "right": ("seqlens_k", lambda final: final),
    "one_too_few": ("seqlens_k", lambda final: (final - 1).clamp(min=0)),
    "in_another_order": ("seqlens_k", lambda final: final.flip(0)),
    "one_negative": ("seqlens_k", lambda final: final.where(final < 1400, -1)),
    "too_long": ("seqlens_k", lambda final: final + 2**30),
    "other_pages": ("page_table", lambda final: final.flip(0)),
    "no_pages": ("page_table", lambda final: torch.full_like(final, 2**30)),
}


def slow_writer(backend, target, contents):
    """A call that ends by writing these small integers: read as FP16, they are the mean of its many equal values."""
    values = contents.view(FP16).view(1, 1, -1, math.gcd(2 * contents.numel(), 256))
    keys = values.expand(1, backend.sized(cpu=64, gpu=2**14), -1, -1).contiguous()
    query, out = torch.zeros_like(values), target.view(FP16).view_as(values)
    return lambda: heedful.attention(query, keys, keys, out=out, splits=1, backend=backend.name)


@pytest.mark.parametrize("case", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(("name", "corrupt"), STALE.values(), ids=STALE)
def test_index_data_that_the_call_before_writes_last(gpu_backend, case, name, corrupt):
    call = gpu_backend.prepare(case)
    final = call.options[name].clamp(0, 2**14).contiguous()
    stale = corrupt(final)
    written = call.options[name] = torch.empty_like(final)
    write = slow_writer(gpu_backend, written, final)

    def step():
        written.copy_(stale)
        with simulator.back_to_back():
            write()
            call.launch()

    gpu_backend.capture(step)()
    call.verify()


@pytest.mark.parametrize("others", [0, 47])
@pytest.mark.parametrize("name", ["many_heads", "mla", "mla_wide", "mla_multicast"])
def test_partials_are_combined_while_another_stream_holds_sms(gpu_backend, name, others):
    """The CTAs of the long sequence then do not all run at once."""
    gpu_backend.require_hardware()
    call = gpu_backend.prepare(STEPS[name].but(lengths=[(1, 60_000)] + [(1, 300)] * others, k_tokens=None))
    assert "split-KV" in call.kernel
    alone = call.check()
    prompt = torch.zeros(1, 2**15, 8, 128, dtype=FP16, device=gpu_backend.device)
    margin = gpu_backend.sms // 3
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            heedful.attention(prompt, prompt, prompt, sm_margin=margin, backend=gpu_backend.name)
        call.launch()
        assert call.verify().same_bits(alone)
