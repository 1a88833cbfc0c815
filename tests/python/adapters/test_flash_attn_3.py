"""The drop-in for FlashAttention-3."""

import math

import pytest
import torch

import heedful
from expectations import assert_attends, ints, offsets, paged_rows, rotated, shuffled_pages, spelled
from harness import E4M3, FP32, accuracy, oracle
from harness.values import rotary_tables
from heedful.compat import flash_attn_3 as fa

DESCALES = "q_descale=None k_descale=None v_descale=None"
RULES = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {RULES} num_splits=1 pack_gqa=None deterministic=False"
    " sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {RULES} deterministic=False"
    " num_heads_q=None sm_margin=0 return_attn_probs=False",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None"
    f" {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None"
    " cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None"
    f" cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {RULES}"
    " rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert spelled(getattr(fa, name)) == SIGNATURES[name]


def test_scheduler_metadata_takes_the_one_length_that_a_step_takes():
    assert fa.get_scheduler_metadata(3, 1, 48, 4, 2, 64, 17).shape == (0,)


def test_options_and_the_lse_of_empty_rows(backend, dtype, calls):
    random = backend.random()
    q, (k, v) = random.normal(2, 40, 4, 64, dtype=dtype), random.normal(2, 2, 33, 2, 64, dtype=dtype)
    options = {"window_size": (9, -1), "attention_chunk": 16, "softcap": 2.0, "sm_margin": 8, "num_splits": 0}
    out, lse = fa.flash_attn_func(q, k, v, 0.1, True, **options, return_attn_probs=True)
    assert lse.is_contiguous()
    assert (lse[..., :7] == -math.inf).all()
    assert_attends(out, lse.mT, q, k, v, scale=0.1, causal=True, window=(9, 0), chunk=16, softcap=2.0)
    assert (calls[0]["sm_margin"], calls[0]["splits"]) == (8, None)


def test_fp8_with_descales(backend):
    random = backend.random()
    q, (k, v) = random.normal(2, 130, 4, 128, dtype=E4M3), random.normal(2, 2, 130, 2, 128, dtype=E4M3)
    q_scale, k_scale, v_scale = random.uniform(0.5, 1.25, 3, 2, 2)
    out = fa.flash_attn_func(q, k, v, None, False, None, q_scale, k_scale, v_scale)
    assert_attends(out, None, q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)


def test_stacked_qkv(backend):
    qkv = backend.random().normal(2, 40, 6, 64, dtype=backend.half)
    out = fa.flash_attn_qkvpacked_func(qkv.unflatten(2, (3, 2)), 0.1, True)
    assert_attends(out, None, *qkv.chunk(3, 2), scale=0.1, causal=True)
    assert_attends(fa.flash_attn_qkvpacked_func(qkv, num_heads_q=4), None, *qkv.split([4, 1, 1], 2))


def test_varlen_sequences_used_in_part(backend, dtype):
    random = backend.random()
    q, (k, v) = random.normal(30, 4, 64, dtype=dtype), random.normal(2, 90, 2, 64, dtype=dtype)
    lengths = offsets(backend, [10, 20]), offsets(backend, [40, 50]), 20, 50, ints(backend, [10, 15])
    out, lse = fa.flash_attn_varlen_func(q, k, v, *lengths, ints(backend, [33, 50]), None, True, return_attn_probs=True)
    assert_attends(out[:25], lse.T[:25], [q[:10], q[10:25]], *([x[:33], x[40:]] for x in (k, v)), causal=True)
    assert not out[25:].any()


@pytest.mark.parametrize("own_positions", [False, True])
@pytest.mark.parametrize(("options", "rules"), [({}, {}), ({"attention_chunk": 64}, {"chunk": 64})])
def test_a_varlen_step_with_rotary(backend, own_positions, options, rules):
    random, lengths, new, table = backend.random(), [5, 9, 30], [3, 0, 2], shuffled_pages(backend, 3, 3)
    q, (k, v) = random.normal(5, 4, 64, dtype=backend.half), random.normal(2, 5, 2, 64, dtype=backend.half)
    caches = random.normal(2, 9, 16, 2, 64, dtype=backend.half)
    cos, sin = rotary_tables(128, 64, backend.half, backend.device)
    starts = [100, 0, 7] if own_positions else lengths
    out, lse, *scratch = fa.flash_attn_with_kvcache(
        q, *caches, k, v, None, cos, sin, ints(backend, lengths), None, None, table,
        offsets(backend, new), offsets(backend, new), 3, ints(backend, starts) if own_positions else None,
        scheduler_metadata=fa.get_scheduler_metadata(3, 3, 48, 4, 2, 64, ints(backend, lengths)),
        return_softmax_lse=True, **options,
    )  # fmt: skip
    assert len(scratch) == 2

    keys, values = (paged_rows(cache, table, [8, 9, 32]) for cache in caches)
    positions = [start + step for start, count in zip(starts, new, strict=True) for step in range(count)]
    exact = oracle.rotate(k, cos, sin, ints(backend, positions), interleaved=True)
    assert not accuracy.misrounded(torch.cat([keys[0][5:], keys[2][30:]]), exact).any()
    queries = rotated(q, cos, sin, positions if options else [starts[0]] * 3 + [starts[2]] * 2, interleaved=True)
    assert_attends(out, lse.T, queries.split(new), keys, values, **rules)


