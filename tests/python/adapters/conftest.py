import inspect

import pytest
import torch

import heedful
from heedful import _native, _torch
from heedful._torch import direct


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `heedful.attention`, or of its extension by an adapter. The calls still run."""
    seen, attention = [], heedful.attention

    def record(*qkv, **options):
        seen.append(options)
        return attention(*qkv, **options)

    def record_attempt(form, *values):
        out = _native.attempt_attention(form, *values)
        if out is not None:
            given = zip(("q", "k", "v", "scale", "causal", "mask", "bias"), values[:-1], strict=True)
            seen.append(dict(zip(inspect.signature(attention).parameters, form, strict=True)) | dict(given))
        return out

    monkeypatch.setattr(heedful, "attention", record)
    monkeypatch.setattr(direct, "attempt_attention", record_attempt)
    return seen


@pytest.fixture(autouse=True)
def _forget_warnings():
    _torch._warned.clear()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
