"""vLLM's back end for sparse MLA. Its indexer lists each query's keys, and one absorbed call serves a whole step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonMetadata
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl

import heedful
from heedful._parts import CacheFormat
from heedful.integrations.vllm._common import RECORDS, Capabilities, TrialStep
from heedful.integrations.vllm._mla import LatentCache, MlaBackend

_FORMAT: CacheFormat = "deepseek_v3.2"


@dataclass
class SparseStep(MLACommonMetadata):  # type: ignore[misc]
    options: dict[str, Any] = field(default_factory=dict)


class SparseBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The indexer needs the decodes first, and leaves it to the attention to ask for that.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseStep:
        common = common_attn_metadata
        options = {
            "cu_seqlens_q": common.query_start_loc,
            "max_seqlen_q": int(common.max_query_len),
            "page_table": common.block_table_tensor,
            "seqlens_k": common.seq_lens,
        }
        # vLLM's layer keeps in the latent form whatever counts as a decode.
        everything = {"num_decodes": common.num_reqs, "num_decode_tokens": common.num_actual_tokens, "num_prefills": 0}
        copied = "num_reqs", "max_query_len", "max_seq_len", "num_actual_tokens", "query_start_loc", "slot_mapping"
        return SparseStep(**{name: getattr(common, name) for name in copied}, **everything, options=options)


class SparseImpl(LatentCache, SharedTopkIndicesBuffer, MLAAttentionImpl):  # type: ignore[misc]
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        self._refuse_other_scoring(layer)
        self.num_heads, self.head_size, self.scale = layer["num_heads"], layer["head_size"], float(layer["scale"])
        self.kv_lora_rank, self.kv_cache_dtype = layer["kv_lora_rank"], layer["kv_cache_dtype"]
        self.sinks = layer.get("sinks")
        self.init_topk_indices_buffer(layer["indexer"], layer["topk_indices_buffer"])
        self._has_records = self.kv_cache_dtype in RECORDS
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "causal": False,  # The lists name no later key.
            "cache_format": _FORMAT if self._has_records else None,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        trial, widths = TrialStep(self.kv_cache_dtype), (self.kv_lora_rank, layer["qk_rope_head_dim"])
        q_latent, q_rope = (trial.queries(self.num_heads, width) for width in widths)
        kv_latent = trial.cache(self.get_fp8_ds_mla_row_bytes() if self._has_records else widths[0])
        k_rope = None if self._has_records else trial.cache(widths[1])
        lists = heedful.KeyLists(self.topk_indices_buffer[None, :1])
        heedful.explain_mla(q_latent, q_rope, kv_latent, k_rope, key_lists=lists, **trial.options, **self._options)

    def record_logical_topk_ready(self) -> None:
        """vLLM's own back ends start here to turn the lists into slots. heedful reads them as they are."""

    def _append(
        self, latent: torch.Tensor, rope: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor
    ) -> None:
        if self._has_records:
            heedful.append_records(cache, latent, rope.squeeze(1), slots=slots, cache_format=_FORMAT)
        else:
            super()._append(latent, rope, cache, slots, scale)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[torch.Tensor, None]:
        q_latent, q_rope = q if isinstance(q, tuple) else self._split(q)
        kv_latent, k_rope = (kv_c_and_k_pe_cache, None) if self._has_records else self._split(kv_c_and_k_pe_cache)
        # The lists differ from layer to layer, so the layers share no plan.
        lists = heedful.KeyLists(self.topk_indices_buffer[: len(q_latent)])
        out = heedful.mla_decode(
            q_latent, q_rope, kv_latent, k_rope, key_lists=lists, sink_logits=self.sinks,
            kv_scale=self._scale_of(layer), **self._options, **attn_metadata.options,
        )  # fmt: skip
        return out, None


class SparseMlaBackend(Capabilities, MLACommonBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = (*MlaBackend.supported_kv_cache_dtypes, *RECORDS)

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
