"""Inputs that have broken MLA kernels. Each runs through every way of loading a cache."""

import math

import pytest
import torch

from harness import BF16, E4M3, FP16, MlaCase
from harness.memory import POISON, bits
from harness.values import along_first_channel

LOADINGS = {
    "large_pages": {"k_form": "paged", "page_size": 64},
    "small_pages": {"k_form": "paged", "page_size": 3},
    "fp8_cache": {"k_form": "paged", "page_size": 16, "kv_dtype": E4M3},
    "all_fp8": {"k_form": "paged", "page_size": 16, "dtype": E4M3},
    "all_fp8_small_pages": {"k_form": "paged", "page_size": 1, "dtype": E4M3},
}
each_loading = pytest.mark.parametrize("loading", LOADINGS.values(), ids=LOADINGS)
few_and_many_heads = pytest.mark.parametrize("heads", [4, 40])  # Hopper has a kernel for each


@each_loading
@pytest.mark.parametrize("schedule", [{"splits": 16, "batch_invariant": True}, {"splits": [16, 16, 16]}])
def test_a_split_with_no_tiles(backend, schedule, loading):
    """Splits are counted for a sequence's last query. Its earlier ones, in blocks of their own, reach a tile fewer."""
    backend.check(MlaCase([(9, 129), (9, 1), (9, 257)], heads=32, **schedule, **loading))


@each_loading
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("splits", [None, 3])
def test_empty_sequences_are_written(backend, splits, heads, loading):
    """The output and the LSE start as NaN."""
    result = backend.check(MlaCase([(1, 0), (1, 300), (1, 0), (1, 0)], heads=heads, splits=splits, **loading))
    assert (result.out[[0, 2, 3]] == 0).all()
    assert (result.lse[[0, 2, 3]] == -math.inf).all()


@each_loading
@few_and_many_heads
@pytest.mark.parametrize("len_k", [1, 48, 64, 129, 192])
def test_the_page_table_is_not_read_past_a_sequence(backend, len_k, heads, loading):
    """An entry that is used would be reported. The last row ends with the table, where the simulator allows no read."""
    call = backend.prepare(MlaCase([(1, 1), (1, len_k)], heads=heads, **loading))
    table = call.options["page_table"]
    assert table.shape[1] == math.ceil(len_k / loading["page_size"])
    table[table == POISON] = 2**31 - 1
    call.check()


@pytest.mark.parametrize("types", [{}, {"dtype": E4M3}], ids=["16_bits", "fp8"])
def test_nothing_is_read_past_a_tiny_cache(backend, types):
    """In place of a tile's missing rows, Blackwell's TMA may read anywhere in 128 KB from the cache's start."""
    backend.check(MlaCase([(1, 5)], **types))


@few_and_many_heads
@pytest.mark.parametrize("loading", [{}, *LOADINGS.values()], ids=["contiguous", *LOADINGS])
def test_unused_latents_are_not_multiplied_in(backend, loading, heads):
    """Unused slots lie before and after the keys, in the same pages and tiles. A P of zero does not cancel them."""
    case = MlaCase([(1, 1), (1, 65), (1, 129), (1, 3)], leftpad=[0, 0, 0, 5], k_tokens=256, **loading)
    call = backend.prepare(case.but(heads=heads))
    with_nan = call.check()
    unused = [bits(cache) == POISON for cache in (call.k, call.v)]
    for garbage in (0.0, math.inf if case.cache_type != E4M3 else 448.0):
        for cache, slots in zip((call.k, call.v), unused, strict=True):
            bits(cache)[slots] = int(bits(torch.tensor(garbage).to(cache.dtype)))
        assert call.check().same_bits(with_nan)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("kind", [BF16, FP16, E4M3])
