"""Every array library on every device that it serves, behind one small interface."""

import dataclasses
import os

import ml_dtypes  # noqa: F401  (teaches NumPy the names of BF16 and FP8)
import numpy as np
import pytest
import torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU


@dataclasses.dataclass(frozen=True)
class Library:
    name: str
    device: str = "cpu"

    @property
    def module(self):
        return pytest.importorskip(self.name)

    def array(self, values):
        """A copy of a NumPy array."""
        values = np.array(values, order="C")
        bits = values.view(f"i{values.itemsize}")
        match self.name:
            case "numpy":
                return values
            case "torch":
                return torch.from_numpy(bits).to(self.device).view(getattr(torch, values.dtype.name))
            case "cupy":
                return self.module.asarray(values)
        try:
            device = self.module.devices(self.device)[0]
        except RuntimeError as error:
            pytest.skip(f"JAX has no {self.device} device: {error}")
        return self.module.device_put(values, device)

    def values(self, array):
        """As float64 in NumPy."""
        if self.name == "torch":
            return array.double().cpu().numpy()
        return np.asarray(array.get() if self.name == "cupy" else array).astype(np.float64)

    def normal(self, *shapes, dtype="float16"):
        random = np.random.default_rng(0)
        return [self.array(random.standard_normal(shape).astype(dtype)) for shape in shapes]

    def assert_same(self, got, expected):
        np.testing.assert_array_equal(self.values(got), self.values(expected))


NUMPY = Library("numpy")
_ALL = [NUMPY, Library("torch"), Library("jax"), *(Library(name, "cuda") for name in ("torch", "cupy", "jax"))]


def on_libraries(*names, device=None):
    """Runs a test that takes `library` on these libraries, or on all."""
    chosen = [each for each in _ALL if each.name in (names or [each.name]) and device in (None, each.device)]
    marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
    cases = [pytest.param(each, marks=marks[each.device], id=f"{each.name}-{each.device}") for each in chosen]
    return pytest.mark.parametrize("library", cases)


on_writable_libraries = on_libraries("numpy", "torch", "cupy")


def assert_attends(library, out, q, k, v, bound=6e-4):
    """`out` is plain attention of `[batch, len, heads, dim]` arrays, by default to FP16's accuracy."""
    out, q, k, v = map(library.values, (out, q, k, v))
    weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5)
    expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
    assert out.shape == expected.shape
    assert np.linalg.norm(out - expected) <= bound * np.linalg.norm(expected)
