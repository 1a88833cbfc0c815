"""Steps of a few sequences with many rows for a KV head: large groups, or drafts."""

import itertools

import pytest
import torch

import heedful
from harness import E4M3, FP16, FP32, Case, RotaryCase
from harness.values import per_token

PRIME = 47  # heads that no kernel can divide into head groups
STEP = Case([(1, 700), (1, 1300)], heads=PRIME, kv_heads=1, dtype=FP16, causal=True, k_form="paged")


def check_split(backend, case):
    return backend.check_variant(case, sm90="split-KV", sm80="split-KV", sm75="split-KV")


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
@pytest.mark.parametrize(("heads", "dim"), [(PRIME, 128), (PRIME, 80), (PRIME, 48), (71, 64), (127, 64)])
def test_heads_and_dims(backend, dtype, heads, dim, kv_dtype):
    if dtype == FP32 and kv_dtype:
        pytest.skip("an FP8 cache takes 16-bit queries")
    check_split(backend, STEP.but(heads=heads, dim=dim, dtype=dtype, kv_dtype=kv_dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"q_scale": "h", "v_scale": "b", "softcap": 3.0, "sink_logits": FP32},
        {"alibi_slopes": "bh", "bias": "bhk", "mask": "hk"},
        {"window": (400, 0), "sink_tokens": 3},
        {"dim": 128, "dim_v": 24, "out_dtype": FP32},
        {"rotary": RotaryCase(keys="all")},
        {"rotary": RotaryCase(), "appended": [1, 1], "new_form": "varlen"},
        {"lengths": [(1, 1300), (0, 50)], "q_form": "varlen", "max_seqlen_slack": 0, "spare_rows": 2},
        {"lengths": [(1, 1300), (1, 0)]},
        {"lengths": [(1, 1300)], "k_form": "batched"},
        {"page_size": 1, "planned": True},
    ],
    ids=",".join,
)
def test_each_option(backend, options):
    check_split(backend, STEP.but(**options))


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("len_k", [70, 600, 5000])
@pytest.mark.parametrize(("len_q", "group", "dim"), [(1, 16, 128), (1, 48, 64), (4, 8, 128), (8, 8, 128), (3, 6, 256)])
def test_a_short_step_in_head_groups(backend, len_q, group, dim, len_k, appends):
    case = STEP.but(lengths=[(len_q, len_k)], heads=2 * group, kv_heads=2, dim=dim)
    backend.check(case.but(appended=[len_q], rotary=RotaryCase()) if appends else case)


@pytest.mark.parametrize("appended", [None, [1]])
@pytest.mark.parametrize("heads", [4, 16, PRIME])
def test_a_split_on_every_sm(backend, heads, appended):
    case = STEP.but(lengths=[(1, backend.sized(cpu=3000, gpu=150_000))], heads=heads, appended=appended)
    call = backend.prepare(case)
    assert call.check().same_bits(call.check())


@pytest.mark.parametrize("first", [0, 640, 1280])
def test_one_split_outweighs_the_others(backend, first):
    chosen = per_token(torch.arange(1300) // 16 == first // 16)
    result = backend.check(STEP.but(lengths=[(1, 1300)], scale=10.0), q=1, k=chosen, v=chosen)
    assert (result.out == 1).all()


@pytest.mark.parametrize("splits", [None, 3])
def test_batch_invariance(backend, splits):
    lengths = [(1, 2500), (40, 2100), (1, 3)]
    backend.check_each_sequence_alone(STEP.but(lengths=lengths, q_form="varlen", batch_invariant=True, splits=splits))


@pytest.mark.parametrize("len_q", [1, 5])
def test_a_bad_page_poisons_only_its_sequence(backend, len_q):
    call = backend.prepare(STEP.but(lengths=[(len_q, 700), (len_q, 2300)]))
    call.options["page_table"][1, 70] = -7
    call.expect_bad_sequence(1, "page_table")


def test_layers_share_a_plan_whatever_their_kernels(gpu_backend):
    case = STEP.but(lengths=[(1, 400)] * 2, appended=[1, 1])
    planned, call = gpu_backend.prepare(case), gpu_backend.prepare(case.but(rotary=RotaryCase(keys="all"), softcap=3.0))
    assert planned.kernel != call.kernel
    call.plan = planned.invoke(heedful.plan)
    call.check()


@pytest.mark.parametrize("splits", [None, 5])
@pytest.mark.parametrize(("group", "dim"), [(4, 128), (6, 64), (PRIME, 128), (71, 64), (48, 256)])
def test_no_smaller_call_needs_more_workspace(gpu_backend, group, dim, splits):
    def need(batch, len_q, len_k):
        zeros = torch.zeros(dim, dtype=gpu_backend.half, device=gpu_backend.device)
        q, k = zeros.expand(batch, len_q, 2 * group, dim), zeros.expand(batch, len_k, 2, dim)
        return heedful.explain(q, k, k, splits=splits, backend=gpu_backend.name).workspace_bytes

    needs = {size: need(*size) for size in itertools.product((1, 3, 70), (1, 2, 5, 8, 17, 130), (100, 700, 9000))}
    for (small, small_need), (large, large_need) in itertools.product(needs.items(), repeat=2):
        assert small_need <= large_need or any(own > other for own, other in zip(small, large, strict=True)), (
            small,
            large,
        )
