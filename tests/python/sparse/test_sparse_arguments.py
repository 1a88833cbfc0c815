"""The sparse options on NumPy arrays and Python lists, and what is refused, by name."""

import numpy as np
import pytest

import heedful
from harness import E4M3, V3_2, V4
from heedful import BlockMask, ExtraCache, KeyLists, Rotary


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def numbered(*shape):
    """Each slot holds its own number in every channel."""
    return np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape[:2] + (1,) * (len(shape) - 2)) * ones(*shape)


def attention_arguments(**changes):
    return {"q": ones(2, 3, 4, 16), "k": ones(2, 100, 2, 16), "v": numbered(2, 100, 2, 16)} | changes


def mla_arguments(**changes):
    tensors = {"q_latent": 0 * ones(2, 3, 4, 16), "q_rope": ones(2, 3, 4, 8), "kv_latent": numbered(2, 100, 16)}
    return tensors | {"k_rope": ones(2, 100, 8), "scale": 0.1} | changes


def records_arguments(**changes):
    tensors = {"q_latent": ones(2, 3, 4, 512), "q_rope": ones(2, 3, 4, 64), "k_rope": None}
    return mla_arguments(**tensors, kv_latent=zeros(2, 9, 656, dtype=np.uint8), cache_format=V3_2) | changes


def append_arguments(**changes):
    tensors = {"records": zeros(2, 9, 656, dtype=np.uint8), "latent": ones(3, 512), "rope": ones(3, 64)}
    return tensors | {"slots": [0, 5, 17], "cache_format": V3_2} | changes


LISTS, SLOTS = KeyLists(zeros(2, 3, 5)), KeyLists(zeros(2, 3, 5), slots=True)
MASK = BlockMask(zeros(1, 1, 1, 1) + 1, zeros(1, 1, 1) + 1, 3, 100, 64)
PATTERNED = MASK._replace(pattern_indices=zeros(1, 1, 1, 1), patterns=zeros(1, 64, 2) + 0b101)
EXTRA = ExtraCache(numbered(3, 4, 16), ones(3, 4, 8), zeros(2, 3, 1) + 10)
VARLEN_V = numbered(1, 200, 2, 16)[0]
TABLES = ones(100, 4), ones(100, 4)


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({"first_key": 90}, 194.5),
        ({"first_key": [[0, 0, 4]], "last_key": zeros(2, 3, dtype=np.int64) + 6}, 105),
        ({"block_mask": MASK}, 181.5),
        ({"block_mask": PATTERNED}, (164 + 166 + 196 + 198) / 4),
        ({"key_lists": KeyLists([[[7, -1, 7, 1]] * 3] * 2)}, 105),
        ({"key_lists": KeyLists(zeros(2, 3, 5, dtype=np.int64) + np.arange(5), counts=2, block_size=10)}, 109.5),
        ({"key_lists": KeyLists(zeros(2, 3, 2, 1) + np.array([[50], [3]]), slots=True)}, 3),
        ({"key_lists": KeyLists(SLOTS.indices + 150, slots=True), "k": ones(200, 2, 16), "v": VARLEN_V}, 150),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_attention_averages_the_keys_that_it_is_shown(options, mean):
    out = heedful.attention(**attention_arguments(**options))
    assert isinstance(out, np.ndarray)
    assert out[1, 2, 3, 0] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({"window": (2, 0)}, 198),
        ({"window": (0, 0), "q_rope": None, "k_rope": None, "sink_logits": 0 * ones(4)}, 199 / 2),
        ({"key_lists": LISTS, "extra_cache": EXTRA}, (5 * 100 + 10) / 6),
        ({"window": (0, 0), "extra_cache": EXTRA._replace(counts=[[1, 1, 0]] * 2)}, 199),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_mla_averages_the_keys_that_it_is_shown(options, mean):
    assert heedful.mla_decode(**mla_arguments(**options))[1, 2, 3, 0] == pytest.approx(mean)


