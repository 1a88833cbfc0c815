"""PyTorch tensors. Its allocator orders memory on the current stream, and gives a captured graph a pool of its own."""

import numpy as np
import numpy.typing as npt
import torch
from torch.autograd import forward_ad

from heedful._frameworks.base import CPU, Adapter, Array, Fields, dtype_name
from heedful._frameworks.torch_gradients import refuse_tangent


class TorchAdapter(Adapter):
    uses_exchange_api = True
    forward_ad = forward_ad
    has_tensor_flags = True
    tracing_probes = (torch._C._len_torch_dispatch_stack, torch._C._is_tracing)

    # Bound directly: a Python frame around them would be a tenth of a call's cost.
    empty_like = staticmethod(torch.empty_like)
    note_write = staticmethod(torch.autograd.graph.increment_version)

    def export(self, array: Array, name: str) -> Fields:
        refuse_tangent(array, name)
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{name}: got a sparse or nested tensor; expected a dense one")
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(f"{name}: got a tensor on {array.device}; expected the CPU or a CUDA GPU")
        size = array.element_size()
        strides = tuple([stride * size for stride in array.stride()])
        gpu = array.get_device() if array.is_cuda else CPU
        return _address(array, name), gpu, dtype_name(array.dtype), size, array.shape, strides

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def upload(self, like: Array, values: npt.NDArray[np.int32]) -> Array:
        # CUDA stages pageable memory before it returns, so `values` may be freed at once.
        return torch.from_numpy(values).to(like.device, non_blocking=True)

    def scalar(self, like: Array, value: int) -> Array:
        return like.new_full((), value, dtype=torch.int32)

    def is_capturing(self, like: Array) -> bool:
        return bool(like.is_cuda) and torch.cuda.is_current_stream_capturing()

    def refuse_tracing(self, name: str) -> None:
        if torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
            raise ValueError(
                f"{name}: make_fx or torch.jit is tracing it, and would not record this call; "
                "import heedful.integrations.torch and call torch.ops.heedful, or use torch.compile"
            )

    def stream(self, gpu: int) -> int:
        return int(torch.cuda.current_stream(gpu).cuda_stream)


def _address(tensor: torch.Tensor, name: str) -> int:
    try:
        address = int(tensor.data_ptr())
    except RuntimeError:
        address = 0
    if address == 0 and tensor.numel() != 0:
        raise TypeError(f"{name}: got a {type(tensor).__name__} with no memory of its own; expected a plain tensor")
    return address


ADAPTER = TorchAdapter()
