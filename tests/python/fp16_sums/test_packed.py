"""pack_q, pack_kv and attention_packed, and the layout that docs/packing.md promises."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import heedful
from harness import BF16, E4M3, FP16, FP32, Case, accuracy, oracle
from harness.memory import Memory, same_bits
from harness.values import Values, rotary_tables

MANUAL = Path(__file__).parents[3] / "docs" / "packing.md"


@pytest.fixture(scope="module")
def by_hand():
    """The manual's own function that packs without heedful."""
    names = {}
    exec(
        re.search(r"```python\n(import torch\n.*?def in_fragment_order.*?)```", MANUAL.read_text(), re.DOTALL)[1], names
    )
    return names["in_fragment_order"]


def draw(backend, len_q=200, len_k=333, dim=128, dim_v=None, dtype=FP16):
    shapes = [(len_q, 4, dim), (len_k, 2, dim), (len_k, 2, dim_v or dim)]
    return [backend.random(seed).normal(2, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def pack(backend, q, k, v, **options):
    return heedful.pack_q(q, backend=backend.name, **options), *heedful.pack_kv(k, v, backend=backend.name, **options)


def real_values(packed):
    blocks = math.ceil(packed.length / 128)
    return (packed.data.double() * 2.0 ** packed.exponents.double()[..., None])[:, :, :blocks]


def assert_attends(backend, packed, q, k, v, lengths=None, tensors=None, **options):
    tensors = tensors or {}
    given = dict(zip(("seqlens_q", "seqlens_k"), map(list, zip(*lengths, strict=True)), strict=True)) if lengths else {}
    out, lse = heedful.attention_packed(*packed, return_lse=True, backend=backend.name, **options | tensors | given)
    assert out.dtype == options.get("out_dtype", BF16 if q.dtype.itemsize == 1 else q.dtype)
    case = Case(lengths or [(q.shape[1], k.shape[1])] * 2, 4, 2, q.shape[-1], v.shape[-1], **options)

    def live(x, lens):
        return torch.cat([sequence[:length] for sequence, length in zip(x, lens, strict=True)])

    values = Values(live(q, case.lens_q), live(k, case.lens_k), live(v, case.lens_k), **tensors)
    results = live(out, case.lens_q), live(lse, case.lens_q)
    assert accuracy.judge(*results, oracle.attention(case, values), q.dtype, case.lens_q, "fp16") is None
    assert all((sequence[length:] == 0).all() for sequence, length in zip(out, case.lens_q, strict=True))


@pytest.mark.parametrize("data_type", [FP16, BF16, E4M3])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (80, 48), (40, 40)])
def test_pack_and_attend(backend, data_type, dims):
    tensors = draw(backend, dim=dims[0], dim_v=dims[1], dtype=data_type)
    assert_attends(backend, pack(backend, *tensors), *tensors)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (50, 9)}, {"softcap": 2.0}, {"out_dtype": FP32}])
def test_options(backend, options):
    tensors = draw(backend)
    assert_attends(backend, pack(backend, *tensors), *tensors, **options)


def test_values_wider_than_the_queries(backend):
    q, k, v = draw(backend, dim=64, dim_v=128)
    packed = heedful.pack_q(q, dim_v=128, backend=backend.name), *heedful.pack_kv(k, v, backend=backend.name)
    assert_attends(backend, packed, q, k, v)


def test_masks_and_out_scale(backend):
    tensors = draw(backend)
    mask = backend.random().normal(2, 1, 1, 333) > 0
    assert_attends(backend, pack(backend, *tensors), *tensors, tensors={"mask": mask, "out_scale": 3.0})


def test_padding_may_hold_anything(backend):
    q, k, v = draw(backend)
    q[1, 130:] = k[0, 5:] = v[0, 5:] = math.nan
    packed = heedful.pack_q(q, seqlens=[200, 130]), *heedful.pack_kv(k, v, seqlens=[5, 333])
    assert_attends(backend, packed, q, k, v, lengths=[(200, 5), (130, 333)])


