import pytest

import heedful
from heedful._torch import sdpa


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
    sdpa._warned.clear()