@pytest.mark.parametrize(("cache_format", "size", "rope"), [(V3_2, 656, ones(3, 64)), (V4, 584, None)])
def test_records_in_numpy_arrays_with_pages_of_any_size(cache_format, size, rope):
    records, options = zeros(2, 9, size, dtype=np.uint8), {"cache_format": cache_format}
    heedful.append_records(records, numbered(1, 3, 512)[0] + 3, rope, slots=[0, 5, 17], **options)
    lists = KeyLists([[[17], [0], [5]]], slots=True)
    q_rope = None if rope is None else ones(1, 3, 1, 64)
    out = heedful.mla_decode(
        ones(1, 3, 1, 512), q_rope, records, None, scale=1.0, causal=False, key_lists=lists, **options
    )
    assert (out[0, :, 0].T == [5, 3, 4]).all()


def refusals(*rows):
    """Each row has the changed arguments, how the message begins, and the error if it is no ValueError."""
    rows = [(*row, ValueError)[:3] for row in rows]
    return pytest.mark.parametrize(("changes", "message", "error"), rows, ids=[row[1].split(":")[0] for row in rows])


@pytest.mark.parametrize("function", [heedful.attention, heedful.explain, heedful.plan])
@refusals(
    ({"first_key": zeros(2, 4)}, "first_key: got shape"),
    ({"last_key": zeros(2, 3, 4)}, "last_key: got shape"),
    ({"first_key": ones(2, 3)}, "first_key: ", TypeError),
    ({"block_mask": ones(3, 100, dtype=bool)}, "block_mask: ", TypeError),
    ({"block_mask": MASK._replace(block_size=32)}, "block_mask.block_size: .*64 or 128"),
    ({"block_mask": MASK._replace(len_q=4)}, "block_mask.len_q: got 4"),
    ({"block_mask": MASK._replace(len_k=99)}, "block_mask.len_k: got 99"),
    ({"block_mask": MASK._replace(len_k=-1), "seqlens_k": 5}, "block_mask.len_k: got -1"),
    ({"block_mask": MASK._replace(indices=None)}, "block_mask.indices: is absent"),
    ({"block_mask": MASK._replace(indices=zeros(3, 1, 1, 1))}, "block_mask.indices: got shape"),
    ({"block_mask": MASK._replace(indices=zeros(1, 2, 1, 1))}, "block_mask.indices: got shape"),
    ({"block_mask": MASK._replace(indices=zeros(1, 1, 2, 1))}, "block_mask.indices: got shape"),
    ({"block_mask": MASK._replace(counts=None)}, "block_mask.counts: is absent"),
    ({"block_mask": MASK._replace(counts=zeros(2, 1, 1))}, "block_mask.counts: got shape"),
    ({"block_mask": PATTERNED._replace(patterns=None)}, "block_mask.patterns: is absent"),
    ({"block_mask": PATTERNED._replace(patterns=zeros(1, 128, 4))}, "block_mask.patterns: got shape"),
    ({"block_mask": PATTERNED._replace(patterns=ones(1, 64, 2))}, "block_mask.patterns: ", TypeError),
    ({"block_mask": PATTERNED._replace(patterns=zeros(1, 64, 4)[..., :2])}, "block_mask.patterns: got strides"),
    ({"block_mask": PATTERNED._replace(pattern_indices=None)}, "block_mask.pattern_indices: is absent"),
    ({"block_mask": PATTERNED._replace(pattern_indices=zeros(1, 1, 1, 2))}, "block_mask.pattern_indices: got shape"),
    ({"key_lists": zeros(2, 3, 5)}, "key_lists: .*KeyLists", TypeError),
    ({"key_lists": KeyLists(None)}, "key_lists.indices: is absent"),
    ({"key_lists": KeyLists(ones(2, 3, 5))}, "key_lists.indices: ", TypeError),
    ({"key_lists": KeyLists(zeros(2, 3))}, "key_lists.indices: got shape"),
    ({"key_lists": KeyLists(zeros(1, 3, 5))}, "key_lists.indices: got shape"),
    ({"key_lists": KeyLists(zeros(2, 3, 4, 5))}, "key_lists.indices: got shape"),
    ({"key_lists": LISTS._replace(block_size=2**28)}, r"key_lists.indices: .*2\^30"),
    ({"key_lists": LISTS._replace(block_size=0)}, "key_lists.block_size: got 0"),
    ({"key_lists": LISTS._replace(counts=zeros(2, 3, 2))}, "key_lists.counts: got shape"),
    ({"key_lists": LISTS._replace(slots="yes")}, "key_lists.slots: ", TypeError),
    *[
        ({"key_lists": LISTS, name: value}, f"{name}.*: .*cannot go with")
        for name, value in {
            "mask": ones(3, 100, dtype=bool),
            "tree_mask": ones(2, 3, 3, dtype=bool),
            "block_mask": MASK,
            "bias": ones(3, 100),
            "alibi_slopes": ones(4),
            "rotary": Rotary(*TABLES, keys="all"),
        }.items()
    ],
    *[
        ({"key_lists": SLOTS, name: value}, f"{name}: .*lists of slots")
        for name, value in {
            "causal": True,
            "window": (5, None),
            "chunk": 8,
            "first_key": 0,
            "last_key": 9,
            "rotary": Rotary(*TABLES, keys="none"),
            "seqlens_k": 9,
            "cu_seqlens_k": [0, 100, 200],
            "max_seqlen_k": 100,
            "leftpad_k": 0,
            "cache_rows": [0, 1],
            "page_table": [[0], [1]],
        }.items()
    ],
    ({"key_lists": SLOTS, "window": (None, 2)}, "window: .*lists of slots"),
    ({"key_lists": SLOTS, "append": (ones(2, 1, 2, 16),) * 2, "seqlens_k": 9}, "append: .*lists of slots"),
)
def test_attention_refuses(function, changes, message, error):
    with pytest.raises(error, match=f"^{message}"):
        function(**attention_arguments(**changes))


