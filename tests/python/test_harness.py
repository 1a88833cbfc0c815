"""The oracle agrees with PyTorch, and the checks catch each kind of fault that they are there for."""

import math

import pytest
import torch

from harness import BF16, FP16, FP32, BlockMaskCase, Case, ListsCase, RotaryCase, accuracy, oracle
from harness.memory import GUARD_BYTES
from harness.sparse_values import Lists
from harness.values import Values

STEP = Case([(40, 90), (2, 30)], heads=2, dim=64, k_form="paged", appended=[2, 2], rotary=RotaryCase(), window=(20, 0))


@pytest.mark.parametrize("options", [{}, {"causal": True, "align": "start"}, {"mask": "hqk"}, {"bias": "hqk"}])
def test_the_oracle_agrees_with_pytorch(cpu_backend, options):
    case = Case([(30, 50)], heads=6, kv_heads=2, dim=24, dim_v=10, dtype=FP32, **options)
    values = cpu_backend.draw(case)
    q, k, v = (tensor.double().transpose(0, 1)[None] for tensor in (values.q, values.k, values.v))
    term = values.mask if values.bias is None else values.bias.double()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, term, is_causal=case.causal, enable_gqa=True)
    torch.testing.assert_close(oracle.attention(case, values).out, out[0].transpose(0, 1), rtol=0, atol=1e-12)


def test_the_oracle_reads_lists_as_a_gather_would(cpu_backend):
    case = Case([(1, 11)], dtype=FP32, key_lists=ListsCase(6, block_size=3))
    values = cpu_backend.draw(case)
    values.key_lists = Lists(torch.tensor([[[3, -1, 0, 3, 1, 99]]]), torch.tensor([4]))
    keys = [9, 10, 0, 1, 2, 9, 10]
    gathered = oracle.attention(Case([(1, 7)]), Values(values.q, values.k[keys], values.v[keys]))
    torch.testing.assert_close(oracle.attention(case, values)[:2], gathered[:2], rtol=0, atol=1e-12)


def test_the_oracle_reads_a_block_mask_bit_by_bit(cpu_backend):
    mask = cpu_backend.draw(Case([(128, 256)], block_mask=BlockMaskCase(patterns=3))).block_mask
    shown = torch.zeros(128, 256, dtype=torch.bool)
    for row, count in enumerate(mask.counts[0, 0]):
        for column, pattern in zip(mask.indices[0, 0, row, :count], mask.pattern_indices[0, 0, row], strict=False):
            words = [[-1, -1]] * 64 if pattern == -1 else mask.patterns[pattern].tolist()
            square = [[pair[c // 32] >> c % 32 & 1 for c in range(64)] for pair in words]
            shown[64 * row : 64 * row + 64, 64 * column : 64 * column + 64] = torch.tensor(square)
    assert 0.1 < shown.float().mean() < 0.9
    assert torch.equal(oracle.shown_by_block_mask(mask, 0, torch.arange(128)[:, None], torch.arange(256))[0], shown)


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


def test_only_visible_listed_keys_are_stored(cpu_backend):
    case = Case([(2, 40)], heads=2, causal=True, k_form="paged", key_lists=ListsCase(2, head_axis="h"))
    values = cpu_backend.draw(case)
    values.key_lists = Lists(torch.tensor([[[3, 39], [5, -1]], [[3, 4], [-1, 5]]], dtype=torch.int32), None)
    call = cpu_backend.prepare(case, values)
    assert (~call.k.isnan()).all(-1).nonzero()[:, 1:].tolist() == [[3, 0], [4, 0], [5, 1]]
    assert (call.options["page_table"] >= 0).int().tolist() == [[1, 0, 0]]


def test_a_bad_sequence_may_be_right_where_it_needs_no_bad_index(cpu_backend):
    def verify(wrong_row, content):
        call = cpu_backend.prepare(Case([(3, 20)] * 2))
        call.launch()
        call.out[1, 0], call.out[1, wrong_row] = math.nan, content
        call.verify(poisoned=1, needing=0)

    verify(2, math.nan)
    with pytest.raises(pytest.fail.Exception, match=r"out wrong .* seq 1 rows 2"):
        verify(2, 1.0)
    with pytest.raises(pytest.fail.Exception, match="not all NaN"):
        verify(0, 1.0)
