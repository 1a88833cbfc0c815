"""Cases that aim at one of a GPU's sparse kernels, and at the ways in which it divides its work."""

import pytest
import torch

from harness import (
    FP32,
    V3_2,
    V4,
    BlockMaskCase,
    Case,
    ExtraCacheCase,
    ListsCase,
    MlaCase,
    RangesCase,
    RotaryCase,
)

MANY_HEADS = MlaCase([(3, 700), (1, 40)], heads=64, k_form="paged", key_lists=ListsCase(330, holes=0.1, counts=True))
EXTRA = ExtraCacheCase(ListsCase(70, counts=True))
WGMMA_MLA = {
    "plain": MANY_HEADS,
    "no holes": MANY_HEADS.but(key_lists=ListsCase(384), causal=False, lengths=[(2, 500)]),
    "two groups": MANY_HEADS.but(heads=96, q_form="varlen", sink_logits=FP32),
    "blocks": MANY_HEADS.but(key_lists=ListsCase(70, 5, holes=0.1), window=(400, None)),
    "no rope": MANY_HEADS.but(dim=0, extra_cache=EXTRA),
    "negative scale": MANY_HEADS.but(scale=-0.04),
    "append": MANY_HEADS.but(appended=[3, 1], new_form="varlen", rotary=RotaryCase()),
    "nothing listed": MANY_HEADS.but(key_lists=ListsCase(330, holes=1.0)),
    V3_2: MANY_HEADS.but(cache_format=V3_2, appended=[3, 1], new_form="varlen"),
    "no record listed": MANY_HEADS.but(cache_format=V3_2, key_lists=ListsCase(1, holes=1.0, counts=True)),
    V4: MANY_HEADS.but(cache_format=V4, dim=0, extra_cache=EXTRA),
    "window": MANY_HEADS.but(key_lists=None, window=(300, 0), extra_cache=EXTRA),
}


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("case", WGMMA_MLA.values(), ids=WGMMA_MLA)
def test_listed_mla_with_many_heads(gpu_backend, case, splits):
    gpu_backend.check_variant(gpu_backend.on_few_sms(case.but(splits=splits)), sm90="latent 512")


@pytest.mark.parametrize("lengths", [[(3, 700), (1, 40)], [(2, 700)] * 2], ids=["ragged", "drafts"])
@pytest.mark.parametrize("cache_format", [V3_2, V4])
def test_records_under_two_groups_of_heads(gpu_backend, cache_format, lengths):
    case = WGMMA_MLA[cache_format].but(heads=128, lengths=lengths, appended=None)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case), sm90="latent 512 records")


@pytest.mark.parametrize(("heads", "splits"), [(16, 1), (5, 3)])
@pytest.mark.parametrize("case", WGMMA_MLA.values(), ids=WGMMA_MLA)
def test_listed_mla_with_few_heads(gpu_backend, case, heads, splits):
    step = case.but(heads=heads, splits=splits, lengths=[(1, 700), (1, 40)], appended=case.appended and [1, 1])
    gpu_backend.check_variant(gpu_backend.on_few_sms(step), sm90="sparse slim mla")


@pytest.mark.parametrize("width", [1, 17, 100, 1100])
@pytest.mark.parametrize("cache_format", [None, V3_2])
def test_one_cta_takes_many_lists_of_unequal_lengths(gpu_backend, cache_format, width):
    """Each item then leaves the warps that look up keys at another point of their turn."""
    lists = ListsCase(width, holes=0.1, counts=True)
    case = MlaCase([(1, 1200)] * (5 if width > 100 else 24), heads=16, key_lists=lists, cache_format=cache_format)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case.but(splits=1)), sm90="sparse slim mla")


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("heads", [5, 16, 32])
@pytest.mark.parametrize("cache_format", [None, V3_2])
def test_listed_mla_whose_neighbours_share_an_item(gpu_backend, cache_format, heads, alike):
    lists = ListsCase(150, alike=alike, holes=0.1, counts=True)
    case = MlaCase([(11, 700), (2, 300)], heads=heads, q_form="varlen", key_lists=lists, cache_format=cache_format)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case), sm90="latent 512")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"heads": 8, "cache_format": V3_2, "lengths": [(150, 1300), (1, 900), (9, 1300)]},
        {"appended": [3, 1, 2], "new_form": "varlen", "rotary": RotaryCase()},
    ],
    ids=["plain", "records", "append"],
)
def test_a_long_call_gives_the_queries_that_share_no_union_to_the_slim_kernel(gpu_backend, changes):
    """About half of the items have a list with a repeat."""
    lists = ListsCase(1100, alike=True, repeats=0.00015)
    case = MlaCase([(203, 1300), (1, 900), (9, 1300)], heads=16, q_form="varlen", k_form="paged", key_lists=lists)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case.but(**changes)), sm90="gathered + sparse slim mla")