@pytest.mark.parametrize("dim", [64, 128])
def test_the_layout_is_the_manuals(backend, by_hand, dim):
    tensors = draw(backend, dim=dim, dtype=BF16)
    tensors[2][:, 128:] *= 2.0**40
    for name, tensor, packed in zip("qkv", tensors, pack(backend, *tensors), strict=True):
        largest = packed.data.abs().amax(-1)
        assert ((largest >= 2) & (largest <= 4)).all()
        expected = by_hand(tensor.double(), name) * 2.0 ** -packed.exponents.double()[..., None]
        assert torch.equal(packed.data, expected.half())


def test_buffers_that_the_caller_wrote(backend, by_hand):
    tensors = draw(backend)
    packed = []
    for name, tensor, exponent in zip("qkv", tensors, (0, 3, -1), strict=True):
        data = by_hand(tensor * 2.0**-exponent, name)
        exponents = torch.full(data.shape[:3], exponent, dtype=torch.int32, device=backend.device)
        packed.append(heedful.Packed(data, exponents, tensor.shape[1], 128))
    assert_attends(backend, packed, *tensors)


@pytest.mark.parametrize("text", [1, 77, 128, 200])
@pytest.mark.parametrize("image_size", [1.0, 64.0, 1 / 64])
def test_text_then_image(backend, text, image_size):
    q, k, v = (x.round() for x in draw(backend, 333, dtype=BF16))  # so that no range loses a bit
    for x in (q, k, v):
        x[:, text:] *= image_size
    first = pack(backend, q[:, :text], k[:, :text], v[:, :text], capacity=600)
    options = {"offset": text, "backend": backend.name}
    heedful.pack_kv(k[:, text:] * 2.0**5, v[:, text:] * 2.0**5, out=first[1:], **options)  # an earlier step's
    both = (
        heedful.pack_q(q[:, text:], out=first[0], **options),
        *heedful.pack_kv(k[:, text:], v[:, text:], out=first[1:], **options),
    )
    for parts, whole in zip(both, pack(backend, q, k, v), strict=True):
        assert parts.length == 333
        assert torch.equal(real_values(parts), real_values(whole))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [128, 24])
def test_rotary_in_the_same_pass(backend, interleaved, width):
    q, k, v = draw(backend, 333)
    rotary = heedful.Rotary(*rotary_tables(400, width, FP32, backend.device), interleaved)
    positions = backend.random().integers(0, 400, 2, 333)
    packed_q = heedful.pack_q(q[:, :70], rotary=rotary, capacity=333)
    packed_q = heedful.pack_q(q[:, 70:], rotary=rotary, out=packed_q, offset=70)
    packed = packed_q, *heedful.pack_kv(k, v, rotary=rotary._replace(positions_k=positions))
    rotated_q = oracle.rotate(q, *rotary[:2], torch.arange(333, device=backend.device), interleaved).half()
    assert_attends(backend, packed, rotated_q, oracle.rotate(k, *rotary[:2], positions, interleaved).half(), v)


def test_keys_are_only_read_and_nothing_else_is_written(backend):
    q, k, v = draw(backend)
    memory = Memory(backend.device)
    shape = (2, 2, 5, 128 * 128)
    blank = [
        heedful.Packed(memory.blank(name, shape, FP16), memory.blank(name + "e", shape[:3], torch.int32), 0, 128)
        for name in "kv"
    ]
    memory.remember()
    keys = heedful.pack_kv(k, v, out=blank)
    written = [x[:, :, :3].clone() for packed in keys for x in packed[:2]]
    for queries in (q, q[:, :9] * 2):
        assert_attends(backend, (heedful.pack_q(queries), *keys), queries, k, v)
    for before, now in zip(written, (x[:, :, :3] for packed in keys for x in packed[:2]), strict=True):
        assert same_bits(before, now.contiguous())
        now.view(torch.int16).fill_(-1) if now.dtype == FP16 else now.fill_(-1)
    assert memory.stray_writes() is None