@pytest.mark.parametrize("function", [heedful.mla_decode, heedful.explain_mla, heedful.plan_mla])
@refusals(
    ({"window": (-2, 0)}, "window.*: got -2"),
    ({"sink_logits": ones(3)}, "sink_logits: got shape"),
    ({"q_rope": None}, "k_rope: has no use"),
    ({"k_rope": None}, "k_rope: is absent"),
    ({"append": (ones(2, 1, 16), None), "seqlens_k": 3}, "append.rope: is absent"),
    (
        {"q_rope": None, "k_rope": None, "append": (ones(2, 1, 16), ones(2, 1, 8)), "seqlens_k": 3},
        "append.rope: has no",
    ),
    ({"q_rope": None, "k_rope": None, "rotary": Rotary(*TABLES)}, "rotary: "),
    ({"key_lists": SLOTS}, "causal: .*set it to false"),
    ({"key_lists": KeyLists(zeros(2, 3, 4, 5))}, "key_lists.indices: got shape"),
    ({"extra_cache": EXTRA.kv_latent}, "extra_cache: .*ExtraCache", TypeError),
    ({"extra_cache": EXTRA._replace(k_rope=None)}, "extra_cache.k_rope: is absent"),
    ({"extra_cache": EXTRA._replace(k_rope=ones(3, 5, 8))}, "extra_cache.k_rope: got shape"),
    ({"extra_cache": EXTRA._replace(kv_latent=ones(3, 4, 32))}, "extra_cache.kv_latent: got shape"),
    ({"extra_cache": EXTRA._replace(kv_latent=ones(3, 4, 16, dtype=np.float16))}, "extra_cache.kv_latent: ", TypeError),
    ({"extra_cache": EXTRA._replace(indices=None)}, "extra_cache.indices: is absent"),
    ({"extra_cache": EXTRA._replace(indices=zeros(2, 4, 1))}, "extra_cache.indices: got shape"),
    ({"extra_cache": EXTRA._replace(counts=zeros(3))}, "extra_cache.counts: got shape"),
    ({"extra_cache": EXTRA, "rotary": Rotary(*TABLES, keys="all")}, "rotary.keys: "),
    ({"first_key": 0}, ".*first_key", TypeError),
    ({"block_mask": MASK}, ".*block_mask", TypeError),
)
def test_mla_refuses(function, changes, message, error):
    with pytest.raises(error, match=f"^{message}"):
        function(**mla_arguments(**changes))


