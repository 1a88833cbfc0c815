"""The drop-ins for FlashMLA and for CUTLASS's MLA."""

import math

import pytest
import torch

from expectations import assert_attends, ints, paged_rows, shuffled_pages, spelled
from heedful.compat.cutlass_mla import cutlass_mla_decode, cutlass_mla_get_workspace_size
from heedful.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata


def assert_decodes(out, lse, q, cache, table, lengths, **rules):
    keys = paged_rows(cache, table, lengths)
    assert_attends(out, lse, q, keys, [row[..., :512] for row in keys], **rules)


def test_signatures():
    assert spelled(flash_mla_with_kvcache).startswith(
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None softmax_scale=None"
        " causal=False is_fp8_kvcache=False indices=None "
    )
    assert spelled(cutlass_mla_decode) == (
        "q_nope q_pe kv_c_and_k_pe_cache seq_lens page_table workspace sm_scale num_kv_splits=1"
    )
    assert spelled(cutlass_mla_get_workspace_size) == "max_seq_len num_batches sm_count=0 num_kv_splits=1"


def test_flash_mla(backend, dtype):
    random, table = backend.random(), shuffled_pages(backend, 3, 3)
    q, cache = random.normal(3, 2, 16, 576, dtype=dtype), random.normal(9, 64, 1, 576, dtype=dtype)
    metadata = get_mla_metadata(ints(backend, [0, 70, 192]), 32, 1)
    for lengths, options, rules in [
        ([0, 70, 192], {}, {}),
        ([0, 71, 5], {"softmax_scale": 0.03, "causal": True}, {"scale": 0.03, "causal": True}),
    ]:
        out, lse = flash_mla_with_kvcache(q, cache, table, ints(backend, lengths), 512, *metadata, **options)
        assert lse.is_contiguous()
        assert (lse[0] == math.inf).all()
        lse[0] = -math.inf
        assert_decodes(out, lse.mT, q, cache, table, lengths, **rules)


@pytest.mark.parametrize("splits", [1, 3, -1])
def test_cutlass_mla(backend, dtype, splits):
    random, table, lengths = backend.random(), shuffled_pages(backend, 2, 8), [1, 250]
    q, cache = random.normal(2, 16, 576, dtype=dtype), random.normal(16, 32, 576, dtype=dtype)
    workspace = q.new_empty(cutlass_mla_get_workspace_size(256, 2, num_kv_splits=splits), dtype=torch.uint8)
    out = cutlass_mla_decode(*q.split([512, 64], -1), cache, ints(backend, lengths), table, workspace, 0.03, splits)
    assert out.shape == (2, 16, 512)
    assert_decodes(out, None, q[:, None], cache[:, :, None], table, lengths, scale=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": torch.zeros(1, 1, 4)}, ValueError, "indices: .* sparse kernel"),
        ({"is_fp8_kvcache": True}, ValueError, "is_fp8_kvcache: .* sparse kernel"),
        ({"block_table": None}, ValueError, "block_table: "),
        ({"head_dim_v": 576}, ValueError, "head_dim_v: "),
        ({"k_cache": torch.zeros(1, 4, 2, 576)}, ValueError, "k_cache: "),
        ({"k_cache": torch.zeros(1, 4, 1, 560)}, ValueError, "k_cache: "),
        ({"cache_seqlens": torch.tensor([5])}, ValueError, "cache_seqlens: "),
        ({"tile_scheduler_metadata": None}, TypeError, "tile_scheduler_metadata: "),
    ],
)
def test_flash_mla_refusals(changes, error, message):
    arguments = {"q": torch.zeros(1, 1, 2, 576), "k_cache": torch.zeros(1, 4, 1, 576), "head_dim_v": 512}
    arguments |= {"block_table": torch.tensor([[0]]), "cache_seqlens": torch.tensor([4])}
    with pytest.raises(error, match=f"^{message}"):
        flash_mla_with_kvcache(**arguments | {"tile_scheduler_metadata": get_mla_metadata()[0]} | changes)
