"""The drop-in for FlashMLA's sparse decoding and prefill."""

import math

import pytest
import torch

import heedful
from expectations import ints
from harness import BF16, E4M3, accuracy
from heedful.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

SINKS = [-math.inf, math.inf, 30.0, -2.0, 0.5, 1.0, 2.0, 3.0]
HEADS, PAGE_SIZE, SCALE = len(SINKS), 4, 0.05


def assert_as_the_original(out, lse, q, keys, used, sinks):
    """`keys` is `[..., width, dim]`, and `used` says which count. Returns the largest logits."""
    keys = torch.where(used[..., None], keys.double(), 0)
    logits = (q.double() @ keys.mT * SCALE).masked_fill(~used[..., None, :], -math.inf)
    with_sink = logits if sinks is None else torch.cat([logits, sinks[:, None].expand(*q.shape[:-1], 1)], -1)
    expected = with_sink.softmax(-1).nan_to_num()[..., : keys.shape[-2]] @ keys[..., :512]
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert (out - expected).norm() < accuracy.RELATIVE_L2[q.dtype] * expected.norm()
    assert not out[expected == 0].any()
    expected_lse = logits.logsumexp(-1).nan_to_num(neginf=math.inf).float()
    assert expected_lse.isinf().any()
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=1e-3)
    return logits.amax(-1).float()


def make_cache(random, pages, dim, has_records):
    """A cache with padded pages, and each slot's real channels."""
    real = random.normal(pages, PAGE_SIZE, dim, dtype=BF16)
    if not has_records:
        return real[:, :, None], real.flatten(0, 1)
    blocks, size = (4, 128) if dim == 576 else (7, 64)
    stored = real[..., : blocks * size].mul(4).to(E4M3)
    exponents = random.integers(-3, 0, pages, PAGE_SIZE, 8)
    scales = torch.exp2(exponents[..., :blocks].float())
    real[..., : blocks * size] = stored.float() * scales.repeat_interleave(size, -1)
    stored, scales, rope = (x.contiguous().view(torch.uint8) for x in (stored, scales, real[..., -64:]))
    if dim == 576:
        parts = [torch.cat([stored, scales, rope], -1)]
    else:
        parts = [torch.cat([stored, rope], -1), (exponents + 127).to(torch.uint8)]
    padded = torch.cat([*(each.flatten(1) for each in parts), stored.new_zeros(pages, 32)], 1)
    return padded[:, :-32].view(pages, PAGE_SIZE, 1, -1), real.flatten(0, 1)


def make_lists(backend, random, real, width, lengths):
    """Lists for three sequences of two queries, their keys, and which of those count."""
    indices = random.integers(-1, len(real), 3, 2, width)
    indices[0, 0] = -1
    keys, used = real[indices.long()], indices >= 0
    if lengths is not None:
        used &= (kept := torch.arange(width, device=backend.device) < lengths[:, None, None])
        indices.masked_fill_(~kept, 2**31 - 1)
    return indices, keys, used


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize(
    ("dim", "stored_as"), [(576, torch.uint8), (576, E4M3), (512, torch.int8), (576, BF16), (512, BF16)], ids=str
)
def test_decoding(backend, dim, stored_as, everything):
    random, has_records = backend.random(), stored_as != BF16
    q = random.normal(3, 2, HEADS, dim, dtype=BF16)
    cache, real = make_cache(random, 9, dim, has_records)
    lengths = ints(backend, [70, 0, 33]) if everything else None
    indices, keys, used = make_lists(backend, random, real, 70, lengths)
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": has_records, "indices": indices, "topk_length": lengths}
    if everything:
        extra_cache, real = make_cache(random, 5, dim, has_records)
        lengths = ints(backend, [3, 9, 0])
        indices, more_keys, more_used = make_lists(backend, random, real, 9, lengths)
        keys, used = torch.cat([keys, more_keys], 2), torch.cat([used, more_used], 2)
        options |= {"extra_k_cache": extra_cache.view(stored_as), "extra_indices_in_kvcache": indices}
        options |= {"extra_topk_length": lengths, "attn_sink": torch.tensor(SINKS, device=backend.device)}
        options |= {"out": q.new_empty(3, 2, HEADS, 512), "enable_batch_invariant": True}
    out, lse = flash_mla_with_kvcache(q, cache.view(stored_as), None, None, 512, *get_mla_metadata(), **options)
    assert lse.is_contiguous() and out is options.get("out", out)
    assert_as_the_original(out, lse.mT, q, keys, used, options.get("attn_sink"))


