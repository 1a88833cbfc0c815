"""The drop-in for FlashAttention-2."""

import math

import numpy as np
import pytest
import torch

from expectations import assert_attends, ints, offsets, paged_rows, rotated, shuffled_pages, spelled
from harness import accuracy, oracle
from harness.values import rotary_tables
from heedful.compat import _padding
from heedful.compat import flash_attn as fa

SCORING = "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None"
TAIL = f"{SCORING} deterministic=False return_attn_probs=False"
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {RAGGED} {TAIL} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {RAGGED} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None"
    " cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1)"
    " softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}
# By position: dropout_p, softmax_scale, causal, window_size, softcap.
OPTIONS, RULES = (0.0, 0.1, True, (9, 5), 2.0), {"scale": 0.1, "causal": True, "window": (9, 0), "softcap": 2.0}


def as_ours(lse):
    assert lse.is_contiguous()
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf).transpose(-1, -2)


@pytest.mark.parametrize("name", fa.__all__)
def test_signatures(name):
    assert spelled(getattr(fa, name)) == SIGNATURES[name]


def test_defaults(backend, dtype):
    random = backend.random()
    q, (k, v) = random.normal(2, 33, 4, 64, dtype=dtype), random.normal(2, 2, 70, 2, 64, dtype=dtype)
    assert_attends(fa.flash_attn_func(q, k, v), None, q, k, v)


@pytest.mark.parametrize(("window_size", "window"), [((-1, 3), (None, 3)), ([4, -1], (4, None)), ((0, 0), (0, 0))])
def test_minus_one_is_unbounded(backend, window_size, window):
    q, k, v = backend.random().normal(3, 1, 40, 2, 64, dtype=backend.half)
    assert_attends(fa.flash_attn_func(q, k, v, window_size=window_size), None, q, k, v, window=window)


def test_options_by_position_and_the_lse_of_empty_rows(backend, dtype):
    random = backend.random()
    q, kv = random.normal(2, 40, 4, 64, dtype=dtype), random.normal(2, 33, 2, 2, 64, dtype=dtype)
    slopes = random.uniform(0, 0.2, 4)
    out, lse, dropout_mask = fa.flash_attn_kvpacked_func(q, kv, *OPTIONS, slopes, True, True)
    assert (lse[..., :7] == math.inf).all()
    assert dropout_mask.numel() == 0
    assert_attends(out, as_ours(lse), q, *kv.unbind(2), alibi_slopes=slopes, **RULES)


def test_stacked_qkv(backend):
    qkv = backend.random().normal(2, 40, 3, 2, 64, dtype=backend.half)
    assert_attends(fa.flash_attn_qkvpacked_func(qkv, *OPTIONS), None, *qkv.unbind(2), **RULES)
    out = fa.flash_attn_varlen_qkvpacked_func(qkv[0], offsets(backend, [15, 25]), 25, *OPTIONS)
    assert_attends(out, None, *(x.split([15, 25]) for x in qkv[0].unbind(1)), **RULES)


def test_varlen_sequences(backend, dtype):
    lens_q, lens_k, random = [5, 0, 70], [3, 9, 130], backend.random()
    q, kv = random.normal(75, 4, 64, dtype=dtype), random.normal(142, 2, 2, 64, dtype=dtype)
    lengths = offsets(backend, lens_q), offsets(backend, lens_k), ints(backend, lens_q).max(), 130
    out, lse, _ = fa.flash_attn_varlen_kvpacked_func(q, kv, *lengths, *OPTIONS, return_attn_probs=True)
    assert lse.shape == (4, 75)
    assert_attends(out, as_ours(lse), q.split(lens_q), *(x.split(lens_k) for x in kv.unbind(1)), **RULES)


def test_varlen_queries_on_pages(backend):
    lens_q, lens_k, random = [5, 20], [40, 21], backend.random()
    q, (k, v) = random.normal(25, 4, 64, dtype=backend.half), random.normal(2, 6, 16, 2, 64, dtype=backend.half)
    table = shuffled_pages(backend, 2, 3)
    lengths = offsets(backend, lens_q), offsets(backend, lens_k), 20, 40
    out = fa.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)
    assert_attends(out, None, q.split(lens_q), *(paged_rows(x, table, lens_k) for x in (k, v)), causal=True)


def test_cache_rows_and_left_padding(backend, dtype):
    random = backend.random()
    q, (k, v) = random.normal(2, 1, 4, 64, dtype=dtype), random.normal(2, 3, 90, 2, 64, dtype=dtype)
    where = {"cache_seqlens": 80, "cache_batch_idx": ints(backend, [2, 0]), "cache_leftpad": ints(backend, [7, 80])}
    out, lse = fa.flash_attn_with_kvcache(q, k, v, **where, num_splits=2, return_softmax_lse=True)
    assert_attends(out, as_ours(lse), q, *([x[2, 7:80], x[0, :0]] for x in (k, v)))