@pytest.mark.parametrize("length", [33_000, 100_000])
def test_a_union_over_more_keys_than_one_table_holds(gpu_backend, length):
    lists = ListsCase(600, alike=True)
    call = gpu_backend.prepare(Case([(12, length)], heads=8, kv_heads=1, dim=64, key_lists=lists))
    assert call.check().same_bits(call.check())


LISTED_PROMPT = Case([(150, 900)], heads=12, kv_heads=1, dim=256, causal=True, k_form="paged")
LISTED_PROMPTS = {
    "dim 256": {},
    "dim 128": {"dim": 128, "heads": 32, "kv_heads": 2},
    "many heads": {"dim": 96, "heads": 64, "lengths": [(40, 900)]},
    "ragged": {"lengths": [(1, 500), (130, 900), (0, 9), (7, 7)], "q_form": "varlen", "splits": 2},
    "append": {"appended": [150], "rotary": RotaryCase(), "scale": -0.05},
}


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("changes", LISTED_PROMPTS.values(), ids=LISTED_PROMPTS)
def test_a_prompt_with_key_lists(gpu_backend, changes, alike):
    case = LISTED_PROMPT.but(key_lists=ListsCase(50, 4, alike=alike, holes=0.1), **changes)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case), sm90="listed prefill")


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("positions", ["", "q"])
def test_rotary_where_neighbours_share_an_item(gpu_backend, alike, positions):
    """Unless their lists are alike, each query then has a pass of its own, in a layout with half of the rows."""
    lists = ListsCase(40, alike=alike)
    case = MlaCase([(9, 900)], heads=16, key_lists=lists, rotary=RotaryCase(keys="none", positions=positions))
    gpu_backend.check_variant(gpu_backend.on_few_sms(case), sm80="rows 32")


@pytest.mark.parametrize("k_form", ["dense", "paged"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "option",
    [{"key_ranges": RangesCase(mean_length=200)}, {"block_mask": BlockMaskCase(128, axes="h")}],
    ids=["ranges", "squares"],
)
def test_a_prompt_that_skips_tiles(gpu_backend, option, dim, k_form):
    case = Case([(520, 600)], heads=2, dim=dim, causal=True, k_form=k_form, **option)
    gpu_backend.check_variant(gpu_backend.on_few_sms(case), sm80="sparse prefill", sm90="sparse prefill")


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("form", ["ranges", "mask"])
@pytest.mark.parametrize("lengths", [[(600, 16000)], [(1, 60000)] * 5], ids=["prompt", "step"])
def test_a_long_call_in_which_one_block_sees_far_more_than_the_others(gpu_backend, lengths, form, planned):
    len_q, len_k = lengths[0]
    first_key = (len_k - 200 - torch.arange(len(lengths) * len_q)).view(-1, len_q)
    first_key[0, :20] = 0
    case = Case(lengths, heads=1, dim=128, planned=planned)
    if form == "ranges":
        case, contents = case.but(key_ranges=RangesCase(ends=["first_key"])), {"first_key": first_key.flatten()}
    else:
        case, contents = case.but(mask="bqk"), {"mask": torch.arange(len_k) >= first_key[:, None, :, None]}
    gpu_backend.check(gpu_backend.on_few_sms(case), **contents)


@pytest.mark.parametrize("splits", [2, 5, 32])
@pytest.mark.parametrize("len_q", [1, 300])
@pytest.mark.parametrize("keys", [(0, 0), (700, 1030), (1499, 1499), (3, 1496)], ids=str)
def test_splits_divide_a_range_wherever_it_lies(gpu_backend, keys, len_q, splits):
    case = Case([(len_q, 1500)], heads=1, dim=64, leftpad=[5], k_form="paged", splits=splits, key_ranges=RangesCase())
    gpu_backend.check(case, first_key=torch.tensor(keys[0]), last_key=torch.tensor(keys[1]))
