"""Exact attention for inference, on PyTorch, NumPy, CuPy and JAX arrays."""

from typing import TYPE_CHECKING

from heedful import _native
from heedful._attention import attention, explain, plan
from heedful._block_mask import BlockMask
from heedful._frameworks.stand_ins import Placeholder
from heedful._machine import BackendInfo, DeviceInfo, backends, check_errors, devices, set_cpu_threads
from heedful._mla import explain_mla, mla_decode, plan_mla
from heedful._packed import Packed, attention_packed, pack_kv, pack_q
from heedful._parts import Rotary, append_kv, append_records, apply_rotary, merge_states
from heedful._planning import Explanation, Plan
from heedful._sparsity import ExtraCache, KeyLists

__version__ = _native.version()

__all__ = [
    "BackendInfo",
    "BlockMask",
    "DeviceInfo",
    "Explanation",
    "ExtraCache",
    "KeyLists",
    "Packed",
    "Placeholder",
    "Plan",
    "Rotary",
    "append_kv",
    "append_records",
    "apply_rotary",
    "attention",
    "attention_packed",
    "backends",
    "check_errors",
    "devices",
    "explain",
    "explain_mla",
    "merge_states",
    "mla_decode",
    "pack_kv",
    "pack_q",
    "plan",
    "plan_mla",
    "set_cpu_threads",
]

# These need PyTorch, which is optional and slow to import.
if TYPE_CHECKING:
    from heedful._torch.sdpa import replace_sdpa as replace_sdpa
    from heedful._torch.sdpa import restore_sdpa as restore_sdpa
    from heedful._torch.sdpa import route_sdpa as route_sdpa
    from heedful._torch.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
else:

    def __getattr__(name: str) -> object:
        if name not in ("replace_sdpa", "restore_sdpa", "route_sdpa", "scaled_dot_product_attention"):
            raise AttributeError(f"module 'heedful' has no attribute {name!r}")
        from heedful._torch import sdpa

        globals()[name] = getattr(sdpa, name)
        return globals()[name]
