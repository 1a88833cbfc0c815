"""Whatever stands for an int works as one."""

import numpy as np
import pytest
import torch

import heedful
from libraries import NUMPY, on_libraries, on_writable_libraries

Q, KV = (2, 5, 2, 64), (2, 19, 2, 64)
NUMBERS = {"sink_tokens": 2, "chunk": 8, "max_seqlen_q": 5, "max_seqlen_k": 19, "sm_margin": 1}
FOR_EVERY_SEQUENCE = {"seqlens_q": 4, "seqlens_k": 17, "leftpad_k": 2, "cache_rows": 1, "splits": 2}


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def without_axes(library, value):
    arrays = [library.array(np.array([value], dtype)).reshape(()) for dtype in ("int32", "int64", "uint8")]
    return [Index(value), np.uint8(value), np.array(value), torch.tensor(value), *arrays]


@on_libraries()
@pytest.mark.parametrize(("name", "value"), (NUMBERS | FOR_EVERY_SEQUENCE).items())
def test_each_int_of_attention(library, name, value):
    q, k, v = library.normal(Q, KV, KV)
    options = {"window": (3, 1), "seqlens_k": 19}
    expected = heedful.attention(q, k, v, **options | {name: value})
    for form in without_axes(library, value) + ([library.array([value])] if name in NUMBERS else []):
        library.assert_same(heedful.attention(q, k, v, **options | {name: form}), expected)


@on_libraries()
def test_lists_and_windows(library):
    q, k, v = library.normal(Q, KV, KV)
    expected = heedful.attention(q, k, v, window=(3, 1), seqlens_k=[9, 17])
    for three, nine in zip(without_axes(library, 3), without_axes(library, 9), strict=True):
        library.assert_same(heedful.attention(q, k, v, window=(three, 1), seqlens_k=[nine, 17]), expected)
    for window in ([3, 1], np.array([3, 1]), library.array([3, 1])):
        library.assert_same(heedful.attention(q, k, v, window=window, seqlens_k=[9, 17]), expected)


@on_libraries()
def test_a_real_number_may_be_an_array_of_one_element(library):
    q, k, v = library.normal(Q, KV, KV)
    out = heedful.attention(q, k, v, scale=library.array(np.float32([0.25])), softcap=library.array(3))
    library.assert_same(out, heedful.attention(q, k, v, scale=0.25, softcap=3.0))


def test_a_window_of_none_has_no_bounds():
    q, k, v = NUMPY.normal(Q, KV, KV)
    plan = heedful.plan(q, k, v, window=None)
    NUMPY.assert_same(
        heedful.attention(q, k, v, window=None, plan=plan), heedful.attention(q, k, v, window=(None, None))
    )
    assert heedful.explain(q, k, v, window=None) == heedful.explain(q, k, v)


def test_the_ints_of_packing():
    def attend(number):
        keys = heedful.pack_kv(k, v, capacity=number(40))
        keys = heedful.pack_kv(v, k, out=keys, offset=number(19))
        assert [type(each.length) for each in keys] == [int, int]
        return heedful.attention_packed(heedful.pack_q(q, dim_v=number(64)), *keys, window=None, seqlens_k=number(30))

    q, k, v = NUMPY.normal(Q, KV, KV)
    for number in (Index, torch.tensor):
        NUMPY.assert_same(attend(number), attend(int))


@on_writable_libraries
@pytest.mark.parametrize("operation", ["attention", "plan", "mla_decode", "append_kv"])
def test_sequences_cannot_append_to_one_row(library, operation):
    def append(batch, row):
        new, options = tokens[:batch], {"seqlens_k": 3, "cache_rows": row}
        if operation == "append_kv":
            heedful.append_kv(k, v, new, new, **options)
        elif operation == "mla_decode":
            heedful.mla_decode(new, new, k[:, :, 0], v[:, :, 0], scale=0.1, append=(new[:, :, 0],) * 2, **options)
        else:
            getattr(heedful, operation)(new, k, v, append=(new, new), **options)

    tokens, k, v = library.normal((2, 1, 2, 64), KV, KV)
    before = library.values(k)
    for row in (0, *without_axes(library, 0)):
        with pytest.raises(ValueError, match=r"^cache_rows: got one row for 2 sequences"):
            append(2, row)
    np.testing.assert_array_equal(library.values(k), before)
    append(1, 0)
