"""A decode on so few CTAs that each follows a long chain of tasks, for several groups in turn."""

import pytest
import torch

from harness import E4M3, FP16, Case, RotaryCase

CTAS = 3
LENGTHS = [(1, len_k) for len_k in (70, 0, 33, 500, 1, 32, 129, 257)]
STEP = Case(LENGTHS, heads=24, kv_heads=8, dtype=FP16, k_form="paged")


def on_few_ctas(backend, case):
    return case.but(sm_margin=max(backend.sms - CTAS, 0))


@pytest.mark.parametrize("dim", [40, 128, 256, 512])
@pytest.mark.parametrize(("group", "kv_heads"), [(1, 16), (4, 8), (7, 4), (16, 6), (17, 4), (40, 2)])
def test_groups_and_dims(backend, group, kv_heads, dim):
    case = STEP.but(heads=group * kv_heads, kv_heads=kv_heads, dim=dim)
    backend.check(on_few_ctas(backend, case))


@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": E4M3, "k_scale": "bh", "v_scale": "bh"},
        {"q_scale": "h", "v_scale": "h", "softcap": 3.0, "sink_logits": torch.float32},
        {"alibi_slopes": "bh", "bias": "bhk", "mask": "hk"},
        {"window": (40, 0), "sink_tokens": 3},
        {"rotary": RotaryCase(keys="all")},
        {"rotary": RotaryCase(keys="new"), "new_form": "varlen", "appended": [min(len_k, 1) for _, len_k in LENGTHS]},
        {"lengths": [*LENGTHS, (0, 50)], "q_form": "varlen", "max_seqlen_slack": 0, "spare_rows": 2},
        {"lengths": [(1, 20)] * 9, "k_form": "batched"},
        {"k_form": "batched", "cache_rows": True, "leftpad": [5] * len(LENGTHS)},
        {"page_size": 1, "planned": True},
        {"splits": 2},
        {"batch_invariant": True},
        {"lengths": [(2, 90)] * 8},
        {"kv_heads": 3},
    ],
    ids=",".join,
)
def test_each_option(backend, options):
    backend.check(on_few_ctas(backend, STEP.but(**options)))


def test_a_bad_page_poisons_only_its_sequence(backend):
    call = backend.prepare(on_few_ctas(backend, STEP))
    call.options["page_table"][3, 20] = -7
    call.expect_bad_sequence(3, "page_table")


def test_the_workspace_of_a_call_with_more_queries_serves(backend):
    longer = backend.prepare(on_few_ctas(backend, STEP.but(lengths=[(2, 500)] * len(LENGTHS))))
    call = backend.prepare(on_few_ctas(backend, STEP))
    call.workspace = call.memory.blank("workspace", longer.workspace.shape, torch.uint8)
    call.check()


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
def test_a_whole_gpu_of_short_sequences(backend, kv_dtype):
    lengths = [(1, 37 * index % 150) for index in range(2 * backend.sms + 1)]
    backend.check(STEP.but(lengths=lengths, dim=64, kv_dtype=kv_dtype))


@pytest.mark.parametrize("sms", [1, CTAS])
def test_rows_with_no_query_are_filled_where_nothing_is_split(backend, sms):
    backend.check(STEP.but(lengths=[(3, 50), (8, 9)] * 6, splits=1, sm_margin=max(backend.sms - sms, 0)))


@pytest.mark.parametrize("batch", [1, 2, 5, 31, 32, 33])
@pytest.mark.parametrize("kv_heads", [1, 8])
@pytest.mark.parametrize("options", [{}, {"window": (200, 0), "sink_tokens": 4}], ids=",".join)
def test_steps_with_no_plan(backend, batch, kv_heads, options):
    """Up to 32 sequences, the kernels divide the keys themselves."""
    lengths = [(2, 523 * index**2 % 1500) for index in range(1, batch + 1)]
    backend.check(STEP.but(lengths=lengths, heads=8, kv_heads=kv_heads, causal=True, **options))
