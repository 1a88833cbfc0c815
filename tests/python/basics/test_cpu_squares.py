"""The CPU reads only the squares that a row of a block mask lists, however long the sequence is."""

import math

import pytest
import torch

import heedful

LEN_K, ROWS, WIDTH = 200_000, 6, 5


def masked_inputs(heads, block_size, dtype):
    """Each row's squares lie far apart, and right after those of the row before."""
    generator = torch.Generator().manual_seed(0)
    len_q = ROWS * block_size
    shapes = (len_q, heads), (LEN_K, 1), (LEN_K, 1)
    q, k, v = (torch.randn(1, *shape, 8, generator=generator).to(dtype) for shape in shapes)
    columns = torch.arange(ROWS)[:, None] + torch.arange(WIDTH) * (LEN_K // block_size // WIDTH)
    mask = heedful.BlockMask.from_indices(columns[None, None].int(), len_q, LEN_K, block_size=block_size)
    return q, k, v, mask, columns


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "block_size"), [(1, 64), (1, 128), (5, 64)])
def test_a_row_reads_no_square_of_its_neighbours(heads, block_size, dtype):
    q, k, v, mask, columns = masked_inputs(heads, block_size, dtype)
    clean = heedful.attention(q, k, v, block_mask=mask).view(ROWS, -1)
    v[:, ~torch.isin(torch.arange(LEN_K) // block_size, columns[::2].flatten())] = math.nan
    poisoned = heedful.attention(q, k, v, block_mask=mask).view(ROWS, -1)
    assert torch.equal(poisoned[::2], clean[::2])
    assert poisoned[1::2].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "block_size"), [(1, 128), (5, 64)])
def test_bits_do_not_depend_on_how_threads_divide_a_row(heads, block_size, dtype):
    q, k, v, mask, _ = masked_inputs(heads, block_size, dtype)
    results = []
    try:
        for threads in (1, 3, 17):
            heedful.set_cpu_threads(threads)
            results.append(heedful.attention(q, k, v, block_mask=mask, causal=True))
    finally:
        heedful.set_cpu_threads(0)
    assert all(torch.equal(result, results[0]) for result in results)