def test_scores_that_keep_rising(backend, kind, heads):
    """Every tile rescales the accumulators of every other row. The rest fall, and so never do."""
    case = MlaCase([(1, 640)], heads=heads, dtype=kind, scale=1.0, splits=1)
    slopes = along_first_channel([[1, -1][head % 2] for head in range(heads)], 64)[:, 0]
    backend.check(case, q_latent=0, q=slopes, k=along_first_channel(torch.arange(640) // 64 * 4, 64))


@few_and_many_heads
@pytest.mark.parametrize("len_k", [1, 31, 33, 63, 65, 127, 129])
def test_padding_is_not_counted(backend, len_k, heads):
    result = backend.check(MlaCase([(1, len_k)], heads=heads), q=0, q_latent=0, v=1)
    assert (result.out == 1).all()
    assert result.lse[0].tolist() == pytest.approx([math.log(len_k)] * heads, abs=1e-3)


@few_and_many_heads
def test_very_low_scores_are_not_hidden_ones(backend, heads):
    assert (backend.check(MlaCase([(1, 64)], heads=heads, scale=1.0), q=8, k=-128, q_latent=0, v=3).out == 3).all()


@few_and_many_heads
@pytest.mark.parametrize("scale", [0.0, -0.05])
def test_a_scale_that_is_not_positive(backend, scale, heads):
    backend.check(MlaCase([(3, 300)], heads=heads, scale=scale))


def test_more_queries_than_keys(backend):
    result = backend.check(MlaCase([(4, 2)]), q=0, q_latent=0, v=torch.tensor([1, 2])[:, None, None])
    assert result.out[:, 0, 0].tolist() == [0, 0, 1, 1.5]


@pytest.mark.parametrize("splits", [1, 4])
def test_small_fp8_probs_do_not_vanish(backend, splits):
    case = MlaCase([(1, 4096)], heads=1, dtype=E4M3, scale=1.0, splits=splits)
    result = backend.check(case, q_latent=0, q=1, k=along_first_channel([0] + [-8] * 4095, 64), v=1)
    assert result.out.float().flatten().tolist() == pytest.approx([1] * 512, rel=0.05)


@pytest.mark.parametrize("splits", [1, 32])
def test_a_long_fp8_sum_keeps_its_bits(backend, splits):
    case = MlaCase([(1, backend.sized(cpu=4096, gpu=131072))], heads=1, dtype=E4M3, splits=splits)
    result = backend.check(case, q=0, q_latent=0, v=1.125)
    assert result.out.float().flatten().tolist() == pytest.approx([1.125] * 512, rel=0.01)


@pytest.mark.parametrize("splits", [2, 20])
@pytest.mark.parametrize(("kind", "size"), [(BF16, 2.0**100), (BF16, 2.0**-80), (FP16, 65504.0), (FP16, 2.0**-14)])
def test_partials_keep_the_range_of_their_values(backend, kind, size, splits):
    """Hopper stores them as FP16."""
    if kind == BF16:
        backend.require_bfloat16()
    result = backend.check(MlaCase([(1, 1280)], dtype=kind, splits=splits), q=0, q_latent=0, v=size)
    assert (result.out == size).all()


@pytest.mark.parametrize("size", [2.0**-108, 2.0**-118])
def test_tiny_partials_keep_their_unequal_weights(backend, size):
    backend.require_bfloat16()
    result = backend.check(MlaCase([(1, 256)], dtype=BF16, splits=4), v=size)
    assert (result.out.double().cpu() / size - 1).abs().max() < 2**-6


@pytest.mark.parametrize("large", [5, 300])
def test_partials_keep_small_channels_beside_a_large_one(backend, large):
    values = torch.full([512], 3 * 2.0**-10).index_fill(0, torch.tensor(large), 2.0**12)
    result = backend.check(MlaCase([(1, 256)], dtype=FP16, splits=4), q=0, q_latent=0, v=values)
    assert (result.out.cpu() == values).all()


@pytest.mark.parametrize("page_size", [64, 3])
def test_pages_beyond_32_bits(backend, page_size):
    call = backend.prepare(MlaCase([(1, 2 * page_size)], dtype=FP16, k_form="paged", page_size=page_size))
    # Only the few pages that are touched take memory on the CPU.
    far_apart = torch.empty(2**31 + 2**17, dtype=FP16, device=backend.device)
    cache = far_apart.as_strided((3, page_size, 1, 576), (2**30 + 2**10, 576, 576, 1))
    call.v, call.k = cache[..., :512].copy_(call.v), cache[..., 512:].copy_(call.k)
    call.check()
