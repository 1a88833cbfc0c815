"""Which form of MLA serves a step: latents with absorbed projections, or latents expanded into heads."""

from __future__ import annotations

from typing import Any

from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import is_in_breakable_cuda_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import is_in_tc_piecewise_cuda_graph
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from sglang.srt.runtime_context import get_exec

from heedful.integrations.sglang import NAME


def register_choice_of_form() -> None:
    AttentionBackendRegistry.register(NAME, _choose_form)


def _choose_form(attention: Any, batch: Any) -> Any:
    # A graph keeps the form that it captured, and a form chosen by the batch would not be batch invariant.
    is_fixed = (
        is_in_breakable_cuda_graph()
        or is_in_tc_piecewise_cuda_graph()
        or get_exec().deterministic.enable_deterministic_inference
    )
    if is_fixed or not batch.forward_mode.is_extend_without_speculative() or not _expanding_pays(attention, batch):
        return AttnForwardMethod.MLA
    return AttnForwardMethod.MHA_ONE_SHOT


def _expanding_pays(attention: Any, batch: Any) -> bool:
    """Compares one head's multiplications. The new tokens cost the same to project in either form."""
    cached, new = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
    if any(cached) and batch.seq_lens_sum > batch.get_max_chunk_capacity():
        return False
    latent, expanded = attention.kv_lora_rank, attention.qk_nope_head_dim + attention.v_head_dim
    pairs = sum(queries * (keys + queries / 2) for keys, queries in zip(cached, new, strict=True))
    return bool(pairs * (2 * latent - expanded) > sum(cached) * latent * expanded)
