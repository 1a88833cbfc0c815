"""Other attention libraries. Each turns the copies of a case into calls, or raises UnavailableError with the reason."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from heedful._frameworks.base import Array
from heedful._measure import flashinfer_peers, sparse_peers
from heedful._measure.case import Case
from heedful._measure.device import Call, require
from heedful._measure.workload import Workload


class Peer(NamedTuple):
    name: str
    title: str
    device: str
    module: str
    prepare: Callable[[Any, Sequence[Case]], list[Call]]
    """Takes the imported module."""
    competes_on: Callable[[Workload], bool] = lambda workload: not workload.is_sparse

    def why_missing(self) -> str | None:
        try:
            self._imported()
        except (ImportError, OSError, RuntimeError) as error:
            return str(error)
        return None

    def calls(self, copies: Sequence[Case]) -> list[Call]:
        return self.prepare(self._imported(), copies)

    def _imported(self) -> Any:
        """heedful's drop-ins may answer to a peer's name, and must not be timed under it."""
        module = importlib.import_module(self.module)
        functions = filter(inspect.isfunction, vars(module).values())
        if any(str(function.__module__).startswith("heedful.compat.") for function in functions):
            raise ImportError(f"{self.module} is heedful's own drop-in here")
        return module


def _each(prepare: Callable[[Any, Case], Call]) -> Callable[[Any, Sequence[Case]], list[Call]]:
    """For a library that has no plan for the copies to share."""
    return lambda module, copies: [prepare(module, copy) for copy in copies]


def _require_no_fp8(case: Case) -> None:
    require(not case.workload.kv_dtype.startswith("float8"), "no FP8")


def _sdpa(torch: Any, case: Case) -> Call:
    workload = case.workload
    _, len_q, len_k = workload.sequences[0]
    causal = workload.causal and len_q > 1
    _require_no_fp8(case)
    require(not workload.is_mla, "no MLA")
    require(workload.is_uniform, "no ragged batches through SDPA")
    require(workload.window_left is None, "no window through SDPA")
    require(not causal or len_q == len_k, "no causal mask aligned at the end through SDPA")
    q, k, v = (x.transpose(1, 2) for x in case.unpaged().tensors)
    attend = torch._C._nn.scaled_dot_product_attention  # Its public name is heedful's after `replace_sdpa`.
    grouped = workload.heads != workload.kv_heads
    return lambda: attend(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


def _cudnn(torch: Any, case: Case) -> Call:
    attention = importlib.import_module("torch.nn.attention")
    require(case.workload.page_size is None, "no pages through SDPA")
    call = _sdpa(torch, case)

    def call_cudnn() -> Array:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return call()

    return call_cudnn


def _flash_attention_2(torch: Any, case: Case) -> Call:
    workload = case.workload
    _require_no_fp8(case)
    require(not workload.is_mla, "no MLA")
    require(workload.head_dim == workload.dim_v, "V's dim must equal K's")
    require(workload.page_size is None, "no pages in PyTorch's build")
    offsets = (case.arrays.get("cu_seqlens_q"), case.arrays.get("cu_seqlens_k"))
    longest = (int(workload.lengths_q.max()), int(workload.lengths_k.max()))
    window = {} if workload.window_left is None else {"window_size_left": workload.window_left, "window_size_right": 0}
    dropout, debug_mask = 0.0, False
    arguments = (*case.tensors, *offsets, *longest, dropout, workload.causal, debug_mask)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]


def _flash_attention_3(interface: Any, copies: Sequence[Case]) -> list[Call]:
    workload, options = copies[0].workload, dict(copies[0].arrays)
    options["causal"] = workload.causal
    options["window_size"] = (-1, -1) if workload.window_left is None else (workload.window_left, 0)
    if workload.page_size is None:
        function = interface.flash_attn_func if workload.is_uniform else interface.flash_attn_varlen_func
    else:
        function = interface.flash_attn_with_kvcache
        options["cache_seqlens"] = options.pop("seqlens_k")
        options["scheduler_metadata"] = interface.get_scheduler_metadata(
            batch_size=len(workload.lengths_q),
            max_seqlen_q=int(workload.lengths_q.max()),
            max_seqlen_k=copies[0].table_tokens,
            num_heads_q=workload.heads,
            num_heads_kv=workload.kv_heads,
            headdim=workload.rotary_dim if workload.is_mla else workload.head_dim,
            headdim_v=workload.dim_v,
            qkv_dtype=copies[0].tensors.k.dtype,
            page_size=workload.page_size,
            **{name: options.get(name) for name in ("cache_seqlens", "cu_seqlens_q", "causal", "window_size")},
        )

    def prepare(q: Array, k: Array, v: Array) -> Call:
        q, latent = q.to(k.dtype), {}  # It reads an FP8 cache only with FP8 queries, whose conversion is not timed.
        if workload.is_mla:  # it takes the rope parts as Q and K
            latent = {"qv": q[..., : workload.dim_v], "softmax_scale": workload.score_scale}
            q, k = q[..., workload.dim_v :], k[..., workload.dim_v :]
        return lambda: _output(function(q, k, v, **options, **latent))

    return [prepare(*copy.tensors) for copy in copies]


def _flash_mla(flash_mla: Any, copies: Sequence[Case]) -> list[Call]:
    workload, arrays = copies[0].workload, copies[0].arrays
    require(workload.is_mla, "only MLA")
    if workload.top_k:
        return sparse_peers.flash_mla(flash_mla, copies)
    plan, _ = flash_mla.get_mla_metadata()  # The first call fills the plan, which later ones only read.
    step = (arrays["page_table"], arrays["seqlens_k"], workload.dim_v, plan)
    rules = {"softmax_scale": workload.score_scale, "causal": workload.causal}

    def call(q: Array, cache: Array) -> Array:
        return _output(flash_mla.flash_mla_with_kvcache(q, cache, *step, **rules))

    return [partial(call, *copy.tensors[:2]) for copy in copies]


def _output(result: Any) -> Array:
    """Some functions return the LSE too."""
    return result[0] if isinstance(result, tuple) else result


def _flex(device: str) -> Peer:
    module = "torch.nn.attention.flex_attention"
    return Peer("flex", "FlexAttention", device, module, sparse_peers.flex, lambda row: row.pattern is not None)


PEERS = (
    Peer("cudnn", "cuDNN", "cuda", "torch", _each(_cudnn)),
    Peer("fa2", "FlashAttention-2", "cuda", "torch", _each(_flash_attention_2)),
    Peer("fa3", "FlashAttention-3", "cuda", "flash_attn_interface", _flash_attention_3),
    Peer("flashmla", "FlashMLA", "cuda", "flash_mla", _flash_mla, lambda row: row.is_mla or not row.is_sparse),
    Peer("fi-fa2", "FlashInfer fa2", "cuda", "flashinfer", partial(flashinfer_peers.attention, "fa2")),
    Peer("fi-fa3", "FlashInfer fa3", "cuda", "flashinfer", partial(flashinfer_peers.attention, "fa3")),
    Peer(
        "fi-cascade", "FlashInfer cascade", "cuda", "flashinfer", flashinfer_peers.cascade, lambda row: bool(row.shared)
    ),
    Peer("fi-mla", "FlashInfer MLA", "cuda", "flashinfer", flashinfer_peers.mla),
    Peer("xqa", "FlashInfer XQA", "cuda", "flashinfer", flashinfer_peers.xqa),
    _flex("cuda"),
    Peer("sdpa", "PyTorch SDPA", "cpu", "torch", _each(_sdpa)),
    _flex("cpu"),
)