@refusals(
    ({"cache_format": "deepseek"}, "cache_format: .*deepseek_v3.2"),
    ({"cache_format": None}, "kv_latent: .*cache_format", TypeError),
    ({"kv_latent": ones(2, 9, 656)}, "kv_latent: ", TypeError),
    ({"kv_latent": zeros(2, 9, 584, dtype=np.uint8)}, "kv_latent: .*656"),
    ({"kv_latent": zeros(2, 9, 1, 656, dtype=np.uint8)}, "kv_latent: got shape"),
    ({"kv_latent": zeros(2, 9, 657, dtype=np.uint8)[..., :656]}, "kv_latent: .*multiple of 4"),
    ({"k_rope": ones(2, 9, 64)}, "k_rope: has no use"),
    ({"q_rope": None}, "q_rope: is absent"),
    ({"q_rope": ones(2, 3, 4, 32)}, "q_rope: .*64"),
    ({"q_latent": ones(2, 3, 4, 256)}, "q_latent: .*512"),
    ({"kv_scale": 2.0}, "kv_scale: "),
    ({"rotary": Rotary(*TABLES, keys="all")}, "rotary.keys: "),
    ({"append": (ones(2, 1, 256), ones(2, 1, 64)), "seqlens_k": 3}, "append.latent: .*512"),
    ({"extra_cache": ExtraCache(ones(3, 4, 512), None, EXTRA.indices)}, "extra_cache.kv_latent: ", TypeError),
    ({"cache_format": V4, "kv_latent": zeros(2, 9, 584, dtype=np.uint8)}, "q_rope: has no use"),
    (
        {"cache_format": V4, "q_rope": None, "kv_latent": zeros(2, 9, 600, dtype=np.uint8)[..., :584]},
        "kv_latent: .*gaps",
    ),
)
def test_records_refuse(changes, message, error):
    with pytest.raises(error, match=f"^{message}"):
        heedful.mla_decode(**records_arguments(**changes))


def test_records_refuse_fp8_queries(cpu_backend):
    q_latent, q_rope = cpu_backend.random().normal(2, 3, 4, 576, dtype=E4M3).split([512, 64], -1)
    with pytest.raises(TypeError, match=r"^q_latent: got float8"):
        heedful.mla_decode(**records_arguments(q_latent=q_latent, q_rope=q_rope))


@refusals(
    ({"cache_format": None}, "cache_format: "),
    ({"cache_format": V4}, "records: .*584"),
    ({"records": zeros(2, 9, 656)}, "records: ", TypeError),
    ({"records": np.broadcast_to(zeros(656, dtype=np.uint8), (2, 9, 656))}, "records: "),
    ({"latent": ones(3, 448)}, "latent: .*512"),
    ({"rope": None}, "rope: is absent"),
    ({"rope": ones(2, 64)}, "rope: got shape"),
    ({"rope": ones(3, 64, dtype=np.float16)}, "rope: ", TypeError),
    ({"slots": [0, 1]}, "slots: got shape"),
    ({"slots": None}, "slots: is absent"),
    ({"cache_format": V4, "records": zeros(2, 9, 584, dtype=np.uint8)}, "rope: has no use"),
)
def test_append_records_refuses(changes, message, error):
    arguments = append_arguments(**changes)
    with pytest.raises(error, match=f"^{message}"):
        heedful.append_records(**arguments)
    assert not arguments["records"].any()
