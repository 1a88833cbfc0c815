"""Lists, masks and ranges at their extremes."""

import pytest
import torch

from harness import E4M3, FP16, V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase
from harness.sparse_values import INT32
from harness.values import along_first_channel

OPERATIONS = {"attention": Case([], heads=12, kv_heads=1), "mla": MlaCase([], heads=8)}
each_operation = pytest.mark.parametrize("case", OPERATIONS.values(), ids=OPERATIONS)


def check_lists(backend, case, entries, **contents):
    """`entries` broadcasts to [queries, width]."""
    values = backend.draw(case, **contents)
    values.key_lists.indices[:, 0] = torch.as_tensor(entries)
    return backend.check(case, values)


@each_operation
@pytest.mark.parametrize("lists", [ListsCase(0), ListsCase(0, counts=True), ListsCase(70, holes=1.0)], ids=str)
def test_lists_that_name_nothing(backend, case, lists):
    result = backend.check(case.but(lengths=[(1, 100), (20, 50)], key_lists=lists))
    assert not result.out.any()


@each_operation
@pytest.mark.parametrize("len_q", [1, 19])
def test_one_key_over_and_over(backend, case, len_q):
    """Neighbours name the same keys, but each query names key 7 another number of times."""
    entries = torch.where(torch.arange(300) < 300 - 16 * torch.arange(len_q)[:, None], 7, torch.arange(300))
    check_lists(backend, case.but(lengths=[(len_q, 320)], key_lists=ListsCase(300)), entries)


@each_operation
@pytest.mark.parametrize("place", [0, 63, 64, 299])
def test_one_key_among_holes(backend, case, place):
    entries = torch.full((300,), -1).index_fill(0, torch.tensor(place), 41)
    check_lists(backend, case.but(lengths=[(3, 50)], key_lists=ListsCase(300)), entries)


@each_operation
@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("block_size", [3, 128, 1000, 2**29])
def test_a_last_block_that_is_cut_short(backend, case, block_size, slots):
    case = case.but(lengths=[(2, 130)], causal=False, k_form="paged", page_size=13)
    check_lists(backend, case.but(key_lists=ListsCase(2, block_size, slots)), [129 // block_size, 0])


@each_operation
def test_neighbours_with_the_same_keys_and_other_rules(backend, case):
    case = case.but(lengths=[(40, 200)], causal=True, window=(90, None), key_lists=ListsCase(100))
    check_lists(backend, case, torch.arange(199, 0, -2))


@pytest.mark.parametrize("entries", [range(400), range(399, -1, -1)], ids=["rise", "fall"])
def test_large_scores_that_rise_or_fall_along_a_list(backend, entries):
    case = Case([(3, 400)], heads=4, kv_heads=1, scale=1.0, key_lists=ListsCase(400))
    contents = {"q": along_first_channel([1, 8, 200], 128), "k": along_first_channel(range(400), 128)}
    check_lists(backend, case, entries, **contents)


def test_a_neighbours_key_with_a_huge_score_is_not_seen(backend):
    case = Case([(8, 100)], heads=4, kv_heads=1, scale=1.0, key_lists=ListsCase(64))
    entries = torch.arange(64).repeat(8, 1)
    entries[3, 5] = 99
    huge_last = along_first_channel([0.0] * 99 + [6e4], 128)
    check_lists(backend, case, entries, q=along_first_channel([6e4], 128), k=huge_last)


@pytest.mark.parametrize(
    ("first", "last"), [(INT32.min, INT32.max), (INT32.max, INT32.min), (INT32.max, INT32.max), (-5, -1), (199, 199)]
)
@pytest.mark.parametrize("len_q", [1, 150])
def test_the_same_range_for_all(backend, len_q, first, last):
    case = Case([(len_q, 200)], heads=2, leftpad=[7], key_ranges=RangesCase())
    backend.check(case, first_key=first, last_key=last)


def test_each_query_sees_one_key_far_from_its_neighbours(backend):
    keys = torch.arange(200) * 389 % 1000
    backend.check(Case([(200, 1000)], key_ranges=RangesCase()), first_key=keys, last_key=keys)


@pytest.mark.parametrize("score", [-3000.0, 0.0, 3000.0])
def test_a_document_that_starts_tiles_after_its_neighbours(backend, score):
    """Its rows have no maximum for those tiles, and then scores of which any guess would be far off."""
    case = backend.on_few_sms(Case([(600, 600)], heads=4, kv_heads=4, scale=1.0, key_ranges=RangesCase()))
    keys = torch.arange(600)
    contents = {"q": along_first_channel([1.0], 128), "k": along_first_channel([score] * 600, 128)}
    backend.check(case, first_key=keys // 421 * 421, last_key=keys, **contents)


@pytest.mark.parametrize("mask", [BlockMaskCase(density=0.0), BlockMaskCase(128, width=0)], ids=str)
def test_a_block_mask_that_hides_everything(backend, mask):
    assert not backend.check(Case([(200, 300)], heads=2, block_mask=mask)).out.any()


@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("lengths", [(1, 1), (63, 65), (128, 128), (129, 257)], ids=str)
def test_squares_at_a_sequences_edge(backend, lengths, block_size):
    mask = BlockMaskCase(block_size, axes="h", density=1.0, patterns=2)
    backend.check(Case([lengths], heads=6, kv_heads=2, block_mask=mask))


@pytest.mark.parametrize("len_k", [0, 100])
def test_an_extra_cache_beside_few_keys(backend, len_k):
    backend.check(MlaCase([(3, len_k), (1, 2)], extra_cache=ExtraCacheCase(ListsCase(70, repeats=0.2))))


@pytest.mark.parametrize(
    ("case", "block_size"),
    [
        (Case([], heads=4, kv_heads=1), 1),
        (Case([], heads=4, kv_heads=1, kv_dtype=E4M3), 128),
        (MlaCase([], heads=4), 1),
        (MlaCase([], heads=4, cache_format=V3_2), 4),
        (MlaCase([], heads=4, dim=0, cache_format=V4), 1),
    ],
    ids=["attention", "blocks", "mla", V3_2, V4],
)
def test_a_list_longer_than_one_accumulator_may_take(backend, case, block_size):
    """Tensor cores truncate, which values with a mean show first. Repeats keep the cache small."""
    width = backend.sized(cpu=2**15, gpu=2**19) // block_size + 70
    case = case.but(lengths=[(2, 4096)], dtype=FP16, splits=1, key_lists=ListsCase(width, block_size))
    entries = backend.random().integers(0, 4096 // block_size, 2, width)
    check_lists(backend, case, entries, v=backend.draw(case).v.float() + 1)


@pytest.mark.parametrize("option", ["key_ranges", "block_mask", "key_lists"])
def test_more_distinct_keys_than_one_accumulator_may_take(backend, option):
    len_k = backend.sized(cpu=2**15 + 70, gpu=2**19)
    nearly_all = {
        "key_ranges": RangesCase(mean_length=2**30),
        "block_mask": BlockMaskCase(density=1.0, patterns=None),
        "key_lists": ListsCase(len_k // 4, block_size=4),
    }
    case = Case([(5, len_k)], heads=4, kv_heads=1, dim=64, dtype=FP16, splits=1)
    assert backend.check_with_mean(case.but(**{option: nearly_all[option]})).out.all()
