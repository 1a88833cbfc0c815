"""The FP64 oracle and the promised accuracy, for results that an adapter has laid out in its own way."""

import contextlib
import inspect
import itertools
import warnings

import torch

from harness import BF16, FP32, Case, accuracy, oracle
from harness.values import Values

TENSOR_OPTIONS = ("alibi_slopes", "sink_logits", "mask", "tree_mask", "bias", "q_scale", "k_scale", "v_scale")


def assert_attends(out, lse, queries, keys, values, **options):
    """`queries`, `keys` and `values` hold one [len, heads, dim] per sequence; the results are in heedful's order."""
    q, k, v = (torch.cat(list(sequences)) for sequences in (queries, keys, values))
    tensors = {name: options.pop(name) for name in TENSOR_OPTIONS if name in options}
    lengths = [(len(each_q), len(each_k)) for each_q, each_k in zip(queries, keys, strict=True)]
    case = Case(lengths, heads=q.shape[1], kv_heads=k.shape[1], dim=q.shape[2], dim_v=v.shape[2], **options)
    expected = oracle.attention(case, Values(q, k, v, **tensors))
    assert out.dtype == (BF16 if q.dtype.itemsize == 1 else q.dtype)
    assert out.shape[-2:] == expected.out.shape[-2:]
    assert lse is None or (lse.shape, lse.dtype) == (out.shape[:-1], FP32)
    flat_lse = None if lse is None else lse.reshape(expected.lse.shape)
    complaint = accuracy.judge(out.reshape(expected.out.shape), flat_lse, expected, q.dtype, case.lens_q)
    assert complaint is None, complaint


def assert_as_close_as_the_default(ours, default, exact):
    """For a whole model: `exact` is its FP32 result with its default attention, and `default` that in our type."""

    def error(result):
        return float((result.double() - exact.double()).norm() / exact.double().norm())

    assert error(ours) <= (accuracy.RELATIVE_L2[FP32] if ours.dtype == FP32 else 2 * error(default))


@contextlib.contextmanager
def goes_to_pytorch(calls, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [reason in str(each.message) for each in caught if "heedful" in str(each.message)] == [True]
    assert not calls


def ints(backend, values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def offsets(backend, lengths):
    return ints(backend, list(itertools.accumulate(lengths, initial=0)))


def shuffled_pages(backend, batch, pages_each):
    order = torch.randperm(batch * pages_each, generator=torch.Generator().manual_seed(0))
    return order.view(batch, pages_each).to(backend.device, torch.int32)


def paged_rows(cache, table, lengths):
    return [cache[pages.long()].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]


def rotated(x, cos, sin, positions, interleaved):
    return oracle.rotate(x, cos, sin, torch.tensor(positions, device=x.device), interleaved).to(x.dtype)


def spelled(function):
    """A signature on one line, such as "q k causal=False"."""
    parameters = inspect.signature(function).parameters.values()
    return " ".join(str(each.replace(annotation=each.empty)).replace(" ", "") for each in parameters)
