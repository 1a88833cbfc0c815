"""The Python examples do what they say."""

import importlib.util
from pathlib import Path

import pytest

import heedful


@pytest.fixture(scope="module")
def decode_loop():
    spec = importlib.util.spec_from_file_location("decode_loop", Path(__file__).parents[2] / "examples/decode_loop.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_decode_loop_agrees_with_its_reference(backend, decode_loop):
    assert decode_loop.main(["--device", str(backend.device)]) == 0


def test_the_decode_loop_notices_a_wrong_result(decode_loop, monkeypatch):
    rotary = heedful.Rotary
    monkeypatch.setattr(heedful, "Rotary", lambda cos, sin: rotary(cos, sin, interleaved=True))
    assert decode_loop.main(["--device", "cpu"]) == 1
