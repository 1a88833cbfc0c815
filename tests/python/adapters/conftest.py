import inspect

import pytest
import torch

import heedful
from heedful import _native, _torch
from heedful._torch import direct_sdpa


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `heedful.attention`, or of its extension by SDPA. The calls still run."""
    seen, attention = [], heedful.attention

    def record(*qkv, **options):
        seen.append(options)
        return attention(*qkv, **options)

    def record_by_position(*values):
        out = _native.attention(*values)
        seen.append(dict(zip(inspect.signature(attention).parameters, values, strict=True)))
        return out

    monkeypatch.setattr(heedful, "attention", record)
    monkeypatch.setattr(direct_sdpa, "attention", record_by_position)
    return seen


@pytest.fixture(autouse=True)
def _forget_warnings():
    _torch._warned.clear()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
