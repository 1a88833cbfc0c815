import re

import numpy as np
import pytest
import safetensors.torch
import torch

CPU = ("--device", "cpu")


def tensors(dtype=torch.bfloat16, len_q=40):
    random = torch.Generator().manual_seed(0)
    shapes = {"q": (2, len_q, 4, 64), "k": (2, 50, 2, 64), "v": (2, 50, 2, 32)}
    return {name: torch.randn(shape, generator=random).to(dtype) for name, shape in shapes.items()}


@pytest.fixture
def save(tmp_path):
    def write(contents, **metadata):
        safetensors.torch.save_file(contents, tmp_path / "qkv.safetensors", metadata)
        return tmp_path / "qkv.safetensors"

    return write


def reported_error(out):
    return float(re.search(r"error +(\S+) against FP64", out)[1])


def test_reports_kernel_time_and_error(command, save, backend, dtype):
    code, out, _ = command("run", save(tensors(dtype)), "--causal", "--device", backend.device.type)
    assert code == 0, out
    assert f"kernel   {backend.name}: " in out
    assert re.search(r"time +\d+\.\d us", out)
    rounding = torch.finfo(dtype).eps
    assert rounding / 8 < reported_error(out) < (10 if dtype == torch.float32 else 0.5) * rounding


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ([], "causal, scale 0.5"),
        (["--no-causal", "--scale", "-1"], "not causal, scale -1"),
        (["--window", "3", "--softcap", "2"], "causal, scale 0.5, window 3, softcap 2"),
    ],
)
def test_options_come_from_the_metadata_unless_given(command, save, words, shown):
    path = save(tensors(len_q=60), causal="true", scale="0.5")  # causal leaves ten rows empty
    code, out, _ = command("run", path, *CPU, *words)
    assert code == 0, out
    assert f"options  {shown}\n" in out


def test_an_fp8_cache(command, save):
    code, out, _ = command("run", save(tensors(torch.float8_e4m3fn) | {"q": tensors()["q"]}), *CPU)
    assert code == 0
    assert "bfloat16 over float8_e4m3fn" in out


def test_npz_heads_first_without_a_batch_axis(command, tmp_path):
    arrays = {name: x[0].transpose(0, 1).numpy().astype(">f8") for name, x in tensors(torch.float64).items()}
    np.savez_compressed(tmp_path / "qkv.npz", **arrays)
    code, out, _ = command("run", tmp_path / "qkv.npz", "--heads-first", "--dtype", "float16", *CPU)
    assert code == 0
    assert "q [1, 40, 4, 64], k [1, 50, 2, 64], v [1, 50, 2, 32], float16" in out


def test_a_wrong_result_fails(command, save, spoil_attention):
    spoil_attention(lambda out, _: out * 1.1)
    code, out, _ = command("run", save(tensors(torch.float16)), *CPU)
    assert code == 1
    assert reported_error(out) == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({"v": None}, {}, "expected tensors named q, k and v, but it holds k, q"),
        ({"q": torch.ones(40, 64)}, {}, "q: got shape [40, 64]"),
        ({"q": torch.ones(2, 0, 4, 64)}, {}, "q: got shape [2, 0, 4, 64]"),
        ({"q": torch.ones(2, 40, 3, 64).bfloat16()}, {}, "heads"),
        ({"k": torch.ones(2, 50, 2, 64).int()}, {}, "k: got I32"),
        ({"k": torch.ones(2, 50, 2, 64).double()}, {}, "k: got float64; convert it with --dtype"),
        ({"v": torch.full((2, 50, 2, 32), torch.nan).bfloat16()}, {}, "v: it holds values that are not finite"),
        ({}, {"causal": "maybe"}, "pass --causal or --no-causal"),
        ({}, {"scale": "0,5"}, "pass --scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_contents(command, save, changes, metadata, message):
    path = save({name: x for name, x in (tensors() | changes).items() if x is not None}, **metadata)
    code, _, err = command("run", path, *CPU)
    assert code == 2
    assert err.startswith(f"heedful run: error: {path}: ")
    assert message in err


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
@pytest.mark.parametrize("kept", [None, 0, 5, -5], ids=["missing", "empty", "header cut", "end cut"])
def test_unreadable_files(command, save, tmp_path, suffix, kept):
    np.savez(tmp_path / "qkv.npz", **{name: x.numpy() for name, x in tensors(torch.float32).items()})
    whole = (tmp_path / "qkv.npz" if suffix == ".npz" else save(tensors())).read_bytes()
    path = tmp_path / f"broken{suffix}"
    if kept is not None:
        path.write_bytes(whole[:kept])
    code, _, err = command("run", path, *CPU)
    assert code == 2
    assert err.startswith(f"heedful run: error: {path}: ")


def test_an_npz_is_never_unpickled(command, tmp_path):
    np.savez(tmp_path / "qkv.npz", **dict.fromkeys("qkv", np.array([{}])))
    code, _, err = command("run", tmp_path / "qkv.npz", *CPU)
    assert code == 2
    assert "not a readable .npz file" in err
