"""The oracle agrees with PyTorch, and the checks catch each kind of fault that they are there for."""

import math

import pytest
import torch

from harness import BF16, FP16, FP32, Case, RotaryCase, accuracy, oracle
from harness.memory import GUARD_BYTES

STEP = Case([(40, 90), (2, 30)], heads=2, dim=64, k_form="paged", appended=[2, 2], rotary=RotaryCase(), window=(20, 0))


@pytest.mark.parametrize("options", [{}, {"causal": True, "align": "start"}, {"mask": "hqk"}, {"bias": "hqk"}])
def test_the_oracle_agrees_with_pytorch(cpu_backend, options):
    case = Case([(30, 50)], heads=6, kv_heads=2, dim=24, dim_v=10, dtype=FP32, **options)
    values = cpu_backend.draw(case)
    q, k, v = (tensor.double().transpose(0, 1)[None] for tensor in (values.q, values.k, values.v))
    term = values.mask if values.bias is None else values.bias.double()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, term, is_causal=case.causal, enable_gqa=True)
    torch.testing.assert_close(oracle.attention(case, values).out, out[0].transpose(0, 1), rtol=0, atol=1e-12)


def test_an_output_that_underflows_must_be_rounded_right(cpu_backend):
    case = Case([(4, 50)], dtype=FP16, sink_logits=FP32)
    expected = oracle.attention(case, cpu_backend.draw(case, sink_logits=[15]))
    rounded = expected.out.to(FP16)
    assert 0 < rounded.abs().max() < torch.finfo(FP16).tiny
    assert accuracy.judge(rounded, None, expected, FP16, case.lens_q) is None
    assert "out wrong" in accuracy.judge(rounded + 2.0**-24, None, expected, FP16, case.lens_q)


def last_appended_key(call):
    return call.k[tuple(int(index[-1]) for index in call.appended_places)]


FAULTS = {
    "one row off": (lambda call: call.out[1, 1, 0].mul_(1.05), r"out wrong .* seq 1 rows 1 heads 0 channels"),
    "one NaN": (lambda call: call.out[0, 7, 1, 3].fill_(math.nan), r"1 NaN/Inf.* rows 7 heads 1 channels 3:"),
    "all a little off": (lambda call: call.out.mul_(1.006), "relative L2 error"),
    "LSE off": (lambda call: call.lse[0, 3:9].add_(0.002), r"LSE wrong .* rows 3-8 heads 0-1"),
    "padding unwritten": (lambda call: call.out[1, 39].fill_(math.nan), r"padding not empty .* seq 1 rows 39"),
    "append a step off": (lambda call: last_appended_key(call).mul_(1 + torch.finfo(BF16).eps), "appended k wrong"),
    "free page written": (lambda call: call.v[0, 0].zero_(), "stray write to v"),
    "query changed": (lambda call: call.q[0, 0].neg_(), "stray write to q"),
    "guard written": (lambda call: call.memory.buffers["out"][-GUARD_BYTES].zero_(), "stray write to out: 1 bytes"),
}


@pytest.mark.parametrize(("plant", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found_and_located(cpu_backend, plant, complaint):
    call = cpu_backend.prepare(STEP)
    call.launch()
    plant(call)
    with pytest.raises(pytest.fail.Exception, match=complaint):
        call.verify()


def test_unreachable_memory_is_poison(cpu_backend):
    call = cpu_backend.prepare(STEP)
    # The windows reach keys 30-89 and 8-29, and the last two of each have yet to be appended.
    assert int((~call.k.isnan()).all(-1).all(-1).sum()) == 58 + 20
    assert (call.options["page_table"] >= 0).int().tolist() == [[0, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]]
