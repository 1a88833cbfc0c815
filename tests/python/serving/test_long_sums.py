"""Sums over more keys than one accumulator may take. Tensor cores truncate, which values with a mean show first."""

import pytest
import torch

import heedful
from harness import BF16, E4M3, FP16, FP32, Case, RotaryCase, accuracy, oracle
from harness.values import Values

SEGMENT = 2**15


def judge_some_queries(case, q, k, v, out):
    """For a call whose queries all see the same keys, and are too many for the oracle."""
    some = slice(None, None, 33)
    q, out = q.flatten(0, 1)[some], out.flatten(0, 1)[some]
    expected = oracle.attention(case.but(lengths=[(len(q), k.shape[1])]), Values(q, k[0], v[0]))
    assert accuracy.judge(out, None, expected, case.dtype, [len(q)]) is None


@pytest.mark.parametrize(
    ("data_type", "batch", "len_q", "len_k"),
    [(FP16, 1, 1024, 2**17), (FP16, 1, 1024, 2**20), (BF16, 1, 1024, 2**20), (FP16, 132, 1, 2**20)],
)
def test_calls_that_fill_the_gpu(gpu_backend, data_type, batch, len_q, len_k):
    gpu_backend.require_hardware()
    case = gpu_backend.adapt(Case([(len_q, len_k)], heads=32, kv_heads=1, dtype=data_type))
    random = gpu_backend.random()
    q = random.normal(batch, len_q, 32, 128, dtype=case.dtype)
    k, v = ((random.normal(1, len_k, 1, 128) + mean).to(case.dtype).expand(batch, -1, -1, -1) for mean in (0, 1))
    judge_some_queries(case, q, k, v, heedful.attention(q, k, v, backend=gpu_backend.name))


@pytest.mark.parametrize("len_q", [1, 40, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 64},
        {},
        {"dtype": BF16},
        {"dim": 192, "dim_v": 128},
        {"dim": 256},
        {"dim": 512},
        {"dim": 64, "softcap": 30.0},
        {"softcap": 30.0, "out_dtype": FP32},
        {"kv_dtype": E4M3},
        {"dtype": E4M3},
        {"accumulate": "fp16"},
        {"accumulate": "fp16", "dim": 64, "softcap": 30.0},
    ],
)
def test_each_kernel_without_splits(backend, options, len_q):
    len_k = backend.sized(cpu=SEGMENT + 200, gpu=2**20 if options.get("dim", 128) <= 128 else 2**18)
    backend.check_with_mean(Case([(len_q, len_k)], dtype=FP16, splits=1).but(**options))


def test_fp32_on_the_cpu(cpu_backend):
    cpu_backend.check_with_mean(Case([(20, 2**20)], dim=8, dtype=FP32, splits=1))


@pytest.mark.parametrize("options", [{}, {"dtype": BF16, "kv_dtype": E4M3}, {"accumulate": "fp16"}])
@pytest.mark.parametrize("len_q", [1, 130])
def test_the_tail_behind_one_large_score(gpu_backend, len_q, options):
    """Its probabilities are 2^-26 of the first key's, which FP16 rounds to 0, but together they move the output."""
    gpu_backend.require_hardware()
    case = Case([(len_q, 2**20)], dtype=E4M3, scale=0.125, splits=1).but(**options)
    values = gpu_backend.draw(case)
    q, k, v = values.q.float(), values.k.float(), values.v.float() + 0.5
    q[..., 0], k[..., 0], k[0], v[0] = 12, 0, 0, 2**-6
    k[0, :, 0] = 12
    values.assign(q=q, k=k, v=v)
    call = gpu_backend.prepare(case, values)
    call.launch()
    result, _ = call.collect()
    assert accuracy.judge(*result, oracle.attention(call.case, values), E4M3, [len_q]) is None


@pytest.mark.parametrize("len_k", [SEGMENT, SEGMENT + 1, 2 * SEGMENT + 128])
@pytest.mark.parametrize("len_q", [40, 130])
def test_lengths_at_the_end_of_a_segment(backend, len_q, len_k):
    backend.check_with_mean(Case([(len_q, len_k)], heads=3, kv_heads=1, dim=64, dtype=FP16, causal=True, splits=1))


@pytest.mark.parametrize("len_q", [40, 130])
@pytest.mark.parametrize(
    "options",
    [
        {"window": (9000, 0), "sink_tokens": SEGMENT + 700},
        {"window": (SEGMENT + 700, 0), "sink_tokens": 130},
        {"k_form": "paged", "leftpad": [37], "sink_logits": FP32},
        {"k_form": "paged", "page_size": 5, "appended": [3], "rotary": RotaryCase()},
        {"alibi_slopes": "h"},
        {"mask": "k", "bias": "k"},
    ],
)
def test_options_across_segments(backend, len_q, options):
    backend.check_with_mean(Case([(len_q, 45_000)], dim=64, dtype=FP16, causal=True, splits=1, **options))


@pytest.mark.parametrize("hidden", ["first", "last"])
@pytest.mark.parametrize("len_q", [40, 130])
def test_a_segment_with_no_visible_key(backend, len_q, hidden):
    keys = torch.arange(SEGMENT + 2000)
    mask = keys > SEGMENT + 1000 if hidden == "first" else keys < 1000
    backend.check(Case([(len_q, len(keys))], dim=64, mask="k", splits=1), mask=mask)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("len_q", [1, 70])
def test_splits_of_several_segments(gpu_backend, len_q, dim):
    gpu_backend.require_hardware()
    case = Case([(len_q, 2**19)], dim=dim, dtype=FP16, causal=True, sm_margin=gpu_backend.sms - 3)
    gpu_backend.check_with_mean(case)


@pytest.mark.parametrize("dim", [64, 128])
def test_long_and_short_sequences_in_one_step(gpu_backend, dim):
    """Hopper's prefill draws these items from a counter, in clusters."""
    gpu_backend.require_hardware()
    lengths = [(900, 70_000), (1, 70_000), (2000, 2000), (300, SEGMENT + 100)]
    case = Case(lengths, heads=4, kv_heads=2, dim=dim, dtype=FP16, causal=True, q_form="varlen", k_form="paged")
    gpu_backend.check_with_mean(case.but(sm_margin=gpu_backend.sms - 6))


def test_segments_are_batch_invariant(gpu_backend):
    gpu_backend.require_hardware()
    case = Case([(200, 70_000), (1, 2**22), (130, 100)], dim=64, q_form="varlen", k_form="varlen")
    gpu_backend.check_each_sequence_alone(case.but(causal=True, batch_invariant=True))