def test_descales_concern_only_fp8(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), backend.random().uniform(2, 3, 2, 2))
    assert_attends(fa.flash_attn_func(q, k, v, **descales), None, q, k, v)


def test_loosely_typed_arguments(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    out = fa.flash_attn_func(q, k, v, torch.tensor(0.25), num_splits=-1, return_attn_probs=0)
    assert_attends(out, None, q, k, v, scale=0.25)


def test_strided_keys_with_seqused(backend):
    (q, v), starts = backend.random().normal(2, 9, 2, 64, dtype=backend.half), offsets(backend, [9])
    k = backend.random(1).normal(9, 64, 2, dtype=backend.half).mT
    with pytest.warns(UserWarning, match="heedful copied"):
        out = fa.flash_attn_varlen_func(q, k, v, starts, starts, 9, 9, seqused_k=ints(backend, [5]))
    assert_attends(out, None, [q], [k[:5]], [v[:5]])


def test_combine(backend):
    random = backend.random()
    q, (k, v) = random.normal(2, 9, 4, 64, dtype=backend.half), random.normal(2, 2, 90, 2, 64, dtype=backend.half)
    state = {"out_dtype": FP32, "return_lse": True}
    parts = [heedful.attention(q, *kv, **state) for kv in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa.flash_attn_combine(outs, lses.mT.contiguous().mT, out_dtype=backend.half)
    assert_attends(out, lse, q, k, v)
    assert fa.flash_attn_combine(outs, lses)[0].dtype == FP32
    assert fa.flash_attn_combine(outs, lses, out, backend.half)[0] is out


def test_qv_is_mla(backend, dtype):
    random, lengths, table = backend.random(), [5, 70], shuffled_pages(backend, 2, 2)
    q, new = random.normal(2, 2, 16, 576, dtype=dtype), random.normal(2, 2, 1, 576, dtype=dtype)
    cache = random.normal(4, 64, 1, 576, dtype=dtype)
    (qv, q_rope), (v, k), (v_cache, k_cache) = (x.split([512, 64], -1) for x in (q, new, cache))
    options = {"cache_seqlens": ints(backend, lengths), "page_table": table, "return_softmax_lse": True}
    cos, sin = rotary_tables(72, 64, dtype, backend.device)
    out, lse, _, _ = fa.flash_attn_with_kvcache(q_rope, k_cache, v_cache, k, v, qv, cos, sin, causal=True, **options)

    keys, positions = paged_rows(cache, table, [7, 72]), [[5, 6], [70, 71]]
    stored_v, stored_k = torch.stack([row[-2:] for row in keys]).split([512, 64], -1)
    assert torch.equal(stored_v, v)
    assert not accuracy.misrounded(stored_k, oracle.rotate(k, cos, sin, ints(backend, positions), True)).any()
    queries = torch.cat([qv, rotated(q_rope, cos, sin, positions, interleaved=True)], -1)
    assert_attends(out, lse.mT, queries, keys, [row[..., :512] for row in keys], causal=True)


@pytest.mark.parametrize("used", [None, [33, 41]])
@pytest.mark.parametrize(("options", "rules"), [({}, {}), ({"window_size": (9, -1)}, {"window": (9, None)})])
def test_qv_on_varlen_keys(backend, used, options, rules):
    random = backend.random()
    q, kv = random.normal(3, 16, 576, dtype=backend.half), random.normal(90, 1, 576, dtype=backend.half)
    (qv, q_rope), (v, k) = q.split([512, 64], -1), kv.split([512, 64], -1)
    lengths = offsets(backend, [1, 2]), offsets(backend, [40, 50]), 2, 50
    out = fa.flash_attn_varlen_func(q_rope, k, v, *lengths, seqused_k=used and ints(backend, used), qv=qv, **options)
    keys = [row[:count] for row, count in zip(kv.split([40, 50]), used or [40, 50], strict=True)]
    assert_attends(out, None, q.split([1, 2]), keys, [row[..., :512] for row in keys], **rules)


@pytest.mark.parametrize(
    ("keys", "used", "name"),
    [([40, 50], [41, 9], "seqused_k"), ([40, 50], [9, -1], "seqused_k"), ([40, 51], None, "cu_seqlens_k")],
)
@pytest.mark.parametrize("window_size", [(-1, -1), (3, 0)])
def test_qv_keeps_to_a_sequences_own_keys(cpu_backend, keys, used, name, window_size):
    q, k = torch.zeros(3, 2, 64), torch.zeros(90, 1, 64)
    lengths = offsets(cpu_backend, [1, 2]), offsets(cpu_backend, keys), 2, 90
    with pytest.raises(ValueError, match=f"^{name}: sequence"):
        fa.flash_attn_varlen_func(
            q, k, k, *lengths, seqused_k=used and ints(cpu_backend, used), qv=q, window_size=window_size
        )


@pytest.mark.parametrize("option", [{"window_size": (3, None)}, {"window_size": None}, {"num_splits": None}], ids=str)
def test_none_is_refused_by_name(option):
    with pytest.raises(TypeError, match=f"^{next(iter(option))}: got "):
        fa.flash_attn_func(*[torch.zeros(1, 4, 2, 8)] * 3, **option)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.flash_attn_func(x, x[:, :, :1], x, qv=x), "k: .* expected 2 KV heads"),
        (lambda x: fa.flash_attn_func(x[:, :, :1], x, x, qv=x[:, :, :1]), "v: .* KV heads that divide"),
        (lambda x: fa.flash_attn_func(x, x, x, qv=x, softcap=3.0), "softcap: .* with qv"),
        (lambda x: fa.flash_attn_func(x, x.to(E4M3), x, qv=x, k_descale=torch.ones(1, 2)), "k_descale: .* with qv"),
        (lambda x: fa.flash_attn_func(*[x.to(E4M3)] * 3, q_descale=torch.ones(5, 5)), "q_descale: "),
        (lambda x: fa.flash_attn_with_kvcache(x, x + 1, x + 2, x, x, x, attention_chunk=2), "cache_seqlens: "),
        (lambda x: fa.flash_attn_qkvpacked_func(x), "num_heads_q: "),
    ],
)
def test_refusals_name_the_callers_argument(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(torch.zeros(1, 4, 2, 8))


def test_any_integer_like_is_an_int(backend, calls):
    qkv = backend.random().normal(2, 40, 6, 64, dtype=backend.half)
    numbers = {"window_size": [9, -1], "attention_chunk": 16, "num_heads_q": 4, "sm_margin": 2}
    out = fa.flash_attn_qkvpacked_func(qkv, **{name: ints(backend, value) for name, value in numbers.items()})
    assert_attends(out, None, *qkv.split([4, 1, 1], 2), window=(9, None), chunk=16)
    assert calls[0]["sm_margin"] == 2


def test_options_that_the_original_does_not_read(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    off = {"softcap": -2.0, "attention_chunk": -4, "sm_margin": -1}
    out = fa.flash_attn_with_kvcache(q, k, v, rotary_seqlens=ints(backend, [3, 4]), max_seqlen_q=1, **off)
    assert_attends(out, None, q, k, v)
    out = fa.flash_attn_varlen_func(q, k, v, None, None, 1, 1, seqused_k=ints(backend, [5, 5]))
    assert_attends(out, None, q, k[:, :5], v[:, :5])


def test_keys_may_outnumber_both_bounds(backend):
    (q, k, v), starts = backend.random().normal(3, 30, 2, 64, dtype=backend.half), offsets(backend, [30])
    out = fa.flash_attn_varlen_func(q, k, v, starts, starts, 4, 4, seqused_q=ints(backend, [4]))
    assert_attends(out[:4], None, [q[:4]], [k], [v])


def test_an_fp8_step_with_fp8_rotary_tables(backend):
    random, lengths = backend.random(), ints(backend, [5, 30])
    (q, k, v), caches = random.normal(3, 2, 1, 2, 64, dtype=E4M3), random.normal(2, 2, 40, 2, 64, dtype=E4M3)
    cos, sin = rotary_tables(40, 64, E4M3, backend.device)
    k_scale, v_scale = random.uniform(0.5, 0.75, 2, 2, 2)
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, lengths, k_descale=k_scale, v_descale=v_scale)

    keys, values = ([cache[0, :6], cache[1, :31]] for cache in caches)
    stored_k, stored_v = (torch.stack([row[-1:] for row in rows]) for rows in (keys, values))
    assert not accuracy.misrounded(stored_k, oracle.rotate(k, cos, sin, lengths[:, None], interleaved=True)).any()
    assert torch.equal(stored_v.float(), v.float())  # New FP8 tokens are in the cache's units already.
    queries = rotated(q, cos, sin, [[5], [30]], interleaved=True)
    assert_attends(out, None, queries, keys, values, k_scale=k_scale, v_scale=v_scale)


QV_RULES = [
    ({}, {}),
    ({"window_size": (9, 1)}, {"window": (9, 1)}),
    ({"window_size": (2**40, 4), "causal": True}, {"causal": True}),
    ({"attention_chunk": 8}, {"chunk": 8}),
    ({"attention_chunk": 16, "window_size": (3, -1), "causal": True}, {"chunk": 16, "window": (3, 0)}),
]


@pytest.mark.parametrize(("options", "rules"), QV_RULES)
@pytest.mark.parametrize("len_k", [7, 33])
def test_qv_with_several_kv_heads_windows_and_chunks(backend, options, rules, len_k):
    random = backend.random()
    q, kv = random.normal(2, 12, 4, 576, dtype=backend.half), random.normal(2, len_k, 2, 576, dtype=backend.half)
    (qv, q_rope), (v, k) = q.split([512, 64], -1), kv.split([512, 64], -1)
    out, lse = fa.flash_attn_func(q_rope, k, v, qv=qv, return_attn_probs=True, **options)
    assert_attends(out, lse.mT, q, kv, v, **rules)


@pytest.mark.parametrize(("options", "rules"), QV_RULES[1:])
@pytest.mark.parametrize("own_positions", [False, True])
def test_a_varlen_qv_step_under_a_window_or_chunks(backend, options, rules, own_positions):
    random, new, table, results = backend.random(), [3, 0, 2], shuffled_pages(backend, 4, 3), []
    q, kv = random.normal(6, 4, 576, dtype=backend.half), random.normal(6, 2, 576, dtype=backend.half)
    cache = random.normal(12, 16, 2, 576, dtype=backend.half)
    (qv, q_rope), (v, k), (v_cache, k_cache) = (x.split([512, 64], -1) for x in (q, kv, cache))
    cos, sin = rotary_tables(128, 64, backend.half, backend.device)
    lengths, rows, leftpad = (ints(backend, values) for values in ([2, 0, 7], [3, 0, 1], [2, 0, 7]))
    starts, varlen = ints(backend, [100, 0, 7]) if own_positions else None, offsets(backend, new)

    def step():
        results[:] = fa.flash_attn_with_kvcache(
            q_rope, k_cache, v_cache, k, v, qv, cos, sin, lengths, rows, leftpad, table, varlen, varlen, 3, starts,
            return_softmax_lse=True, **options,
        )  # fmt: skip

    step()
    replay = backend.capture(step)
    lengths.copy_(ints(backend, [14, 9, 30]))
    replay()

    out, lse = results[:2]
    keys = [row[pad:] for row, pad in zip(paged_rows(cache, table[[3, 0, 1]], [17, 9, 32]), [2, 0, 7], strict=True)]
    positions = [100, 101, 102, 7, 8] if own_positions else [14, 15, 16, 30, 31]
    stored_v, stored_k = torch.cat([keys[0][-3:], keys[2][-2:]]).split([512, 64], -1)
    assert torch.equal(stored_v, v[:5])
    assert not accuracy.misrounded(stored_k, oracle.rotate(k[:5], cos, sin, ints(backend, positions), True)).any()
    queries = torch.cat([qv[:5], rotated(q_rope[:5], cos, sin, positions, interleaved=True)], -1)
    assert_attends(out[:5], lse.T[:5], queries.split(new), keys, [row[..., :512] for row in keys], **rules)
    assert not out[5:].any()


def test_qv_appends_to_each_kv_head(backend):
    random = backend.random()
    q, new, cache = (random.normal(2, *shape, 576, dtype=backend.half) for shape in ((1, 4), (1, 2), (9, 2)))
    (qv, q_rope), (v, k), (v_cache, k_cache) = (x.split([512, 64], -1) for x in (q, new, cache))
    out = fa.flash_attn_with_kvcache(q_rope, k_cache, v_cache, k, v, qv, cache_seqlens=8)
    assert torch.equal(cache[:, 8:], new)
    assert_attends(out, None, q, cache, v_cache)


def test_qv_on_strided_keys(backend):
    random = backend.random()
    q, kv = random.normal(1, 2, 4, 576, dtype=backend.half), random.normal(1, 576, 1, 9, dtype=backend.half)
    (qv, q_rope), (v, k) = q.split([512, 64], -1), kv.transpose(1, 3).split([512, 64], -1)
    with pytest.warns(UserWarning, match="heedful copied"):
        out = fa.flash_attn_func(q_rope, k, v, qv=qv)
    assert_attends(out, None, q, kv.transpose(1, 3), v)
