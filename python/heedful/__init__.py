"""Exact attention for inference, on PyTorch, NumPy, CuPy and JAX arrays."""

from heedful import _native
from heedful._attention import Explanation, Plan, attention, explain, plan
from heedful._machine import BackendInfo, DeviceInfo, backends, check_errors, devices, set_cpu_threads
from heedful._parts import Rotary, append_kv, apply_rotary, merge_states

__version__ = _native.version()

__all__ = [
    "BackendInfo",
    "DeviceInfo",
    "Explanation",
    "Plan",
    "Rotary",
    "append_kv",
    "apply_rotary",
    "attention",
    "backends",
    "check_errors",
    "devices",
    "explain",
    "merge_states",
    "plan",
    "set_cpu_threads",
]
