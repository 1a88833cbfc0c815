"""The CPU raises before any write. A GPU gives NaN to the query that needs a bad entry, and serves other sequences."""

import pytest
import torch

from harness import V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase
from harness.sparse_values import INT32

POISONED, LEN_K, WIDTH = 1, 250, 70
OPERATIONS = {
    "attention": Case([], heads=8, kv_heads=2),
    "mla": MlaCase([], causal=False),
    "records": MlaCase([], causal=False, cache_format=V3_2),
}
each_operation = pytest.mark.parametrize("case", OPERATIONS.values(), ids=OPERATIONS)
each_step = pytest.mark.parametrize("len_q", [1, 11])


def three_sequences(case, len_q, **options):
    return case.but(lengths=[(len_q, 300), (len_q, LEN_K), (len_q, 150)], **options)


@each_operation
@each_step
@pytest.mark.parametrize(("place", "entry"), [(0, -2), (64, INT32.min), (5, INT32.max), (-1, LEN_K)])
def test_an_entry_that_names_no_key(backend, case, len_q, place, entry):
    call = backend.prepare(three_sequences(case, len_q, key_lists=ListsCase(WIDTH, alike=True)))
    call.options["key_lists"].indices[POISONED, len_q // 2, place] = entry
    call.expect_bad_sequence(POISONED, "key_lists.indices", needing=len_q // 2)


@pytest.mark.parametrize(("block_size", "entry"), [(4, 63), (125, 2), (128, 2), (4, 2**30), (128, 2**25)])
def test_a_block_whose_first_key_does_not_exist(backend, block_size, entry):
    """The last two start at key 2^32, which is 0 in 32 bits."""
    lists = ListsCase(2, block_size, head_axis="h")
    call = backend.prepare(
        three_sequences(OPERATIONS["attention"], 3, key_lists=lists, k_form="paged", leftpad=[9] * 3)
    )
    call.options["key_lists"].indices[POISONED, 2, 1, 0] = entry
    call.expect_bad_sequence(POISONED, "key_lists.indices", needing=(2, slice(4, 8)))


def test_a_bad_entry_that_the_rules_would_hide(backend):
    call = backend.prepare(three_sequences(OPERATIONS["attention"], 3, causal=True, key_lists=ListsCase(WIDTH)))
    call.options["key_lists"].indices[POISONED, 0, 3] = LEN_K
    call.expect_bad_sequence(POISONED, "key_lists.indices", needing=0)


def test_an_entry_for_a_sequence_with_no_keys(backend):
    call = backend.prepare(Case([(1, 30), (1, 0)], key_lists=ListsCase(4)))
    call.options["key_lists"].indices[POISONED, 0, 2] = 0
    call.expect_bad_sequence(POISONED, "key_lists.indices")


@each_operation
@pytest.mark.parametrize("entry", [-2, 704, INT32.max])
def test_a_slot_outside_the_cache(backend, case, entry):
    call = backend.prepare(three_sequences(case, 2, key_lists=ListsCase(WIDTH, slots=True), k_tokens=704))
    call.options["key_lists"].indices[POISONED, 1, 9] = entry
    call.expect_bad_sequence(POISONED, "key_lists.indices", needing=1)


@each_operation
@each_step
@pytest.mark.parametrize("count", [-1, WIDTH + 1, INT32.max])
def test_a_count_outside_its_list(backend, case, len_q, count):
    call = backend.prepare(three_sequences(case, len_q, key_lists=ListsCase(WIDTH, counts=True)))
    call.options["key_lists"].counts[POISONED, -1] = count
    call.expect_bad_sequence(POISONED, "key_lists.counts", needing=-1)


@each_operation
@each_step
@pytest.mark.parametrize("page", [-1, INT32.max, "one past the last"])
def test_a_listed_key_on_a_bad_page(backend, case, len_q, page):
    call = backend.prepare(three_sequences(case, len_q, k_form="paged", page_size=4, key_lists=ListsCase(WIDTH)))
    key = call.options["key_lists"].indices[POISONED, -1, 66]
    call.options["page_table"][POISONED, key // 4] = len(call.v) if isinstance(page, str) else page
    call.expect_bad_sequence(POISONED, "page_table", needing=-1)


@pytest.mark.parametrize("cache_format", [None, V4])
@pytest.mark.parametrize("first", [None, ListsCase(WIDTH)], ids=["dense", "listed"])
@pytest.mark.parametrize(("field", "value"), [("indices", -2), ("indices", 80), ("counts", -1), ("counts", 31)])
def test_bad_lists_of_an_extra_cache(backend, cache_format, first, field, value):
    extra = ExtraCacheCase(ListsCase(30, counts=field == "counts"), pages=5, page_size=16)
    case = MlaCase([], dim=0, cache_format=cache_format, key_lists=first, extra_cache=extra)
    call = backend.prepare(three_sequences(case, 2))
    getattr(call.options["extra_cache"], field)[POISONED, 1:].view(-1)[-1] = value
    call.expect_bad_sequence(POISONED, f"extra_cache.{field}", needing=1)


def masked(backend, len_q, block_size, **options):
    """Every square is listed, with pattern 0."""
    case = three_sequences(OPERATIONS["attention"], len_q, **options)
    case = case.but(block_mask=BlockMaskCase(block_size, axes="bh", patterns=2))
    values = backend.draw(case)
    mask = values.block_mask
    mask.indices[:], mask.counts[:] = torch.arange(mask.indices.shape[-1]), mask.indices.shape[-1]
    mask.pattern_indices[:] = 0
    return backend.prepare(case, values)


@pytest.mark.parametrize("len_q", [1, 140])
@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize(
    ("field", "place", "value"),
    [
        *[("counts", (), count) for count in (-1, 6, INT32.max)],
        *[("indices", (0,), entry) for entry in (-1, 5, INT32.min, INT32.max)],
        ("indices", (1,), 0),
        *[("pattern_indices", (1,), pattern) for pattern in (-2, 2, INT32.max)],
    ],
)
def test_a_bad_row_of_squares(backend, len_q, block_size, field, place, value):
    call = masked(backend, len_q, block_size)
    getattr(call.options["block_mask"], field)[POISONED, 5, -1][place] = value
    last_row = slice((len_q - 1) // block_size * block_size, None)
    call.expect_bad_sequence(POISONED, f"block_mask.{field}", needing=(last_row, 5))


def test_squares_out_of_order(backend):
    call = masked(backend, 140, 64)
    call.options["block_mask"].indices[POISONED, 0, 0, 1:3] = torch.tensor([2, 1])
    call.expect_bad_sequence(POISONED, "block_mask.indices", needing=(slice(64), 0))


@pytest.mark.parametrize("len_q", [1, 140])
def test_a_square_on_a_bad_page(backend, len_q):
    call = masked(backend, len_q, 64, k_form="paged")
    call.options["page_table"][POISONED, 4:8] = -1
    call.expect_bad_sequence(POISONED, "page_table")


@pytest.mark.parametrize(("bound", "lengths"), [("max_seqlen_q", (128, 300)), ("max_seqlen_k", (150, 256))])
def test_a_sequence_longer_than_its_block_mask(backend, bound, lengths):
    case = Case([(2, 100), (150, 300), (1, 9)], q_form="varlen", k_form="varlen")
    call = backend.prepare(case.but(block_mask=BlockMaskCase(128, patterns=None, density=0.0)))
    mask, rows = call.options["block_mask"], -(-lengths[0] // 128)
    call.options["block_mask"] = mask._replace(
        indices=mask.indices[:, :, :rows], counts=mask.counts[:, :, :rows], len_q=lengths[0], len_k=lengths[1]
    )
    call.expect_bad_sequence(POISONED, bound)


@pytest.mark.parametrize("len_q", [1, 140])
def test_a_range_on_a_bad_page(backend, len_q):
    case = three_sequences(OPERATIONS["attention"], len_q, k_form="paged", key_ranges=RangesCase())
    call = backend.prepare(case, first_key=100, last_key=140)
    call.options["page_table"][POISONED, 7] = -1
    call.expect_bad_sequence(POISONED, "page_table")


@pytest.mark.parametrize(
    "options",
    [{"key_ranges": RangesCase()}, {"block_mask": BlockMaskCase()}, {"key_lists": ListsCase(WIDTH)}],
    ids=",".join,
)
@pytest.mark.parametrize(("name", "value"), [("seqlens_k", 301), ("leftpad_k", -1), ("cache_rows", 5)])
def test_bad_lengths_poison_the_whole_sequence(backend, options, name, value):
    call = backend.prepare(three_sequences(OPERATIONS["attention"], 11, leftpad=[0] * 3, cache_rows=True, **options))
    call.options[name][POISONED] = value
    call.expect_bad_sequence(POISONED, name)


def test_the_cpu_appends_nothing_before_it_finds_a_bad_entry(cpu_backend):
    call = cpu_backend.prepare(three_sequences(OPERATIONS["records"], 1, appended=[1] * 3, key_lists=ListsCase(WIDTH)))
    call.options["key_lists"].indices[2, 0, -1] = 150
    call.expect_bad_sequence(2, "key_lists.indices")
