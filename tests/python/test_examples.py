"""The Python examples do what they say."""

import importlib.util
from pathlib import Path

import pytest

import heedful
from harness.processes import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def decode_loop():
    return load_example("decode_loop")


@pytest.fixture(scope="module")
def mla_layer():
    return load_example("mla_layer")


def test_the_decode_loop_agrees_with_its_reference(backend, decode_loop):
    assert decode_loop.main(["--device", str(backend.device)]) == 0


def test_the_decode_loop_notices_a_wrong_result(decode_loop, monkeypatch):
    rotary = heedful.Rotary
    monkeypatch.setattr(heedful, "Rotary", lambda cos, sin: rotary(cos, sin, interleaved=True))
    assert decode_loop.main(["--device", "cpu"]) == 1


def test_the_absorbed_mla_layer_equals_the_expanded_one(backend, mla_layer):
    assert mla_layer.main(["--device", str(backend.device)]) == 0


def test_the_mla_layer_notices_a_wrong_result(mla_layer, monkeypatch):
    rotary = heedful.Rotary
    monkeypatch.setattr(heedful, "Rotary", lambda cos, sin, interleaved: rotary(cos, sin, not interleaved))
    assert mla_layer.main(["--device", "cpu"]) == 1


def test_sliding_tiles_agree_with_pytorch_and_notice_a_dropped_mask(monkeypatch):
    example, attend = load_example("sliding_tiles"), heedful.attention
    assert example.main(["--tiles", "1", "2", "6"]) == 0
    monkeypatch.setattr(heedful, "attention", lambda q, k, v, **_: attend(q, k, v))
    assert example.main(["--tiles", "1", "2", "6"]) == 1


def run_with_a_model(name, *arguments):
    pytest.importorskip("transformers")
    try:
        return load_example(name).main(list(arguments))
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_samples_of_one_prompt_get_the_same_logits_shared_and_apart():
    assert run_with_a_model("many_samples", "--repeats=10", "--samples=4", "--tokens=2") == 0


def test_a_pretrained_model_generates_the_tokens_of_eager_attention(capsys):
    assert run_with_a_model("generate", "--tokens", "6") == 0
    assert "'The capital of France is' -> ' Paris" in capsys.readouterr().out


def test_the_long_context_agrees_with_one_process():
    # With GPUs it would want one for each rank.
    assert "2 ranks on cpu" in torchrun(2, EXAMPLES / "long_context.py", CUDA_VISIBLE_DEVICES="")
