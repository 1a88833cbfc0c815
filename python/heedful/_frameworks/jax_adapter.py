"""JAX arrays. JAX shows no stream, so a call waits for its inputs, and on a GPU for its own kernels too.

Results are fresh JAX arrays that are filled before anything else can see them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from heedful import _native
from heedful._frameworks.base import INT32_MAX, INT32_MIN, Adapter, Array, numpy_dtype


class JaxAdapter(Adapter):
    settles_launches = True
    why_read_only = "JAX arrays are immutable; use PyTorch, NumPy or CuPy for calls that write in place"

    def export(self, array: Array, name: str) -> object:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{name}: got a JAX tracer; call heedful outside jit, vmap and grad")
        try:
            return array.block_until_ready().__dlpack__()
        except (BufferError, RuntimeError) as error:
            raise ValueError(f"{name}: expected a live JAX array on one device, but: {error}") from error

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return jnp.zeros(shape, numpy_dtype(dtype), device=_device_of(like))

    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array:
        return jax.device_put(values, _device_of(like))

    def scalar(self, like: Array, value: int) -> Array:
        return self.upload(like, np.array(value, np.int32))

    def to_int32(self, array: Array) -> Array:
        return jnp.clip(array, INT32_MIN, INT32_MAX).astype(jnp.int32)

    def padded_copy(self, array: Array, width: int) -> Array:
        copy = self.empty(array, (*array.shape[:-1], width), str(array.dtype))
        return copy.at[..., : array.shape[-1]].set(array)

    def settle(self, gpu: int, temporaries: list[Array]) -> None:
        _native.wait_for_gpu(gpu)


def _device_of(array: Array) -> object:
    (device,) = array.devices()
    return device


ADAPTER = JaxAdapter()
