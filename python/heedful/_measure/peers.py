"""Other attention libraries. Each turns a case into a call, or raises UnavailableError with the reason."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from heedful._frameworks.base import Array
from heedful._measure.case import Case
from heedful._measure.device import Call, UnavailableError


class Peer(NamedTuple):
    name: str
    title: str
    device: str
    module: str
    prepare: Callable[[Any, Case], Call]
    """Takes the imported module."""

    def why_missing(self) -> str | None:
        try:
            importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            return str(error)
        return None

    def call(self, case: Case) -> Call:
        return self.prepare(importlib.import_module(self.module), case)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnavailableError(otherwise)


def _require_no_fp8(case: Case) -> None:
    _require(not case.workload.kv_dtype.startswith("float8"), "no FP8")


def _sdpa(torch: Any, case: Case) -> Call:
    workload = case.workload
    _, len_q, len_k = workload.sequences[0]
    causal = workload.causal and len_q > 1
    _require_no_fp8(case)
    _require(not workload.is_mla, "no MLA")
    _require(workload.is_uniform, "no ragged batches through SDPA")
    _require(workload.window_left is None, "no window through SDPA")
    _require(not causal or len_q == len_k, "no causal mask aligned at the end through SDPA")
    q, k, v = (x.transpose(1, 2) for x in case.unpaged().tensors)
    attend = torch.nn.functional.scaled_dot_product_attention
    grouped = workload.heads != workload.kv_heads
    return lambda: attend(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


def _cudnn(torch: Any, case: Case) -> Call:
    attention = importlib.import_module("torch.nn.attention")
    call = _sdpa(torch, case)

    def call_cudnn() -> Array:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return call()

    return call_cudnn


def _flash_attention_2(torch: Any, case: Case) -> Call:
    workload = case.workload
    _require_no_fp8(case)
    _require(not workload.is_mla, "no MLA")
    _require(workload.head_dim == workload.dim_v, "V's dim must equal K's")
    case = case.unpaged()
    offsets = (case.arrays.get("cu_seqlens_q"), case.arrays.get("cu_seqlens_k"))
    longest = (int(workload.lengths_q.max()), int(workload.lengths_k.max()))
    window = {} if workload.window_left is None else {"window_size_left": workload.window_left, "window_size_right": 0}
    dropout, debug_mask = 0.0, False
    arguments = (*case.tensors, *offsets, *longest, dropout, workload.causal, debug_mask)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]


def _flash_attention_3(interface: Any, case: Case) -> Call:
    workload, arrays = case.workload, dict(case.arrays)
    if workload.page_size is not None:
        function = partial(interface.flash_attn_with_kvcache, cache_seqlens=arrays.pop("seqlens_k"))
    else:
        function = interface.flash_attn_func if workload.is_uniform else interface.flash_attn_varlen_func
    window = (-1, -1) if workload.window_left is None else (workload.window_left, 0)
    q, k, v = case.tensors
    if workload.is_mla:  # it takes the rope parts as Q and K
        arrays |= {"qv": q[..., : workload.dim_v], "softmax_scale": workload.score_scale}
        q, k = q[..., workload.dim_v :], k[..., workload.dim_v :]

    def call() -> Array:
        result = function(q, k, v, causal=workload.causal, window_size=window, **arrays)
        return result[0] if isinstance(result, tuple) else result  # earlier versions add the LSE

    return call


def _flash_mla(flash_mla: Any, case: Case) -> Call:
    workload, (q, cache, _) = case.workload, case.tensors
    _require(workload.is_mla, "only MLA")
    _require_no_fp8(case)
    plan, _ = flash_mla.get_mla_metadata()
    arguments = (q, cache, case.arrays["page_table"], case.arrays["seqlens_k"], workload.dim_v, plan)

    def call() -> Array:
        return flash_mla.flash_mla_with_kvcache(*arguments, softmax_scale=workload.score_scale, causal=workload.causal)[
            0
        ]

    call()  # the first call fills the plan, which later ones only read
    return call


PEERS = (
    Peer("cudnn", "cuDNN", "cuda", "torch", _cudnn),
    Peer("fa2", "FlashAttention-2", "cuda", "torch", _flash_attention_2),
    Peer("fa3", "FlashAttention-3", "cuda", "flash_attn_interface", _flash_attention_3),
    Peer("flashmla", "FlashMLA", "cuda", "flash_mla", _flash_mla),
    Peer("sdpa", "PyTorch SDPA", "cpu", "torch", _sdpa),
)
