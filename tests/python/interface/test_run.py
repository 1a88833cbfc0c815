import json
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import heedful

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


@pytest.fixture(params=[".safetensors", ".npz"])
def save_either(request, save, tmp_path):
    def write_npz(contents):
        np.savez(tmp_path / "qkv.npz", **{name: x.numpy() for name, x in contents.items()})
        return tmp_path / "qkv.npz"

    return save if request.param == ".safetensors" else write_npz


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


def test_options_come_from_entries_unless_given(command, save_either):
    settings = {"causal": True, "scale": 0.5, "window": [7], "softcap": 2}
    path = save_either(tensors(torch.float16) | {name: torch.tensor(value) for name, value in settings.items()})
    code, out, _ = command("run", path, *CPU)
    assert code == 0, out
    assert "options  causal, scale 0.5, window 7, softcap 2\n  kernel" in out
    _, out, _ = command("run", path, "--no-causal", "--window", 3, *CPU)
    assert "options  not causal, scale 0.5, window 3, softcap 2\n  unused   causal, window\n" in out


@pytest.mark.parametrize("shape", [(50,), (40, 50), (4, 40, 1), (2, 1, 1, 50), (2, 4, 40, 50)])
def test_a_mask_and_a_bias_are_honoured(command, save_either, corrupt_attention, backend, shape):
    backend.require_hardware()
    random, qkv, outs = torch.Generator().manual_seed(1), tensors(torch.float16), []
    mask, bias = torch.rand(shape, generator=random) < 0.7, torch.randn(shape, generator=random)
    expected = heedful.attention(*qkv.values(), mask=mask, bias=bias)
    corrupt_attention(lambda out, _: outs.append(out) or out)
    path = save_either(qkv | {"mask": mask, "bias": bias.double()})
    code, out, _ = command("run", path, "--device", backend.device.type)
    assert code == 0, out
    assert re.search(r"options  not causal, mask \[.*\], bias \[.*\]\n", out)
    assert reported_error(out) < 6e-4
    assert (torch.as_tensor(outs[0]).cpu() - expected).float().norm() < 2 * 6e-4 * expected.float().norm()


def test_other_entries_are_named(command, save_either):
    code, out, _ = command("run", save_either(tensors(torch.float16) | {"attn_mask": torch.ones(3)}), *CPU)
    assert code == 0
    assert "unused   attn_mask\n" in out


def test_unused_metadata_is_named(command, save):
    path = save(tensors() | {"scale": torch.tensor(0.25).bfloat16()}, scale="0.5", causal="True", layer="3")
    _, out, _ = command("run", path, *CPU)
    assert "options  causal, scale 0.25\n  unused   layer (metadata), scale (metadata)\n" in out


def test_a_large_neighbour_is_not_read(command, tmp_path):
    large, path = 1_500_000_000, tmp_path / "checkpoint.safetensors"
    header, end = {"weights": {"dtype": "U8", "shape": [large], "data_offsets": [0, large]}}, large
    for name, x in tensors(torch.float16).items():
        header[name] = {"dtype": "F16", "shape": list(x.shape), "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(file.tell() + large)  # The hole takes no room on the disk.
        file.writelines(x.numpy().tobytes() for x in tensors(torch.float16).values())
    tracemalloc.start()
    try:
        code, out, _ = command("run", path, *CPU)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert code == 0
    assert "unused   weights\n" in out
    assert 1e-4 < reported_error(out) < 6e-4
    assert peak < large / 30


def test_an_unused_entry_of_an_npz_is_not_read(command, tmp_path):
    np.savez(tmp_path / "qkv.npz", notes=np.array([{}]), **tensors(torch.float16))  # Reading it would fail.
    code, out, _ = command("run", tmp_path / "qkv.npz", *CPU)
    assert code == 0
    assert "unused   notes\n" in out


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


def test_a_wrong_result_fails(command, save, corrupt_attention):
    corrupt_attention(lambda out, _: out * 1.1)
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
        ({"k": torch.ones(2, 50, 2, 64).int()}, {}, "k: got int32; expected floats"),
        ({"k": torch.ones(2, 50, 2, 64).double()}, {}, "k: got float64; convert it with --dtype"),
        ({"v": torch.full((2, 50, 2, 32), torch.nan).bfloat16()}, {}, "v: it holds values that are not finite"),
        ({}, {"causal": "maybe"}, "pass --causal or --no-causal"),
        ({}, {"scale": "0,5"}, "pass --scale"),
        ({"causal": torch.tensor(2)}, {}, "pass --causal or --no-causal"),
        ({"window": torch.tensor([3, 0])}, {}, "window: got shape [2]; store one value, or pass --window"),
        ({"mask": torch.ones(40, 50)}, {}, "mask: got float32; store it as bool"),
        ({"mask": torch.ones(2, 50).bool()}, {}, "mask: got shape"),
        ({"bias": torch.ones(50).bool()}, {}, "bias: got bool"),
        ({"bias": torch.full((50,), torch.nan)}, {}, "bias: it holds NaN"),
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


@pytest.mark.parametrize(
    ("header", "fields", "message"),
    [
        (None, {"flag_bits": 1}, "encrypted"),
        (None, {"compress_type": 99}, "compression method"),
        (None, {"compress_type": zipfile.ZIP_BZIP2}, ""),
        (None, {"CRC": 0}, "CRC"),
        (b"{'shape': (", {}, ""),
        (b"{'descr': '<f2', 'fortran_order': False, 'shape': (%d,)}" % 2**70, {}, ""),
    ],
    ids=["encrypted", "unknown compression", "wrong compression", "checksum", "cut header", "absurd shape"],
)
def test_damaged_members_of_an_npz(command, tmp_path, header, fields, message):
    path = tmp_path / "qkv.npz"
    with zipfile.ZipFile(path, "w") as archive:
        for name, x in tensors(torch.float16).items():
            with archive.open(f"{name}.npy", "w") as member:
                if header is None:
                    np.save(member, x.numpy())
                else:
                    member.write(np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little") + header)
        for field, value in fields.items():
            setattr(archive.getinfo("k.npy"), field, value)
    code, _, err = command("run", path, *CPU)
    assert code == 2
    assert err.startswith(f"heedful run: error: {path}: not a readable .npz file: ")
    assert message in err


def test_an_npz_is_never_unpickled(command, tmp_path):
    np.savez(tmp_path / "qkv.npz", **dict.fromkeys("qkv", np.array([{}])))
    code, _, err = command("run", tmp_path / "qkv.npz", *CPU)
    assert code == 2
    assert "not a readable .npz file" in err