@pytest.mark.parametrize(
    ("len_q", "options", "rules", "query_steps"),
    [
        (3, {"causal": True}, {"causal": True}, [0, 1, 2]),
        (2, {"causal": True, "rotary_interleaved": False}, {"causal": True}, [0, 1]),
        (3, {"window_size": (8, -1)}, {"window": (8, None)}, [0, 1, 2]),
        (3, {}, {}, [0, 0, 0]),
        (1, {}, {}, [0]),
    ],
)
def test_append_with_rotary(backend, len_q, options, rules, query_steps):
    random, lengths, table = backend.random(), [5, 30], shuffled_pages(backend, 2, 3)
    q, (k, v) = random.normal(2, len_q, 4, 64, dtype=backend.half), random.normal(2, 2, 3, 2, 64, dtype=backend.half)
    caches = random.normal(2, 6, 16, 2, 64, dtype=backend.half)
    cos, sin = rotary_tables(48, 32, backend.half, backend.device)
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, ints(backend, lengths), block_table=table, **options)

    interleaved = options.get("rotary_interleaved", True)
    keys, values = (paged_rows(cache, table, [length + 3 for length in lengths]) for cache in caches)
    for b, length in enumerate(lengths):
        exact = oracle.rotate(k[b], cos, sin, torch.arange(length, length + 3, device=backend.device), interleaved)
        assert not accuracy.misrounded(keys[b][length:], exact).any()
        assert torch.equal(values[b][length:], v[b])
    queries = [rotated(q[b], cos, sin, [lengths[b] + step for step in query_steps], interleaved) for b in range(2)]
    assert_attends(out, None, queries, keys, values, **rules)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.flash_attn_func(x, x, x, 0.1), "dropout_p: got 0.1"),
        (lambda x: fa.flash_attn_func(x, x, x, softmax_scale=math.nan), "softmax_scale: "),
        (lambda x: fa.flash_attn_func(x, x, x, softcap=math.nan), "softcap: "),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, x, x, rotary_cos=x), "rotary_sin: got None"),
        (lambda x: fa.flash_attn_with_kvcache(x, x[:0], x[:0]), "k_cache: got shape"),
        (lambda x: fa.flash_attn_qkvpacked_func(x), "qkv: got shape"),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, k=x), "v: got None"),
        (lambda x: fa.flash_attn_with_kvcache(x, x.clone(), x.clone(), x, x), "cache_seqlens: "),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, cache_seqlens=9), "cache_seqlens: "),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, rotary_cos=x, rotary_sin=x), "rotary_cos: .* needs k, v"),
    ],
)
def test_refusals_name_the_callers_argument(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(torch.zeros(1, 4, 2, 8))


def test_loosely_typed_arguments(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    scale = torch.tensor(0.25)
    assert_attends(fa.flash_attn_func(q, k, v, softmax_scale=scale, return_attn_probs=0), None, q, k, v, scale=0.25)
    assert_attends(fa.flash_attn_with_kvcache(q, k, v, num_splits=-1, return_softmax_lse=0), None, q, k, v)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, np.int32, lambda x: torch.tensor(x).float()])
def test_any_integer_like_is_an_int(backend, kind):
    q, k, v = backend.random().normal(3, 2, 20, 2, 64, dtype=backend.half)
    assert_attends(fa.flash_attn_func(q, k, v, window_size=kind([4, -1])), None, q, k, v, window=(4, None))
    options = {"window_size": (kind(-1), kind(2)), "cache_seqlens": kind(17), "num_splits": kind(2)}
    assert_attends(fa.flash_attn_with_kvcache(q, k, v, **options), None, q, k[:, :17], v[:, :17], window=(None, 2))


@pytest.mark.parametrize("window_size", [(3.0, 0), (3,), 3, torch.zeros(2, 2, dtype=torch.int32), "ab"], ids=repr)
def test_a_window_is_two_ints(window_size):
    with pytest.raises(TypeError, match=r"^window_size: got "):
        fa.flash_attn_func(*[torch.zeros(1, 4, 2, 8)] * 3, window_size=window_size)


