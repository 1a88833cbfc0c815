"""SGLang's attention layers, run by heedful."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec

import heedful
from heedful.integrations.sglang._limits import refuse_unsupported
from heedful.integrations.sglang._mla import register_choice_of_form
from heedful.integrations.sglang._steps import Step, StepBuilder


class HeedfulBackend(AttentionBackend):  # type: ignore[misc]
    # The host's copy of the lengths says how much of each page table to fill, so SGLang must not capture that work.
    needs_cpu_seq_lens = True
    requires_eager_metadata = True

    forward_metadata: Step

    def __init__(self, runner: Any) -> None:
        super().__init__()
        layers = list(_attention_layers(runner.model))
        refuse_unsupported(runner, layers)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._page_size = runner.page_size
        self._is_mla = runner.use_mla_backend
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self._steps = StepBuilder(runner)
        if self._is_mla:
            register_choice_of_form()
        for layer in layers:
            self._check_kernels(layer, runner.dtype)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self._steps.build(forward_batch)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._steps.allocate_for_graphs(max_bs, max_num_tokens // max_bs)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self.forward_metadata = self._steps.build_for_graph(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata.window_slots = self._steps.window_slots(forward_batch.out_cache_loc)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing is stale, since SGLang waits for the drafts before it prepares the step."""

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extras: Any,
    ) -> torch.Tensor:
        sinks = None if self._is_mla else extras.pop("sinks", None)
        if unknown := [name for name, value in extras.items() if value is not None]:
            raise ValueError(f"heedful does not support this model's attention arguments: {', '.join(unknown)}")

        step = self.forward_metadata
        q = q.reshape(*step.query_axes, layer.tp_q_head_num, layer.qk_head_dim)
        slots, pages = forward_batch.out_cache_loc, step.tensors["pages"]
        if self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW):
            slots, pages = step.window_slots, step.tensors["window_pages"]
        k_cache, v_cache = self._caches(layer)
        if save_kv_cache and k is not None:
            keys = k[..., v_cache.shape[-1] :] if self._is_mla else k
            heedful.append_kv(k_cache, v_cache, keys, v, slots=slots[: len(k)], **self._scales(layer, k_cache))

        options = self._options(layer) | step.queries
        cached = {"page_table": pages, "seqlens_k": step.tensors["seqlens_k"]}
        if not self._is_mla:
            options |= cached | self._scales(layer, k_cache)
            tree = step.tensors.get("tree_mask")
            out = step.plans.attention(layer, q, k_cache, v_cache, sink_logits=sinks, tree_mask=tree, **options)
        elif _is_absorbed(layer, k_cache, v_cache):
            out = step.plans.mla_decode(layer, *_mla_operands(q, k_cache, v_cache), **cached, **options)
        else:
            # The model has stored its latents itself, and expanded those of whole sequences into heads.
            if k is None or len(k) < forward_batch.seq_lens_sum:
                raise ValueError("heedful does not support MLA that expands only some of a sequence's keys")
            out = step.plans.attention(layer, q, k, v, **step.packed_keys, **options)
        return out.view(-1, layer.tp_q_head_num * layer.v_head_dim)

    forward_decode = forward_extend

    def _caches(self, layer: RadixAttention) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as `[pages, page_size, heads, dim]`; for MLA, the rope keys and the latents."""
        keys, values = self.kv_layers.read(layer.layer_id).kv()
        if self._is_mla:
            keys = keys[..., values.shape[-1] :]
        paged = (len(keys) // self._page_size, self._page_size)
        return keys[: paged[0] * paged[1]].unflatten(0, paged), values[: paged[0] * paged[1]].unflatten(0, paged)

    def _scales(self, layer: RadixAttention, cache: torch.Tensor) -> dict[str, Any]:
        # A checkpoint's scales are loaded even where the cache is not FP8.
        is_scaled = cache.dtype.itemsize == 1 and not self._is_mla
        return {"k_scale": layer.k_scale, "v_scale": layer.v_scale} if is_scaled else {}

    def _options(self, layer: RadixAttention) -> dict[str, Any]:
        options = {"scale": layer.scaling, "causal": True, "batch_invariant": self._batch_invariant}
        if layer.sliding_window_size >= 0:
            options["window"] = (layer.sliding_window_size, None)
        if layer.logit_cap:
            options["softcap"] = layer.logit_cap
        return options

    def _check_kernels(self, layer: RadixAttention, dtype: torch.dtype) -> None:
        """Has heedful refuse now any types, widths or device that it would refuse in a call."""
        k_cache, v_cache = self._caches(layer)
        q = k_cache.new_empty(1, 1, layer.tp_q_head_num, layer.qk_head_dim, dtype=dtype)
        options: dict[str, Any] = self._options(layer) | {"page_table": [[0]], "seqlens_k": 1}
        if not self._is_mla:
            heedful.explain(q, k_cache, v_cache, **self._scales(layer, k_cache), **options)
        elif _is_absorbed(layer, k_cache, v_cache):
            heedful.explain_mla(*_mla_operands(q, k_cache, v_cache), **options)


def _attention_layers(model: torch.nn.Module) -> Iterator[RadixAttention]:
    for module in model.modules():
        if isinstance(module, RadixAttention):
            yield module
        # A model that SGLang runs through transformers keeps its layers in a plain dict.
        yield from getattr(module, "attention_instances", {}).values()


def _is_absorbed(layer: RadixAttention, k_rope: torch.Tensor, latent: torch.Tensor) -> bool:
    widths = latent.shape[-1] + k_rope.shape[-1], latent.shape[-1]
    return bool(layer.tp_k_head_num == 1 and (layer.qk_head_dim, layer.v_head_dim) == widths)


def _mla_operands(q: torch.Tensor, k_rope: torch.Tensor, latent: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return *q.split([latent.shape[-1], k_rope.shape[-1]], -1), latent[:, :, 0], k_rope[:, :, 0]