def make_prompt(backend, dim=576):
    random = backend.random()
    q, kv = random.normal(5, HEADS, dim, dtype=BF16), random.normal(40, 1, dim, dtype=BF16)
    indices = random.integers(-5, 45, 5, 1, 70)
    indices[0], indices[1, 0, :2] = 40, ints(backend, [-(2**31), 2**31 - 1])
    return q, kv, indices


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("dim", [576, 512])
def test_prefill(backend, dim, everything):
    q, kv, indices = make_prompt(backend, dim)
    used, options = (indices[:, 0] >= 0) & (indices[:, 0] < 40), {}
    if everything:
        lengths, sinks = ints(backend, [70, 70, 0, 1, 33]), torch.tensor(SINKS, device=backend.device)
        used &= torch.arange(70, device=backend.device) < lengths[:, None]
        options = {"attn_sink": sinks, "topk_length": lengths, "out": q.new_empty(5, 64, 512)[:, :HEADS]}
    out, max_logits, lse = flash_mla_sparse_fwd(q, kv, indices, SCALE, **options)
    assert out is options.get("out", out)
    keys = kv[indices[:, 0].clamp(0, 39).long(), 0]
    expected = assert_as_the_original(out, lse, q, keys, used, options.get("attn_sink"))
    torch.testing.assert_close(max_logits, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def mla_calls(monkeypatch):
    seen, mla_decode = [], heedful.mla_decode
    monkeypatch.setattr(
        heedful, "mla_decode", lambda *parts, **options: seen.append(1) or mla_decode(*parts, **options)
    )
    return seen


def test_the_largest_logits_are_computed_once_and_only_if_read(cpu_backend, mla_calls):
    _, max_logits, lse = flash_mla_sparse_fwd(*make_prompt(cpu_backend), SCALE)
    assert len(mla_calls) == 1 and isinstance(max_logits, torch.Tensor)
    values = max_logits.tolist()
    calls = len(mla_calls)
    assert torch.stack([lse, max_logits])[1].tolist() == max_logits.numpy().tolist() == values
    assert torch.compile(torch.neg, backend="aot_eager")(max_logits).neg().tolist() == values
    max_logits[0] = 7
    assert (max_logits[0] == 7).all() and len(mla_calls) == calls


def test_a_compiled_caller_that_drops_the_largest_logits_makes_one_call(cpu_backend, mla_calls):
    compiled = torch.compile(lambda *x: flash_mla_sparse_fwd(*x, SCALE)[0], fullgraph=True, backend="aot_eager")
    compiled(*make_prompt(cpu_backend))
    assert len(mla_calls) == 1


@torch.inference_mode()
def test_the_largest_logits_never_come_from_changed_inputs(backend):
    q, kv, indices = make_prompt(backend)
    _, max_logits, _ = flash_mla_sparse_fwd(q, kv, indices, SCALE)
    q[1] *= 2
    if q.is_cuda:
        assert max_logits.isnan().all(1).tolist() == [False, True, False, False, False]
    else:
        with pytest.raises(RuntimeError, match=r"^max_logits: .* changed"):
            max_logits.clone()


def test_the_largest_logits_follow_a_graph_that_reads_them(gpu_backend):
    gpu_backend.require_hardware()
    prompt, graph = make_prompt(gpu_backend), torch.cuda.CUDAGraph()
    before = flash_mla_sparse_fwd(*prompt, SCALE)[1].clone()
    with torch.cuda.graph(graph):
        read, unread = flash_mla_sparse_fwd(*prompt, SCALE)[1].clone(), flash_mla_sparse_fwd(*prompt, SCALE)[1]
    prompt[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(read, 2 * before)
    with pytest.raises(RuntimeError, match=r"^max_logits: .* CUDA graph"):
        unread.clone()


def records(size):
    return torch.zeros(1, 4, 1, size, dtype=torch.uint8)


LISTS = torch.zeros(1, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_cache": records(528)}, "k_cache: got records of 528 bytes"),
        ({"k_cache": records(352)}, "k_cache: got records of 352 bytes"),
        ({"k_cache": records(584)}, "q: "),
        ({"is_fp8_kvcache": False}, "k_cache: "),
        ({"causal": True}, "causal: "),
        ({"indices": LISTS + 4}, "indices: "),
        ({"indices": LISTS[0]}, "indices: "),
        ({"topk_length": torch.tensor([5])}, "topk_length: "),
        ({"topk_length": torch.tensor([1, 1])}, "topk_length: "),
        ({"attn_sink": torch.zeros(1)}, "attn_sink: "),
        ({"extra_k_cache": records(656)}, "extra_k_cache: .* without extra_indices_in_kvcache"),
        ({"extra_topk_length": torch.tensor([1])}, "extra_topk_length: .* without extra_k_cache"),
        ({"extra_k_cache": records(288), "extra_indices_in_kvcache": LISTS}, "extra_k_cache: .*288"),
        ({"extra_k_cache": records(656), "extra_indices_in_kvcache": LISTS - 2}, "extra_indices_in_kvcache: "),
    ],
)
def test_decoding_refusals(changes, message):
    arguments = {"q": torch.zeros(1, 1, 2, 576, dtype=BF16), "k_cache": records(656), "is_fp8_kvcache": True}
    arguments |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "indices": LISTS}
    with pytest.raises(ValueError, match=f"^{message}"):
        flash_mla_with_kvcache(**arguments | changes, tile_scheduler_metadata=get_mla_metadata()[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"q": torch.zeros(1, 1, 2, 576)},
        {"kv": torch.zeros(4, 2, 576)},
        {"indices": LISTS[0]},
        {"d_v": 0},
        {"sm_scale": math.inf},
        {"topk_length": torch.tensor([1, 1])},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_prefill_refusals(changes):
    arguments = {"q": torch.zeros(1, 2, 576), "kv": torch.zeros(4, 1, 576), "indices": LISTS, "sm_scale": SCALE}
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}: "):
        flash_mla_sparse_fwd(**arguments | changes)
