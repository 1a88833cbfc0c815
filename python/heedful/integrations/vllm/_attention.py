"""vLLM's back end for decoders, encoders and cross-attention. One call serves a whole step."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import heedful
from heedful.integrations._step_plans import StepPlans
from heedful.integrations.vllm._common import FP8_CACHES, IS_RECENT, PLAIN_CACHES, Capabilities, TrialStep
from heedful.integrations.vllm._context_parallel import ContextExchange, LocalContext
from heedful.integrations.vllm._image_spans import ImageSpans


@dataclass
class Step:
    """The tensors are vLLM's own persistent buffers, so a graph's replay reads each step's lengths."""

    cu_seqlens_q: torch.Tensor
    max_seqlen_q: int | None
    seqlens_k: torch.Tensor
    page_table: torch.Tensor
    causal: bool
    images: ImageSpans | None
    plans: StepPlans = field(default_factory=StepPlans)


class HeedfulBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    supports_update_block_table = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        model = vllm_config.model_config
        if model.is_diffusion:
            raise ValueError("heedful does not serve diffusion language models, whose causality differs by sequence")
        if model.rswa_window is not None:
            raise ValueError("rswa_window: heedful has no window that exempts a prefix of each sequence's own length")
        is_sharded = vllm_config.parallel_config.decode_context_parallel_size > 1
        is_sharded &= getattr(kv_cache_spec, "dcp_sharded", True)
        if is_sharded and model.is_mm_prefix_lm:
            raise ValueError("bidirectional image tokens: heedful has none under decode context parallelism")
        self._local_context = LocalContext(vllm_config, device) if is_sharded else None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A graph holds the calls of a step without images, and a lone query has no later image token to see."""
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_images else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        # A graph of mixed batches replays longer prompts than the dummy batch that it captured.
        mixed_graphs = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        max_seqlen_q = None if mixed_graphs else int(common.max_query_len)
        seqlens_k = common.seq_lens
        if self._local_context is not None:
            seqlens_k = self._local_context.lengths(common.query_start_loc, seqlens_k)
        images = ImageSpans.of(common)
        return Step(common.query_start_loc, max_seqlen_q, seqlens_k, common.block_table_tensor, common.causal, images)

    def update_block_table(self, metadata: Step, blk_table: torch.Tensor, slot_mapping: torch.Tensor) -> Step:
        """Cache groups that differ only in their pages share their plans."""
        step = copy.copy(metadata)
        step.page_table = blk_table
        return step


class HeedfulImpl(AttentionImpl):  # type: ignore[misc]
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        trial = TrialStep(kv_cache_dtype if self._has_cache else "auto")
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32, device=trial.device)
        self._options: dict[str, Any] = {
            "scale": scale,
            # vLLM's window counts the query's own key. It has two sides wherever a step is not causal.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "softcap": logits_soft_cap or None,
            "alibi_slopes": slopes,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        self.sinks = sinks
        self._exchange = None
        if self.dcp_world_size > 1 and self._has_cache:
            # A rank cannot tell where its keys lie in the whole sequence, and the ranks' sums follow the lengths.
            refused = [name for name in ("window", "alibi_slopes") if self._options[name] is not None]
            refused += ["batch invariance"] * envs.VLLM_BATCH_INVARIANT
            refused += [attn_type] * (attn_type != AttentionType.DECODER)
            if refused:
                raise ValueError(f"{', '.join(refused)}: heedful has none under decode context parallelism")
            self._exchange = ContextExchange(get_current_vllm_config())
        cache = trial.cache(num_kv_heads, head_size)
        heedful.explain(trial.queries(num_heads, head_size), cache, cache, **trial.options, **self._options)

    def _caches(self, layer: Any, kv_cache: torch.Tensor) -> tuple[tuple[torch.Tensor, torch.Tensor], dict[str, Any]]:
        """Views of the keys and values in `[blocks, kv_heads, block_size, dim + dim_v]`, and their scales."""
        scales = {}
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(FP8_CACHES[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return kv_cache.transpose(1, 2).tensor_split((self.head_size,), -1), scales

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        # The cache is empty while vLLM measures the model's memory.
        if self._has_cache and kv_cache.numel() > 0:
            caches, scales = self._caches(layer, kv_cache)
            tokens = slot_mapping.shape[0]
            heedful.append_kv(*caches, key[:tokens], value[:tokens], slots=slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale: heedful's back end does not fuse the output's quantisation")
        step = attn_metadata
        if step is None:
            return output.zero_()
        # Rows of padding lie past the last sequence, so they come out as zeros with no slicing.
        queries = {"cu_seqlens_q": step.cu_seqlens_q, "max_seqlen_q": step.max_seqlen_q}
        if query.dtype.itemsize == 1:  # A few models quantise their queries themselves.
            queries["q_scale"] = layer._q_scale

        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
            return step.plans.attention(layer, q, k, v, **queries, **self._options, **options)

        own_tokens = {"cu_seqlens_k": step.cu_seqlens_q, "max_seqlen_k": step.max_seqlen_q}
        if not self._has_cache:
            return attend(query, key, value, out=output, sink_logits=self.sinks, **own_tokens)

        caches, paging = self._caches(layer, kv_cache)
        paging |= {"page_table": step.page_table, "seqlens_k": step.seqlens_k}
        if step.images is not None and layer.use_mm_prefix:
            options = self._options | step.images.rules(layer, self._options["window"], len(query))
            k, v = caches
            return heedful.attention(query, k, v, out=output, sink_logits=self.sinks, **queries, **paging, **options)
        if self._exchange is None:
            return attend(query, *caches, out=output, sink_logits=self.sinks, causal=step.causal, **paging)

        # Every rank has the step's own keys, so they and the sinks count once, beside the merged context.
        context = self._exchange(query, lambda all_heads: attend(all_heads, *caches, return_lse=True, **paging))
        own = attend(query, key, value, sink_logits=self.sinks, causal=step.causal, return_lse=True, **own_tokens)
        return heedful.merge_states(*zip(context, own, strict=True), out=output)


class HeedfulBackend(Capabilities, AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = (*PLAIN_CACHES, *FP8_CACHES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[HeedfulImpl]:
        return HeedfulImpl

    @staticmethod
    def get_builder_cls() -> type[HeedfulBuilder]:
        return HeedfulBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """vLLM 0.26 asks for the shape that later releases fix."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return IS_RECENT

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
