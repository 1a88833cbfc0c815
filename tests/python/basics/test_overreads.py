"""Vector loads stop at a tensor's end. Poison cannot show a read whose lanes are discarded; a fenced page can."""

import ctypes
import mmap

import pytest
import torch

import heedful
from harness import BF16, E4M3, FP32, Case, RotaryCase


def fenced(tensor):
    """A copy that ends where the process's memory does."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("data_type", [FP32, BF16, E4M3])
@pytest.mark.parametrize("rotary", [None, RotaryCase(width=6)], ids=repr)
@pytest.mark.parametrize("dim", [7, 24, 64])
@pytest.mark.parametrize("len_q", [1, 3, 50])
def test_nothing_past_a_tensor_is_read(cpu_backend, len_q, dim, rotary, data_type):
    terms = {"mask": "qk", "tree_mask": True, "bias": "qk", "bias_dtype": BF16, "sink_logits": BF16}
    case = Case([(len_q, 131)], heads=3, kv_heads=1, dim=dim, dtype=data_type, rotary=rotary)
    call = cpu_backend.prepare(case.but(**terms))
    call.q, call.k, call.v = map(fenced, (call.q, call.k, call.v))
    for name in ("mask", "tree_mask", "bias", "sink_logits"):
        call.options[name] = fenced(call.options[name])
    if rotary:
        call.options["rotary"] = heedful.Rotary(fenced(call.values.cos), fenced(call.values.sin))
    call.check()
