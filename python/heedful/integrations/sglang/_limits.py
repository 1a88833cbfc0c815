"""What the back end refuses when SGLang starts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule

from heedful.integrations.sglang._steps import drafts_are_trees

# Each attribute of a layer that the back end does not act on, with the value at which it has no effect.
_NEUTRAL = {
    "attn_type": AttentionType.DECODER,
    "is_cross_attention": False,
    "logit_capping_method": "tanh",
    "num_splits": None,
    "out_dtype": None,
    "pos_encoding_mode": "NONE",
    "use_irope": False,
    "window_anchor_at_start": False,
    "xai_temperature_len": -1,
}
_DRAFTERS = ("NONE", "NGRAM", "EAGLE", "EAGLE3", "STANDALONE")


def refuse_unsupported(runner: Any, layers: list[Any]) -> None:
    found = [*_in_settings(runner), *_in_model(runner)]
    if type(pool := runner.token_to_kv_pool) not in (MHATokenToKVPool, MLATokenToKVPool, SWAKVPool):
        found.append(f"a cache of type {type(pool).__name__}")
    else:
        found += [what for layer in layers for what in _in_layer(runner, layer)]
    if found:
        raise ValueError(f"heedful does not support {'; '.join(dict.fromkeys(found))}")


def _in_settings(runner: Any) -> Iterator[str]:
    execution, parallel, algorithm = get_exec(), get_parallel(), runner.spec_algorithm.name
    deterministic = execution.deterministic.enable_deterministic_inference
    settings = {
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--attn-dp-size": parallel.attn_dp_enabled,
        "--dcp-size": parallel.dcp_enabled,
        "--dllm-algorithm": execution.dllm.dllm_algorithm is not None,
        "--enable-torch-compile": execution.graph.enable_torch_compile,
        "--enable-two-batch-overlap": execution.overlap.enable_two_batch_overlap,
        "--enable-unified-memory": get_memory().enable_unified_memory,
        "--cuda-graph-backend-prefill full": execution.graph.cuda_graph_config.prefill.backend == "full",
        f"--speculative-algorithm {algorithm}": algorithm not in _DRAFTERS,
        "draft models: give them another back end with --speculative-draft-attention-backend": runner.is_draft_worker,
        # A token's bits depend on how its prompt was cut into steps, and other requests change those cuts.
        "--enable-deterministic-inference without --disable-radix-cache": (
            deterministic and not get_memory().disable_radix_cache
        ),
        "--enable-deterministic-inference without --chunked-prefill-size -1": (
            deterministic and (get_schedule().chunked_prefill_size or -1) > 0
        ),
    }
    return (name for name, is_used in settings.items() if is_used)


def _in_model(runner: Any) -> Iterator[str]:
    # SGLang gives this mask to the back ends that it knows, and leaves the others causal.
    if runner.model_config.is_multimodal and hasattr(runner.model, "prepare_attn_masks"):
        yield f"the bidirectional image masks of {type(runner.model).__name__}"
    if runner.prefill_aware_swa:
        yield f"the windows of {type(runner.model).__name__}, which keep the whole prompt"


def _in_layer(runner: Any, layer: Any) -> Iterator[str]:
    for name, neutral in _NEUTRAL.items():
        if (value := getattr(layer, name)) != neutral:
            yield f"layers with {name}={value}"

    pool = runner.token_to_kv_pool.layer_router.layer(layer.layer_id).view
    is_mla, has_window = runner.use_mla_backend, layer.sliding_window_size >= 0
    if type(pool) is not (MLATokenToKVPool if is_mla else MHATokenToKVPool):
        yield f"a cache of type {type(pool).__name__}"
    elif not is_mla and pool.kv_cache_layout != "nhd":
        yield f"the cache layout {pool.kv_cache_layout}"
    if runner.kv_cache_dtype_str not in ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"):
        yield f"--kv-cache-dtype {runner.kv_cache_dtype_str}"

    # A window counts back from a draft's place in the batch, which in a tree is not its position.
    if drafts_are_trees(runner) and (is_mla or has_window):
        yield f"{'MLA' if is_mla else 'windows'} with trees of drafts (NGRAM, or --speculative-eagle-topk above 1)"
    if is_mla and (has_window or layer.logit_cap):
        yield "MLA with a window or a softcap"
    # SGLang stores the latents of a prompt itself, unscaled.
    if is_mla and pool.dtype.itemsize == 1 and layer.k_scale is not None and layer.k_scale != 1:
        yield "MLA with an FP8 cache whose k_scale is not 1"