@pytest.mark.parametrize(("len_q", "len_k"), [(0, 5), (5, 0)])
def test_nothing_to_do(backend, len_q, len_k):
    out, lse = heedful.attention_packed(*pack(backend, *draw(backend, len_q, len_k)), return_lse=True)
    assert out.shape == (2, len_q, 4, 128)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_bad_index_data(backend):
    q, k, v = draw(backend)
    rotary = heedful.Rotary(*rotary_tables(300, 128, FP32, backend.device))
    backend.expect_bad_index_data(lambda: heedful.pack_kv(k, v, rotary=rotary), "^rotary")
    backend.expect_bad_index_data(lambda: heedful.pack_q(q, seqlens=[1, 201]), "^seqlens_q: sequence 1")
    packed = pack(backend, q, k, v)
    backend.expect_bad_index_data(
        lambda: heedful.attention_packed(*packed, seqlens_k=[334, 1]), "^seqlens_k: sequence 0"
    )


def test_numpy_arrays():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 50, 2, 32)).astype(np.float32)
    out = heedful.attention_packed(heedful.pack_q(q), *heedful.pack_kv(k, v))
    assert (type(out), out.dtype) == (np.ndarray, np.float32)
    np.testing.assert_allclose(out, heedful.attention(q, k, v), atol=3e-3)


REFUSED = {
    "^q: got a head dim of 160": lambda x, p: heedful.pack_q(x.new_zeros(1, 1, 1, 160)),
    "^q: got 3 axes": lambda x, p: heedful.pack_q(x[0]),
    "^offset: got 3, but no out": lambda x, p: heedful.pack_q(x, offset=3),
    "^offset: got 201": lambda x, p: heedful.pack_q(x[:, :1], out=p, offset=201),
    "^q: got 200 tokens to go after 100": lambda x, p: heedful.pack_q(x, out=p, offset=100),
    "^dim_v: got 129": lambda x, p: heedful.pack_q(x, dim_v=129),
    "^dim_v: has no use": lambda x, p: heedful.pack_q(x, out=p, dim_v=128),
    "^capacity: got 5": lambda x, p: heedful.pack_q(x, capacity=5),
    "^capacity: has no use": lambda x, p: heedful.pack_q(x, out=p, capacity=500),
    r"^q: got shape \[2, 200, 1, 128\]": lambda x, p: heedful.pack_q(x[:, :, :1], out=p),
    "^out: got Packed": lambda x, p: heedful.pack_kv(x, x, out=p),
    "^packed_k.data: is written, but overlaps packed_v.data": lambda x, p: heedful.pack_kv(x, x, out=(p, p)),
    "^rotary.keys": lambda x, p: heedful.pack_q(x, rotary=heedful.Rotary(x[0, :, 0, :4], x[0, :, 0, :4], keys="all")),
    "^k: got Tensor": lambda x, p: heedful.attention_packed(p, x, p),
    "^k: got a width of 64": lambda x, p: heedful.attention_packed(p, *heedful.pack_kv(x[..., :64], x[..., :64])),
    "^k: got a length of 257": lambda x, p: heedful.attention_packed(p, p._replace(length=257), p),
    "^v: got a dim of 0": lambda x, p: heedful.attention_packed(p, p, p._replace(dim=0)),
    "^v: got shape": lambda x, p: heedful.attention_packed(p, p, p._replace(length=9)),
    "^q.data: got float32": lambda x, p: heedful.attention_packed(p._replace(data=p.data.float()), p, p),
    "^k.exponents: got shape": lambda x, p: heedful.attention_packed(p, p._replace(exponents=p.exponents[0]), p),
    "^v.data: .* contiguous": lambda x, p: heedful.attention_packed(
        p, p, p._replace(data=p.data[:1].expand_as(p.data))
    ),
    "^lse: is written, but overlaps": lambda x, p: heedful.attention_packed(
        p, p, p, lse=p.data.view(FP32).flatten()[-1600:].view(2, 200, 4)
    ),
}


def test_a_gpu_refuses_fp32(gpu_backend):
    """It would round to FP16 before it scales."""
    x = draw(gpu_backend)[0].float()
    with pytest.raises(TypeError, match=r"^q: got float32"):
        heedful.pack_q(x)
    with pytest.raises(TypeError, match=r"^k: got float32"):
        heedful.pack_kv(x, x)


@pytest.mark.parametrize("complaint", REFUSED)
def test_refusals_change_nothing(backend, complaint):
    x = draw(backend)[0]
    packed = heedful.pack_q(x)
    before = packed.data.clone()
    with pytest.raises((ValueError, TypeError), match=complaint):
        REFUSED[complaint](x, packed)
    assert same_bits(packed.data, before)