def test_negative_numbers_turn_options_off(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    assert_attends(fa.flash_attn_func(q, k, v, dropout_p=-0.5, softcap=-1.0), None, q, k, v)


def test_values_and_sines_count_only_beside_keys_and_cosines(backend):
    q, k, v = backend.random().normal(3, 2, 9, 2, 64, dtype=backend.half)
    out = fa.flash_attn_with_kvcache(q, k, v, v=q, rotary_sin=q[0, :, 0], cache_seqlens=5)
    assert_attends(out, None, q, k[:, :5], v[:, :5])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("max_seqlen_k", [1, 39, None])
def test_max_seqlen_k_limits_nothing(backend, paged, max_seqlen_k):
    lens_q, lens_k, random, table = [5, 20], [40, 21], backend.random(), shuffled_pages(backend, 2, 3)
    q, caches = random.normal(25, 4, 64, dtype=backend.half), random.normal(2, 6, 16, 2, 64, dtype=backend.half)
    keys, values = (paged_rows(cache, table, lens_k) for cache in caches)
    kv = caches if paged else map(torch.cat, (keys, values))
    lengths = offsets(backend, lens_q), offsets(backend, lens_k), 20, max_seqlen_k
    out = fa.flash_attn_varlen_func(q, *kv, *lengths, block_table=table if paged else None)
    assert_attends(out, None, q.split(lens_q), keys, values)


def test_self_attention_keeps_a_tight_bound_on_its_keys(cpu_backend, calls):
    x, starts = torch.zeros(25, 2, 8), offsets(cpu_backend, [5, 20])
    fa.flash_attn_varlen_func(x, x, x, starts, starts, 20, 1)
    assert calls[0]["max_seqlen_k"] == 20


@pytest.mark.parametrize("rows", [None, [3, 1, 0, 2]])
def test_a_cache_and_its_index_may_be_longer_than_the_batch(backend, rows):
    random, lengths = backend.random(), [5, 30]
    q, k, v = random.normal(3, 2, 1, 2, 64, dtype=backend.half)
    caches = random.normal(2, 4, 40, 2, 64, dtype=backend.half)
    expected, used = caches.clone(), (rows or [0, 1])[:2]
    expected[:, used, lengths] = torch.stack([k, v])[:, :, 0]
    where = {"cache_seqlens": ints(backend, lengths), "cache_batch_idx": rows and ints(backend, rows)}
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, **where)
    assert torch.equal(caches, expected)
    assert_attends(out, None, q, *([x[used[0], :6], x[used[1], :31]] for x in expected))


@pytest.fixture(params=["as the device needs", "as a GPU needs"])
def _padded(request, monkeypatch, backend):
    """The CPU reads any head dim in place, but can still test the copies that a GPU needs."""
    backend.require_hardware()
    if request.param == "as a GPU needs":
        monkeypatch.setattr(_padding, "is_needed", lambda _: True)


@pytest.mark.usefixtures("_padded")
@pytest.mark.filterwarnings("ignore:.*heedful copied")
@pytest.mark.parametrize("paged", [False, True])
def test_a_step_over_a_cache_of_head_dim_59(backend, paged):
    random, lengths = backend.random(), ints(backend, [0, 0])
    table = shuffled_pages(backend, 2, 1) if paged else ints(backend, [[0], [1]])
    q, (k, v) = random.normal(2, 1, 4, 59, dtype=backend.half), random.normal(2, 2, 1, 2, 59, dtype=backend.half)
    caches, results = random.normal(2, 2, 40, 2, 59, dtype=backend.half), []
    cos, sin = rotary_tables(40, 32, backend.half, backend.device)
    options = {"block_table": table if paged else None, "return_softmax_lse": True}

    def step():
        results[:] = fa.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths, **options)

    step()
    replay = backend.capture(step)
    lengths += ints(backend, [5, 30])
    untouched = torch.ones(2, 40, dtype=torch.bool, device=backend.device)
    untouched[table[:, 0].long(), lengths.long()] = False
    before = caches[:, untouched]
    replay()

    assert torch.equal(caches[:, untouched], before)
    keys, values = (paged_rows(cache, table, [6, 31]) for cache in caches)
    exact = oracle.rotate(k, cos, sin, lengths[:, None], interleaved=True)
    assert not accuracy.misrounded(torch.stack([row[-1:] for row in keys]), exact).any()
    assert torch.equal(torch.stack([row[-1:] for row in values]), v)
    assert_attends(results[0], as_ours(results[1]), rotated(q, cos, sin, [[5], [30]], True), keys, values)


@pytest.mark.usefixtures("_padded")
@pytest.mark.filterwarnings("ignore:.*heedful copied")
def test_varlen_queries_on_pages_of_head_dim_59(backend):
    lens_q, lens_k, random, table = [5, 20], [40, 21], backend.random(), shuffled_pages(backend, 2, 3)
    q, (k, v) = random.normal(25, 4, 59, dtype=backend.half), random.normal(2, 6, 16, 2, 59, dtype=backend.half)
    lengths = offsets(backend, lens_q), offsets(backend, lens_k), 20, 40
    out = fa.flash_attn_varlen_func(q, k, v, *lengths, block_table=table)
    assert_attends(out, None, q.split(lens_q), *(paged_rows(x, table, lens_k) for x in (k, v)))


def test_varlen_queries_on_strided_pages(backend):
    random, table = backend.random(), shuffled_pages(backend, 1, 3)
    q, (k, v) = random.normal(5, 4, 64, dtype=backend.half), random.normal(2, 3, 16, 64, 2, dtype=backend.half).mT
    with pytest.warns(UserWarning, match="heedful copied"):
        out = fa.flash_attn_varlen_func(
            q, k, v, offsets(backend, [5]), offsets(backend, [40]), 5, 40, block_table=table
        )
    assert_attends(out, None, [q], *(paged_rows(x, table, [40]) for x in (k, v)))


def test_rotary_tables_of_no_width_rotate_nothing(backend):
    (q, k, v), caches = (backend.random(n).normal(n, 2, 4, 2, 64, dtype=backend.half) for n in (3, 2))
    tables = q.new_empty(2, 4, 0)
    assert_attends(fa.flash_attn_with_kvcache(q, *caches, k, v, *tables, cache_seqlens=0), None, q, k, v)
