"""Hopper's MLA kernel for up to 16 rows: which calls it takes, and the edges that are its own."""

import itertools

import pytest
import torch

from harness import BF16, E4M3, FP16, Backend, MlaCase, RotaryCase
from harness.random_case import mla_case
from harness.values import along_first_channel

pytestmark = pytest.mark.gpu("sm90")

SM90 = Backend("sm90")
STEP = MlaCase([(1, 300), (1, 17)], dtype=FP16, k_form="paged", page_size=16)
SLIM = "slim mla"


def check_slim(case, **values):
    call = SM90.prepare(case, **values)
    assert call.kernel.startswith(SLIM)
    return call.check()


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"heads": 16}, "slim mla float16"),
        ({"heads": 8, "lengths": [(2, 300)]}, "slim mla float16"),
        ({"heads": 64, "lengths": [(1, 3000)] * 64}, "mla float16 latent 512"),
        ({"heads": 128, "lengths": [(1, 3000)] * 64}, "mla float16 latent 512 multicast"),
        ({"dim_v": 256}, "mla float16 latent 256"),
        ({"dim_v": 496}, "mla float16 latent 512"),
        ({"page_size": 8}, "mla float16 latent 512"),
        ({"page_size": 4}, "mla float16 latent 512 gathered"),
        ({"kv_dtype": E4M3}, "mla float16 latent 512 fp8 cache gathered"),
        ({"splits": [2, 1]}, "slim mla float16"),
    ],
)
def test_which_kernel_runs(options, kernel):
    assert SM90.prepare(STEP.but(**options)).kernel.removesuffix(", split-KV") == kernel


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "len_q"), [(1, 16), (3, 5), (5, 3), (8, 2), (9, 1)])
def test_rows(heads, len_q, causal):
    case = STEP.but(lengths=[(len_q, 300), (1, 40), (len_q, 3)], heads=heads, causal=causal, q_form="varlen")
    check_slim(case.but(max_seqlen_slack=0))


@pytest.mark.parametrize(("latent", "rope"), [(320, 16), (448, 48)])
def test_narrow_latents_end_in_zeros(latent, rope):
    """In a fused cache, the rope lies where the missing panels would."""
    check_slim(STEP.but(dim_v=latent, dim=rope, strides="fused", rotary=RotaryCase(keys="all")))


def test_an_item_longer_than_one_look_at_the_page_table():
    """Each CTA gets about four, of 31 to 33 tiles and of 66."""
    lengths = [(1, 496), (1, 512), (1, 513), (1, 1050)]
    check_slim(STEP.but(lengths=lengths * SM90.sms))


@pytest.mark.parametrize("kind", [BF16, FP16])
def test_scores_that_keep_rising(kind):
    """Every tile rescales the accumulators of every other row."""
    case = MlaCase([(1, 320)], dtype=kind, scale=1.0, sm_margin=SM90.sms - 2)
    slopes = along_first_channel([[1, -1][head % 2] for head in range(case.heads)], 64)[:, 0]
    check_slim(case, q_latent=0, q=slopes, k=along_first_channel(torch.arange(320) // 16 * 8, 64))


@pytest.mark.parametrize("heads", [1, 16])
def test_a_split_on_every_sm(heads):
    case = STEP.but(lengths=[(1, 48 * SM90.sms)], heads=heads)
    assert check_slim(case).same_bits(check_slim(case))


@pytest.mark.parametrize("length", [100, 700])
@pytest.mark.parametrize("out_dtype", [torch.float32, E4M3])
def test_output_types_of_whole_items_and_of_splits(length, out_dtype):
    check_slim(STEP.but(lengths=[(1, length)], out_dtype=out_dtype))


@pytest.mark.parametrize("q_form", ["batched", "varlen"])
def test_rows_with_no_query(q_form):
    case = STEP.but(lengths=[(2, 300), (0, 9), (1, 40)], heads=2, q_form=q_form, spare_rows=3)
    check_slim(case.but(max_seqlen_slack=0))


@pytest.mark.parametrize("batch", [511, 512, 600])
def test_more_sequences_than_the_planner_has_threads(batch):
    check_slim(STEP.but(lengths=[(1, index % 40) for index in range(batch - 1)] + [(1, 200)], heads=2))


@pytest.mark.parametrize("heads", [3, 16])
def test_the_workspace_of_a_call_with_more_queries_serves(heads):
    wide = SM90.prepare(STEP.but(lengths=[(6, 700)] * 2, heads=heads))
    call = SM90.prepare(STEP.but(lengths=[(1, 700)] * 2, heads=heads))
    call.workspace = call.memory.blank("workspace", wide.workspace.shape, torch.uint8)
    call.check()


def test_random_slim_mix(seed):
    """Few of all random mixes come to this kernel."""
    cases = (mla_case(2**32 + (seed << 12) + attempt, SM90) for attempt in itertools.count())
    likely = (case for case in cases if case.heads <= 16 and case.cache_type.itemsize == 2)
    calls = (SM90.prepare(case) for case in likely if case.dim_v > 256)
    next(call for call in itertools.islice(calls, 200) if call.kernel.startswith(SLIM)).check()
