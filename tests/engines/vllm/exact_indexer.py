"""Stands in for the kernels of DeepSeek's indexer. It quantises nothing, and so chooses as transformers does."""

import itertools

from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder


def _choose(indexer, hidden_states, q, k, weights):
    steps = get_forward_context().attn_metadata
    if steps is None:
        return
    step, lists = steps[indexer.k_cache.prefix], indexer.topk_indices_buffer
    if not hasattr(indexer, "exact_keys"):
        indexer.exact_keys = k.new_zeros(*indexer.k_cache.kv_cache.shape[:2], k.shape[-1])
    indexer.exact_keys.flatten(0, 1)[step.slot_mapping] = k
    lists.fill_(-1)
    rows = itertools.pairwise(step.query_start_loc.tolist())
    for (start, end), length, pages in zip(rows, step.seq_lens.tolist(), step.block_table_tensor, strict=False):
        keys = indexer.exact_keys[pages.long()].flatten(0, 1)
        for token in range(start, end):
            scores = weights[token].float() @ (q[token] @ keys[: length - end + token + 1].T).relu().float()
            chosen = scores.topk(min(len(scores), indexer.topk_tokens)).indices
            lists[token, : len(chosen)] = chosen


def install():
    deepseek_v2.per_token_group_quant_fp8 = lambda q, *_, **__: (q, q.new_ones(len(q)))
    deepseek_v2.SparseAttnIndexer.forward_cpu = _choose
    DeepseekV32IndexerMetadataBuilder.build = lambda _, common_prefix_len, common_attn_metadata, **__: (
        common_attn_metadata
    )
