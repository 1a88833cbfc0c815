"""The drop-ins for FlashMLA and for CUTLASS's MLA."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import heedful
from expectations import assert_attends, ints, offsets, paged_rows, shuffled_pages, spelled
from heedful.compat import flash_attn, flash_attn_3, flash_mla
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
    assert spelled(flash_mla.flash_mla_sparse_fwd) == (
        "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None out=None"
    )
    ragged = "cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv"
    tail = "dropout_p=0.0 softmax_scale=None causal=False deterministic=False is_varlen=True"
    assert spelled(flash_mla.flash_attn_varlen_func) == f"q k v {ragged} {tail}"
    assert spelled(flash_mla.flash_attn_varlen_kvpacked_func) == f"q kv {ragged} head_dim_qk {tail}"
    assert spelled(flash_mla.flash_attn_varlen_qkvpacked_func) == f"qkv cu_seqlens max_seqlen head_dim_qk {tail}"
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
        ([0, 9, 130], {"out": q.new_empty(3, 2, 16, 512), "enable_batch_invariant": True}, {}),
    ]:
        out, lse = flash_mla_with_kvcache(q, cache, table, ints(backend, lengths), 512, *metadata, **options)
        assert lse.is_contiguous() and out is options.get("out", out)
        assert (lse[0] == math.inf).all()
        lse[0] = -math.inf
        assert_decodes(out, lse.mT, q, cache, table, lengths, **rules)


def test_flash_mla_plans_once_for_the_layers_of_a_step(backend, monkeypatch):
    def record(*tensors, plan, **options):
        plans.append(plan)
        return mla_decode(*tensors, plan=plan, **options)

    def layer():
        q, cache = (random.normal(*shape, 576, dtype=backend.half) for shape in ((2, 2, 16), (4, 64, 1)))
        out, lse = flash_mla_with_kvcache(q, cache, table, lengths[:2], 512, *metadata)
        assert_decodes(out, lse.mT, q, cache, table, lengths.tolist())

    random, table, lengths = backend.random(), shuffled_pages(backend, 2, 2), ints(backend, [70, 5])
    plans, mla_decode, metadata = [], heedful.mla_decode, get_mla_metadata()
    monkeypatch.setattr(heedful, "mla_decode", record)
    layer()
    layer()
    lengths += 1
    layer()
    assert isinstance(plans[0], heedful.Plan)
    assert plans[1:] == [plans[0], None]


def test_flash_mla_refuses_lengths_that_changed_unseen(backend):
    def layer():
        flash_mla_with_kvcache(q, cache, table, lengths, 512, *metadata)

    q, cache = (backend.random().normal(*shape, 576, dtype=backend.half) for shape in ((2, 1, 16), (4, 64, 1)))
    table, lengths, metadata = shuffled_pages(backend, 2, 2), ints(backend, [70, 5]), get_mla_metadata()
    layer()
    lengths.data.add_(1)
    backend.expect_bad_index_data(layer, "^(tile_scheduler_metadata|plan): ")


@pytest.mark.parametrize("fresh", [True, False])
def test_flash_mla_in_a_graph_follows_the_lengths(gpu_backend, fresh):
    def step():
        used = get_mla_metadata() if fresh else metadata
        results[:] = [flash_mla_with_kvcache(q, cache, table, lengths, 512, *used) for _ in range(2)]

    gpu_backend.require_hardware()
    q, cache = (gpu_backend.random().normal(*shape, 576, dtype=torch.float16) for shape in ((2, 2, 16), (4, 64, 1)))
    table, lengths = shuffled_pages(gpu_backend, 2, 2), ints(gpu_backend, [70, 5])
    metadata, results, graph = get_mla_metadata(), [], torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    lengths += 50
    graph.replay()
    for out, lse in results:
        assert_decodes(out, lse.mT, q, cache, table, [120, 55])


def test_no_drop_in_copies_its_lse(cpu_backend):
    q, cache = torch.zeros(2, 3, 4, 576), torch.zeros(2, 8, 1, 576)
    lengths, starts = ints(cpu_backend, [5, 8]), offsets(cpu_backend, [3, 3])
    table, x, (latent, rope) = shuffled_pages(cpu_backend, 2, 1), q[..., :64], cache.split([512, 64], -1)
    varlen = *[x.flatten(0, 1)] * 3, starts, starts, 3, 3
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        flash_mla_with_kvcache(q, cache, table, lengths, 512, *get_mla_metadata())
        flash_mla.flash_attn_varlen_func(*varlen)
        flash_mla.flash_attn_varlen_func(*varlen, is_varlen=False)
        flash_attn_3.flash_attn_with_kvcache(x, rope, latent, qv=q[..., :512], return_softmax_lse=True)
        for module in (flash_attn, flash_attn_3):
            module.flash_attn_func(x, x, x, return_attn_probs=True)
            module.flash_attn_varlen_func(*varlen, return_attn_probs=True)
            module.flash_attn_with_kvcache(x, x, x, return_softmax_lse=True)
    assert "aten::copy_" not in {event.name for event in profiled.events()}


@pytest.mark.parametrize(("kv_heads", "dim"), [(2, 576), (1, 512), (4, 512)])
def test_flash_mla_with_several_kv_heads_or_no_rope_part(backend, kv_heads, dim):
    random, table, lengths = backend.random(), shuffled_pages(backend, 2, 2), [70, 5]
    q, cache = (random.normal(*shape, dim, dtype=backend.half) for shape in ((2, 2, 16), (4, 64, kv_heads)))
    where = table, ints(backend, lengths), torch.tensor(512), *get_mla_metadata()
    out, lse = flash_mla_with_kvcache(q, cache, *where, causal=True, is_fp8_kvcache=True)
    assert_decodes(out, lse.mT, q, cache, table, lengths, causal=True)


def test_flash_mla_prefill(backend, dtype):
    lens_q, lens_k, random = [5, 0, 70], [3, 9, 130], backend.random()
    q, kv = random.normal(75, 4, 192, dtype=dtype), random.normal(142, 2, 320, dtype=dtype)
    lengths = offsets(backend, lens_q), offsets(backend, lens_k), ints(backend, lens_q).max(), 130
    out, lse = flash_mla.flash_attn_varlen_kvpacked_func(q, kv, *lengths, 192, 0.0, 0.05, True)
    assert lse.T.is_contiguous()
    assert (lse[:2] == -math.inf).all()
    keys, values = (x.split(lens_k) for x in kv.split([192, 128], -1))
    assert_attends(out, lse, q.split(lens_q), keys, values, scale=0.05, causal=True)


@pytest.mark.parametrize(("is_varlen", "lengths"), [(True, [15, 25]), (False, [20, 20])])
def test_flash_mla_prefill_of_joined_channels(backend, is_varlen, lengths):
    qkv = backend.random().normal(40, 2, 512, dtype=backend.half)
    out, lse = flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets(backend, [15, 25]), 25, 192, is_varlen=is_varlen)
    assert out.shape == (40, 2, 128)
    assert_attends(out, lse, *(x.split(lengths) for x in qkv.split([192, 192, 128], -1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p: "),
        ({"head_dim_qk": 16}, "head_dim_qk: "),
        ({"is_varlen": False}, "is_varlen: "),
        ({"max_seqlen_qo": 2}, "max_seqlen_qo: "),
    ],
)
def test_flash_mla_prefill_refusals(cpu_backend, changes, message):
    starts = offsets(cpu_backend, [2, 3])
    arguments = {"max_seqlen_qo": 3, "max_seqlen_kv": 3, "head_dim_qk": 8} | changes
    with pytest.raises(ValueError, match=f"^{message}"):
        flash_mla.flash_attn_varlen_kvpacked_func(
            torch.zeros(5, 2, 8), torch.zeros(5, 2, 16), starts, starts, **arguments
        )


@pytest.mark.parametrize("splits", [1, 3, 0, -1, -2, torch.tensor(2)], ids=repr)
def test_cutlass_mla(backend, dtype, splits):
    random, table, lengths = backend.random(), shuffled_pages(backend, 2, 8), [1, 250]
    q, cache = random.normal(2, 16, 576, dtype=dtype), random.normal(16, 32, 576, dtype=dtype)
    workspace = q.new_empty(cutlass_mla_get_workspace_size(256, 2, num_kv_splits=splits), dtype=torch.uint8)
    spare = ints(backend, [*lengths, -1])  # The original reads only as many lengths as there are queries.
    out = cutlass_mla_decode(*q.split([512, 64], -1), cache, spare, table, workspace, 0.03, splits)
    assert out.shape == (2, 16, 512)
    assert_decodes(out, None, q[:, None], cache[:, :, None], table, lengths, scale=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"attn_sink": torch.zeros(2)}, ValueError, "attn_sink: .* without indices"),
        ({"k_cache": torch.zeros(1, 4, 2, 576), "out": torch.zeros(1, 1, 2, 512)}, ValueError, "out: "),
        (
            {"is_fp8_kvcache": True, "k_cache": torch.zeros(1, 4, 1, 656, dtype=torch.uint8)},
            ValueError,
            "is_fp8_kvcache: .* without indices",
        ),
        ({"block_table": None}, ValueError, "block_table: "),
        ({"head_dim_v": 577}, ValueError, "head_dim_v: "),
        ({"k_cache": torch.zeros(1, 4, 3, 576)}, ValueError, "k_cache: "),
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
