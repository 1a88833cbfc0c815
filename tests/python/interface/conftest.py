from typing import NamedTuple

import pytest

import heedful
from heedful.cli import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs `heedful` in this process."""

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Finished(code, *capsys.readouterr())

    yield run
    heedful.set_cpu_threads(0)


@pytest.fixture
def corrupt_attention(monkeypatch):
    """Has `heedful.attention` pass its result, and its options, through a function."""

    def install(corrupt):
        attention = heedful.attention
        monkeypatch.setattr(heedful, "attention", lambda *qkv, **options: corrupt(attention(*qkv, **options), options))

    return install
