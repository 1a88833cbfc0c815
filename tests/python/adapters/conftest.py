import pytest

import heedful
from heedful import _torch


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `heedful.attention`, which still runs."""
    seen, attention = [], heedful.attention

    def record(*qkv, **options):
        seen.append(options)
        return attention(*qkv, **options)

    monkeypatch.setattr(heedful, "attention", record)
    return seen


@pytest.fixture(autouse=True)
def _forget_warnings():
    _torch._warned.clear()
