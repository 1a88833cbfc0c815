"""vLLM's back ends for MLA: the absorbed form for short queries, and plain attention for prefill."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import heedful
from heedful.integrations._step_plans import StepPlans
from heedful.integrations.vllm._common import DTYPES, FP8_CACHES, PLAIN_CACHES, Capabilities, TrialStep

# For each key and head of DeepSeek's, absorbing costs 1536 more FLOPs a query, and expanding the key 262144.
_MOST_ABSORBED_QUERIES = 262144 // 1536


@dataclass
class MlaStep(MLACommonMetadata):  # type: ignore[misc]
    decode_options: dict[str, Any] = field(default_factory=dict)
    plans: StepPlans = field(default_factory=StepPlans)


class MlaBuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # vLLM's prefill cuts a context where its neighbours' end, so under batch invariance every query is absorbed.
        everything = vllm_config.scheduler_config.max_num_batched_tokens
        self.reorder_batch_threshold = everything if envs.VLLM_BATCH_INVARIANT else _MOST_ABSORBED_QUERIES
        if envs.VLLM_BATCH_INVARIANT and vllm_config.parallel_config.decode_context_parallel_size > 1:
            raise ValueError("heedful's MLA is not batch invariant under decode context parallelism")
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, MlaStep)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> MlaStep:
        step: MlaStep = super().build(common_prefix_len, common_attn_metadata, fast_build)
        context = step.prefill and step.prefill.chunked_context
        if hasattr(context, "prefill_tokens_with_context"):
            # vLLM 0.26 merges only this many rows with their contexts, but its V2 runner does not put those first.
            context.prefill_tokens_with_context = None
        if step.decode is not None:
            offsets = slice(step.num_decodes + 1)
            longest = step.max_query_len
            if step.num_prefills > 0:
                longest = common_attn_metadata.query_start_loc_cpu[offsets].diff().max()
            step.decode_options = {
                "cu_seqlens_q": step.query_start_loc[offsets],
                "max_seqlen_q": int(longest),
                "page_table": step.decode.block_table,
                "seqlens_k": step.decode.seq_lens,
                "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
            }
        return step


class LatentCache:
    """What dense and sparse layers do alike."""

    kv_lora_rank: int
    kv_cache_dtype: str

    @staticmethod
    def _refuse_other_scoring(layer: dict[str, Any]) -> None:
        for option in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if layer[option]:
                raise ValueError(f"{option}: heedful's back end for MLA has no such option")

    def _split(self, latent_and_rope: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(latent_and_rope.tensor_split((self.kv_lora_rank,), -1))

    def _scale_of(self, layer: Any) -> torch.Tensor | None:
        return layer._k_scale if self.kv_cache_dtype in FP8_CACHES else None

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        # The cache is empty while vLLM measures the model's memory.
        if kv_cache.numel() > 0:
            slots = slot_mapping.flatten()
            self._append(kv_c_normed[: len(slots)], k_pe[: len(slots)], kv_cache, slots, k_scale)

    def _append(
        self, latent: torch.Tensor, rope: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor
    ) -> None:
        scales = {}
        if self.kv_cache_dtype in FP8_CACHES:
            cache, scales = cache.view(FP8_CACHES[self.kv_cache_dtype]), {"k_scale": scale, "v_scale": scale}
        latents, ropes = self._split(cache.unsqueeze(2))
        heedful.append_kv(ropes, latents, rope, latent[:, None], slots=slots, **scales)


class MlaImpl(LatentCache, MLACommonImpl):  # type: ignore[misc]
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        self._refuse_other_scoring(layer)
        super().__init__(**layer)
        # Queries keep their 16 bits over an FP8 cache.
        self.supports_quant_query_input = False
        trial = TrialStep(self.kv_cache_dtype)
        widths = self.kv_lora_rank, self.qk_rope_head_dim
        queries = (trial.queries(self.num_heads, width) for width in widths)
        heedful.explain_mla(*queries, *map(trial.cache, widths), scale=self.scale, **trial.options)

        # The layer chooses its prefill back end next, so the user's one flag can select both.
        config = get_current_vllm_config().attention_config
        if config.mla_prefill_backend is None:
            register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.{MlaPrefill.__name__}")
            config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: MlaStep, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        result = attn_metadata.plans.mla_decode(
            layer,
            *(q if isinstance(q, tuple) else self._split(q)),
            *self._split(kv_c_and_k_pe_cache),
            scale=self.scale,
            kv_scale=self._scale_of(layer),
            return_lse=self.need_to_return_lse_for_decode,
            **attn_metadata.decode_options,
        )
        return result if isinstance(result, tuple) else (result, None)


class MlaPrefill(MLAPrefillBackend):  # type: ignore[misc]
    """One object serves all layers: first the new tokens, and then each chunk of their contexts."""

    supported_dtypes = DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._plans: defaultdict[int | None, StepPlans] = defaultdict(StepPlans)

    def _attend(
        self, chunk: int | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
        # Prefill is never captured, so no layer has to plan a second time.
        layer = object()
        longest = int(self._prefill_metadata.max_query_len)
        out = self._plans[chunk].attention(layer, q, k, v, scale=self.scale, max_seqlen_q=longest, lse=lse.T, **options)
        return out, lse

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise ValueError("output_scale: heedful's back end does not fuse the output's quantisation")
        offsets = self._prefill_metadata.query_start_loc
        result = self._attend(None, q, k, v, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets, out=out)
        return result if return_softmax_lse else result[0]

    def run_prefill_context_chunk(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        chunk: Any = None,
        chunk_idx: int | None = None,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM 0.26 gives a chunk's index, and later releases the chunk."""
        if chunk is None:
            step = self._prefill_metadata
            queries, keys = step.query_start_loc, step.chunked_context.cu_seq_lens[chunk_idx]
        else:
            chunk_idx, queries, keys = chunk.index, chunk.query_start_loc, chunk.cu_seq_lens
        return self._attend(chunk_idx, q, k, v, cu_seqlens_q=queries, cu_seqlens_k=keys, out=out)


class MlaBackend(Capabilities, MLACommonBackend):  # type: ignore[misc]
    # vLLM views every FP8 cache of MLA as E4M3.
    supported_kv_cache_dtypes = (*PLAIN_CACHES, "fp8", "fp8_e4m3")

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The bound on a mixed step's absorbed queries comes from the host's lengths."""
        return False
