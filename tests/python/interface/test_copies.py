"""An input in a layout that cannot run is copied, with one warning. A cache or an output never is."""

import contextlib
import warnings

import numpy as np
import pytest

import heedful
from libraries import NUMPY, assert_attends, on_libraries, on_writable_libraries

Q, KV = (2, 5, 2, 64), (2, 19, 2, 64)
WIDE_Q, WIDE_KV = (2, 5, 2, 128), (2, 19, 2, 128)


@contextlib.contextmanager
def one_warning(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (warning,) = [each for each in caught if "heedful copied" in str(each.message)]
    assert str(warning.message).startswith(f"{name}: ")
    assert warning.filename == __file__


def strided(array):
    return array[..., ::2]


@on_writable_libraries
def test_three_copies_give_one_warning_that_points_at_the_caller(library):
    q, k, v = map(strided, library.normal(WIDE_Q, WIDE_KV, WIDE_KV))
    with one_warning("q"):
        out = heedful.attention(q, k, v)
    assert_attends(library, out, q, k, v)


@on_libraries("numpy", "cupy")
def test_reversed_channels(library):
    q, k, v = library.normal(Q, KV, KV)
    with one_warning("v"):
        out = heedful.attention(q, k, v[..., ::-1])
    assert_attends(library, out, q, k, v[..., ::-1])


@on_libraries("cupy")
@pytest.mark.filterwarnings("ignore:.*heedful copied")
def test_reversed_tokens_on_a_gpu(library):
    q, k, v = (x[:, ::-1] for x in library.normal(Q, KV, KV))
    assert_attends(library, heedful.attention(q, k, v), q, k, v)


@on_libraries()
@pytest.mark.filterwarnings("ignore:.*heedful copied")
@pytest.mark.parametrize(("dim", "dim_v"), [(1, 1), (7, 13), (64, 33), (100, 64)])
def test_rows_that_are_no_multiple_of_16_bytes(library, dim, dim_v):
    q, k, v = library.normal((2, 50, 3, dim), (2, 19, 3, dim), (2, 19, 3, dim_v))
    assert_attends(library, heedful.attention(q, k, v), q, k, v)


@on_libraries("torch", "cupy", device="cuda")
@pytest.mark.filterwarnings("ignore:.*heedful copied")
def test_pointers_off_by_one_element_on_a_gpu(library):
    q, k, v = (x[..., 1:65] for x in library.normal(WIDE_Q, WIDE_KV, WIDE_KV))
    assert_attends(library, heedful.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("fields", [[("pad", "u1"), ("k", "f2", KV)], [("k", "f2", KV[1:]), ("pad", "u1")]])
def test_addresses_and_strides_that_split_an_element(fields):
    q, k, v = NUMPY.normal(Q, KV, KV)
    packed = np.zeros(2 if fields[0][0] == "k" else (), fields)["k"]
    packed[...] = k
    with one_warning("k"):
        out = heedful.attention(q, packed, v)
    assert_attends(NUMPY, out, q, k, v)


@on_writable_libraries
def test_new_keys_are_copied(library):
    q, k, v, wide = library.normal(Q, KV, KV, WIDE_Q)
    new = strided(wide)
    with one_warning("append.k"):
        heedful.attention(q, k, v, seqlens_k=0, append=(new, new))
    with one_warning("k"):
        heedful.append_kv(k, v, new, new, seqlens_k=5)
    for cache in (k, v):
        library.assert_same(cache[:, :5], new)
        library.assert_same(cache[:, 5:10], new)


@on_writable_libraries
def test_the_inputs_of_apply_rotary_and_merge_states_are_copied(library):
    x = strided(*library.normal(WIDE_Q))
    identity = heedful.Rotary(*(strided(library.array(np.full((5, 64), value, np.float32))) for value in (1, 0)))
    with one_warning("x"):
        library.assert_same(heedful.apply_rotary(x, identity), x)
    with one_warning("outs[0]"):
        library.assert_same(heedful.merge_states([x], [library.array(np.zeros(Q[:-1], np.float32))]), x)


@on_writable_libraries
@pytest.mark.parametrize(
    "option", [{"seqlens_k": 7}, {"page_table": [[0], [1]], "seqlens_k": 7}, {"cache_rows": [1, 0]}]
)
def test_a_cache_is_never_copied(library, option):
    q, k, v = library.normal(Q, WIDE_KV, KV)
    with pytest.raises(ValueError, match=r"^k: .*never copied"):
        heedful.attention(q, strided(k), v, **option)


@on_writable_libraries
def test_an_output_is_never_copied(library):
    q, k, v, out = library.normal(Q, KV, KV, WIDE_Q)
    with pytest.raises(ValueError, match=r"^out: .*never copied"):
        heedful.attention(q, k, v, out=strided(out))


def test_the_warning_is_shown_and_remembered_once_for_all_shapes():
    remembered = globals().setdefault("__warningregistry__", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for length in range(1, 9):
            q, k = NUMPY.normal((1, length, 2, 16 * length), (1, 3, 2, 8 * length))
            heedful.attention(strided(q), k, k)
    assert len(caught) == len([key for key in remembered if "heedful copied" in str(key)]) == 1


@pytest.mark.filterwarnings("error")
def test_the_warning_as_an_error_comes_before_any_write():
    q, k, v, new = NUMPY.normal(WIDE_Q, KV, KV, Q)
    before = k.copy()
    for _ in range(2):
        with pytest.raises(UserWarning, match="heedful copied"):
            heedful.attention(strided(q), k, v, seqlens_k=0, append=(new, new))
    NUMPY.assert_same(k, before)
