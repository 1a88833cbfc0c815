"""What the binding itself refuses, and that it keeps nothing."""

import inspect
import re
import sys

import numpy as np
import pytest
import torch

import heedful
from libraries import NUMPY, assert_attends

SHAPE = (2, 5, 2, 16)


@pytest.fixture
def arguments():
    return dict(zip("qkv", NUMPY.normal(SHAPE, SHAPE, SHAPE), strict=True))


@pytest.mark.parametrize("name", inspect.signature(heedful.attention).parameters)
def test_explain_reads_every_argument_under_its_own_name(name, arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        heedful.explain(**arguments | {name: object()})


@pytest.mark.parametrize(
    ("name", "value", "error", "advice"),
    [
        ("q", [[1.0]], TypeError, "PyTorch, NumPy, CuPy or JAX array"),
        ("q", np.zeros(SHAPE), TypeError, "float64; expected float32"),
        ("q", np.zeros(SHAPE, ">f2"), TypeError, ">f2; expected float32"),
        ("q", np.zeros(SHAPE, "U0"), TypeError, "expected float32"),
        ("q", np.zeros((1,) * 6, np.float16), ValueError, "6 axes"),
        ("q", np.zeros((), np.float16), ValueError, "batch"),
        ("q", np.ma.zeros(SHAPE, np.float16), TypeError, "masked array"),
        ("q", torch.zeros(SHAPE, device="meta"), ValueError, "meta"),
        ("q", torch.zeros(SHAPE).to_sparse(), TypeError, "sparse"),
        ("out", torch.zeros(SHAPE, dtype=torch.complex64).conj().imag, ValueError, "resolve_neg"),
        ("causal", 1, TypeError, "True or False"),
        ("causal", "no", TypeError, "True or False"),
        ("scale", True, TypeError, "a number"),
        ("scale", np.ones(2), TypeError, "a number"),
        ("scale", "1", TypeError, "a number"),
        ("chunk", True, TypeError, "an int"),
        ("chunk", np.True_, TypeError, "an int"),
        ("chunk", torch.tensor(True), TypeError, "an int"),
        ("chunk", torch.tensor(2.0), TypeError, "an int"),
        ("chunk", torch.tensor([2, 2]), TypeError, "an int"),
        ("window", torch.tensor(3), TypeError, "(left, right)"),
        ("window", np.arange(3), ValueError, "3 values"),
        ("window", torch.ones(2), TypeError, "an int"),
        ("seqlens_k", torch.tensor(2.0), TypeError, "list of ints"),
        ("seqlens_k", torch.tensor([2]), ValueError, "[2]"),
        ("scale", 10**400, TypeError, "fits a float"),
        ("align", "left", ValueError, "'end' or 'start'"),
        ("window", 3, TypeError, "(left, right)"),
        ("window", (1, 2, 3), ValueError, "3 values"),
        ("window", (1.5, None), TypeError, "an int"),
        ("seqlens_k", [1.0, 2.0], TypeError, "list of ints"),
        ("seqlens_k", [True, True], TypeError, "list of ints"),
        ("seqlens_k", np.ones(2, np.uint8), TypeError, "int32 or int64"),
        ("page_table", [[0, 1], [1]], ValueError, "different lengths"),
        ("cu_seqlens_new", [0, 1, 2], ValueError, "needs append"),
        ("splits", [1, 1, 1], ValueError, "[2]"),
        ("out_dtype", "float64", TypeError, "expected float32"),
        ("workspace", np.zeros(64, np.uint8)[::2], ValueError, "contiguous"),
        ("backend", "tpu", ValueError, "cpu"),
        ("backend", "cpu\0junk", ValueError, "null"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_refusal_names_the_argument_and_what_would_work(name, value, error, advice, arguments):
    with pytest.raises(error, match=f"^{name}: .*{re.escape(advice)}"):
        heedful.attention(**arguments | {name: value})


@pytest.mark.parametrize("name", ["alibi_slopes", "k_scale", "sink_logits", "bias", "mask", "tree_mask"])
def test_every_type_that_a_refusal_advises_is_taken(name, arguments):
    values = torch.ones((2, 5, 5) if name in ("bias", "mask", "tree_mask") else (2,), dtype=torch.float64)
    with pytest.raises(TypeError, match=f"^{name}: ") as refusal:
        heedful.attention(**arguments | {name: values})
    for advised in re.split(", | or ", str(refusal.value).partition("expected ")[2]):
        assert np.isfinite(heedful.attention(**arguments | {name: values.to(getattr(torch, advised))})).all()


def test_a_negative_window_bound_is_told_of_none(arguments):
    with pytest.raises(ValueError, match=r"^window_left: got -1; .*\(None\) for no bound"):
        heedful.attention(**arguments, window=(-1, -1))


def test_out_and_out_dtype_must_agree(arguments):
    with pytest.raises(TypeError, match=r"^out_dtype: got float32, but out is float16"):
        heedful.attention(**arguments, out=np.empty(SHAPE, np.float16), out_dtype="float32")


@pytest.mark.parametrize("function", [heedful.explain, heedful.plan])
def test_an_unknown_option_is_refused(function, arguments):
    with pytest.raises(TypeError, match=r"^is_causal: "):
        function(**arguments, is_causal=True)


def test_merge_states_needs_an_lse_for_each_output(arguments):
    with pytest.raises(ValueError, match=r"^lses: got 0 arrays; expected 1"):
        heedful.merge_states([arguments["q"]], [])
    with pytest.raises(ValueError, match=r"^outs: got no states"):
        heedful.merge_states([], [])


def test_numpy_scalars_and_huge_ints_are_numbers(arguments):
    out = heedful.attention(**arguments, scale=np.float32(0.25), causal=np.False_, window=[2**80, np.int64(9)])
    assert_attends(NUMPY, out, **arguments)


def test_libraries_mix_on_the_cpu_and_q_decides_the_result(arguments):
    out = heedful.attention(**arguments | {"q": torch.from_numpy(arguments["q"])})
    assert_attends(NUMPY, out.numpy(), **arguments)


@pytest.mark.filterwarnings("ignore:.*heedful copied")
def test_no_reference_outlives_a_call_or_a_refusal(arguments):
    arguments |= {"q": arguments["q"][..., ::-1], "seqlens_k": np.array([3, 4]), "out": np.empty(SHAPE, np.float16)}
    before = [sys.getrefcount(value) for value in arguments.values()]
    heedful.attention(**arguments, return_lse=True)
    heedful.plan(**arguments).update()
    with pytest.raises(ValueError, match="softcap"):
        heedful.attention(**arguments, softcap=0)
    assert [sys.getrefcount(value) for value in arguments.values()] == before
