"""The edges of the CPU's kernels: groups and bands of rows, strips and tiles of keys, and cache lines of channels."""

import pytest

import heedful
from harness import BF16, E4M3, E5M2, FP16, FP32, Case, MlaCase, RotaryCase

DRAFTS = Case([(3, 700), (4, 45), (2, 2), (4, 333)], heads=12, kv_heads=3, dim=64, causal=True, k_form="paged")


@pytest.mark.parametrize("rows", range(1, 18))
def test_every_count_of_rows_on_every_short_length(cpu_backend, rows):
    cpu_backend.check(Case([(1, len_k) for len_k in range(70)], heads=2 * rows, kv_heads=2, dim=32, spare_slots=3))


@pytest.mark.parametrize("dims", [(32, 512), (512, 32), (96, 160), (48, 64), (64, 48)])
@pytest.mark.parametrize("kv_dtype", [None, E4M3])
@pytest.mark.parametrize("len_q", [4, 9])
def test_whole_and_half_lines_of_channels(cpu_backend, len_q, kv_dtype, dims):
    cpu_backend.check(DRAFTS.but(lengths=[(len_q, 171)], dim=dims[0], dim_v=dims[1], kv_dtype=kv_dtype))


@pytest.mark.parametrize("dims", [(112, 88), (24, 80), (50, 144)])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(FP32, None), (FP16, None), (BF16, None), (BF16, E4M3)])
@pytest.mark.parametrize("rows", [2, 3, 4, 6, 11])
def test_adjacent_heads_whose_rows_end_within_a_line(cpu_backend, rows, dtype, kv_dtype, dims):
    case = Case([(1, 139)], heads=5 * rows, kv_heads=5, dim=dims[0], dim_v=dims[1], dtype=dtype, kv_dtype=kv_dtype)
    cpu_backend.check(case)


@pytest.mark.parametrize("dims", [(16, 16), (80, 48), (16, 512), (512, 16)])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(FP32, None), (FP16, None), (BF16, None), (FP16, E4M3), (BF16, E5M2)])
@pytest.mark.parametrize("rows", [14, 16])
@pytest.mark.parametrize("mla", [False, True])
def test_one_panel_of_rows(cpu_backend, mla, rows, dtype, kv_dtype, dims):
    lengths = [(1, 36), (1, 37), (1, 113)]
    case = MlaCase(lengths, heads=rows) if mla else Case(lengths, heads=3 * rows, kv_heads=3)
    cpu_backend.check(case.but(dim=dims[0], dim_v=dims[1], dtype=dtype, kv_dtype=kv_dtype, k_form="paged"))


@pytest.mark.parametrize(
    ("rows", "dims", "kernel"),
    [
        (13, (64, 64), "few rows"),
        (14, (64, 64), "one panel"),
        (16, (16, 48), "one panel"),
        (16, (24, 48), "few rows"),
        (16, (48, 24), "few rows"),
        (17, (64, 64), "many rows"),
    ],
)
def test_which_rows_and_dims_make_one_panel(cpu_backend, rows, dims, kernel):
    if "avx2," not in str(heedful.backends()):
        pytest.skip("only avx2 has the one-panel kernel")
    call = cpu_backend.prepare(Case([(1, 50)], heads=rows, kv_heads=1, dim=dims[0], dim_v=dims[1]))
    assert call.invoke(heedful.explain).kernel == f"avx2 {kernel}"


@pytest.mark.parametrize(
    ("rows", "changes", "kernel"),
    [
        (7, {}, "avx512 few rows"),
        (8, {}, "amx one tile"),
        (16, {"dim": 32, "dim_v": 96}, "amx one tile"),
        (16, {"dim": 48}, "amx many rows"),
        (16, {"kv_dtype": E4M3}, "amx many rows"),
        (16, {"dtype": FP16}, "avx512 few rows"),
        (17, {}, "amx many rows"),
    ],
    ids=str,
)
def test_which_rows_and_dims_make_one_tile(cpu_backend, rows, changes, kernel):
    if "amx," not in str(heedful.backends()):
        pytest.skip("only amx has the one-tile kernel")
    assert cpu_backend.prepare(Case([(1, 50)], heads=rows, kv_heads=1).but(**changes)).kernel == kernel


@pytest.mark.parametrize(("len_q", "heads"), [(1, 256), (3, 84), (5, 37), (16, 37)])
def test_more_heads_than_a_block_holds(cpu_backend, len_q, heads):
    cpu_backend.check(Case([(len_q, 100)] * 3, heads=heads, dim=32, causal=True))


@pytest.mark.parametrize(
    "options",
    [
        {"window": (77, 0), "sink_tokens": 5},
        {"window": (0, 0)},
        {"chunk": 50},
        {"softcap": 4.0, "alibi_slopes": "h"},
        {"mask": "hqk", "bias": "hqk"},
        {"tree_mask": True},
        {"rotary": RotaryCase(width=16, keys="all")},
        {"page_size": 1, "splits": 3},
    ],
    ids=repr,
)
def test_drafts_with_each_rule(cpu_backend, options):
    cpu_backend.check(DRAFTS.but(**options))
