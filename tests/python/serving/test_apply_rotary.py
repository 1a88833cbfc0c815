"""The rotation on its own."""

import pytest
import torch

import heedful
from harness import BF16, FP32, accuracy, oracle
from harness.memory import POISON, Memory, bits, same_bits
from harness.values import rotary_tables


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "width"), [(128, 128), (96, 24), (80, 20), (512, 2)])
def test_rotation(backend, dtype, dim, width, interleaved, in_place):
    memory = Memory(backend.device)
    original = backend.random().normal(2, 37, 3, dim, dtype=dtype)
    x = memory.holding("x", original, "padded")
    out = x if in_place else memory.blank("out", x.shape, dtype, "transposed")
    tables = rotary_tables(37, width, FP32, backend.device)
    memory.remember()

    heedful.apply_rotary(x, heedful.Rotary(*tables, interleaved), out=out, backend=backend.name)
    exact = oracle.rotate(original, *tables, torch.arange(37, device=backend.device), interleaved)
    assert not accuracy.misrounded(out, exact).any()
    assert same_bits(out[..., width:], original[..., width:])
    out.copy_(original) if in_place else bits(out).fill_(POISON)
    assert memory.stray_writes() is None


@pytest.mark.parametrize("table_type", [FP32, BF16])
@pytest.mark.parametrize("tokens", [(300,), (4, 5)])
def test_one_position_per_token(backend, tokens, table_type):
    random = backend.random()
    x, positions = random.normal(*tokens, 2, 64, dtype=BF16), random.integers(0, 5000, *tokens)
    tables = rotary_tables(5000, 64, table_type, backend.device)
    out = heedful.apply_rotary(x, heedful.Rotary(*tables), positions=positions, backend=backend.name)
    assert out.dtype == BF16
    assert not accuracy.misrounded(out, oracle.rotate(x, *tables, positions, interleaved=False)).any()


@pytest.mark.parametrize("position", [-1, 8])
def test_a_position_outside_the_table(backend, position):
    x = backend.random().normal(3, 2, 64, dtype=BF16)
    out, rotary = torch.zeros_like(x), heedful.Rotary(*rotary_tables(8, 64, FP32, backend.device))
    backend.expect_bad_index_data(
        lambda: heedful.apply_rotary(x, rotary, positions=[0, position, 0], out=out), f"^rotary: .*position {position}"
    )
    if backend.is_gpu:
        assert out[1].isnan().all()
        assert torch.equal(out[::2], x[::2])
    else:
        assert (out == 0).all()
