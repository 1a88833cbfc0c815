"""The command that makes `transformers serve` load its models with heedful. No server starts here."""

import sys

import pytest

serve = pytest.importorskip("heedful.integrations.transformers.serve")


@pytest.fixture
def loader_class(monkeypatch):
    """The class that loads models, as the command leaves it when it hands over to transformers."""
    commands = []
    monkeypatch.setattr(
        serve.LOADER, "_validate_args", serve.LOADER._validate_args
    )  # This undoes the command's change.
    monkeypatch.setattr(serve, "app", commands.append)
    monkeypatch.setattr(sys, "argv", ["serve.py", "a-model", "--continuous-batching"])
    serve.main()
    assert commands == [["serve", "a-model", "--continuous-batching"]]
    return serve.LOADER


@pytest.mark.parametrize("asked", [None, "heedful"])
def test_models_load_with_heedful(loader_class, asked):
    assert loader_class(attn_implementation=asked).attn_implementation == "heedful"


def test_another_attention_is_refused(loader_class):
    with pytest.raises(SystemExit, match=r"^--attn-implementation: got sdpa"):
        loader_class(attn_implementation="sdpa")


def test_other_options_are_still_checked(loader_class):
    with pytest.raises(ValueError, match="quantization"):
        loader_class(quantization="3-bit")
